"""Central differences, at steps that are set by the model's own numerical noise."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxrobust.arrays import widen
from jaxrobust.checks.gradient.points import Points
from jaxrobust.checks.gradient.subject import Subject, losses
from jaxrobust.objectives.objective import Objective
from jaxrobust.objectives.rule import Aim
from jaxrobust.runtime.loops import Count, count_turns
from jaxrobust.runtime.placement import Placement
from jaxrobust.runtime.rows import Passes, no_passes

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


class _Probes(NamedTuple):
    """The directions to difference along, and what each probe has measured.

    Attributes:
        gradient: At each point, flat and in units of scale.
        guesses: Random signs.
        coordinates: Those to test on each input.
        table: For each probe and point: the claimed slope, the measured one, the bend and span.
    """

    gradient: Float[Array, "points features"]
    guesses: Float[Array, "points features"]
    coordinates: Int[Array, "inputs coordinates"]
    table: Float[Array, "probes 4 points"]

    @property
    def zeros(self) -> Bool[Array, "points features"]:
        return abs(self.gradient) <= _ZERO * abs(self.gradient).mean(1, keepdims=True)

    def along_zeros(self, step: Array) -> Bool[Array, " points"]:
        return (step >= _COORDINATE_STEPS[1]) & (self.zeros.mean(1) >= _FEWEST_ZEROS)


def measure_slopes(
    placement: Placement,
    subject: Subject,
    points: Points,
    gradient: Array,
    outputs: Array,
    coordinates: int,
) -> tuple[Slopes, Passes]:
    """Difference the loss about the points, where the model gave `gradient` and `outputs`.

    Moving every feature along the gradient's sign lifts the signal far above rounding. That is
    done at each of `STEPS`, and shows the noise, which then sets the step for the other probes.
    """

    def probe(turn: Count, both: tuple[_Probes, Passes]) -> tuple[_Probes, Passes]:
        probes, passes = both
        ends, context = placement.compute_whole(_ask, probes, points, turn)
        answer, spent = subject.smooth_forward.on_few(placement, subject.query(ends, context))
        told = subject.objective, probes, points, turn, ends, answer.outputs, outputs
        return probes._replace(table=placement.compute_whole(_tell, *told)), passes + spent

    start = placement.compute_whole(_Plan(coordinates), subject.key, gradient, points.scale)
    (probes, passes), _ = count_turns(probe, (start, no_passes()), len(start.table))
    return placement.compute_whole(_slopes, probes), passes


@dataclass(frozen=True)
class _Plan:
    """Draws the probes, with so many coordinates for each input."""

    coordinates: int

    def __call__(self, key: PRNGKeyArray, gradient: Array, scale: Array) -> _Probes:
        for_signs, for_coordinates = jax.random.split(jax.random.fold_in(key, 2))
        flat = (gradient * scale).reshape(len(gradient), -1)
        return _Probes(
            gradient=flat,
            guesses=jax.random.rademacher(for_signs, flat.shape, flat.dtype),
            coordinates=_choose_coordinates(
                for_coordinates, flat[: len(flat) // 2], self.coordinates
            ),
            table=jnp.zeros((len(STEPS) + self.coordinates + 1, 4, len(flat)), flat.dtype),
        )


def _ask(probes: _Probes, points: Points, turn: Array) -> tuple[Array, PyTree]:
    """A probe's upper ends and then its lower ones, and their context."""
    flat, guesses, coordinates, table = probes
    centre = widen(points.batches[1])
    step = _along_sign(table)[-1]
    one = jax.nn.one_hot(jnp.tile(coordinates[:, turn - len(STEPS)], 2), flat.shape[1], dtype=bool)
    spread = jnp.where(probes.along_zeros(step)[:, None], 2 * probes.zeros, flat.shape[1] ** -0.5)
    move = step[:, None] * jnp.where(turn == len(table) - 1, guesses * spread, one)
    signs = jnp.where(abs(flat) > 0, jnp.sign(flat), guesses)
    move = jnp.where(turn < len(STEPS), jnp.asarray(STEPS)[turn] * signs, move)
    move = jnp.clip(move.reshape(centre.shape) * points.scale, -points.room, points.room)
    ends = jnp.concatenate([centre + move, centre - move]).astype(points.batches[1].dtype)
    return ends, jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf]), points.context)


def _tell(
    objective: Objective,
    probes: _Probes,
    points: Points,
    turn: Array,
    ends: Array,
    moved: Array,
    outputs: Array,
) -> Array:
    """The table with a probe's line, given the outputs at its ends and at the points."""
    up, down = (
        _loss_change(objective, outputs, half, points.aims[1]) for half in jnp.split(moved, 2)
    )
    upper, lower = jnp.split(widen(ends), 2)
    chord = ((upper - lower) / points.scale).reshape(len(outputs), -1)
    span = jnp.where(turn < len(STEPS), abs(chord).sum(1), jnp.linalg.norm(chord, axis=1))
    slopes = jnp.stack([(probes.gradient * chord).sum(1), up - down, abs(up + down)])
    slopes /= jnp.where(span > 0, span, 1)  # A feature's bounds may leave it no room.
    return probes.table.at[turn].set(jnp.vstack([slopes, span]).astype(probes.table.dtype))


def _slopes(probes: _Probes) -> Slopes:
    along_sign, noise, step = _along_sign(probes.table)
    claimed, measured, bend, span = probes.table[len(STEPS) :].transpose(1, 2, 0)
    # Noise hides from the bend if a step rounds away, and is greater if every feature moves.
    noisy = (measured == 0).at[:, -1].set(True)
    doubt = bend + jnp.where(noisy, noise[:, None] / jnp.where(span > 0, span, jnp.inf), 0)
    found = jnp.dstack([along_sign, jnp.stack([claimed, measured, doubt])])
    claimed, measured, doubt = found.reshape(3, 2, len(probes.coordinates), -1)
    return Slopes(
        claimed, measured, doubt, probes.coordinates, probes.along_zeros(step), step, noise
    )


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


def _loss_change(objective: Objective, outputs: Array, moved: Array, aim: Aim) -> Array:
    """How the loss changes when the outputs move."""
    if not objective.goal.trusts(objective.loss):
        return losses(objective, moved, aim) - losses(objective, outputs, aim)
    # A loss that is not under test is replaced by its tangent.
    return objective.linear_changes(outputs, moved, aim).reshape(len(outputs), -1).sum(1)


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
