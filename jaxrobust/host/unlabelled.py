"""Standing the model's own first predictions in for labels."""

from typing import Any

import numpy as np

from jaxrobust.core.problem import read_problem
from jaxrobust.core.records import Cost
from jaxrobust.errors import InputError
from jaxrobust.host.reference import outputs_of, reference_of
from jaxrobust.host.session import Session, on_host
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
    problem = read_problem(model, threat, x, labels, key=key, context=context)
    reference = reference_of(problem.model)
    if reference is not None and not reference.stochastic:
        return outputs_of(on_host(problem), reference).argmax(1), Cost(len(labels))
    session = Session(problem)
    return session.state.clean.outputs.argmax(1), session.cost
