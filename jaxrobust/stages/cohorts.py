"""Rows share their effort only within fixed cohorts of ids, so that batching changes nothing."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

COHORT = 1024
"""Rows whose ids have the same quotient by this are one cohort."""


class Cohorts(NamedTuple):
    """Reduces per-row arrays over each cohort, and gives every row its own cohort's result.

    Attributes:
        first: For each row, how many rows belong to cohorts of lower ids.
    """

    first: Int[Array, " rows"]

    @classmethod
    def of(cls, ids: Array) -> Self:
        """The cohorts of the rows with these ids."""
        return cls(jnp.searchsorted(jnp.sort(ids // COHORT), ids // COHORT))

    def sum(self, values: Array) -> Array:
        """The total. Flags count as one each."""
        return jax.ops.segment_sum(values * 1, self.first, len(self.first))[self.first]

    def max(self, values: Array) -> Array:
        """The largest."""
        return jax.ops.segment_max(values, self.first, len(self.first))[self.first]
