"""Reading a defence as a program: what hides its gradient, and the same model without that."""

from jaxrobust.transforms.repairs.obstacles import Obstacle, find_obstacles
from jaxrobust.transforms.repairs.repair import repair

__all__ = ["Obstacle", "find_obstacles", "repair"]
