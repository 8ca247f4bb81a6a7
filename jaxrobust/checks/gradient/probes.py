"""Where the gradient is probed, and the finite differences there."""

from typing import NamedTuple

import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.checks.gradient.errors import relative_error
from jaxrobust.checks.gradient.surfaces import Surfaces
from jaxrobust.objectives.goals import Aim

MOST_CHANNELS = 8
"""An axis up to this long is treated as one of channels."""

_RANDOM_DIRECTIONS = 2


class Domain(NamedTuple):
    """For each flat feature, its bounds, and the scale that steps are a fraction of."""

    low: np.ndarray
    high: np.ndarray
    scale: np.ndarray


class Probes(NamedTuple):
    """Lines to differentiate along: first coordinates, and then directions of length one.

    The directions are the random ones, in rounds over the rows, and last each row's own gradient.
    """

    row: np.ndarray
    coordinate: np.ndarray
    direction: np.ndarray

    @property
    def random(self) -> np.ndarray:
        """The probe that is each row's first random direction."""
        return len(self.coordinate) + np.arange(self.row.max() + 1)

    @property
    def uphill(self) -> np.ndarray:
        """The probe along each row's own gradient."""
        return np.arange(len(self.row) - self.row.max() - 1, len(self.row))


class Site(NamedTuple):
    """One point for each row, with the loss, its rounding noise and the claimed gradient there.

    Points and gradients are flat, and gradients are in units of `Domain.scale`.
    """

    x: np.ndarray
    loss: np.ndarray
    noise: np.ndarray
    gradient: np.ndarray


class Reading(NamedTuple):
    """Finite differences along some probes.

    Attributes:
        which: The probes' numbers, with coordinates before directions.
        row: The row of each.
        measured: The slope of the loss. NaN where the step rounded away.
        doubt: Half the gap between the slopes on the two sides, plus rounding noise.
        coordinate: The coordinates among the probes.
        chord: For each direction, the unit vector between the two points really scored.
    """

    which: np.ndarray
    row: np.ndarray
    measured: np.ndarray
    doubt: np.ndarray
    coordinate: np.ndarray
    chord: np.ndarray

    def claimed(self, gradient: np.ndarray) -> np.ndarray:
        """The slopes that a flat gradient implies."""
        n = len(self.coordinate)
        along = (self.chord @ gradient.T)[np.arange(len(self.chord)), self.row[n:]]
        return np.concatenate([gradient[self.row[:n], self.coordinate], along])

    def errors(self, gradient: np.ndarray) -> np.ndarray:
        """The relative error of a flat gradient along each probe. Infinite where unmeasured."""
        errors = relative_error(self.claimed(gradient), self.measured, rms(gradient)[self.row], np)
        return np.where(np.isnan(errors), np.inf, errors)


def rms(gradient: np.ndarray) -> np.ndarray:
    """The size of a typical entry in each row."""
    return np.sqrt(np.einsum("ij,ij->i", gradient, gradient) / gradient.shape[1])


def choose_probes(
    rng: np.random.Generator, gradient: np.ndarray, shape: tuple[int, ...], count: int
) -> Probes:
    """Spread `count` coordinates a row over all channels and regions, and add directions.

    Every coordinate comes from its own cell of a partition. In half of the cells it is drawn
    uniformly, which finds entries that are wrongly small. In the rest it is drawn in proportion to
    the gradient's square, where rounding matters least.
    """
    rows, size = gradient.shape
    total = rows * count
    order = _by_channel_and_region(shape)
    edges = np.arange(total + 1) * size // total
    row = np.concatenate([rng.permutation(rows) for _ in range(count)])
    coordinate = np.empty(total, int)
    for cell, draw in enumerate(rng.random(total)):
        members = order[edges[cell] : max(edges[cell + 1], edges[cell] + 1)]
        weights = np.cumsum(gradient[row[cell], members] ** 2) if cell % 2 else np.zeros(1)
        at = np.searchsorted(weights, draw * weights[-1]) if weights[-1] else draw * len(members)
        coordinate[cell] = members[int(at)]
    signs = rng.integers(0, 2, (_RANDOM_DIRECTIONS * rows, size), np.int8) * 2 - 1
    lengths = np.sqrt(size) * rms(gradient)[:, None]
    direction = np.concatenate([signs / np.sqrt(size), gradient / np.where(lengths, lengths, 1)])
    rounds = np.tile(np.arange(rows), _RANDOM_DIRECTIONS + 1)
    return Probes(np.concatenate([row, rounds]), coordinate, direction.astype(np.float32))


def _by_channel_and_region(shape: tuple[int, ...]) -> np.ndarray:
    """Flat indices, ordered so that any run of them is a compact patch of one channel."""
    axes = sorted(range(len(shape)), key=lambda axis: shape[axis] > MOST_CHANNELS)
    index = np.arange(np.prod(shape)).reshape(shape).transpose(axes)
    if index.ndim < 2 or index.shape[-2] <= MOST_CHANNELS:
        return index.ravel()
    strips = np.array_split(index.reshape(-1, *index.shape[-2:]), 4, axis=2)
    return np.concatenate([strip.reshape(len(strip), -1) for strip in strips], axis=1).ravel()


class Meter:
    """Takes finite differences of the loss, through the prediction surface alone."""

    def __init__(
        self, surfaces: Surfaces, aim: Aim, domain: Domain, shape: tuple[int, ...]
    ) -> None:
        self.surfaces, self.aim, self.domain, self.shape = surfaces, aim, domain, shape

    def visit(self, x: np.ndarray, gradient: np.ndarray | None = None) -> Site:
        """Score one point for each row twice, which shows any randomness in the model."""
        rows = np.tile(np.arange(len(x)), 2)
        outputs = self.surfaces.predict(x[rows])
        loss, noise = loss_and_noise(self.surfaces, outputs, take_rows(self.aim, rows))
        first, second = loss.reshape(2, -1)
        if gradient is None:
            gradient = self.surfaces.gradient(x, self.aim)
        flat = gradient.reshape(len(x), -1) * self.domain.scale
        return Site(x.reshape(len(x), -1), first, noise[: len(x)] + abs(first - second), flat)

    def read(self, site: Site, probes: Probes, which: np.ndarray, step: np.ndarray) -> Reading:
        """Difference the loss along the chosen probes, stopping at the bounds."""
        low, high, scale = self.domain
        row, step = probes.row[which], np.broadcast_to(step, which.shape)
        n = int(np.sum(which < len(probes.coordinate)))
        at, first = probes.coordinate[which[:n]], np.arange(n)
        points = np.empty((2, len(row), site.x.shape[1]), site.x.dtype)
        points[:, :n] = site.x[row[:n]]

        centre = site.x[row[:n], at].astype(np.float64)
        move = step[:n] * scale[at]
        points[:, first, at] = np.clip([centre + move, centre - move], low[at], high[at])
        sides = np.abs(points[:, first, at].astype(np.float64) - centre) / scale[at]

        centres = site.x[row[n:]].astype(scale.dtype)
        moves = probes.direction[which[n:] - len(probes.coordinate)] * scale
        moves *= step[n:, None]
        points[0, n:], points[1, n:] = (np.clip(centres + s * moves, low, high) for s in (1, -1))
        chord = (points[0, n:].astype(scale.dtype) - points[1, n:].astype(scale.dtype)) / scale
        length = np.sqrt(np.einsum("ij,ij->i", chord, chord, dtype=np.float64))
        sides = np.concatenate([sides, [length / 2] * 2], axis=1)

        outputs = self.surfaces.predict(points.reshape(-1, *self.shape))
        up, down = self.surfaces.losses(outputs, take_rows(self.aim, np.tile(row, 2))).reshape(
            2, -1
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            span = np.where(sides.sum(0) > 0, sides.sum(0), np.nan)
            bend = np.abs((up - site.loss[row]) / sides[0] - (site.loss[row] - down) / sides[1]) / 2
            doubt = np.where(np.isfinite(bend), bend, 0) + site.noise[row] / span
            chord = np.nan_to_num(chord / length[:, None], copy=False)
        return Reading(which, row, (up - down) / span, doubt, at, chord)


def loss_and_noise(
    surfaces: Surfaces, outputs: np.ndarray, aim: Aim
) -> tuple[np.ndarray, np.ndarray]:
    """The loss, and how far it moves when each output is off by one rounding."""
    wide = outputs.astype(np.float64)
    size = np.abs(np.nan_to_num(wide, posinf=0, neginf=0)).reshape(len(wide), -1).max(1)
    rounding = (output_precision(outputs) * size).reshape((-1,) + (1,) * (wide.ndim - 1))
    shaken = wide + rounding * np.random.default_rng(0).standard_normal((3, *wide.shape))
    rows = np.tile(np.arange(len(wide)), 4)
    losses = surfaces.losses(np.concatenate([wide, *shaken]), take_rows(aim, rows)).reshape(4, -1)
    with np.errstate(invalid="ignore"):
        return losses[0], np.abs(losses[1:] - losses[0]).mean(0) + np.spacing(np.abs(losses[0]))


def output_precision(outputs: np.ndarray) -> float:
    """The relative precision that the outputs really have, whatever dtype they come in."""
    mantissa = np.frexp(outputs[np.isfinite(outputs)].astype(np.float64))[0]
    for bits in (8, 11, 24):  # bfloat16, float16, float32
        if not np.any(np.ldexp(mantissa, bits) % 1):
            return 2.0 ** (1 - bits)
    return 2.0**-52
