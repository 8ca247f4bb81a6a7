"""The gradient check: does a model's gradient belong to its predictions?"""

from jaxrobust.checks.gradient.errors import GradientErrors, gradient_errors
from jaxrobust.checks.gradient.verdict import check_gradient

__all__ = ["GradientErrors", "check_gradient", "gradient_errors"]
