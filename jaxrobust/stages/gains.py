"""What another run of an attack is worth, judged by how much earlier runs gained.

A (row, target) pair's *gap* is how far its best score lies from a flip. A run's *gain* is how far
it raises that score. Both are shares of the row's whole way, from its clean input to a flip.

The nth run of a setting on a pair has an *exposure* of 1 / n**2: it is the best so far once in n,
and only if there is a better basin, which each failure makes less likely. A setting's gains, over
their exposure, give the rate and the size of its gains on this model. Runs that flip nothing are
evidence too, so a few hundred show where flips are too rare to be counted.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrobust.core.judge import height
from jaxrobust.core.rows import Rows
from jaxrobust.core.state import State
from jaxrobust.objectives.rule import Rule

LEAST_GAIN = 0.01
"""The least size that a setting's gains are taken to have, until its own runs say otherwise."""
_PRIOR_SIZE = 0.25
_PRIOR_RATE = 0.125
_OFFSET = 0.618
"""It gives a first run an exposure of 1."""
_TINY = 1e-20


class Gains(NamedTuple):
    """Sums over runs, which may be weighted.

    Attributes:
        exposure: Of their exposures.
        total: Of their gains.
        squares: Of the squares of those.
    """

    exposure: Float[Array, "..."]
    total: Float[Array, "..."]
    squares: Float[Array, "..."]

    @property
    def mean(self) -> Array:
        """What a run of exposure 1 gains."""
        return self.total / (self.exposure + _TINY)

    @property
    def size(self) -> Array:
        """The mean of the gains that are not zero, if those are exponential."""
        return self.squares / (2 * self.total + _TINY) + _TINY

    def as_prior(self) -> Self:
        """One run that stands for a setting which has had none: it gains less, and less often."""
        size = jnp.maximum(_PRIOR_SIZE * self.size, LEAST_GAIN)
        mean = _PRIOR_RATE * size
        return type(self)(jnp.ones_like(mean), mean, 2 * mean * size)

    def gain_beyond(self, gap: Array, tail: Array) -> Array:
        """What a run of exposure 1 gains beyond a gap. That falls as the power `tail` (Lomax)."""
        return self.mean * (1 + gap / (tail * self.size)) ** -tail

    def chance_beyond(self, gap: Array, tail: Array) -> Array:
        """The chance that such a run closes the gap."""
        return self.gain_beyond(gap, tail) / self.size


def exposure(before: Array, runs: Array) -> Array:
    """That of so many runs after so many others. It is close to the sum of their 1 / n**2."""
    return 1 / (before + _OFFSET) - 1 / (before + runs + _OFFSET)


def gaps_of(goal: Rule, rows: Rows, state: State) -> tuple[Array, Array]:
    """Each pair's gap, and as a column, each row's whole way in the units of its scores.

    Only a classifier's scores have a known value at a flip. Under another goal, the way ends at the
    row's best score so far. A pair with no score yet has no gap.
    """
    scores = state.race.scores
    if goal.classifies and scores.shape[1] == 1:  # The score of an untargeted run is no margin.
        scores = height(goal, state.best, rows.aim)[:, None]
    clean = state.clean_harm if state.maximises else height(goal, state.clean, rows.aim)
    end = 0 if goal.classifies else jnp.nanmax(scores, axis=1, keepdims=True)
    way = jnp.abs(end - clean[:, None]).astype(jnp.float32) + _TINY
    return jnp.where(scores == -jnp.inf, 0, jnp.maximum(end - scores, 0) / way), way
