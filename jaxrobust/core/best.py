"""The one rule for which of two points is better for the attacker."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


class Rank(NamedTuple):
    """A point that fails more often is better. Of two that fail alike, the higher `value` is."""

    failure: Float[Array, "..."]
    value: Float[Array, "..."]

    @classmethod
    def of(cls, failure: Array, met: Array, loss: Array, distance: Array, nearest: bool) -> "Rank":
        """Misses go by their loss. Successes tie, unless the nearest is sought."""
        return cls(failure, jnp.where(met, -distance if nearest else 0, loss))

    def beats(self, other: "Rank") -> Bool[Array, "..."]:
        """Whether it is strictly better."""
        tied = self.failure == other.failure
        return jnp.where(tied, self.value > other.value, self.failure > other.failure)
