"""What an attack climbs, and what counts as its success."""

from jaxrobust.objectives.goals import (
    Goal,
    Misclassify,
    MultiLabel,
    Regression,
    Segmentation,
    Targeted,
    TopK,
)
from jaxrobust.objectives.losses import cross_entropy, dlr, log_odds, margin

__all__ = [
    "Goal",
    "Misclassify",
    "MultiLabel",
    "Regression",
    "Segmentation",
    "Targeted",
    "TopK",
    "cross_entropy",
    "dlr",
    "log_odds",
    "margin",
]
