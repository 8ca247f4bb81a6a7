"""The one rule for which of two points is better for the attacker."""

from types import ModuleType
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxrobust.arrays import AnyArray
from jaxrobust.objectives.rule import Decision

NARROW = 0.5
"""The level of a success that a search goes on from. It outranks any miss."""
_TIE_PRICE = 1.01
"""A tie may be a chance of rounding, so it must be this much nearer than a clear success."""


class Rank(NamedTuple):
    """Points compare by `level`, and within a level by `value`. Higher is better.

    Attributes:
        level: 0 for a miss, 1 for a success that settles its row, and `NARROW` for any other.
        value: Tells points of one level apart.
    """

    level: Float[AnyArray, "..."]
    value: Float[AnyArray, "..."]

    @classmethod
    def of(
        cls,
        decision: Decision,
        loss: AnyArray,
        *,
        harm: AnyArray | None = None,
        distance: AnyArray | None = None,
        failure: AnyArray | None = None,
    ) -> Self:
        """Rank points, in JAX or in NumPy. Of the options, the first that is given decides.

        With none, clear successes tie. Other successes, and then the misses, go by their loss.

        Args:
            decision: Whether each meets the goal.
            loss: Its loss.
            harm: Its metric, for a search that maximises that. No success then settles a row.
            distance: Its distance, for a search for the nearest success.
            failure: How often it meets the goal, for a stochastic model.
        """
        xp: ModuleType = np if isinstance(loss, np.ndarray) else jnp

        def level(settles: AnyArray | bool) -> AnyArray:
            return xp.where(settles, 1, xp.where(decision.met, NARROW, 0)).astype(np.float32)

        if harm is not None:
            return cls(level(False), harm)
        if distance is not None:
            priced = xp.where(decision.tied, _TIE_PRICE * distance, distance)
            return cls(level(decision.clear | decision.tied), xp.where(decision.met, -priced, loss))
        if failure is not None:
            return cls(failure, loss)
        return cls(level(decision.clear), xp.where(decision.clear, 0, loss))

    def beats(self, other: "Rank") -> Bool[Any, "..."]:
        """Whether it is strictly better."""
        within_level = (self.level == other.level) & (self.value > other.value)
        return (self.level > other.level) | within_level
