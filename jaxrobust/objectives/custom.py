"""A goal made of the user's own functions."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrobust.arrays import as_array, widen
from jaxrobust.errors import InputError
from jaxrobust.objectives.losses import Loss, Losses, loss_name
from jaxrobust.objectives.rule import Aim, Flags, Margins, Rule, require_per_row, usable


class Goal(Rule):
    """Your own loss, with a success rule, a metric or both.

    A row counts as correct if `success` is false on its clean input.

    Args:
        loss: `loss(outputs, y)` gives one number a row, which the attack raises. `y` may be any
            pytree of arrays with a row axis first.
        success: `success(outputs, y)` gives one boolean a row.
        metric: `metric(outputs, y)` gives one number a row, and needs no gradient. With it, every
            row is searched to the full budget, and keeps the point where the metric is worst.
        higher_is_worse: True for an error, and False for a score such as accuracy.
        metric_name: What reports call the metric. By default, the function's name.

    Examples:
        >>> error = lambda outputs, y: jnp.abs(outputs - y)
        >>> goal = Goal(loss=error, success=lambda outputs, y: error(outputs, y) > 0.5)
        >>> goal = Goal(error, metric=error, metric_name="absolute error")
    """

    loss: Loss = eqx.field(static=True)
    success: Callable[[Array, Any], Flags] | None = eqx.field(static=True)
    metric: Loss | None = eqx.field(static=True)
    _name: str = eqx.field(static=True)
    _higher_is_worse: bool = eqx.field(static=True)

    def __init__(
        self,
        loss: Loss,
        success: Callable[[Array, Any], Flags] | None = None,
        *,
        metric: Loss | None = None,
        higher_is_worse: bool = True,
        metric_name: str | None = None,
    ) -> None:
        given = [fn for fn in (success, metric) if fn is not None]
        if not (given and all(map(callable, [loss, *given]))):
            raise InputError(
                "Goal needs two functions of (outputs, y): loss, and success or metric."
            )
        self.loss, self.success, self.metric = loss, success, metric
        self._name = "" if metric is None else metric_name or loss_name(metric)
        self._higher_is_worse = bool(higher_is_worse)

    @property
    def has_success(self) -> bool:
        """Whether a success rule was given."""
        return self.success is not None

    @property
    def metric_name(self) -> str:
        """As given."""
        return self._name

    @property
    def higher_is_worse(self) -> bool:
        """As given."""
        return self._higher_is_worse

    def measure(self, outputs: Array, aim: Aim) -> Float[Array, " rows"]:
        """The user's metric."""
        if self.metric is None:
            return super().measure(outputs, aim)
        values = require_per_row(self.metric(outputs, aim.y), len(outputs), "metric")
        return jnp.where(usable(outputs), values.astype(widen(outputs).dtype), jnp.nan)

    def aim(self, y: Any, rows: int) -> Aim:
        """Take `y` as it is, provided that it has a row axis."""
        y = jax.tree.map(lambda leaf: as_array(leaf, "y"), y, is_leaf=lambda n: isinstance(n, list))
        for leaf in jax.tree.leaves(y):
            if leaf.shape[:1] != (rows,):
                raise InputError(f"y must have {rows} rows, as x has: got shape {leaf.shape}.")
        return Aim(y)

    def correct(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the outputs are usable and the goal is not met."""
        return usable(outputs) & ~self._succeeds(outputs, aim)

    def choose_loss(self, requested: Loss | None, default: Loss) -> Loss:
        """The goal's own loss."""
        if requested not in (None, self.loss):
            raise InputError(
                f"The attack has loss={loss_name(requested)}, but the goal has its own. "
                "Give the loss in one place, so that it matches the success rule."
            )
        return self.loss

    def objective(self, loss: Loss, outputs: Array, aim: Aim) -> Losses:
        """The loss as it is."""
        return loss(outputs, aim.y)

    def leads(self, outputs: Array, aim: Aim, by: Margins) -> Flags:
        """Whether the user's rule holds. It has no margin."""
        return self._succeeds(outputs, aim)

    def describe(self) -> str:
        """The success rule, by name."""
        if self.success is None:
            return f"the user's metric, {self.metric_name}, is made as bad as possible"
        return f"the user's rule {loss_name(self.success)} holds"

    def _succeeds(self, outputs: Array, aim: Aim) -> Flags:
        if self.success is None:
            return jnp.zeros(len(outputs), bool)
        flags = require_per_row(self.success(outputs, aim.y), len(outputs), "success rule")
        if flags.dtype != bool:
            raise InputError(f"The success rule must give booleans: got {flags.dtype}.")
        return flags
