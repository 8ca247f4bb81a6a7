"""Central differences, at steps that are set by the model's own numerical noise."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrobust.arrays import per_row, widen
from jaxrobust.checks.gradient.points import Points
from jaxrobust.objectives.goals import Rule, row_losses
from jaxrobust.objectives.losses import BUILT_IN, Loss

MOST_CHANNELS = 8
"""An axis up to this long is treated as one of channels."""

STEPS = 2.0 ** np.arange(-18, -3, 2, dtype=np.float32)
"""The steps tried along the gradient's sign, as fractions of the inputs' scale."""

_COORDINATE_STEPS = 2.0**-13, 2.0**-3
_SIGNAL_TO_NOISE = 100  # What a coordinate's step aims for, on an entry of average size.
_COARSEST_ROUNDING = 2.0**-8  # bfloat16's.


class Slopes(NamedTuple):
    """The loss's slope along each probe: first the gradient's sign, and then the coordinates."""

    claimed: Float[Array, "points probes"]
    measured: Float[Array, "points probes"]
    doubt: Float[Array, "points probes"]  # How far noise and kinks may have moved `measured`.
    coordinates: Int[Array, "points coordinates"]
    step: Float[Array, " points"]  # The coordinates'.
    noise: Float[Array, " points"]  # In units of the loss.


def measure_slopes(
    predict: Callable[[Array], Array],
    goal: Rule,
    loss: Loss,
    points: Points,
    outputs: Array,
    gradient: Array,
    *,
    key: PRNGKeyArray,
    coordinates: int,
) -> Slopes:
    """Difference the loss about `points.nearby`, where the model gave `outputs` and `gradient`.

    Moving every feature along the gradient's sign lifts the signal far above rounding. That is
    done at each of `STEPS`, and shows the noise, which then sets the step for single coordinates.
    """
    for_signs, for_coordinates = jax.random.split(key)
    centre, n = widen(points.nearby), len(gradient)
    flat = (gradient * points.scale).reshape(n, -1).astype(centre.dtype)
    guesses = jax.random.rademacher(for_signs, flat.shape, flat.dtype)
    signs = jnp.where(abs(flat) > 0, jnp.sign(flat), guesses)
    chosen = jnp.tile(_choose_coordinates(for_coordinates, gradient[: n // 2], coordinates), (2, 1))
    change, output_size = _loss_change(goal, loss, widen(outputs), points)

    def read(move: Array) -> Array:
        move = jnp.clip(move.reshape(centre.shape) * points.scale, -points.room, points.room)
        ends = jnp.stack([centre + move, centre - move]).astype(points.nearby.dtype)
        up, down = jax.lax.map(lambda x: change(widen(predict(x))), ends)
        chord = ((widen(ends[0]) - widen(ends[1])) / points.scale).reshape(n, -1)
        span = abs(chord).sum(1)  # As it is after rounding. Zero makes the slopes NaN.
        rises = jnp.stack([(flat * chord).sum(1), up - down, abs(up + down)])
        return jnp.concatenate([rises / span, span[None]]).astype(flat.dtype)

    def probe(table: Array, turn: Array) -> tuple[Array, None]:
        # Both kinds of probe share one loop, so that the model is compiled once for them.
        step = _along_sign(table)[-1]
        one = step[:, None] * (jnp.arange(flat.shape[1]) == chosen[:, turn - len(STEPS), None])
        move = jnp.where(turn < len(STEPS), jnp.asarray(STEPS)[turn] * signs, one)
        return table.at[turn].set(read(move)), None

    turns = jnp.arange(len(STEPS) + coordinates)
    # Made from the gradient, so that under shard_map it varies over the same axes.
    empty = jnp.broadcast_to(0 * flat[:, 0], (len(turns), 4, n))
    table, _ = jax.lax.scan(probe, empty, turns)

    *along_sign, noise, step = _along_sign(table)
    claimed, measured, bend, span = table[len(STEPS) :].transpose(1, 2, 0)
    doubt = bend + jnp.nanmedian(bend, 1, keepdims=True) + noise[:, None] / span
    # A loss that stands still is excused by rounding, but not by a coarse staircase elsewhere.
    rounding = _COARSEST_ROUNDING * (abs(claimed) + output_size[:, None] / span)
    doubt = jnp.where((measured == 0) & (bend == 0), jnp.minimum(doubt, rounding), doubt)
    slopes = map(jnp.column_stack, zip(along_sign, (claimed, measured, doubt), strict=True))
    return Slopes(*slopes, chosen, step, noise)  # type: ignore[call-arg]


def _along_sign(table: Array) -> tuple[Array, Array, Array, Array, Array]:
    """Each point's slopes and doubt at its best step, its noise, and its step for a coordinate.

    The best step agrees best with its neighbours, so a wrong gradient cannot pick one that flatters
    it. Smaller steps would measure the same slope, were it not for noise.
    """
    claimed, measured, bend, span = table[: len(STEPS)].swapaxes(0, 1)
    gap = measured - claimed
    jumps = jnp.pad(abs(jnp.diff(gap, axis=0)), ((1, 1), (0, 0)), "edge")
    doubt = (jumps[1:] + jumps[:-1] + bend) / 2
    best = jnp.nan_to_num(doubt / abs(measured), nan=jnp.inf).at[0].set(jnp.inf).argmin(0)
    claimed, measured, doubt, true_gap = (
        jnp.take_along_axis(a, best[None], 0)[0] for a in (claimed, measured, doubt, gap)
    )
    residuals = jnp.nan_to_num(jnp.maximum(abs(gap - true_gap), bend) * span)
    noise = jnp.max(jnp.where(jnp.arange(len(STEPS))[:, None] < best, residuals, 0), 0)
    step = jnp.nan_to_num(_SIGNAL_TO_NOISE * noise / abs(measured), nan=1)
    return claimed, measured, doubt, noise, jnp.clip(step, *_COORDINATE_STEPS)


def _loss_change(
    goal: Rule, loss: Loss, outputs: Array, points: Points
) -> tuple[Callable[[Array], Array], Array]:
    """How the loss moves when the outputs do, and its move if each output grew by its own size."""

    def losses(outputs: Array) -> Array:
        return row_losses(goal, loss, outputs, points.nearby_aim)

    def total(terms: Array) -> Array:
        return jnp.where(jnp.isfinite(outputs), terms, 0).reshape(len(terms), -1).sum(1)

    if loss not in BUILT_IN.values():
        before = losses(outputs)
        return lambda moved: losses(moved) - before, abs(before) + total(abs(outputs))
    # A built-in loss is not under test, and its tangent adds no curvature or rounding of its own.
    weights = jax.grad(lambda outputs: losses(outputs).sum())(outputs)
    return lambda moved: total(weights * (moved - outputs)), total(abs(weights * outputs))


def _choose_coordinates(key: PRNGKeyArray, gradient: Array, count: int) -> Array:
    """`count` flat indices a row, each from its own patch of one channel.

    Half are drawn uniformly, which finds entries that are wrongly small. The rest are drawn in
    proportion to the gradient's square, where noise matters least.
    """
    rows, shape = len(gradient), gradient.shape[1:]
    size, cells = math.prod(shape), rows * count
    starts = np.arange(cells) * size // cells
    members = _by_channel_and_region(shape)[starts[:, None] + np.arange(-(-size // cells))]
    members = members.reshape(count, rows, -1).swapaxes(0, 1)
    entries = gradient.reshape(rows, size)[np.arange(rows)[:, None, None], members]
    weighted: Any = (np.arange(rows)[:, None] + np.arange(count)) % 2
    logits = 2 * per_row(weighted, entries) * jnp.log(abs(entries) + jnp.finfo(entries.dtype).tiny)
    return jnp.take_along_axis(members, jax.random.categorical(key, logits)[..., None], 2)[..., 0]


def _by_channel_and_region(shape: tuple[int, ...]) -> np.ndarray:
    """Flat indices, ordered so that any run of them is a compact patch of one channel."""
    axes = sorted(range(len(shape)), key=lambda axis: shape[axis] > MOST_CHANNELS)
    index = np.arange(math.prod(shape)).reshape(shape).transpose(axes)
    if index.ndim < 2 or index.shape[-2] <= MOST_CHANNELS:
        return index.ravel()
    strips = np.array_split(index.reshape(-1, *index.shape[-2:]), 4, axis=2)
    return np.concatenate([strip.reshape(len(strip), -1) for strip in strips], axis=1).ravel()
