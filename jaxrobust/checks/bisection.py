"""Finding where a path meets the decision boundary, by decisions alone, as ask and tell.

This is the ITP method (Oliveira and Takahashi 2020). Losses suggest where to ask, and only
decisions narrow the interval, so misleading losses can cost no more than the spare steps.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrobust.arrays import where_rows

_HALVINGS = 18
_SPARE_STEPS = 3
MOST_STEPS = _HALVINGS + _SPARE_STEPS
"""A crossing is found as closely as by those halvings, in no more steps than this."""
_FINE = 2.0**-_HALVINGS


class Interval(NamedTuple):
    """The part of each row's path that holds the boundary.

    Attributes:
        low: A share of the path that does not meet the goal.
        high: One that does.
        below: The loss at `low`, or NaN if that has not been asked.
        above: The same at `high`.
        is_wide: Whether it is still to be narrowed.
    """

    low: Float[Array, " rows"]
    high: Float[Array, " rows"]
    below: Float[Array, " rows"]
    above: Float[Array, " rows"]
    is_wide: Bool[Array, " rows"]

    @classmethod
    def whole(cls, rows: Bool[Array, " rows"]) -> Self:
        """The whole path, which is to be narrowed for the flagged rows."""
        zero = jnp.zeros(len(rows), jnp.float32)
        return cls(zero, zero + 1, zero + jnp.nan, zero + jnp.nan, rows)

    @property
    def has_both_sides(self) -> Bool[Array, " rows"]:
        """Whether the path was seen to cross the boundary."""
        return (self.low > 0) & (self.high < 1)

    def ask(self, step: Array | int) -> Float[Array, " rows"]:
        """The share of each path to score next."""
        width = self.high - self.low
        middle = (self.low + self.high) / 2
        lean = jnp.nan_to_num(width * (self.below / (self.below - self.above) - 0.5))
        lean = jnp.where((self.below <= 0) & (self.above >= 0), lean, 0)
        # Asking just beyond the estimate brings in the interval's far end too.
        shift = jnp.abs(lean) - jnp.maximum(width**2, 0.4 * _FINE)
        most = jnp.exp2(jnp.asarray(_SPARE_STEPS - 1 - step, jnp.float32)) - width / 2
        return middle + jnp.sign(lean) * jnp.maximum(jnp.minimum(shift, most), 0)

    def tell(self, share: Array, loss: Array, met: Array) -> Self:
        """The interval, given the loss at `share`, and whether the goal is met there."""
        beyond = self._replace(high=share, above=loss)
        short = self._replace(low=share, below=loss)
        narrowed = where_rows(self.is_wide, where_rows(met, beyond, short), self)
        return narrowed._replace(is_wide=self.is_wide & (narrowed.high - narrowed.low > _FINE))
