"""A seeded order of the rows, for whatever needs only a few."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxrobust.core.judge import Judgement
from jaxrobust.core.problem import Problem, Purpose
from jaxrobust.core.rows import row_keys
from jaxrobust.core.state import State

FIRST_SAMPLE = 64


class Sample(NamedTuple):
    """Each row's place in a seeded order."""

    place: Int[Array, " rows"]

    def among(self, eligible: Bool[Array, " rows"], rows: int) -> Bool[Array, " rows"]:
        """Flags for the first so many of some rows."""
        return eligible & (places(~eligible, self.place) < rows)


def draw_sample(problem: Problem, state: State) -> Sample:
    """The correct rows come first, in an order that follows only the key and their ids."""
    return problem.compute(_shuffle, problem.key_for(Purpose.SAMPLE), problem.rows.ids, state.clean)


def _shuffle(key: PRNGKeyArray, ids: Array, clean: Judgement) -> Sample:
    draws = jax.random.key_data(row_keys(key, ids))[:, 0]
    return Sample(places(~clean.valid, ~clean.correct, draws))


def places(*keys: Array) -> Int[Array, " rows"]:
    """Where each row comes, when they are sorted by these keys in turn."""
    order = jnp.lexsort(keys[::-1])
    return jnp.zeros(len(order), jnp.int32).at[order].set(jnp.arange(len(order), dtype=jnp.int32))
