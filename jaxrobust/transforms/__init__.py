"""Ways to take, replace and speed up a model's gradient."""

from jaxrobust.transforms.bpda import bpda
from jaxrobust.transforms.differences import central_differences
from jaxrobust.transforms.eot import eot

__all__ = ["bpda", "central_differences", "eot"]
