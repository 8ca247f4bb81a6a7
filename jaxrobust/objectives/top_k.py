"""The goal against a classifier that is right if the label is among its k best classes."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxrobust.arrays import count, widen
from jaxrobust.errors import InputError
from jaxrobust.objectives.classification import likeliest_targets, require_class_logits
from jaxrobust.objectives.labels import Widths, check_classes, read_labels
from jaxrobust.objectives.losses import Losses, all_positive
from jaxrobust.objectives.ready import ReadyGoal
from jaxrobust.objectives.rule import Aim, Flags, Margins, usable


class TopK(ReadyGoal):
    """Push the label out of the model's `k` best classes. The lower class wins a tie.

    Args:
        k: How many other classes must beat the label.

    Examples:
        >>> TopK(5).describe()
        'the true label is not among the top 5 classes'
    """

    k: int = eqx.field(static=True)

    def __init__(self, k: int) -> None:
        self.k = int(count(k, "k"))

    @property
    def loss(self) -> Callable[["TopK", Array, Aim], Losses]:
        """How far k wrong classes are from all beating the label."""
        return top_k_margin

    @property
    def steerable(self) -> bool:
        """Yes: target c puts class c among the k rivals, and target c + classes leaves it out."""
        return True

    def count_targets(self, outputs: Array) -> int:
        """Each wrong class may be put in, and each of the k best left out."""
        return outputs.shape[1] - 1 + self.k

    def likeliest_targets(self, outputs: Array, aim: Aim, most: int) -> Int[Array, "rows targets"]:
        """In turn, a class to put in, from the k-th best down, and one to leave out, from it up."""
        ranked = likeliest_targets(outputs, aim.y, most + self.k - 1)
        put_in = jnp.roll(ranked, 1 - self.k, axis=1)
        best = jnp.flip(ranked[:, : self.k], axis=1)
        left_out = jnp.where(best >= 0, best + outputs.shape[1], -1)
        turns = np.r_[np.arange(put_in.shape[1]), np.arange(self.k)]
        return jnp.hstack([put_in, left_out])[:, np.argsort(turns, kind="stable")[:most]]

    def aim(self, y: Any, rows: int) -> Aim:
        """Read one class a row."""
        return Aim(read_labels(y, rows), widths=Widths.of(y=y))

    def check_outputs(self, outputs: Array) -> None:
        """Refuse a model with so few classes that every label is among the top k."""
        require_class_logits(outputs)
        if self.k >= outputs.shape[1]:
            raise InputError(
                f"k must be less than the model's {outputs.shape[1]} classes, or no row could "
                f"flip: got {self.k}."
            )

    def valid(self, outputs: Array, aim: Aim) -> Flags:
        """Whether each row's label is a class that the model has."""
        aim.widths.require(outputs.shape[1])
        return (aim.y >= 0) & (aim.y < outputs.shape[1])

    def check_labels(self, aim: Aim, classes: int) -> None:
        """Refuse labels that are out of range."""
        aim.widths.require(classes)
        check_classes(aim.y, classes)

    def correct(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the label is among the top k. As in `argmax`, the lowest class wins a tie."""
        classes = jnp.arange(outputs.shape[1])
        label = aim.y[:, None]
        own = jnp.take_along_axis(outputs, label, axis=1, mode="clip")
        # Unlike `lax.top_k`, a comparison takes -0.0 and 0.0 for a tie.
        ahead = (outputs > own) | ((outputs == own) & (classes < label))
        return usable(outputs) & self.valid(outputs, aim) & (ahead.sum(1) < self.k)

    def leads(self, outputs: Array, aim: Aim, by: Margins) -> Flags:
        """Whether k other classes lead the label."""
        return top_k_margin(self, outputs, Aim(aim.y)) > by

    def describe(self) -> str:
        """The success rule, in words."""
        return f"the true label is not among the top {self.k} classes"


def top_k_margin(goal: TopK, outputs: Array, aim: Aim) -> Losses:
    """How near k wrong classes are to all beating the label: the best, as any target allows."""
    logits = widen(outputs)
    classes = jnp.arange(outputs.shape[1])
    is_true = classes == aim.y[:, None]
    ranking = jnp.where(is_true, -jnp.inf, jnp.nan_to_num(logits))
    if aim.target is not None:
        target = aim.target[:, None]
        last_resort = jnp.finfo(ranking.dtype).min / 2  # It still comes before a masked class.
        ranking = jnp.where(classes == target, jnp.inf, ranking)
        ranking = jnp.where(classes + len(classes) == target, last_resort, ranking)
    rivals = jnp.take_along_axis(logits, lax.top_k(ranking, goal.k)[1], axis=1)
    return all_positive(rivals - jnp.sum(jnp.where(is_true, logits, 0), axis=1, keepdims=True))
