"""The goal against a regressor: the largest squared error."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrobust.arrays import is_traced, setting, widen
from jaxrobust.errors import InputError
from jaxrobust.objectives.labels import read_per_row
from jaxrobust.objectives.losses import Losses
from jaxrobust.objectives.ready import ReadyGoal, flat, matched
from jaxrobust.objectives.rule import Aim, Flags, Margins


class Regression(ReadyGoal):
    """Make each row's squared error, averaged over its outputs, as large as possible.

    `y` has the shape of the model's outputs. An error can grow in either direction, and a search
    that starts on one side stays there, so each direction of each output is a target.

    Args:
        tolerance: With it a row can also flip, when the root of its mean squared error exceeds
            this. For one output that is the absolute error.

    Examples:
        >>> Regression(tolerance=0.5).describe()
        'the root mean squared error exceeds 0.5'
    """

    tolerance: float | None = eqx.field(static=True)

    def __init__(self, tolerance: float | None = None) -> None:
        if tolerance is not None:
            setting(tolerance, "tolerance")
        self.tolerance = None if tolerance is None else float(tolerance)

    @property
    def loss(self) -> Callable[["Regression", Array, Aim], Losses]:
        """The root mean squared error."""
        return rms_error

    @property
    def steerable(self) -> bool:
        """Yes: target 2i raises output i, and target 2i + 1 lowers it."""
        return True

    @property
    def has_success(self) -> bool:
        """Whether there is a tolerance."""
        return self.tolerance is not None

    @property
    def metric_name(self) -> str:
        """The squared error."""
        return "squared error"

    def count_targets(self, outputs: Array) -> int:
        """Two for each output."""
        return 2 * flat(outputs).shape[1]

    def likeliest_targets(self, outputs: Array, aim: Aim, most: int) -> Int[Array, "rows targets"]:
        """The directions in which the error is largest already."""
        errors = jnp.nan_to_num(_errors(outputs, aim))
        signed = flat(jnp.stack([errors, -errors], axis=2))
        return jax.lax.top_k(signed, min(most, signed.shape[1]))[1]

    def aim(self, y: Any, rows: int) -> Aim:
        """Read finite numbers."""
        y = read_per_row(y, rows)
        if not is_traced(y) and not (finite := np.isfinite(y).reshape(rows, -1).all(1)).all():
            raise InputError(f"y must be finite, but row {np.argmin(finite)} is not.")
        return Aim(y if jnp.issubdtype(y.dtype, jnp.floating) else y.astype(np.float32))

    def valid(self, outputs: Array, aim: Aim) -> Flags:
        """Whether each row's `y` is finite."""
        return jnp.isfinite(matched(aim.y, outputs)).all(1)

    def measure(self, outputs: Array, aim: Aim) -> Float[Array, " rows"]:
        """The mean squared error, where it is finite."""
        squared = jnp.mean(_errors(outputs, aim) ** 2, axis=1)
        return jnp.where(jnp.isfinite(squared), squared, jnp.nan)

    def correct(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the error is finite, and within any tolerance."""
        tolerance = jnp.inf if self.tolerance is None else self.tolerance
        return jnp.sqrt(self.measure(outputs, aim)) <= tolerance

    def can_judge(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the error is finite."""
        return ~jnp.isnan(self.measure(outputs, aim))

    def leads(self, outputs: Array, aim: Aim, by: Margins) -> Flags:
        """Whether the error exceeds the tolerance."""
        if self.tolerance is None:
            return jnp.zeros(len(outputs), bool)
        return jnp.sqrt(self.measure(outputs, aim)) > self.tolerance + by

    def describe(self) -> str:
        """The goal, in words."""
        if self.tolerance is None:
            return "the squared error is made as large as possible"
        return f"the root mean squared error exceeds {self.tolerance:g}"


def rms_error(goal: Regression, outputs: Array, aim: Aim) -> Losses:
    """The root mean squared error, less any tolerance.

    While a target's output errs in the other direction, that error counts against the loss.
    """
    errors = _errors(outputs, aim)
    against: Any = False
    if aim.target is not None:
        index, lower = jnp.divmod(aim.target[:, None], 2)
        errors = jnp.where(lower == 1, -errors, errors)
        against = (jnp.arange(errors.shape[1]) == index) & (errors <= 0)
    squares = jnp.sum(jnp.where(against, 0, errors) ** 2, axis=1)
    length = jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
    signed = length + jnp.sum(jnp.where(against, errors, 0), axis=1)
    return signed / errors.shape[1] ** 0.5 - (goal.tolerance or 0)


def _errors(outputs: Array, aim: Aim) -> Float[Array, "rows outputs"]:
    outputs = widen(outputs)
    return flat(outputs) - matched(aim.y, outputs).astype(outputs.dtype)
