"""How much room a threat leaves each row, and an attack that has all the room there is."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxrobust.arrays import is_traced, per_row, widen
from jaxrobust.checks.challenge import plain_pgd
from jaxrobust.core.judge import Judgement, judge
from jaxrobust.core.problem import Problem
from jaxrobust.core.records import Record, effort_between
from jaxrobust.core.rows import Rows, row_keys
from jaxrobust.core.search import attack_rows
from jaxrobust.core.state import Findings, State
from jaxrobust.runtime.loops import Count, count_turns
from jaxrobust.runtime.monitor import announce
from jaxrobust.threats.base import Point, Threat

NO_ROOM = "The threat model allows no perturbation, or none that changes the model's outputs."
_RANDOM_POINTS = 16
_HUGE_FACTOR = 100
_FAR = 1000
FROM_NEARBY: dict[str, Any] = {"step_size": 0.1, "decay": 1, "start_radius": 1 / _HUGE_FACTOR}
"""PGD's settings in a huge budget. Over the whole domain, noise alone flips most rows, and small
steps from near the clean input leave it to the gradient."""


def has_room(threat: Threat, rows: Rows) -> Bool[Array, " rows"]:
    """Whether each row has a feature that is not frozen, and a radius above zero for it."""

    def room(own: Threat, origin: Point) -> Array:
        return own.movable(jnp.broadcast_to(own.radius(origin), origin.shape)).any()

    return threat.map(room, rows.limits, widen(rows.x))


def can_move(threat: Threat, rows: Rows) -> Bool[Array, " rows"]:
    """`has_room`, less the rows whose radius is too small to reach another level or category."""

    def moves(own: Threat, clean: Point) -> Array:
        low, high = own.box(widen(clean))
        inward = jnp.where(high - clean >= clean - low, 1.0, -1.0) * (high > low)
        return jnp.any(furthest(own, inward.astype(low.dtype), clean) != clean)

    return threat.map(moves, rows.limits, rows.x) if threat.is_discrete else has_room(threat, rows)


def ignored(problem: Problem, state: State, key: PRNGKeyArray, rows: Array) -> tuple[State, Array]:
    """Those of some rows whose outputs no point changes: the best, or random ones with no limit.

    A mask may free only features that the model does not read.
    """
    huge = huge_threat(problem)

    def draw(turn: Count, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, left = carry
        points = problem.compute(_random_points, huge, problem.rows, key, turn)
        judged = judge(problem, points, state.tie_margin, left, threat=huge, with_logits=True)
        return state.charged(judged.passes), problem.compute(_unchanged, state, judged, left)

    start = state, problem.compute(_unchanged, state, state.best, rows)
    return count_turns(draw, start, _RANDOM_POINTS, lambda carry: carry[1])[0]


def _random_points(threat: Threat, rows: Rows, key: PRNGKeyArray, turn: Array) -> Array:
    def draw(own: Threat, clean: Point, key: PRNGKeyArray) -> Point:
        return furthest(own, jax.random.normal(key, clean.shape, widen(clean).dtype), clean)

    return threat.map(draw, rows.limits, rows.x, row_keys(key, rows.ids, turn))


def _unchanged(state: State, judged: Judgement, rows: Array) -> Array:
    outputs = state.clean.outputs
    same = jnp.isclose(judged.outputs, outputs, rtol=0, atol=per_row(state.tie_margin, outputs))
    return rows & same.reshape(len(rows), -1).all(1)


def furthest(threat: Threat, direction: Point, clean: Point) -> Point:
    """The point of the threat that lies furthest in a direction."""
    origin = widen(clean)
    far = origin + _FAR * threat.radius(origin) * threat.steepest(direction)
    return threat.realise(threat.project(far, origin), clean)


def huge_budget(threat: Threat, where: Any = True) -> Threat:
    """The whole domain, or without bounds or outside `where`, a large multiple of the radius."""
    xp: Any = jnp if is_traced(threat) else np
    bounded = xp.all(xp.isfinite(threat.upper - threat.lower))
    return threat.with_eps(xp.where(bounded & where, np.inf, _HUGE_FACTOR * threat.eps))


def huge_threat(problem: Problem) -> Threat:
    """The huge budget of a problem, in which what may not move at all still may not."""
    return huge_budget(problem.threat, where=problem.threat.eps > 0)


def attack_without_limit(
    problem: Problem, state: State, key: PRNGKeyArray, rows: Array, full: bool
) -> tuple[State, Findings, Record]:
    """PGD in the `huge_threat`: 50 steps, or in `full` 3 restarts of 200."""
    pgd = plain_pgd(problem, *((200, 3) if full else (50, 1)), **FROM_NEARBY)
    name = "check: huge budget"
    announce(name)
    after, far = attack_rows(problem, state, pgd, key, rows, threat=huge_threat(problem))
    effort = effort_between(problem, state, after)
    return after, far, Record.of(problem, name, pgd, effort, outside_threat=True)
