"""Central differences, at steps that are set by the model's own numerical noise."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrobust.arrays import take_rows, widen
from jaxrobust.checks.gradient.points import Points
from jaxrobust.checks.gradient.subject import Subject
from jaxrobust.objectives.goals import Aim
from jaxrobust.objectives.losses import BUILT_IN

MOST_CHANNELS = 8  # An axis up to this long is treated as one of channels.
STEPS = 2.0 ** np.arange(-18, -3, 2, dtype=np.float32)  # As fractions of the inputs' scale.

_COORDINATE_STEPS = 2.0**-13, 2.0**-5
_SIGNAL_TO_NOISE = 100  # What a coordinate's step aims for, on an entry of average size.


class Slopes(NamedTuple):
    """The loss's slope along each probe: first the gradient's sign, and then the coordinates."""

    claimed: Float[Array, "2 inputs probes"]
    measured: Float[Array, "2 inputs probes"]
    doubt: Float[Array, "2 inputs probes"]  # How far noise and kinks may have moved `measured`.
    coordinates: Int[Array, "inputs coordinates"]
    step: Float[Array, " points"]  # The coordinates'.
    noise: Float[Array, " points"]  # In units of the loss.


def measure_slopes(
    subject: Subject, points: Points, gradient: Array, outputs: Array, coordinates: int
) -> Slopes:
    """Difference the loss about the points, where the model gave `gradient` and `outputs`.

    Moving every feature along the gradient's sign lifts the signal far above rounding. That is
    done at each of `STEPS`, and shows the noise, which then sets the step for single coordinates.
    """
    for_signs, for_coordinates = jax.random.split(jax.random.fold_in(subject.key, 2))
    centre, n = widen(points.batches[1]), len(gradient)
    flat = (gradient * points.scale).reshape(n, -1)
    guesses = jax.random.rademacher(for_signs, flat.shape, flat.dtype)
    signs = jnp.where(abs(flat) > 0, jnp.sign(flat), guesses)
    chosen = _choose_coordinates(for_coordinates, gradient[: n // 2], coordinates)
    change = _loss_change(subject, outputs, take_rows(points.aims, 1))

    def probe(table: Array, turn: Array) -> tuple[Array, None]:
        # Both kinds of probe share one loop, so that the model is compiled once for them.
        one = jax.nn.one_hot(jnp.tile(chosen[:, turn - len(STEPS)], 2), flat.shape[1], dtype=bool)
        step = _along_sign(table)[-1][:, None]
        move = jnp.where(turn < len(STEPS), jnp.asarray(STEPS)[turn] * signs, step * one)
        move = jnp.clip(move.reshape(centre.shape) * points.scale, -points.room, points.room)
        ends = jnp.stack([centre + move, centre - move]).astype(points.batches.dtype)
        up, down = jax.lax.map(lambda x: change(subject.predict_smoothly(x)), ends)
        chord = ((widen(ends[0]) - widen(ends[1])) / points.scale).reshape(n, -1)
        span = abs(chord).sum(1)  # As it is after rounding. Zero makes the slopes NaN.
        slopes = jnp.stack([(flat * chord).sum(1), up - down, abs(up + down)]) / span
        return table.at[turn].set(jnp.vstack([slopes, span]).astype(table.dtype)), None

    turns = jnp.arange(len(STEPS) + coordinates)
    # The empty table is made from the gradient, to vary over the same axes under shard_map.
    table, _ = jax.lax.scan(probe, jnp.broadcast_to(0 * flat[:, 0], (len(turns), 4, n)), turns)
    along_sign, noise, step = _along_sign(table)
    claimed, measured, bend, span = table[len(STEPS) :].transpose(1, 2, 0)
    doubt = bend + jnp.where(measured == 0, noise[:, None] / span, 0)  # Rounding may hide a step.
    found = jnp.dstack([along_sign, jnp.stack([claimed, measured, doubt])])
    claimed, measured, doubt = found.reshape(3, 2, n // 2, -1)
    return Slopes(claimed, measured, doubt, chosen, step, noise)


def _along_sign(table: Array) -> tuple[Array, Array, Array]:
    """Each point's two slopes and doubt at its best step, its noise, and its coordinates' step.

    The best step agrees best with its neighbours, so a wrong gradient cannot pick one that flatters
    it. Smaller steps would measure the same slope, were it not for noise.
    """
    claimed, measured, bend, span = table[: len(STEPS)].swapaxes(0, 1)
    gap, at = measured - claimed, jnp.arange(table.shape[2])
    jumps = jnp.pad(abs(jnp.diff(gap, axis=0)), ((1, 1), (0, 0)), "edge")
    doubt = (jumps[1:] + jumps[:-1] + bend) / 2
    best = 1 + jnp.nan_to_num(doubt / abs(measured), nan=jnp.inf)[1:].argmin(0)
    residuals = jnp.nan_to_num(jnp.maximum(abs(gap - gap[best, at]), bend / 2) * span)
    noise = jnp.where(jnp.arange(len(STEPS))[:, None] < best, residuals, 0).max(0)
    step = jnp.nan_to_num(_SIGNAL_TO_NOISE * noise / abs(measured[best, at]), nan=1)
    slopes = jnp.stack([claimed, measured, doubt])[:, best, at]
    return slopes, noise, jnp.clip(step, *_COORDINATE_STEPS)


def _loss_change(subject: Subject, outputs: Array, aim: Aim) -> Callable[[Array], Array]:
    """How the loss moves when the outputs do."""
    if subject.loss not in BUILT_IN.values():
        return lambda moved: subject.losses(moved, aim) - subject.losses(outputs, aim)
    # A built-in loss is not under test, and its tangent adds no curvature or rounding of its own.
    weights = jax.grad(lambda outputs: subject.losses(outputs, aim).sum())(outputs)
    return lambda moved: jnp.where(weights == 0, 0, weights * (moved - outputs)).sum(1)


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
    power = 2 * ((np.arange(rows)[:, None] + np.arange(count)) % 2)[..., None]
    logits = jnp.log(abs(entries) + jnp.finfo(entries.dtype).tiny) * power
    return jnp.take_along_axis(members, jax.random.categorical(key, logits)[..., None], 2)[..., 0]


def _by_channel_and_region(shape: tuple[int, ...]) -> np.ndarray:
    """Flat indices, ordered so that any run of them is a compact patch of one channel."""
    axes = sorted(range(len(shape)), key=lambda axis: shape[axis] > MOST_CHANNELS)
    index = np.arange(math.prod(shape)).reshape(shape).transpose(axes)
    if index.ndim < 2 or index.shape[-2] <= MOST_CHANNELS:
        return index.ravel()
    strips = np.array_split(index.reshape(-1, *index.shape[-2:]), 4, axis=2)
    return np.concatenate([strip.reshape(len(strip), -1) for strip in strips], axis=1).ravel()
