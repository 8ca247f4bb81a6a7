"""Inputs that meet a row's goal, with no search: those of other rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrobust.arrays import take_rows, where_rows, widen
from jaxrobust.checks.sample import Sample
from jaxrobust.core.judge import Judgement, judge
from jaxrobust.core.problem import Problem
from jaxrobust.core.rows import Rows
from jaxrobust.core.state import Findings, State
from jaxrobust.objectives.objective import Objective
from jaxrobust.objectives.rule import Rule
from jaxrobust.runtime.loops import Count, count_turns
from jaxrobust.runtime.placement import Placement
from jaxrobust.threats.base import Point, Threat

_MOST = 16
_MOST_BORROWED = 8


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


def find_anchors(problem: Problem, room: Threat, state: State, sample: Sample) -> Anchors:
    """Take a row of each predicted class first, and put each row's likeliest classes first.

    The input may say which classes are masked. Unless the search could change that, a row with
    other masked classes is of no use: the way there crosses an edge that no gradient shows.
    """
    goal = problem.goal
    few = problem.placement.compute_whole(_choose, goal, problem.rows, state, sample)
    within = problem.placement.launch(_within, (room, few.x), problem.rows, hot=True)
    by_row = problem.compute(
        _compare, problem.objective(), few, problem.rows, state.clean.outputs, within
    )
    return Anchors(few.x, *by_row)


class _Few(NamedTuple):
    """The anchors' own rows, and whether the masked classes of any may differ from a row's."""

    x: Array
    outputs: Array
    real: Array
    classes: Array
    repeats_a_class: Array
    any_mask: Array


def _logits(goal: Rule, outputs: Array) -> Array:
    return goal.logits(outputs) if goal.classifies else jnp.zeros((len(outputs), 1))


def _choose(goal: Rule, rows: Rows, state: State, sample: Sample) -> _Few:
    clean = state.clean
    masks_move = jnp.any(clean.valid & _masks_differ(clean.outputs, state.best.outputs))
    logits = _logits(goal, clean.outputs)
    classes = logits.argmax(1)
    repeats = sample.place > jax.ops.segment_min(sample.place, classes, logits.shape[1])[classes]
    chosen = jnp.lexsort((sample.place, repeats, ~clean.valid))[:_MOST]
    own = take_rows((rows.x, clean.outputs, rows.real, classes, repeats), chosen)
    return _Few(*own, masks_move | (rows.context is not None))


def _within(placement: Placement, shared: tuple[Threat, Array], rows: Rows) -> Array:
    """Whether each anchor lies within each row's threat."""
    room, anchors = shared

    def one(anchor: Array) -> Array:
        return room.map(lambda own, x: own.contains(widen(anchor), widen(x)), rows.limits, rows.x)

    return jax.lax.map(one, anchors).T


def _compare(
    objective: Objective, few: _Few, rows: Rows, clean: Array, within: Array
) -> tuple[Array, Array, Array]:
    """The anchors' `order`, `usable` and `reachable`."""

    def meets(outputs: Array) -> Array:
        outputs = jnp.broadcast_to(outputs, clean.shape)
        alike = few.any_mask | ~_masks_differ(outputs, clean)
        return objective.goal.met(outputs, rows.aim) & alike

    met = jax.lax.map(meets, few.outputs).T
    met &= few.real
    likelihood = _logits(objective.goal, clean)[:, few.classes]
    keys = jnp.broadcast_arrays(-likelihood, few.repeats_a_class, ~met)
    order = jnp.lexsort(keys, axis=1).astype(jnp.int32)
    return order, met.sum(1, dtype=jnp.int32), (met & within).any(1) & (rows.context is None)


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

    def borrow(turn: Count, carry: tuple[State, Findings, Array]) -> tuple[State, Findings, Array]:
        state, far, left = carry
        points = problem.compute(_borrow, room, rows, anchors, turn)
        judged = judge(problem, points, state.tie_margin, left, threat=room)
        return state.charged(judged.passes), *problem.compute(_take, far, left, points, judged)

    start = state, far, problem.compute(_unreached, far, anchors)
    turns = min(_MOST_BORROWED, len(anchors.inputs))
    (state, far, _), _ = count_turns(borrow, start, turns, lambda carry: carry[2])
    return state, far


def _unreached(far: Findings, anchors: Anchors) -> Array:
    return far.tried & ~far.judged.met & ~anchors.reachable


def _borrow(room: Threat, rows: Rows, anchors: Anchors, turn: Array) -> Array:
    return borrowed(room, rows, anchors.inputs[anchors.order[:, turn]])


def _take(far: Findings, left: Array, points: Array, judged: Judgement) -> tuple[Findings, Array]:
    return where_rows(
        judged.met, far._replace(points=points, judged=judged), far
    ), left & ~judged.met
