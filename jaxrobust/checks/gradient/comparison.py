"""Choosing a step, comparing, and retesting whatever disagrees."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrobust.checks.gradient.probes import Meter, Probes, Reading, Site, rms
from jaxrobust.checks.gradient.surfaces import BATCH

TOLERANCE = 0.05
"""The relative error up to which a probe agrees."""

_STEP_RATIO = 4.0
_STEPS = 6
_LARGEST_STEP = 0.25
_NEARBY = 0.02
"""How far a nearby point lies from the input on every feature, as a fraction of the scale."""

_RESERVES = (64, 44, 20)
"""The passes that each round of retests leaves for the later ones."""

_CERTAINTY = 2
"""How many times the doubt a disagreement must be, to count as a fault."""


class Comparison(NamedTuple):
    """How each probe came out.

    Attributes:
        step: The chosen step, as a fraction of the inputs' scale.
        error: Each probe's smallest relative error, over its tests.
        non_smooth: It disagreed at the input, where the loss has a kink, and agreed nearby.
        confirmed: It disagreed in every test, while the differences agreed with each other.
        site: The points of the retests, which are clear of ties.
    """

    step: float
    error: np.ndarray
    non_smooth: np.ndarray
    confirmed: np.ndarray
    site: Site

    @property
    def agrees(self) -> np.ndarray:
        """Which probes agreed in some test."""
        return self.error <= TOLERANCE


def compare(
    meter: Meter, site: Site, probes: Probes, rng: np.random.Generator, budget: int
) -> Comparison:
    """Test every probe, and retest those that disagree while `budget` forward passes allow."""
    step = _choose_step(meter, site, probes)
    everything = np.arange(len(probes.row))
    first = meter.read(site, probes, everything, np.asarray(step))
    error = first.errors(site.gradient)
    confirmed = np.zeros(len(error), bool)
    if not (disagreed := error > TOLERANCE).any():
        return Comparison(step, error, disagreed, confirmed, site)

    nearby = meter.visit(_nearby(meter, site, rng))
    roughness = _roughness(first, site)
    retests: list[Reading] = []
    suspects, ranking = everything, error.copy()
    for turn, factor in enumerate(_retest_factors(first, site, step)):
        # Keep enough back for the worst probes to get all their tests.
        most = (budget - meter.surfaces.forwards - _RESERVES[turn]) // BATCH * BATCH // 2
        suspects = suspects[error[suspects] > TOLERANCE]
        suspects = np.sort(suspects[np.argsort(-ranking[suspects])[: max(most, BATCH // 2)]])
        if not suspects.size:
            break
        retests.append(meter.read(nearby, probes, suspects, np.asarray(step * factor)))
        error[suspects] = np.minimum(error[suspects], retests[-1].errors(nearby.gradient))
        ranking[suspects] = _clarity(retests[-1], nearby)
    else:
        faulty = _is_fault(retests, nearby, suspects, roughness) & (error[suspects] > TOLERANCE)
        confirmed[suspects] = faulty
    if 0 < confirmed.sum() <= BATCH // 2:
        # A deep network's own kinks can mimic a few faults, but not at two unrelated points.
        other, few = meter.visit(_nearby(meter, site, rng)), np.flatnonzero(confirmed)
        again = meter.read(other, probes, few, np.asarray(step / _STEP_RATIO))
        error[few] = np.minimum(error[few], again.errors(other.gradient))
        confirmed[few] = (error[few] > TOLERANCE) & (_clarity(again, other) > _CERTAINTY)

    gap = np.abs(first.claimed(site.gradient) - first.measured)
    kinked = disagreed & (error <= TOLERANCE) & (_CERTAINTY * first.doubt > gap)
    return Comparison(step, error, kinked, confirmed, nearby)


def _retest_factors(first: Reading, site: Site, step: float) -> tuple[float, float, float]:
    """Smaller steps cross fewer kinks, so take two of them if rounding allows."""
    typical = np.sqrt(np.mean(np.nan_to_num(first.measured) ** 2))
    tiny = step / _STEP_RATIO**2
    quiet = (
        np.median(site.noise)
        < tiny * np.median(rms(site.gradient).clip(max=typical)) * TOLERANCE / 4
    )
    return 1 / _STEP_RATIO, 1.0, 1 / _STEP_RATIO**2 if quiet else _STEP_RATIO


def _roughness(reading: Reading, site: Site) -> np.ndarray:
    """For each row, a doubt that its probes commonly have. One probe may have less by luck."""
    doubt = np.nan_to_num(reading.doubt)
    return np.array([np.median(doubt[reading.row == row]) for row in range(len(site.x))])


def _choose_step(meter: Meter, site: Site, probes: Probes) -> float:
    """The step at which the differences agree best with those at the steps on either side.

    The claimed gradient has no say, so a wrong one cannot pick a step that flatters it.
    """
    balanced = float(jnp.finfo(site.x.dtype).eps) ** (1 / 3)  # Rounding against curvature.
    steps = min(balanced * _STEP_RATIO**2.5, _LARGEST_STEP) / _STEP_RATIO ** np.arange(_STEPS)
    which = np.tile(probes.random, _STEPS)
    reading = meter.read(site, probes, which, steps.repeat(len(probes.random)))
    slopes = reading.measured.reshape(_STEPS, -1)
    with np.errstate(divide="ignore", invalid="ignore"):
        size = np.maximum(np.abs(slopes[1:]), np.abs(slopes[:-1]))
        change = np.abs(np.diff(slopes, axis=0)) / size
    # A step that does not move the loss at all is no better than one that moves it at random.
    change = np.median(np.where(np.isfinite(change), change, 2), axis=1)
    return float(steps[1 + np.argmin(change[1:] + change[:-1])])


def _nearby(meter: Meter, site: Site, rng: np.random.Generator) -> np.ndarray:
    """A point off the ties and clipping bounds that real inputs sit on."""
    low, high, scale = meter.domain
    x = site.x.astype(scale.dtype)
    middle = np.clip((x.min() + x.max()) / 2, low, high)
    inward = np.where((x < middle) | (x <= low), 1, -1)
    moved = x + inward * _NEARBY * scale * (0.5 + rng.random(x.shape, np.float32))
    return np.clip(moved, low, high).astype(site.x.dtype).reshape(-1, *meter.shape)


def _clarity(reading: Reading, site: Site) -> np.ndarray:
    """How many times its doubt each disagreement is."""
    gap = np.abs(reading.claimed(site.gradient) - reading.measured)
    floor = TOLERANCE * rms(site.gradient)[reading.row] + np.finfo(float).tiny
    return np.nan_to_num(gap / (reading.doubt + floor))


def _is_fault(
    retests: list[Reading], site: Site, suspects: np.ndarray, roughness: np.ndarray
) -> np.ndarray:
    """Whether all the steps give one slope, which is clearly not the claimed one."""
    gaps, doubts = [], []
    for reading in retests:
        at = np.searchsorted(reading.which, suspects)
        gaps.append((reading.claimed(site.gradient) - reading.measured)[at])
        doubts.append(reading.doubt[at])
    doubt = np.maximum(np.median(doubts, axis=0), roughness[retests[-1].row])
    return np.abs(gaps).min(0) > _CERTAINTY * (np.ptp(gaps, axis=0) + doubt)
