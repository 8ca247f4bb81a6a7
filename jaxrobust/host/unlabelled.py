"""Standing the model's own first predictions in for labels."""

from typing import Any

import numpy as np

from jaxrobust.core.problem import read_problem
from jaxrobust.core.records import Cost
from jaxrobust.errors import InputError
from jaxrobust.host.session import Session
from jaxrobust.threats.inputs import read_inputs, require_threat


def own_predictions(
    model: Any, threat: Any, x: Any, key: Any, goal: Any, context: Any = None
) -> tuple[np.ndarray, Cost]:
    """Each row's predicted class, and the passes that they took."""
    if goal is not None:
        raise InputError(
            "A goal needs y. Without labels, success is a change of the predicted class. For "
            "another goal, pass the model's own predictions as y."
        )
    labels = np.zeros(len(read_inputs(x, require_threat(threat))), int)
    session = Session(read_problem(model, threat, x, labels, key=key, context=context))
    return session.state.clean.outputs.argmax(1), session.cost
