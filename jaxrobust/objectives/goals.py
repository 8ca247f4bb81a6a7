"""Goals: each pairs a loss with the rule for success, so that the two cannot disagree."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from jaxrobust.arrays import AnyArray, as_array, is_traced, widen
from jaxrobust.errors import InputError
from jaxrobust.objectives.labels import check_classes, read_labels
from jaxrobust.objectives.losses import BUILT_IN, Labels, Loss, Losses, loss_name, margin

Flags = Bool[Array, " rows"]

TIE_MARGIN = 2.0**-17
"""The margin by which a class must win, relative to the size of the row's top two clean logits.

It is 64 float32 roundings, so a success stays one when it is scored again in another batch.
"""


class Aim(NamedTuple):
    """What each row is attacked against: its truth, and perhaps a class to steer towards."""

    y: PyTree
    target: Labels | None = None

    @property
    def at_target(self) -> Any:
        """Whether each row's label is its target, so that a right answer would meet the goal."""
        return np.False_ if self.target is None else self.target == self.y


class Rule(eqx.Module):
    """A goal, less anything that differs by row. That travels with the rows, as an `Aim`."""

    classifies: ClassVar[bool] = True

    @property
    def steerable(self) -> bool:
        """Whether any wrong class will do, so that an attack may choose its own targets."""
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
        """The part of the outputs that holds the classes."""
        return outputs

    def aim(self, y: Any, rows: int) -> Aim:
        """Read the user's `y`."""
        return Aim(read_labels(y, rows))

    def shared(self) -> "Rule":
        """The goal without its per-row arrays."""
        return self

    def with_targets(self, targets: Any) -> "Rule":
        """Undo `shared`, for some of the rows."""
        return self

    def check_outputs(self, outputs: Array) -> None:
        """Refuse a model whose outputs have the wrong shape."""
        if outputs.size == len(outputs):
            raise InputError(
                f"The model gives one score a row, with shape {outputs.shape}. Declare it with "
                'output="binary_logit" or output="probabilities". For regression, pass '
                "goal=jrb.Goal(loss, success)."
            )
        if outputs.ndim != 2:
            raise InputError(
                f"The model gives shape {outputs.shape}, not (rows, classes). Drop the extra axes, "
                "or for segmentation pass goal=jrb.Goal(loss, success)."
            )

    def valid(self, outputs: Array, aim: Aim) -> Flags:
        """Whether each row's labels name classes that the model has."""
        return (aim.y >= 0) & (aim.y < outputs.shape[1])

    def check_labels(self, aim: Aim, classes: int) -> None:
        """Refuse, on the host, what `valid` can only flag."""
        check_classes(aim.y, classes)

    def correct(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the model is right. As in `argmax`, the lowest class wins a tie."""
        return _usable(outputs) & (jnp.argmax(outputs, axis=1) == aim.y)

    def fails(self, outputs: Array, aim: Aim) -> Flags:
        """Whether a stochastic model's draw counts against it. Ties go as they do in `correct`."""
        return ~self.correct(outputs, aim)

    def choose_loss(self, requested: Loss | None, default: Loss) -> Loss:
        """The loss that an attack climbs: the one that it was given, or else its default."""
        return requested or default

    @abc.abstractmethod
    def objective(self, loss: Loss, outputs: Array, aim: Aim) -> Losses:
        """Apply `loss` so that higher is nearer to the goal."""

    @abc.abstractmethod
    def met(self, outputs: Array, aim: Aim, tie_margin: Float[Array, " rows"]) -> Flags:
        """Whether the goal is met, where a class must win by more than `tie_margin`."""

    @abc.abstractmethod
    def describe(self) -> str:
        """The success rule, in words."""


class Misclassify(Rule):
    """The default goal: any class other than the label wins. A tie is not a success."""

    @property
    def steerable(self) -> bool:
        """Yes."""
        return True

    def objective(self, loss: Loss, outputs: Array, aim: Aim) -> Losses:
        """The loss of the label, steered to a target if the attack chose one."""
        if aim.target is None:
            return loss(outputs, aim.y)
        if loss in BUILT_IN.values():
            return loss(outputs, aim.y, aim.target)
        steered = -loss(outputs, jnp.maximum(aim.target, 0))
        return jnp.where(aim.target >= 0, steered, loss(outputs, aim.y))

    def met(self, outputs: Array, aim: Aim, tie_margin: Float[Array, " rows"]) -> Flags:
        """Whether some other class leads the label."""
        return _usable(outputs) & (margin(outputs, aim.y) > tie_margin)

    def describe(self) -> str:
        """The success rule, in words."""
        return "the prediction differs from the true label"


class Targeted(Rule):
    """The goal that a chosen class beats every other.

    Args:
        targets: One class for all rows, or one for each. A correct row whose label is its target
            is not attacked, and is counted apart, as `Status.ALREADY_TARGET`.
    """

    targets: AnyArray | None

    def __init__(self, targets: ArrayLike) -> None:
        self.targets = as_array(targets, "targets")

    def aim(self, y: Any, rows: int) -> Aim:
        """Pair each label with its target."""
        labels, targets = read_labels(y, rows), self.targets
        assert targets is not None
        if targets.ndim == 0:
            targets = targets.reshape(1).repeat(rows)
        targets = read_labels(targets, rows, "targets")
        if not is_traced((labels, targets)) and (labels == targets).all() and np.ptp(labels):
            raise InputError(
                "The target equals the label in every row, so there is nothing to attack. Give "
                "the classes to steer towards, such as (y + 1) % classes, or leave goal out."
            )
        return Aim(labels, targets)

    def shared(self) -> Rule:
        """The goal without its targets."""
        return eqx.tree_at(lambda goal: goal.targets, self, None)

    def with_targets(self, targets: Any) -> Rule:
        """The goal for these targets."""
        return Targeted(targets)

    def valid(self, outputs: Array, aim: Aim) -> Flags:
        """Whether each row's label and target are classes of the model."""
        return super().valid(outputs, aim) & super().valid(outputs, Aim(aim.target))

    def fails(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the prediction is the target."""
        return self.correct(outputs, Aim(aim.target))

    def check_labels(self, aim: Aim, classes: int) -> None:
        """Refuse labels and targets that are out of range."""
        check_classes(aim.y, classes)
        check_classes(aim.target, classes, "targets")

    def objective(self, loss: Loss, outputs: Array, aim: Aim) -> Losses:
        """Minus the loss of the target."""
        return -loss(outputs, aim.target)

    def met(self, outputs: Array, aim: Aim, tie_margin: Float[Array, " rows"]) -> Flags:
        """Whether the target leads every other class."""
        assert aim.target is not None
        return _usable(outputs) & (-margin(outputs, aim.target) > tie_margin)

    def describe(self) -> str:
        """The success rule, in words."""
        return "the prediction equals the target"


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

    Example:
        >>> error = lambda outputs, y: jnp.abs(outputs - y)
        >>> goal = Goal(loss=error, success=lambda outputs, y: error(outputs, y) > 0.5)
        >>> goal = Goal(error, metric=error, metric_name="absolute error")
    """

    loss: Loss = eqx.field(static=True)
    success: Callable[[Array, Any], Flags] | None = eqx.field(static=True)
    metric: Loss | None = eqx.field(static=True)
    _name: str = eqx.field(static=True)
    _higher_is_worse: bool = eqx.field(static=True)

    classifies: ClassVar[bool] = False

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
        return jnp.where(_usable(outputs), values.astype(widen(outputs).dtype), jnp.nan)

    def aim(self, y: Any, rows: int) -> Aim:
        """Take `y` as it is, provided that it has a row axis."""
        y = jax.tree.map(lambda leaf: as_array(leaf, "y"), y, is_leaf=lambda n: isinstance(n, list))
        for leaf in jax.tree.leaves(y):
            if leaf.shape[:1] != (rows,):
                raise InputError(f"y must have {rows} rows, as x has: got shape {leaf.shape}.")
        return Aim(y)

    def check_outputs(self, outputs: Array) -> None:
        """Accept any shape."""

    def valid(self, outputs: Array, aim: Aim) -> Flags:
        """Accept any `y`."""
        return jnp.ones(len(outputs), bool)

    def check_labels(self, aim: Aim, classes: int) -> None:
        """Accept any `y`."""

    def correct(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the outputs are usable and the goal is not met."""
        return _usable(outputs) & ~self._succeeds(outputs, aim)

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

    def met(self, outputs: Array, aim: Aim, tie_margin: Float[Array, " rows"]) -> Flags:
        """Whether the user's rule holds."""
        return _usable(outputs) & self._succeeds(outputs, aim)

    def describe(self) -> str:
        """The success rule, by name."""
        if self.success is None:
            return f"the user's rule is to worsen {self.metric_name}"
        return f"the user's rule {loss_name(self.success)} holds"

    def _succeeds(self, outputs: Array, aim: Aim) -> Flags:
        if self.success is None:
            return jnp.zeros(len(outputs), bool)
        flags = require_per_row(self.success(outputs, aim.y), len(outputs), "success rule")
        if flags.dtype != bool:
            raise InputError(f"The success rule must give booleans: got {flags.dtype}.")
        return flags


def read_goal(goal: Any) -> Rule:
    """Accept a goal, or `None` for misclassification."""
    if goal is None:
        return Misclassify()
    if not isinstance(goal, Rule):
        raise InputError(f"goal must be None, jrb.Targeted(...) or jrb.Goal(...): got {goal!r}.")
    return goal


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


def likeliest_targets(logits: Array, y: Labels, most: int) -> Array:
    """Each row's wrong classes, from the highest logit down."""
    classes = logits.shape[1]
    # The label goes last even among logits of minus infinity.
    others = jnp.where(jnp.arange(classes) == y[:, None], -jnp.inf, jnp.nan_to_num(logits))
    return jax.lax.top_k(others, min(most, classes - 1))[1]


def magnitude(outputs: Array) -> Float[Array, " rows"]:
    """The larger in size of each row's two highest outputs, which the tie margin scales with."""
    flat = widen(outputs).reshape(len(outputs), -1)
    top = jnp.max(flat, axis=1, keepdims=True)
    second = jnp.max(jnp.where(flat < top, flat, -jnp.inf), axis=1, keepdims=True)
    sizes = jnp.abs(jnp.concatenate([top, second], axis=1))
    return jnp.max(jnp.where(jnp.isfinite(sizes), sizes, 0), axis=1)


def _usable(outputs: Array) -> Flags:
    """Whether a row is free of NaN and +inf. `argmax` would pick a NaN as the winner."""
    return jnp.all((outputs < jnp.inf).reshape(len(outputs), -1), axis=1)
