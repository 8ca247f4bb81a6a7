"""The gradient check: does a model's gradient belong to its predictions?"""

from jaxrobust.checks.gradient.measurement import GradientEvidence, measure_gradient
from jaxrobust.checks.gradient.standalone import GradientErrors, check_gradient, gradient_errors
from jaxrobust.checks.gradient.verdict import gradient_verdict

__all__ = [
    "GradientErrors",
    "GradientEvidence",
    "check_gradient",
    "gradient_errors",
    "gradient_verdict",
    "measure_gradient",
]
