"""Standing the model's own first predictions in for labels."""

from typing import Any

import numpy as np

from jaxrobust.core.devices import make_launcher
from jaxrobust.core.dispatch import Dispatcher
from jaxrobust.core.records import Cost
from jaxrobust.core.task import read_task
from jaxrobust.errors import InputError
from jaxrobust.objectives.losses import margin


def own_predictions(
    model: Any, threat: Any, x: Any, key: Any, goal: Any
) -> tuple[np.ndarray, Cost]:
    """Each row's predicted class, and the passes that they took."""
    if goal is not None:
        raise InputError("A goal needs y. Without labels, success is a change of the prediction.")
    blank = np.zeros(np.shape(x)[:1], int)
    task, rows = read_task(
        model, threat, x, blank, key=key, goal=None, loss=None, default_loss=margin
    )
    dispatch = Dispatcher(make_launcher(task, rows.x, None, None, False), rows.x, len(blank))
    return np.asarray(dispatch.judge(task, rows, rows.x, 1).outputs).argmax(1), dispatch.cost
