"""What an attack climbs, and what counts as its success."""

from jaxrobust.objectives.classification import Misclassify, Targeted
from jaxrobust.objectives.custom import Goal
from jaxrobust.objectives.losses import cross_entropy, dlr, log_odds, margin
from jaxrobust.objectives.multi_label import MultiLabel
from jaxrobust.objectives.regression import Regression
from jaxrobust.objectives.segmentation import Segmentation
from jaxrobust.objectives.top_k import TopK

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
