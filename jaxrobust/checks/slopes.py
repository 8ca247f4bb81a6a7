"""The check that no row's gradient is masked, at the point where its search for a metric ended.

A mean hides a few rows that were hardly searched, and the gradient check looks at only four.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxrobust.arrays import total, widen
from jaxrobust.checks.challenge import NEGLIGIBLE, judged
from jaxrobust.checks.check import Check
from jaxrobust.checks.gradient.subject import Subject
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.core.problem import Problem, Rows, Task, row_keys
from jaxrobust.core.state import State
from jaxrobust.runtime.loops import map_rows, share_out
from jaxrobust.runtime.pacing import rowwise
from jaxrobust.runtime.tiles import Backend
from jaxrobust.threats.base import Point, Threat, fit
from jaxrobust.transforms.fast import plain_layout

_PAIRS = 8
_OF_THE_RADIUS, _OF_THE_RANGE = 1 / 8, 1 / 64
"""How far a probe moves, and the most that it moves any one feature."""
_UNEXPLAINED = 0.25
"""The share of the loss's change that a gradient may fail to predict."""


class Slopes(SanityCheck):
    """Compares each row's gradient with the loss's change over 8 pairs of random steps."""

    def measure(self, problem: Problem, state: State, key: PRNGKeyArray) -> tuple[State, Any]:
        """A goal with no metric gives no evidence: `Boundary` tests each of its survivors."""
        if not state.maximises:
            return state, None
        problem.driver.announce("check: every row's gradient")
        task = problem.task(model=problem.guide, search_model=None, key=key)
        wrong, passes = problem.launch(_slopes, task, rows=(state.points, state.clean.valid))
        return problem.driver.compute(State.charged, state, passes), (wrong, state.clean.valid)

    def verdicts(self, evidence: Any) -> list[Check]:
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


@rowwise(passes=lambda shared: 2 * _PAIRS + 2)
def _slopes(backend: Backend, shared: tuple[Task], batch: tuple[Rows, Array, Array]) -> Any:
    (task,) = shared
    rows, points, chosen = batch
    examine = partial(_is_wrong, task)
    laid_out = plain_layout(examine) if backend.on_cpu else examine
    wrong, scored = map_rows(laid_out, (rows, points), chosen, backend.tile)
    nearby = task.model.nearby_points
    each = np.array([1 + nearby + 2 * _PAIRS, max(nearby, 1)])
    return wrong, share_out(scored * each, chosen)


def _is_wrong(task: Task, tile: tuple[Rows, Array]) -> Bool[Array, " rows"]:
    rows, points = tile
    subject = Subject.of(task.model, task.goal, task.loss, task.key, rows.x, rows.aim, rows.context)
    subject = subject.given(rows.context)
    keys = row_keys(task.key, rows.ids)
    centre, steps = task.threat.map(_probes, rows.limits, widen(points), keys)
    gradient, outputs = subject.gradient(centre.astype(points.dtype), rows.aim)
    # The loss's tangent has no curvature or rounding of its own.
    weights = jax.grad(lambda z: subject.losses(z, rows.aim).sum())(outputs)

    def change(point: Array) -> Array:
        moved = subject.predict_smoothly(point) - outputs
        return jax.vmap(total)(jnp.where(weights == 0, 0, weights * moved))

    def pair(step: Array) -> tuple[Array, Array, Array]:
        ends = jnp.stack([centre + step, centre - step]).astype(points.dtype)
        up, down = lax.map(change, ends)
        chord = widen(ends[0]) - widen(ends[1])
        return jax.vmap(total)(jnp.nan_to_num(widen(gradient)) * chord), up, down

    claimed, up, down = lax.map(pair, steps.swapaxes(0, 1))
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
