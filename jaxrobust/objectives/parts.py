"""What goals share whose rows are made of many decisions, such as labels or pixels."""

import abc
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrobust.objectives.losses import Losses, all_positive
from jaxrobust.objectives.ready import ReadyGoal
from jaxrobust.objectives.rule import Aim

FEW_PARTS = 100
"""Among more, one further wrong part is worth less than a point, and is not sought by itself."""
_NEAR = 0.05
"""A margin within this share of its row's mean size is near to flipping."""


class Parts(ReadyGoal):
    """A goal about a row's parts, each of which the model gets right or wrong.

    A smooth count of wrong parts gives up on one that it could only just flip. So where there are
    few, target `part + n * parts` asks for that part and `n` others to be wrong at once.
    """

    @abc.abstractmethod
    def margins(self, outputs: Array, aim: Aim) -> Float[Array, "rows parts"]:
        """How far each part is on the wrong side. Minus infinity for one that does not count."""

    @abc.abstractmethod
    def wrong(self, outputs: Array, aim: Aim) -> Bool[Array, "rows parts"]:
        """Whether each part counts, and is wrong. Unlike a margin, this settles ties."""

    @abc.abstractmethod
    def count_parts(self, outputs: Array) -> int:
        """How many parts each row has."""

    @property
    def steerable(self) -> bool:
        """Yes: each part that is still right is a target."""
        return True

    def count_targets(self, outputs: Array) -> int:
        """The search with no target, and each part if there are few."""
        parts = self.count_parts(outputs)
        return 1 + parts if parts <= FEW_PARTS else 1

    def likeliest_targets(self, outputs: Array, aim: Aim, most: int) -> Int[Array, "rows targets"]:
        """No target, and then one more wrong part than now, from the nearest to flipping down."""
        wrong = self.wrong(outputs, aim)
        margins = jnp.where(wrong, -jnp.inf, self.margins(outputs, aim))
        nearness, parts = lax.top_k(margins, min(most, self.count_targets(outputs)) - 1)
        others = wrong.sum(1, dtype=jnp.int32, keepdims=True)
        targets = jnp.where(nearness > -jnp.inf, parts + others * wrong.shape[1], -1)
        return jnp.pad(targets, [(0, 0), (1, 0)], constant_values=-1)

    def steered(self, losses: Losses, outputs: Array, aim: Aim) -> Losses:
        """How near a target's parts are to being wrong, or `losses` for a row that has none."""
        parts = self.count_parts(outputs)
        if aim.target is None or parts > FEW_PARTS:
            return losses
        margins = self.margins(outputs, aim)
        others, part = jnp.divmod(aim.target[:, None], parts)
        ranking = jnp.where(jnp.arange(parts) == part, jnp.inf, lax.stop_gradient(margins))
        place = jnp.argsort(jnp.argsort(-ranking, axis=1), axis=1)
        wanted = jnp.where(place <= others, margins, jnp.inf)
        return jnp.where(aim.target >= 0, all_positive(wanted), losses)


def soft_flips(margins: Float[Array, "rows parts"], weights: Any = 1.0) -> Losses:
    """A smooth, weighted share of a row's parts that have flipped, as a positive margin says.

    Its gradient goes to the parts that are near to flipping, and fades as the inverse square of
    the margin. So parts that have flipped, or are out of reach, leave the budget to the others,
    and no gradient underflows. Nearness is relative to the row's mean margin, held constant, so
    the scale of the logits does not matter.
    """
    weights = jnp.broadcast_to(weights, margins.shape).astype(margins.dtype)
    counted = (weights > 0) & ~jnp.isinf(margins)
    margins = jnp.where(counted, margins, 0)
    typical = lax.stop_gradient(jnp.abs(margins).sum(1) / jnp.maximum(counted.sum(1), 1))
    scaled = margins / jnp.where(typical > 0, _NEAR * typical, 1)[:, None]
    flips = (1 + scaled / (1 + jnp.abs(scaled))) / 2
    return jnp.sum(weights * flips, axis=1) / jnp.maximum(weights.sum(1), 1)
