"""The goal against a model that says yes or no to each of several labels."""

from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrobust.arrays import is_traced, setting, widen
from jaxrobust.errors import InputError
from jaxrobust.objectives.labels import read_per_row
from jaxrobust.objectives.losses import Losses
from jaxrobust.objectives.parts import Parts, soft_flips
from jaxrobust.objectives.ready import flat, matched
from jaxrobust.objectives.rule import Aim, Flags, Margins, usable


class MultiLabel(Parts):
    """Make any one of a row's labels wrong, or else as many of them as possible.

    The model gives one score a label, and `y` has a 0 or a 1 for each.

    Args:
        threshold: A higher score says that the label is present. 0 suits logits.
        metric: By default a row is correct if every label is, and flips when one is wrong. With
            `"label_accuracy"` no row flips, and the share of right labels is made as low as
            possible.

    Examples:
        >>> MultiLabel().describe()
        'some label is wrong, where a score above 0 means present'
    """

    threshold: float = eqx.field(static=True)
    metric: Literal["label_accuracy"] | None = eqx.field(static=True)

    def __init__(
        self, *, threshold: float = 0.0, metric: Literal["label_accuracy"] | None = None
    ) -> None:
        if metric not in (None, "label_accuracy"):
            raise InputError(f'metric must be None or "label_accuracy": got {metric!r}.')
        setting(threshold, "threshold", low=-np.inf)
        self.threshold, self.metric = float(threshold), metric

    @property
    def loss(self) -> Callable[["MultiLabel", Array, Aim], Losses]:
        """The margin of one label, or a smooth count over all."""
        return label_margin if self.metric is None else flipped_labels

    @property
    def has_success(self) -> bool:
        """Whether there is no metric."""
        return self.metric is None

    @property
    def metric_name(self) -> str:
        """The label accuracy, if it was asked for."""
        return "" if self.metric is None else "label accuracy"

    @property
    def higher_is_worse(self) -> bool:
        """No."""
        return False

    def count_parts(self, outputs: Array) -> int:
        """The labels."""
        return flat(outputs).shape[1]

    def count_targets(self, outputs: Array) -> int:
        """If one wrong label will do, each is a target."""
        return self.count_parts(outputs) if self.has_success else super().count_targets(outputs)

    def likeliest_targets(self, outputs: Array, aim: Aim, most: int) -> Int[Array, "rows targets"]:
        """The labels whose scores are nearest to being wrong."""
        if not self.has_success:
            return super().likeliest_targets(outputs, aim, most)
        margins = jnp.nan_to_num(self.margins(outputs, aim))
        return jax.lax.top_k(margins, min(most, margins.shape[1]))[1]

    def aim(self, y: Any, rows: int) -> Aim:
        """Read zeros and ones."""
        y = read_per_row(y, rows)
        binary = (y == 0) | (y == 1)
        if is_traced(y):
            return Aim(jnp.where(binary, y.astype(np.int8), -1))
        if not binary.all():
            raise InputError(
                f"y must have a 0 or a 1 for each label, but has {y[~binary][0]}. For labels of "
                "-1 and 1, pass y > 0."
            )
        return Aim(y.astype(np.int8))

    def valid(self, outputs: Array, aim: Aim) -> Flags:
        """Whether each row has only zeros and ones."""
        return (matched(aim.y, outputs) >= 0).all(1)

    def margins(self, outputs: Array, aim: Aim) -> Float[Array, "rows labels"]:
        """How far each score is on the wrong side of the threshold."""
        above = flat(widen(outputs)) - self.threshold
        return jnp.where(matched(aim.y, outputs) == 1, -above, above)

    def wrong(self, outputs: Array, aim: Aim) -> Bool[Array, "rows labels"]:
        """Whether each label is wrong."""
        return (flat(widen(outputs)) > self.threshold) != (matched(aim.y, outputs) == 1)

    def measure(self, outputs: Array, aim: Aim) -> Float[Array, " rows"]:
        """The share of right labels."""
        return jnp.where(usable(outputs), jnp.mean(~self.wrong(outputs, aim), axis=1), jnp.nan)

    def correct(self, outputs: Array, aim: Aim) -> Flags:
        """Whether every label is right, if a row can flip."""
        return usable(outputs) & ~(self.has_success & self.wrong(outputs, aim).any(1))

    def leads(self, outputs: Array, aim: Aim, by: Margins) -> Flags:
        """Whether some score is so far on the wrong side of the threshold."""
        return self.margins(outputs, aim).max(1) > by

    def describe(self) -> str:
        """The goal, in words."""
        aim = "some label is wrong" if self.has_success else "as many labels as possible are wrong"
        return f"{aim}, where a score above {self.threshold:g} means present"


def label_margin(goal: MultiLabel, outputs: Array, aim: Aim) -> Losses:
    """The margin of the target, or else of the label that is nearest to being wrong."""
    margins = goal.margins(outputs, aim)
    if aim.target is not None:
        target = aim.target[:, None]
        margins = jnp.where(
            (jnp.arange(margins.shape[1]) == target) | (target < 0), margins, -jnp.inf
        )
    return margins.max(1)


def flipped_labels(goal: MultiLabel, outputs: Array, aim: Aim) -> Losses:
    """A smooth share of the labels that are wrong."""
    return goal.steered(soft_flips(goal.margins(outputs, aim)), outputs, aim)
