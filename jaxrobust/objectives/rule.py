"""What every goal provides: a loss, and a rule for success or a metric, which cannot disagree."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxrobust.arrays import AnyArray, widen
from jaxrobust.errors import InputError
from jaxrobust.objectives.labels import Widths
from jaxrobust.objectives.losses import BUILT_IN, Labels, Loss, Losses

Flags = Bool[Array, " rows"]
Margins = Float[AnyArray, " rows"]

TIE_MARGIN = 2.0**-17
"""The lead that a search looks for, relative to the size of the row's top two clean logits.

It is 64 float32 roundings, so a success stays one when it is scored again in another batch. A
narrower success counts all the same.
"""


class Aim(NamedTuple):
    """What each row is attacked against.

    Attributes:
        y: Its truth. For a classifier this is always one class.
        target: What to steer towards, or -1 for nothing in particular.
        soft: The probabilities that `y` is the top class of, if the labels were soft.
        widths: How many classes the labels were encoded for.
    """

    y: PyTree
    target: Labels | None = None
    soft: Float[AnyArray, "rows classes"] | None = None
    widths: Widths = Widths()

    @property
    def at_target(self) -> Any:
        """Whether each row's label is its target, so that a right answer would meet the goal."""
        return np.False_ if self.target is None else self.target == self.y


class Decision(NamedTuple):
    """Whether each row meets the goal, and how firmly.

    Attributes:
        met: As `argmax` decides. Only this says whether a row has flipped.
        clear: Whether it does so by more than rounding could undo.
        tied: Whether it does so on an exact tie, as rounded logits do over a whole region.
    """

    met: Flags
    clear: Flags
    tied: Flags


class Rule(eqx.Module):
    """A goal, less anything that differs by row. That travels with the rows, as an `Aim`."""

    @property
    def classifies(self) -> bool:
        """Whether success is a matter of each row's top class, so the built-in losses apply."""
        return False

    @property
    def steerable(self) -> bool:
        """Whether the goal can be reached in several ways, so an attack may choose its targets."""
        return False

    @property
    def has_success(self) -> bool:
        """Whether a row can flip. If not, no point meets the goal, and only the metric counts."""
        return True

    @property
    def metric_name(self) -> str:
        """What reports call the metric. Empty if the goal has none."""
        return ""

    @property
    def has_metric(self) -> bool:
        """Whether each row has a metric, which the search makes as bad as its budget allows."""
        return bool(self.metric_name)

    @property
    def higher_is_worse(self) -> bool:
        """Whether the metric is an error, and not a score such as accuracy."""
        return True

    def measure(self, outputs: Array, aim: Aim) -> Float[Array, " rows"]:
        """Each row's metric, in its own units. NaN where there is none."""
        return jnp.full(len(outputs), jnp.nan, jnp.float32)

    def harm(self, outputs: Array, aim: Aim) -> Float[Array, " rows"]:
        """The metric, signed so that higher is worse. Minus infinity where there is none."""
        values = self.measure(outputs, aim)
        return jnp.where(jnp.isnan(values), -jnp.inf, values if self.higher_is_worse else -values)

    def predict(self, outputs: Any) -> Labels | None:
        """Each row's class, if the goal is about one class a row."""
        return self.logits(outputs).argmax(1).astype(np.int32) if self.classifies else None

    def logits(self, outputs: Any) -> Any:
        """The part of the outputs that holds the classes, with those on the last axis."""
        return outputs

    def count_targets(self, outputs: Array) -> int:
        """How many targets each row has. Without any, its one search counts as one."""
        return 1

    def likeliest_targets(self, outputs: Array, aim: Aim, most: int) -> Int[Array, "rows targets"]:
        """Up to `most` of each row's targets, from the most promising down."""
        return jnp.full((len(outputs), 1), -1, jnp.int32)

    @abc.abstractmethod
    def aim(self, y: Any, rows: int) -> Aim:
        """Read the user's `y`."""

    def shared(self) -> "Rule":
        """The goal without its per-row arrays."""
        return self

    def with_targets(self, targets: Any) -> "Rule":
        """Undo `shared`, for some of the rows."""
        return self

    def check_outputs(self, outputs: Array) -> None:
        """Refuse a model whose outputs have the wrong shape."""

    def valid(self, outputs: Array, aim: Aim) -> Flags:
        """Whether each row's `y` has values that the model's outputs can be compared with."""
        return jnp.ones(len(outputs), bool)

    def check_labels(self, aim: Aim, classes: int) -> None:
        """Refuse, on the host, what `valid` can only flag."""

    @abc.abstractmethod
    def correct(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the model is right."""

    def fails(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the outputs count against the model. Ties go as they do in `correct`."""
        return ~self.correct(outputs, aim)

    def can_judge(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the outputs are an answer at all. If not, they are no success."""
        return usable(outputs)

    def met(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the model fails, by the rule that judges clean rows."""
        return self.has_success & self.can_judge(outputs, aim) & self.fails(outputs, aim)

    def decide(self, outputs: Array, aim: Aim, margin: Margins) -> Decision:
        """Whether the goal is met, and how firmly."""
        met = self.met(outputs, aim)
        clear = met & self.leads(outputs, aim, margin)
        tied = met & ~self.leads(outputs, aim, jnp.zeros_like(margin))
        return Decision(met, clear, tied)

    def choose_loss(self, requested: Loss | None, default: Loss) -> Loss:
        """The loss that an attack climbs: the one that it was given, or else its default."""
        return requested or default

    def trusts(self, loss: Loss) -> bool:
        """Whether the loss is the library's, so that a gradient check need only test the model."""
        return loss in BUILT_IN.values()

    @abc.abstractmethod
    def objective(self, loss: Loss, outputs: Array, aim: Aim) -> Losses:
        """Apply `loss` so that higher is nearer to the goal."""

    @abc.abstractmethod
    def leads(self, outputs: Array, aim: Aim, by: Margins) -> Flags:
        """Whether the outputs are beyond the boundary, on the goal's side, by more than this."""

    @abc.abstractmethod
    def describe(self) -> str:
        """The success rule, in words."""

    def settings(self) -> dict[str, Any]:
        """Its kind and its arguments as plain values, for a report to store."""
        return {"kind": "Goal"}


def row_losses(goal: Rule, loss: Loss, outputs: Array, aim: Aim) -> Losses:
    """The attack's objective for each row, in float32 or wider."""
    return widen(require_per_row(goal.objective(loss, widen(outputs), aim), len(outputs), "loss"))


def require_per_row(values: Array, rows: int, name: str) -> Array:
    """Refuse a result that was reduced over the batch, or broadcast against it."""
    if jnp.shape(values) != (rows,):
        raise InputError(
            f"The {name} must give one value a row, shape ({rows},), but gave {jnp.shape(values)}. "
            "Reduce over every axis but the first, and check that outputs and y have one shape."
        )
    return values


def magnitude(outputs: Array) -> Float[Array, " rows"]:
    """The larger in size of each row's two highest outputs, which the tie margin scales with."""
    flat = widen(outputs).reshape(len(outputs), -1)
    top = jnp.max(flat, axis=1, keepdims=True)
    second = jnp.max(jnp.where(flat < top, flat, -jnp.inf), axis=1, keepdims=True)
    sizes = jnp.abs(jnp.concatenate([top, second], axis=1))
    return jnp.max(jnp.where(jnp.isfinite(sizes), sizes, 0), axis=1)


def usable(outputs: Array) -> Flags:
    """Whether a row is free of NaN, which `argmax` would pick as the winner."""
    return ~jnp.any(jnp.isnan(outputs).reshape(len(outputs), -1), axis=1)
