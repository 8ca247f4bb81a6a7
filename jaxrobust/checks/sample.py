"""A seeded order of the rows, for whatever needs only a few."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxrobust.core.judge import Judgement
from jaxrobust.core.problem import Problem, Purpose, row_keys
from jaxrobust.core.state import State
from jaxrobust.program.compat import Jitted

FIRST_SAMPLE = 64


class Sample(NamedTuple):
    """Each row's place in a seeded order, and how many rows at its head are correct."""

    place: Int[Array, " rows"]
    size: Int[Array, ""]

    def among(self, eligible: Bool[Array, " rows"], rows: int) -> Bool[Array, " rows"]:
        """Flags for the first so many of some rows."""
        return eligible & (places(~eligible, self.place) < rows)


def draw_sample(problem: Problem, state: State) -> Sample:
    """The correct rows come first, in an order that follows only the key and their ids."""
    return _shuffle(problem.key_for(Purpose.SAMPLE), problem.rows.ids, state.clean)


@Jitted
def _shuffle(key: PRNGKeyArray, ids: Array, clean: Judgement) -> Sample:
    draws = jax.random.key_data(row_keys(key, ids))[:, 0]
    place = places(~clean.valid, ~clean.correct, draws)
    return Sample(place, jnp.sum(clean.correct, dtype=jnp.int32))


def places(*keys: Array) -> Int[Array, " rows"]:
    """Where each row comes, when they are sorted by these keys in turn."""
    order = jnp.lexsort(keys[::-1])
    return jnp.zeros(len(order), jnp.int32).at[order].set(jnp.arange(len(order), dtype=jnp.int32))
