"""The check that no row's gradient is masked, at the point where its search for a metric ended.

A mean hides a few rows that were hardly searched, and the gradient check looks at only four.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxrobust.arrays import total, widen
from jaxrobust.checks.challenge import NEGLIGIBLE, judged
from jaxrobust.checks.check import Check
from jaxrobust.checks.gradient.subject import Subject
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.core.kernel import Answer
from jaxrobust.core.problem import Problem
from jaxrobust.core.rows import Rows, row_keys
from jaxrobust.core.state import State
from jaxrobust.objectives.objective import Objective
from jaxrobust.runtime.loops import map_each
from jaxrobust.runtime.monitor import announce
from jaxrobust.runtime.placement import Placement
from jaxrobust.runtime.rows import Passes, map_rows
from jaxrobust.threats.base import Point, Threat, fit

_PAIRS = 8
_OF_THE_RADIUS = 1 / 8
_OF_THE_RANGE = 1 / 64
"""How far a probe moves, and the most that it moves any one feature."""
_UNEXPLAINED = 0.25
"""The share of the loss's change that a gradient may fail to predict."""


class _Evidence(NamedTuple):
    wrong: Bool[Array, " rows"]
    tested: Bool[Array, " rows"]


class Slopes(SanityCheck):
    """Compares each row's gradient with the loss's change over 8 pairs of random steps."""

    def measure(
        self, problem: Problem, state: State, key: PRNGKeyArray
    ) -> tuple[State, _Evidence | None]:
        """A goal with no metric gives no evidence: `Boundary` tests each of its survivors."""
        if not state.maximises:
            return state, None
        announce("check: every row's gradient")
        shared = Subject.of(problem, problem.guide, problem.loss, key), problem.threat
        tested = state.clean.valid
        none: Any = np.zeros(len(tested), bool)
        rows = problem.rows, state.points
        wrong, passes = map_rows(problem.placement, _test_tile, shared, rows, tested, none)
        return state.charged(passes), _Evidence(wrong, tested)

    def verdicts(self, evidence: _Evidence | None) -> list[Check]:
        """It fails if the gradient is wrong on more than one row in a hundred."""
        if evidence is None:
            return []
        wrong, rows = (int(flags.sum()) for flags in evidence)
        finding = (
            "Where the search ended, the gradient does not predict how the loss changes on "
            f"{wrong} of {rows} inputs."
        )
        counts = {"rows": rows, "wrong": wrong}
        return [judged("slopes", wrong > NEGLIGIBLE * rows, finding, counts)]


def _test_tile(
    placement: Placement, shared: tuple[Subject, Threat], tile: tuple[Rows, Array], real: Array
) -> tuple[Array, Passes]:
    subject, threat = shared
    rows, points = tile
    centre, ends = placement.compute(_ask, threat, subject.key, rows, points)
    answer = subject.smooth_gradient(placement, subject.query(centre, rows.context, rows.aim))

    def outputs_at(points: Array) -> Array:
        return subject.smooth_forward(placement, subject.query(points, rows.context)).outputs

    moved = map_each(outputs_at, ends)
    wrong = placement.compute(_is_wrong, subject.objective, rows, answer, ends, moved)
    return wrong, subject.smooth_gradient.passes + len(ends) * subject.smooth_forward.passes


def _ask(threat: Threat, key: PRNGKeyArray, rows: Rows, points: Array) -> tuple[Array, list[Array]]:
    """Where to take the gradient, and the upper end of each pair, and then the lower."""
    centre, steps = threat.map(_probes, rows.limits, widen(points), row_keys(key, rows.ids))
    ends = [centre + sign * steps[:, pair] for sign in (1, -1) for pair in range(_PAIRS)]
    return jax.tree.map(lambda leaf: leaf.astype(points.dtype), (centre, ends))


def _is_wrong(
    objective: Objective, rows: Rows, answer: Answer, ends: list[Array], moved: list[Array]
) -> Bool[Array, " rows"]:
    assert answer.gradient is not None
    each_total = jax.vmap(jax.vmap(total))
    changes = objective.linear_changes(answer.outputs, jnp.stack(moved), rows.aim)
    up, down = jnp.split(each_total(changes), 2)
    upper, lower = jnp.split(widen(jnp.stack(ends)), 2)
    claimed = each_total(jnp.nan_to_num(answer.gradient) * (upper - lower))
    measured = up - down
    # Kinks and noise bend the loss as much as they tilt it. A rounded output may do neither, but
    # is then off by no more than its least change.
    bend = _root_mean_square(up + down)
    least = jnp.where(measured != 0, jnp.abs(measured), jnp.inf).min(0)
    allowed = _UNEXPLAINED * _root_mean_square(measured) + 2 * bend + least / 2
    return _root_mean_square(measured - claimed) > allowed


def _probes(threat: Threat, point: Point, key: PRNGKeyArray) -> tuple[Point, Array]:
    """The point, moved clear of the bounds, and random steps from it."""
    lower = fit(threat.lower, point).astype(point.dtype)
    upper = fit(threat.upper, point).astype(point.dtype)
    noise = jax.vmap(lambda key: threat.noise(key, point))(jax.random.split(key, _PAIRS))
    most = _OF_THE_RANGE * (upper - lower)
    steps = jnp.clip(_OF_THE_RADIUS * threat.radius(point) * noise, -most, most)
    reach = jnp.abs(steps).max(0)
    return jnp.clip(point, lower + reach, upper - reach), steps


def _root_mean_square(values: Array) -> Array:
    return jnp.sqrt(jnp.mean(values**2, axis=0))
