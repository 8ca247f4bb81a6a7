"""What a goal and a loss compute now, for looking up the programs that hold them."""

from collections.abc import Hashable
from typing import Any

import jax
from jaxtyping import Array

from jaxrobust.arrays import widen
from jaxrobust.models.snapshot import ROWS
from jaxrobust.objectives.custom import Goal
from jaxrobust.objectives.decisions import Worse
from jaxrobust.objectives.losses import Loss
from jaxrobust.objectives.rule import Aim, Rule, row_losses
from jaxrobust.program.identity import identify
from jaxrobust.program.interpreter import trace


def identify_goal(goal: Rule, loss: Loss, outputs: Any, aim: Aim) -> Hashable:
    """Changes with whatever the user's functions close over. The library's close over nothing.

    Only the types of `outputs` and `aim` count, and not how many rows they have.
    """
    if goal.trusts(loss) and not isinstance(goal, Goal | Worse):
        return None

    def batch(like: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((ROWS, *like.shape[1:]), like.dtype)

    def readings(goal: Rule, outputs: Array, aim: Aim) -> tuple[Array, ...]:
        outputs = widen(outputs)
        goal.check_outputs(outputs)
        losses = row_losses(goal, loss, outputs, aim)
        return losses, goal.correct(outputs, aim), goal.measure(outputs, aim)

    try:
        return identify(trace(readings, goal, *jax.tree.map(batch, (outputs, aim)))[0])
    except jax.errors.JAXTypeError:  # A loss in NumPy is called on the host, as it is then.
        return None
