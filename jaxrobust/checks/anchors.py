"""Inputs that are known to meet a row's goal, with no search: other rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrobust.arrays import per_row, widen
from jaxrobust.checks.sample import Sample, places
from jaxrobust.core.judge import Judgement
from jaxrobust.core.problem import Rows
from jaxrobust.objectives.goals import Rule
from jaxrobust.threats import Threat

_MOST = 16


class Anchors(NamedTuple):
    """A few rows, and what they are to each of the others.

    Attributes:
        inputs: The few.
        order: For each row, which to take in turn.
        usable: How many of those, from the first, meet its goal.
        reachable: Whether one that does lies within a given threat.
    """

    inputs: Float[Array, "anchors *features"]
    order: Int[Array, "rows anchors"]
    usable: Int[Array, " rows"]
    reachable: Bool[Array, " rows"]


def find_anchors(goal: Rule, room: Threat, rows: Rows, clean: Judgement, sample: Sample) -> Anchors:
    """Take a row of each predicted class first, and put each row's likeliest classes first."""
    n, most = len(rows.x), min(_MOST, len(rows.x))
    logits = goal.logits(clean.outputs) if goal.classifies else jnp.zeros((n, 1))
    classes = logits.argmax(1)
    repeated = sample.place > jax.ops.segment_min(sample.place, classes, logits.shape[1])[classes]
    chosen = places(~clean.valid, repeated, sample.place) == jnp.arange(most)[:, None]

    def gather(values: Array) -> Array:  # As a sum, it moves no other row between devices.
        picked = jax.lax.map(lambda row: jnp.where(per_row(row, values), values, 0).sum(0), chosen)
        return picked.astype(values.dtype)

    def meets(anchor: tuple[Array, Array]) -> tuple[Array, Array]:
        outputs = jnp.broadcast_to(anchor[1], clean.outputs.shape)
        within = jax.vmap(room.contains, (None, 0))(widen(anchor[0]), widen(rows.x))
        return goal.met(outputs, rows.aim, jnp.zeros(n, jnp.float32)), within

    inputs = gather(rows.x)
    met, within = (flags.T for flags in jax.lax.map(meets, (inputs, gather(clean.outputs))))
    met &= gather(rows.real)
    keys = jnp.broadcast_arrays(-logits[:, gather(classes)], gather(repeated), ~met)
    order = jnp.lexsort(keys, axis=1).astype(jnp.int32)
    return Anchors(inputs, order, met.sum(1, dtype=jnp.int32), (met & within).any(1))
