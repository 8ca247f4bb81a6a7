"""What an attacker may change: norm balls within a box."""

from jaxrobust.threats.base import Threat
from jaxrobust.threats.l0 import L0
from jaxrobust.threats.l1 import L1
from jaxrobust.threats.l2 import L2
from jaxrobust.threats.linf import Linf
from jaxrobust.threats.per_row import PerRow

__all__ = ["L0", "L1", "L2", "Linf", "PerRow", "Threat"]
