"""Ways to take, replace and speed up a model's gradient."""

from jaxrobust.gradients.bpda import bpda
from jaxrobust.gradients.differences import central_differences
from jaxrobust.gradients.eot import eot

__all__ = ["bpda", "central_differences", "eot"]
