"""Central differences, at steps that are set by the model's own numerical noise."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrobust.arrays import take_rows, widen
from jaxrobust.checks.gradient.points import Points
from jaxrobust.checks.gradient.subject import Subject
from jaxrobust.objectives.goals import Aim

STEPS = 2 ** -np.array([22, 18, 14.5, 11.5, 9, 6.5, 4], np.float32)  # In units of scale.

_COORDINATE_STEPS = 2.0**-13, 2.0**-5
_SIGNAL_TO_NOISE = 25  # What a coordinate's step aims for, on an entry of average size.
_ZERO = 2.0**-10  # An entry below this share of the gradient's mean size is as good as zero.
_FEWEST_ZEROS = 0.01  # A smaller share of the entries may be zero by chance, and matters little.


class Slopes(NamedTuple):
    """The loss's slope along the gradient's sign, then each coordinate, then random signs.

    Where noise blurs single coordinates, the random signs are those of all the entries that the
    gradient says are zero, if it has such. Together they show whether the loss ignores them.
    """

    claimed: Float[Array, "2 inputs probes"]
    measured: Float[Array, "2 inputs probes"]
    doubt: Float[Array, "2 inputs probes"]  # How far noise and kinks may have moved `measured`.
    coordinates: Int[Array, "inputs coordinates"]
    along_zeros: Bool[Array, " points"]  # Whether the last probe moved only such entries.
    step: Float[Array, " points"]  # For all but the first probe.
    noise: Float[Array, " points"]  # In units of the loss.


def measure_slopes(
    subject: Subject, points: Points, gradient: Array, outputs: Array, coordinates: int
) -> Slopes:
    """Difference the loss about the points, where the model gave `gradient` and `outputs`.

    Moving every feature along the gradient's sign lifts the signal far above rounding. That is
    done at each of `STEPS`, and shows the noise, which then sets the step for the other probes.
    """
    for_signs, for_coordinates = jax.random.split(jax.random.fold_in(subject.key, 2))
    centre, n = widen(points.batches[1]), len(gradient)
    flat = (gradient * points.scale).reshape(n, -1)
    guesses = jax.random.rademacher(for_signs, flat.shape, flat.dtype)
    signs = jnp.where(abs(flat) > 0, jnp.sign(flat), guesses)
    chosen = _choose_coordinates(for_coordinates, flat[: n // 2], coordinates)
    change = _loss_change(subject, outputs, take_rows(points.aims, 1))

    zeros = abs(flat) <= _ZERO * abs(flat).mean(1, keepdims=True)

    def along_zeros(step: Array) -> Array:
        return (step >= _COORDINATE_STEPS[1]) & (zeros.mean(1) >= _FEWEST_ZEROS)

    def probe(table: Array, turn: Array) -> tuple[Array, None]:
        # All probes share one loop, so that the model is compiled once for them.
        one = jax.nn.one_hot(jnp.tile(chosen[:, turn - len(STEPS)], 2), flat.shape[1], dtype=bool)
        step = _along_sign(table)[-1]
        spread = jnp.where(along_zeros(step)[:, None], 2 * zeros, flat.shape[1] ** -0.5)
        move = step[:, None] * jnp.where(turn == turns[-1], guesses * spread, one)
        move = jnp.where(turn < len(STEPS), jnp.asarray(STEPS)[turn] * signs, move)
        move = jnp.clip(move.reshape(centre.shape) * points.scale, -points.room, points.room)
        ends = jnp.stack([centre + move, centre - move]).astype(points.batches.dtype)
        up, down = jax.lax.map(lambda x: change(subject.predict_smoothly(x)), ends)
        chord = ((widen(ends[0]) - widen(ends[1])) / points.scale).reshape(n, -1)
        span = jnp.where(turn < len(STEPS), abs(chord).sum(1), jnp.linalg.norm(chord, axis=1))
        slopes = jnp.stack([(flat * chord).sum(1), up - down, abs(up + down)])
        slopes /= jnp.where(span > 0, span, 1)  # A feature's bounds may leave it no room.
        return table.at[turn].set(jnp.vstack([slopes, span]).astype(table.dtype)), None

    turns = jnp.arange(len(STEPS) + coordinates + 1)
    # The empty table is made from the gradient, to vary over the same axes under shard_map.
    table, _ = jax.lax.scan(probe, jnp.broadcast_to(0 * flat[:, 0], (len(turns), 4, n)), turns)
    along_sign, noise, step = _along_sign(table)
    claimed, measured, bend, span = table[len(STEPS) :].transpose(1, 2, 0)
    # Noise hides from the bend if a step rounds away, and is greater if every feature moves.
    noisy = (measured == 0).at[:, -1].set(True)
    doubt = bend + jnp.where(noisy, noise[:, None] / jnp.where(span > 0, span, jnp.inf), 0)
    found = jnp.dstack([along_sign, jnp.stack([claimed, measured, doubt])])
    claimed, measured, doubt = found.reshape(3, 2, n // 2, -1)
    return Slopes(claimed, measured, doubt, chosen, along_zeros(step), step, noise)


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
    residuals = jnp.nan_to_num(jnp.where(measured == 0, abs(measured[best, at]), bend) * span)
    noise = jnp.where(jnp.arange(len(STEPS))[:, None] < best, residuals, 0).max(0)
    step = jnp.nan_to_num(_SIGNAL_TO_NOISE * noise / abs(measured[best, at]), nan=1)
    slopes = jnp.stack([claimed, measured, doubt])[:, best, at]
    return slopes, noise, jnp.clip(step, *_COORDINATE_STEPS)


def _loss_change(subject: Subject, outputs: Array, aim: Aim) -> Callable[[Array], Array]:
    """How the loss moves when the outputs do."""
    if not subject.goal.trusts(subject.loss):
        return lambda moved: subject.losses(moved, aim) - subject.losses(outputs, aim)
    # The tangent of a loss that is not under test adds no curvature or rounding of its own.
    weights = jax.grad(lambda outputs: subject.losses(outputs, aim).sum())(outputs)
    axes = tuple(range(1, outputs.ndim))
    return lambda moved: jnp.where(weights == 0, 0, weights * (moved - outputs)).sum(axes)


def _choose_coordinates(key: PRNGKeyArray, gradient: Array, count: int) -> Array:
    """`count` indices for each row of a flat gradient, no two from the same stretch of the input.

    Half are drawn in proportion to the gradient's square, where noise matters least. The rest are
    drawn evenly, but with a liking for zeros, to find entries that are wrongly small.
    """
    (rows, size), cells = gradient.shape, len(gradient) * count
    row, turn = np.ogrid[:rows, :count]
    starts = (turn * rows + row) * size // cells
    entries = gradient[row[..., None], starts[..., None] + jnp.arange(-(-size // cells))]
    squares = 2 * jnp.log(abs(entries) + jnp.finfo(entries.dtype).tiny)
    logits = jnp.where((row + turn)[..., None] % 2, squares, 4.0 * (entries == 0))
    return starts + jax.random.categorical(key, logits)
