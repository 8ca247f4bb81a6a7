"""A goal with the loss that an attack climbs, in the form that compiled programs take."""

from collections.abc import Hashable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from jaxrobust.arrays import batch_shapes, widen
from jaxrobust.models.snapshot import ROWS
from jaxrobust.objectives.custom import Goal
from jaxrobust.objectives.decisions import Worse
from jaxrobust.objectives.losses import Loss, Losses, margin
from jaxrobust.objectives.rule import Aim, Rule, row_losses
from jaxrobust.program.identity import identify
from jaxrobust.program.interpreter import trace


class Objective(eqx.Module):
    """A goal and a loss, as they are at one moment.

    Attributes:
        goal: What a success is.
        loss: What rises on the way there.
        identity: Changes with whatever the user's functions close over, so that no program that
            was compiled for an objective is used once that is out of date.
        use_margin: Whether `cotangent` is that of the margin. As a leaf, it lets one program serve
            two losses.
    """

    goal: Rule
    loss: Loss = eqx.field(static=True)
    identity: Hashable = eqx.field(static=True)
    use_margin: Bool[ArrayLike, ""] | None = None

    @classmethod
    def of(cls, goal: Rule, loss: Loss, outputs: Any, aim: Aim) -> Self:
        """Only the types of `outputs` and `aim` count, and not how many rows they have."""
        return cls(goal, loss, _identify(goal, loss, outputs, aim))

    def losses(self, outputs: Array, aim: Aim) -> Losses:
        """The loss of each row."""
        return row_losses(self.goal, self.loss, outputs, aim)

    def harm(self, outputs: Array, aim: Aim) -> Array | None:
        """The goal's metric if it has one, signed so that higher is worse."""
        return self.goal.harm(outputs, aim).astype(outputs.dtype) if self.goal.has_metric else None

    def cotangent(self, outputs: Array, aim: Aim) -> Array:
        """The gradient of each row's loss with respect to its outputs."""

        def of(loss: Loss) -> Array:
            return jax.grad(lambda z: row_losses(self.goal, loss, z, aim).sum())(outputs)

        if self.use_margin is None:
            return of(self.loss)
        return jnp.where(self.use_margin, of(margin), of(self.loss))

    def linear_changes(self, outputs: Array, moved: Array, aim: Aim) -> Array:
        """Each output's effect on the loss's tangent, which adds no curvature or rounding."""
        weights = self.cotangent(outputs, aim)
        return jnp.where(weights == 0, 0, weights * (moved - outputs))


def _identify(goal: Rule, loss: Loss, outputs: Any, aim: Aim) -> Hashable:
    """The library's own goals and losses close over nothing."""
    if goal.trusts(loss) and not isinstance(goal, Goal | Worse):
        return None

    def readings(goal: Rule, outputs: Array, aim: Aim) -> tuple[Array, ...]:
        outputs = widen(outputs)
        goal.check_outputs(outputs)
        losses = row_losses(goal, loss, outputs, aim)
        return losses, goal.correct(outputs, aim), goal.measure(outputs, aim)

    try:
        return identify(trace(readings, goal, *batch_shapes((outputs, aim), ROWS))[0])
    except jax.errors.JAXTypeError:  # A loss in NumPy is called on the host, as it is then.
        return None
