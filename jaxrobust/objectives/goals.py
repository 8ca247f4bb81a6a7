"""Reading a goal from an argument or from a saved report."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxrobust.errors import InputError
from jaxrobust.objectives.classification import Misclassify, Targeted
from jaxrobust.objectives.multi_label import MultiLabel
from jaxrobust.objectives.regression import Regression
from jaxrobust.objectives.rule import Rule
from jaxrobust.objectives.segmentation import Segmentation
from jaxrobust.objectives.top_k import TopK

_KINDS: dict[str, Callable[..., Rule]] = {
    kind.__name__: kind for kind in (Misclassify, MultiLabel, Regression, Segmentation, TopK)
}


def read_goal(goal: Any) -> Rule:
    """Accept a goal, or `None` for misclassification."""
    if goal is None:
        return Misclassify()
    if isinstance(goal, type) and issubclass(goal, Rule):
        raise InputError(f"goal is a class. Call it, as in goal=jrb.{goal.__name__}(...).")
    if not isinstance(goal, Rule):
        raise InputError(
            "goal must be None, jrb.Targeted(...), jrb.Goal(...) or a ready goal such as "
            f"jrb.Regression(): got {goal!r}."
        )
    return goal


def rebuild_goal(settings: Mapping[str, Any], targets: Any = None) -> Rule | None:
    """The goal that gave these `Rule.settings`, or `None` if it was made of the user's code."""
    arguments = dict(settings)
    kind = arguments.pop("kind", None)
    if kind == "Targeted":
        return Targeted(targets)
    if not isinstance(kind, str) or kind not in _KINDS:
        return None
    try:
        return _KINDS[kind](**arguments)
    except TypeError as error:
        raise InputError(f"The report's goal cannot be rebuilt from {settings}.") from error
