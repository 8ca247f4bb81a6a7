"""The one rule for which of two points is better for the attacker."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrobust.objectives.rule import Decision

NARROW = 0.5
"""The failure of a success that a search goes on from. It outranks any miss."""
_TIE_PRICE = 1.01
"""A tie may be a chance of rounding, so it must be this much nearer than a clear success."""


class Rank(NamedTuple):
    """A point that fails more often is better. Of two that fail alike, the higher `value` is."""

    failure: Float[Array, "..."]
    value: Float[Array, "..."]

    @classmethod
    def of(cls, met: Array, final: Array, loss: Array) -> "Rank":
        """Successes that end a search tie. The others, and then the misses, go by their loss."""
        return cls(_failure(met, final), jnp.where(final, 0, loss))

    @classmethod
    def by_distance(cls, decision: Decision, loss: Array, distance: Array) -> "Rank":
        """Successes that will replay come first, and of like successes the nearest."""
        priced = jnp.where(decision.tied, _TIE_PRICE * distance, distance)
        failure = _failure(decision.met, decision.clear | decision.tied)
        return cls(failure, jnp.where(decision.met, -priced, loss))

    def beats(self, other: "Rank") -> Bool[Array, "..."]:
        """Whether it is strictly better."""
        tied = self.failure == other.failure
        return jnp.where(tied, self.value > other.value, self.failure > other.failure)


def _failure(met: Array, final: Array) -> Array:
    return jnp.where(final, 1, jnp.where(met, NARROW, 0)).astype(jnp.float32)
