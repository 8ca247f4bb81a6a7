"""Finding the decision boundary on a tile of rows, and what the gradient says there.

Scores can be made to mislead a search, and its score-based checks with it. Decisions cannot. So a
path from a row to an input that meets the goal is bisected. Wherever scores are a distorted margin,
the gradient at the crossing is still the boundary's normal, and gives an attack. Wherever it is not
the normal, decisions on either side of the crossing show that.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxrobust.arrays import per_row, total, unit_l2, unit_max, where_rows, widen
from jaxrobust.checks.bisection import MOST_STEPS, Interval
from jaxrobust.checks.room import furthest
from jaxrobust.checks.sides import MOST_PAIRS, Sides, direction
from jaxrobust.core.kernel import Answer, Kernel, Query
from jaxrobust.core.rows import Rows, row_keys
from jaxrobust.objectives.objective import Objective
from jaxrobust.runtime.loops import Count, count_turns, map_each
from jaxrobust.runtime.placement import Placement
from jaxrobust.runtime.rows import Passes
from jaxrobust.threats.base import Point, Threat, fit

_TILT = 0.1
"""How far a probe leans up the gradient, against a random one. It resolves about 5 degrees."""
_TILT_FOR_NOISE = 4
_NOISY_GRADIENTS = 4
"""An average over a few nearby points is noisy. So many, from just behind, show how much."""
_BEHIND = 2.0**-10


class Path(NamedTuple):
    """A line to bisect for each row.

    Attributes:
        start: A point of the threat that does not meet the goal.
        end: Any input that does.
        normals: The sum of the normals that this row's earlier crossings gave.
        size: The length of a probe.
    """

    start: Float[Array, "rows *features"]
    end: Float[Array, "rows *features"]
    normals: Float[Array, "rows *features"]
    size: Float[Array, " rows"]


class Crossing(NamedTuple):
    """What was seen where a path meets the boundary.

    Attributes:
        found: Whether it does.
        loss: The loss just short of it.
        distance: How far the boundary would be if it were flat, as a multiple of the threat's room.
        sides: What the probes showed.
    """

    found: Bool[Array, " rows"]
    loss: Float[Array, " rows"]
    distance: Float[Array, " rows"]
    sides: Sides


class Terms(eqx.Module):
    """What a crossing goes by, beside the kernels.

    Attributes:
        objective: The goal, and a loss that is zero on the boundary if there is one.
        threat: What an attack from the boundary must keep within.
        key: Decides the probes, and a stochastic model's one draw.
        probing: Whether to test the gradient at each crossing.
        guide_gives_loss: Whether the loss at a crossing is the guide's, and not the model's.
    """

    objective: Objective
    threat: Threat
    key: PRNGKeyArray
    probing: Bool[ArrayLike, ""]
    guide_gives_loss: bool = eqx.field(static=True)


class _Line(NamedTuple):
    """A path, drawn in from the bounds by how far a probe moves each feature."""

    start: Array
    end: Array
    reach: Array
    keys: PRNGKeyArray

    def at(self, share: Array) -> Array:
        return self.start + per_row(share, self.start).astype(self.start.dtype) * (
            self.end - self.start
        )


class _Normal(NamedTuple):
    """A crossing, the gradient's direction there in units of reach, and how far probes lean."""

    point: Array
    slope: Array
    tilt: Array


def cross(
    placement: Placement,
    model: Kernel,
    guide: Kernel,
    terms: Terms,
    rows: Rows,
    path: Path,
    chosen: Bool[Array, " rows"],
) -> tuple[Crossing, Path, Passes]:
    """Bisect the chosen rows' paths, and probe each crossing if the terms say so.

    Returns:
        The crossings, the paths as they go on from the point of the threat that is furthest along
        the normals, and the passes for each row.
    """
    line, interval = placement.compute(_begin, terms, rows, path, chosen)

    def ask(kernel: Kernel, points: Array) -> Answer:
        # With the same key in every call, a stochastic model is a deterministic one.
        return kernel(placement, Query(points, rows.context, line.keys, rows.aim))

    def narrow(step: Count, interval: Interval) -> Interval:
        share, points = placement.launch(_halfway, step, (line, interval, rows.x), hot=True)
        outputs = ask(model, points).outputs
        return placement.compute(_narrowed, terms.objective, rows, interval, share, outputs)

    interval, steps = count_turns(narrow, interval, MOST_STEPS, lambda known: known.is_wide)
    gradients = _NOISY_GRADIENTS if guide.model.nearby_points else 1
    behind = [np.float32(number * _BEHIND) for number in range(gradients)]

    def gradient(behind: Array) -> Answer:
        return ask(guide, placement.compute(_short_of, line, interval, behind, rows.x))

    told = rows, path, line, interval, map_each(gradient, behind)
    crossing, path, normal = placement.launch(_examine, terms, told)

    def probe(pair: Count, sides: Sides) -> Sides:
        ends = placement.launch(_probes, pair, (line, normal, rows.x), hot=True)
        outputs = map_each(lambda points: ask(model, points).outputs, ends)
        return placement.compute(_probed, terms.objective, rows, sides, pair, *outputs)

    sides, pairs = count_turns(probe, crossing.sides, MOST_PAIRS, lambda sides: sides.undecided)
    passes = (steps + 2 * pairs) * model.passes + gradients * guide.passes
    return crossing._replace(sides=sides), path, passes


def _begin(terms: Terms, rows: Rows, path: Path, chosen: Array) -> tuple[_Line, Interval]:
    threat = terms.threat
    x = widen(rows.x)
    reach = threat.map(_reach, rows.limits, x, path.size)
    # A path may lead to another row, so it keeps to the widest bounds, and not to the row's own.
    lower = fit(threat.lower, x[0]).astype(x.dtype) + reach
    upper = fit(threat.upper, x[0]).astype(x.dtype) - reach
    start, end = (jnp.clip(widen(point), lower, upper) for point in (path.start, path.end))
    return _Line(start, end, reach, row_keys(terms.key, rows.ids)), Interval.whole(chosen)


def _reach(threat: Threat, origin: Point, size: Array) -> Point:
    shape = unit_l2(jnp.broadcast_to(threat.radius(origin), origin.shape))
    reach = size * threat.movable(shape)
    return jnp.minimum(reach, fit(threat.upper - threat.lower, origin) / 8).astype(origin.dtype)


def _halfway(
    placement: Placement, step: Array, batch: tuple[_Line, Interval, Array]
) -> tuple[Array, Array]:
    line, interval, x = batch
    share = interval.ask(step)
    return share, line.at(share).astype(x.dtype)


def _narrowed(
    objective: Objective, rows: Rows, interval: Interval, share: Array, outputs: Array
) -> Interval:
    loss = objective.losses(outputs, rows.aim).astype(jnp.float32)
    return interval.tell(share, loss, objective.goal.met(outputs, rows.aim))


def _short_of(line: _Line, interval: Interval, behind: Array, x: Array) -> Array:
    return line.at(interval.low - behind).astype(x.dtype)


def _examine(
    placement: Placement, terms: Terms, batch: tuple[Rows, Path, _Line, Interval, list[Answer]]
) -> tuple[Crossing, Path, _Normal]:
    rows, path, line, interval, answers = batch
    threat = terms.threat
    x = widen(rows.x)
    point = line.at(interval.low)
    slopes = jnp.nan_to_num(
        jnp.stack([jnp.asarray(a.gradient) for a in answers]), posinf=0, neginf=0
    )
    slope = slopes.mean(0)
    tilt = jnp.full(len(x), _TILT, x.dtype)
    if len(answers) > 1:
        noise = jnp.sqrt(jax.vmap(total)(jax.vmap(jax.vmap(unit_l2))(slopes).var(0)))
        tilt = jnp.maximum(tilt, _TILT_FOR_NOISE * noise)
    gradient = jax.vmap(unit_l2)(threat.map(Threat.movable, rows.limits, slope))

    # The goal lies further along the path, so a gradient that points back is to be descended.
    points_back = jax.vmap(total)(slope * (line.end - line.start)) < 0
    normals = path.normals + where_rows(points_back, -gradient, gradient)
    best = threat.map(furthest, rows.limits, normals, rows.x)
    needed = jnp.abs(jax.vmap(total)(slope * (point - x)))
    room = jnp.abs(jax.vmap(total)(slope * (widen(best) - x)))

    found = interval.has_both_sides
    loss = jnp.where(interval.low > 0, interval.below, 0)
    if terms.guide_gives_loss:
        loss = terms.objective.losses(answers[0].outputs, rows.aim).astype(jnp.float32)
    distance = jnp.where(found & (room > 0), needed / room, jnp.inf).astype(jnp.float32)
    crossing = Crossing(found, loss, distance, Sides.untested(found & terms.probing))
    normal = _Normal(point, jax.vmap(unit_l2)(jax.vmap(unit_max)(gradient) * line.reach), tilt)
    return crossing, path._replace(start=best, normals=normals), normal


def _probes(placement: Placement, pair: Array, batch: tuple[_Line, _Normal, Array]) -> list[Array]:
    line, normal, x = batch
    step = line.reach * jax.vmap(direction, (0, 0, 0, None))(
        line.keys, normal.slope, normal.tilt, pair
    )
    return [(normal.point + step).astype(x.dtype), (normal.point - step).astype(x.dtype)]


def _probed(
    objective: Objective, rows: Rows, sides: Sides, pair: Array, up: Array, down: Array
) -> Sides:
    rises = objective.losses(up, rows.aim) > objective.losses(down, rows.aim)
    return sides.tell(
        pair, objective.goal.met(up, rows.aim), objective.goal.met(down, rows.aim), rises
    )
