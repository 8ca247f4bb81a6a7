"""Inputs that meet a row's goal, with no search: those of other rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrobust.arrays import per_row, where_rows, widen
from jaxrobust.checks.sample import Sample, places
from jaxrobust.core.judge import Judgement, judge
from jaxrobust.core.problem import Problem, Rows
from jaxrobust.core.state import Findings, State
from jaxrobust.objectives.goals import Rule
from jaxrobust.program.compat import Jitted
from jaxrobust.runtime.loops import repeat
from jaxrobust.threats.base import Point, Threat

_MOST, _MOST_BORROWED = 16, 8


class Anchors(NamedTuple):
    """A few rows, and what they are to each of the others.

    Attributes:
        inputs: The few.
        order: For each row, which to take in turn.
        usable: How many of those, from the first, have outputs that meet its goal. Under the row's
            own context they have other outputs, so then this is only a guess.
        reachable: Whether one is known to meet its goal, and lies within a given threat.
    """

    inputs: Float[Array, "anchors *features"]
    order: Int[Array, "rows anchors"]
    usable: Int[Array, " rows"]
    reachable: Bool[Array, " rows"]


def find_anchors(goal: Rule, room: Threat, rows: Rows, state: State, sample: Sample) -> Anchors:
    """Take a row of each predicted class first, and put each row's likeliest classes first.

    The input may say which classes are masked. Unless the search could change that, a row with
    other masked classes is of no use: the way there crosses an edge that no gradient shows.
    """
    clean = state.clean
    masks_move = jnp.any(clean.valid & _masks_differ(clean.outputs, state.best.outputs))
    any_mask = masks_move | (rows.context is not None)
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
        within = room.map(
            lambda own, x: own.contains(widen(anchor[0]), widen(x)), rows.limits, rows.x
        )
        alike = any_mask | ~_masks_differ(outputs, clean.outputs)
        return goal.met(outputs, rows.aim) & alike, within

    inputs = gather(rows.x)
    met, within = (flags.T for flags in jax.lax.map(meets, (inputs, gather(clean.outputs))))
    met &= gather(rows.real)
    keys = jnp.broadcast_arrays(-logits[:, gather(classes)], gather(repeated), ~met)
    order = jnp.lexsort(keys, axis=1).astype(jnp.int32)
    reachable = (met & within).any(1) & (rows.context is None)
    return Anchors(inputs, order, met.sum(1, dtype=jnp.int32), reachable)


def _masks_differ(outputs: Array, others: Array) -> Bool[Array, " rows"]:
    return (jnp.isneginf(outputs) != jnp.isneginf(others)).reshape(len(outputs), -1).any(1)


def borrowed(room: Threat, rows: Rows, others: Array) -> Array:
    """For each row, the point of its own threat that is nearest to another row's input."""

    def nearest(own: Threat, other: Point, clean: Point) -> Point:
        return own.realise(own.project(widen(other), widen(clean)), clean)

    return room.map(nearest, rows.limits, others, rows.x)


def with_borrowed(
    problem: Problem, state: State, room: Threat, anchors: Anchors, far: Findings
) -> tuple[State, Findings]:
    """Where an attack in `room` failed, put a `borrowed` anchor that is shown to meet the goal.

    A row keeps its context and its frozen features, so only the model can tell whether one does.
    """
    rows = problem.rows
    if rows.context is None and not rows.limits and room.mask is None:
        return state, far
    turns = min(_MOST_BORROWED, len(anchors.inputs))

    def again(carry: tuple[State, Findings, Array, Any]) -> tuple[State, Findings, Array, Any]:
        state, far, left, turn = carry
        points = _borrow(room, rows, anchors, turn)
        judged = judge(problem, points, state.tie_margin, left, threat=room)
        return *_take(state, far, left, points, judged), turn + np.int32(1)

    start = state, far, _unreached(far, anchors), np.int32(0)
    return repeat(lambda carry: carry[2].any() & (carry[3] < turns), again, start)[:2]


@Jitted
def _unreached(far: Findings, anchors: Anchors) -> Array:
    return far.tried & ~far.judged.met & ~anchors.reachable


@Jitted
def _borrow(room: Threat, rows: Rows, anchors: Anchors, turn: Any) -> Array:
    return borrowed(room, rows, anchors.inputs[anchors.order[:, turn]])


@Jitted
def _take(
    state: State, far: Findings, left: Array, points: Array, judged: Judgement
) -> tuple[State, Findings, Array]:
    far = where_rows(judged.met, far._replace(points=points, judged=judged), far)
    return state.charged(judged.passes), far, left & ~judged.met
