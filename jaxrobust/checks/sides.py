"""Testing whether a gradient is the boundary's normal, by decisions on either side of a crossing.

It is a sequential test (Wald 1945), as ask and tell. The first pair of probes lies along the
gradient. The others lie nearly at right angles to it, so that a small error in the normal puts many
on the wrong side.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrobust.arrays import total, unit_max, where_rows
from jaxrobust.threats.base import Point

_FEWEST_PAIRS = 5
MOST_PAIRS = 48
_REVERSED = np.log(0.9 / (1 / 3))
_ONE_SIDED = np.log(0.1 / (2 / 3))
"""What a pair adds to the log of a likelihood ratio. Where roughness alone upsets each probe, at
most a third of the upset pairs are reversed. About a flat boundary, nine in ten are or more."""
MISLED = np.log(1000)
"""By Ville's inequality, roughness takes the ratio to 1,000 once in 1,000 rows, at any look."""
_ROUGH = -3


class Sides(NamedTuple):
    """What pairs of probes have shown.

    Attributes:
        uphill: 1 if a step up the gradient meets the goal and a step down does not, and -1 if it
            is the other way round.
        against: The log of the likelihood ratio for a flat boundary with another normal.
        undecided: Whether the test needs another pair.
    """

    uphill: Int[Array, " rows"]
    against: Float[Array, " rows"]
    undecided: Bool[Array, " rows"]

    @classmethod
    def untested(cls, rows: Bool[Array, " rows"]) -> Self:
        """No evidence yet, for a test of the flagged rows."""
        return cls(jnp.zeros(len(rows), jnp.int32), jnp.zeros(len(rows), jnp.float32), rows)

    def tell(self, pair: Array, up: Array, down: Array, loss_rises: Array) -> Self:
        """The evidence, given whether the goal is met at the upper probe and at the lower."""
        # A custom loss may rightly rise where its success rule turns the other way.
        is_reversed = down & ~up & ~loss_rises
        against = self.against + is_reversed * _REVERSED + (up == down) * _ONE_SIDED
        against = against.astype(jnp.float32)
        uphill = jnp.where(pair == 0, (up & ~down).astype(jnp.int32) - is_reversed, self.uphill)
        least = jnp.where(pair + 1 < _FEWEST_PAIRS, _ROUGH, 0)
        undecided = (against > least) & (against < MISLED)
        return where_rows(self.undecided, type(self)(uphill, against, undecided), self)


def direction(key: PRNGKeyArray, slope: Point, tilt: Array, pair: Array) -> Point:
    """That of one row's upper probe, with entries of at most 1. `slope` has length one."""
    signs = jax.random.rademacher(jax.random.fold_in(key, pair), slope.shape, slope.dtype)
    # Steps in a boundary could look flat to probes of one length.
    length = (1 - (pair % 4) / 5).astype(slope.dtype)
    leaning = length * unit_max(signs + (tilt - total(signs * slope)) * slope)
    return jnp.where(pair == 0, jnp.sign(slope), leaning)
