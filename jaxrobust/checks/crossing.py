"""Finding the decision boundary by decisions alone, and what the gradient says there.

Scores can be made to mislead a search, and its score-based checks with it. Decisions cannot. So a
path from a row to an input that meets the goal is bisected. Wherever scores are a distorted margin,
the gradient at the crossing is still the boundary's normal, and gives an attack. Wherever it is not
the normal, decisions on either side of the crossing show that.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrobust.arrays import per_row, total, unit_l2, unit_max, where_rows, widen
from jaxrobust.checks.room import furthest
from jaxrobust.core.problem import Rows, Task, row_keys
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import row_losses
from jaxrobust.runtime.loops import map_rows, share_out
from jaxrobust.runtime.pacing import rowwise
from jaxrobust.runtime.tiles import Backend
from jaxrobust.threats.base import Point, Threat, fit
from jaxrobust.transforms.checkpointing import checkpointed
from jaxrobust.transforms.fast import plain_layout

_HALVINGS, _SPARE = 18, 3
"""A crossing is found as closely as by so many halvings, in at most so many more steps."""
_TILT = 0.1
"""How far a probe leans up the gradient, against a random one. It resolves about 5 degrees."""
_TILT_FOR_NOISE = 4
_FEWEST_PAIRS, _MOST_PAIRS = 5, 48
_REVERSED, _ONE_SIDED = np.log(0.9 / (1 / 3)), np.log(0.1 / (2 / 3))
"""What a pair adds to the log of a likelihood ratio. Where roughness alone upsets each probe, at
most a third of the upset pairs are reversed. About a flat boundary, nine in ten are or more."""
MISLED, _ROUGH = np.log(1000), -3
"""By Ville's inequality, roughness takes the ratio to 1,000 once in 1,000 rows, at any look."""
_BEHIND = 2.0**-10
_CPU_ROWS = 4
"""Most calls have few rows, and would leave a wider tile idle."""

Ask = Callable[[Array], tuple[Array, Array]]
"""Gives the loss at a tile of points, and whether each meets the goal."""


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


class Sides(NamedTuple):
    """What pairs of probes, on either side of a crossing, have shown.

    Attributes:
        uphill: 1 if a step up the gradient meets the goal and a step down does not, and -1 if it
            is the other way round.
        against: The log of the likelihood ratio for a flat boundary with another normal.
    """

    uphill: Int[Array, " rows"]
    against: Float[Array, " rows"]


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


class _Interval(NamedTuple):
    """Shares of a path on either side of the boundary, and the losses there, or NaN."""

    low: Array
    high: Array
    below: Array
    above: Array


@rowwise(passes=lambda shared: _HALVINGS + 2 * _FEWEST_PAIRS * shared[1], kept=True)
def cross(backend: Backend, shared: tuple[Task, Array], batch: tuple[Rows, Path, Array]) -> Any:
    """Bisect the chosen rows' paths, and probe each crossing if the flag says so.

    Returns:
        The crossings, the paths as they go on from the point of the threat that is furthest along
        the normals, and the passes.
    """
    (task, probing), (rows, path, chosen) = shared, batch
    width = min(backend.tile, len(chosen), _CPU_ROWS if backend.on_cpu else backend.tile)
    examine = partial(_examine, task, probing)
    laid_out = plain_layout(examine) if backend.on_cpu else examine
    (crossing, path, asked), _ = map_rows(laid_out, (rows, path), chosen, width)
    # A tile asks as often for each of its rows, and for the copies that fill it.
    first = chosen & (jnp.cumsum(chosen) % width == 1 % width)
    guide = task.search_model or task.model
    guiding = _gradients(guide) * np.array([1 + guide.nearby_points, max(guide.nearby_points, 1)])
    each = jnp.stack([asked, 0 * asked], axis=1) + guiding
    return crossing, path, share_out(width * jnp.sum(each * first[:, None], axis=0), chosen)


def _gradients(guide: Model) -> int:
    return 4 if guide.nearby_points else 1


def _examine(task: Task, probing: Array, tile: tuple[Rows, Path]) -> tuple[Crossing, Path, Array]:
    rows, path = tile
    task, threat, x = task.given(rows.context), task.threat, widen(rows.x)
    # With the same key in every call, a stochastic model is a deterministic one.
    keys = row_keys(task.key, rows.ids)

    def answer(model: Model, points: Array) -> tuple[Array, Array]:
        outputs = widen(model.predict_rows(points.astype(rows.x.dtype), keys))
        met = task.goal.met(outputs, rows.aim)
        return row_losses(task.goal, task.loss, outputs, rows.aim).astype(jnp.float32), met

    def ask(points: Array) -> tuple[Array, Array]:
        return answer(task.model, points)

    reach = threat.map(_reach, rows.limits, x, path.size)
    # A path may lead to another row, so it keeps to the widest bounds, and not to the row's own.
    lower, upper = (fit(bound, x[0]).astype(x.dtype) for bound in (threat.lower, threat.upper))
    start, end = (jnp.clip(widen(p), lower + reach, upper - reach) for p in (path.start, path.end))
    point, found, loss, steps = _bisect(ask, start, end)

    guide = task.search_model or task.model

    def guided(points: Array) -> Array:
        return answer(guide, points)[0]

    def differentiate(points: Array) -> tuple[Array, Array]:
        loss, pull = jax.vjp(guided if guide.on_host else checkpointed(guided), points)
        return loss, jnp.nan_to_num(pull(jnp.ones_like(loss))[0], posinf=0, neginf=0)

    # An average over a few nearby points is noisy. Further ones, from just behind, show how much.
    points = [point + n * _BEHIND * (start - end) for n in range(_gradients(guide))]
    (own, *_), slopes = lax.map(differentiate, jnp.stack(points))
    slope, units = slopes.mean(0), jax.vmap(jax.vmap(unit_l2))(slopes)
    noise = jnp.sqrt(jax.vmap(total)(units.var(0)))
    gradient = threat.map(Threat.movable, rows.limits, slope)
    tilt = jnp.maximum(_TILT, _TILT_FOR_NOISE * noise)
    sides, pairs = _probe(ask, point, gradient, tilt, reach, keys, found & probing)

    # The goal lies further along the path, so a gradient that points back is to be descended.
    normal = jax.vmap(unit_l2)(gradient)
    normal = where_rows(jax.vmap(total)(slope * (end - start)) < 0, -normal, normal)
    normals = path.normals + normal
    best = threat.map(furthest, rows.limits, normals, rows.x)
    needed, room = (jnp.abs(jax.vmap(total)(slope * (widen(to) - x))) for to in (point, best))
    distance = jnp.where(found & (room > 0), needed / room, jnp.inf).astype(jnp.float32)
    crossing = Crossing(found, own if task.search_model_scores else loss, distance, sides)
    return crossing, path._replace(start=best, normals=normals), jnp.full(len(x), steps + 2 * pairs)


def _reach(threat: Threat, origin: Point, size: Array) -> Point:
    """How far a probe moves each feature. The path keeps that far from the bounds."""
    shape = unit_l2(jnp.broadcast_to(threat.radius(origin), origin.shape))
    reach = size * threat.movable(shape)
    return jnp.minimum(reach, fit(threat.upper - threat.lower, origin) / 8).astype(origin.dtype)


def _bisect(ask: Ask, start: Array, end: Array) -> tuple[Array, Array, Array, Array]:
    """The last point short of the goal, whether the path has both sides, its loss, and the steps.

    This is the ITP method (Oliveira and Takahashi 2020). Losses suggest where to ask, and only
    decisions narrow the interval, so misleading losses can cost no more than the spare steps.
    """
    fine = 2.0**-_HALVINGS

    def at(share: Array) -> Array:
        return start + per_row(share, start).astype(start.dtype) * (end - start)

    def is_wide(known: _Interval) -> Array:
        return known.high - known.low > fine

    def narrow(carry: tuple[Array, _Interval]) -> tuple[Array, _Interval]:
        step, known = carry
        width, middle = known.high - known.low, (known.low + known.high) / 2
        lean = jnp.nan_to_num(width * (known.below / (known.below - known.above) - 0.5))
        lean = jnp.where((known.below <= 0) & (known.above >= 0), lean, 0)
        # Asking just beyond the estimate brings in the interval's far end too.
        shift = jnp.abs(lean) - jnp.maximum(width**2, 0.4 * fine)
        most = jnp.exp2((_SPARE - 1 - step).astype(jnp.float32)) - width / 2
        share = middle + jnp.sign(lean) * jnp.maximum(jnp.minimum(shift, most), 0)
        loss, met = ask(at(share))
        sides = known._replace(high=share, above=loss), known._replace(low=share, below=loss)
        return step + 1, where_rows(is_wide(known), where_rows(met, *sides), known)

    zero = jnp.zeros(len(start), jnp.float32)
    whole = _Interval(zero, zero + 1, zero + jnp.nan, zero + jnp.nan)
    steps, last = lax.while_loop(lambda c: is_wide(c[1]).any(), narrow, (jnp.int32(0), whole))
    found = (last.low > 0) & (last.high < 1)
    return at(last.low), found, jnp.where(last.low > 0, last.below, 0), steps


def _probe(
    ask: Ask,
    point: Array,
    gradient: Array,
    tilt: Array,
    reach: Array,
    keys: PRNGKeyArray,
    rows: Array,
) -> tuple[Sides, Array]:
    """Test each row's normal sequentially (Wald 1945), and give the number of pairs asked.

    The first pair lies along the gradient. The others lie nearly at right angles to it, so that a
    small error in the normal puts many on the wrong side.
    """
    slope = jax.vmap(unit_l2)(jax.vmap(unit_max)(gradient) * reach)

    def direction(key: PRNGKeyArray, slope: Point, tilt: Array, pair: Array) -> Point:
        signs = jax.random.rademacher(jax.random.fold_in(key, pair), slope.shape, slope.dtype)
        # Steps in a boundary could look flat to probes of one length.
        length = (1 - (pair % 4) / 5).astype(slope.dtype)
        leaning = length * unit_max(signs + (tilt - total(signs * slope)) * slope)
        return jnp.where(pair == 0, jnp.sign(slope), leaning)

    def one_pair(carry: tuple[Array, Array, Sides]) -> tuple[Array, Array, Sides]:
        pair, going, sides = carry
        step = reach * jax.vmap(direction, (0, 0, 0, None))(keys, slope, tilt, pair)
        losses, (up, down) = lax.map(ask, jnp.stack([point + step, point - step]))
        # A custom loss may rightly rise where its success rule turns the other way.
        reversed_ = down & ~up & ~(losses[0] > losses[1])
        against = sides.against + reversed_ * _REVERSED + (up == down) * _ONE_SIDED
        uphill = jnp.where(pair == 0, (up & ~down).astype(jnp.int32) - reversed_, sides.uphill)
        sides = where_rows(going, Sides(uphill, against.astype(jnp.float32)), sides)
        least = jnp.where(pair + 1 < _FEWEST_PAIRS, _ROUGH, 0)
        going &= (sides.against > least) & (sides.against < MISLED) & (pair + 1 < _MOST_PAIRS)
        return pair + 1, going, sides

    blank = Sides(jnp.zeros(len(rows), jnp.int32), jnp.zeros(len(rows), jnp.float32))
    pairs, _, sides = lax.while_loop(lambda c: c[1].any(), one_pair, (jnp.int32(0), rows, blank))
    return sides, pairs
