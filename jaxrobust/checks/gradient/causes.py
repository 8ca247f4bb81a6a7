"""Naming the fault: find the simplest correction under which the gradient agrees."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.checks.gradient.comparison import TOLERANCE, Comparison
from jaxrobust.checks.gradient.probes import MOST_CHANNELS, Meter, Probes, Reading, rms

_FITS = 2 * TOLERANCE
_FITTING_SHARE = 0.85


class Cause(NamedTuple):
    """A fault's name, what showed it, the fix, and any further evidence."""

    name: str
    finding: str
    fix: str
    evidence: dict[str, Any]


class _Evidence(NamedTuple):
    """A reading of every probe, with the gradient in the input's own units and shape."""

    reading: Reading
    gradient: np.ndarray
    scale: np.ndarray

    def flat(self, gradient: np.ndarray) -> np.ndarray:
        return gradient.reshape(len(gradient), -1) * self.scale

    def telling(self, gradient: np.ndarray) -> np.ndarray:
        """The probes that are measured well, and where one side is too large to agree trivially."""
        flat, reading = self.flat(gradient), self.reading
        size = np.maximum(np.abs(reading.measured), np.abs(reading.claimed(flat)))
        return (size > 0.25 * rms(flat)[reading.row]) & (reading.doubt < _FITS * size)

    def fit(self, corrected: np.ndarray) -> float:
        """The share of the telling probes that agree with a corrected gradient."""
        telling = self.telling(corrected)
        errors = self.reading.errors(self.flat(corrected))[telling]
        return float(np.mean(errors < _FITS)) if len(errors) >= 4 else 0.0

    def ratios(self) -> np.ndarray:
        """Claimed over measured, and NaN where that is poorly known."""
        reading = self.reading
        known = reading.doubt < _FITS * np.abs(reading.measured)
        claimed = reading.claimed(self.flat(self.gradient))
        return np.where(known, claimed, np.nan) / np.where(known, reading.measured, 1)


def diagnose(meter: Meter, probes: Probes, comparison: Comparison) -> Cause:
    """Explain a confirmed disagreement."""
    site, scale = comparison.site, meter.domain.scale
    reading = meter.read(site, probes, np.arange(len(probes.row)), np.asarray(comparison.step))
    seen = _Evidence(reading, (site.gradient / scale).reshape(-1, *meter.shape), scale)
    wrong_rows = np.unique(probes.row[comparison.confirmed])
    if not site.gradient[wrong_rows].any():
        return Cause(
            "zero",
            f"The gradient is all zero on {len(wrong_rows)} of the inputs, whose loss does move.",
            "Look for a step that is detached, or run without gradients, on some inputs.",
            {},
        )
    candidates = [*_constant(seen, meter, probes), *_layouts(seen), *_per_channel(seen)]
    # The simplest explanation comes first, and a later one must fit clearly better.
    best, best_fit = None, _FITTING_SHARE - 0.05
    for cause, corrected in candidates:
        if (fit := seen.fit(corrected)) > best_fit + 0.05:
            best, best_fit = cause, fit
    if best is not None and best_fit > seen.fit(seen.gradient):
        return _batch_mean(meter, comparison, best) or best
    return _mismatch(seen, probes, comparison)


def _median(values: np.ndarray) -> float:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if known.size else np.nan


def _constant(seen: _Evidence, meter: Meter, probes: Probes) -> Iterator[tuple[Cause, np.ndarray]]:
    factor = _median(seen.ratios())
    if not np.isfinite(factor) or factor == 0 or abs(factor - 1) < TOLERANCE / 2:
        return
    if factor < 0:
        rose = int(np.sum(seen.reading.measured[probes.uphill] < 0))
        cause = Cause(
            "sign",
            f"The gradient is {factor:.3g} times the true one, and a small step down it raised the "
            f"loss on {rose} of {len(probes.uphill)} inputs.",
            "Negate it. It may be the gradient of a log-likelihood, or of a targeted loss.",
            {"factor": factor, "loss_rose_downhill": rose},
        )
    else:
        cause = Cause(
            "scale",
            f"The gradient is {factor:.3g} times the true one.",
            "Differentiate through the preprocessing too: a missing division by std, 255 or a "
            "temperature gives such a factor.",
            {"factor": factor},
        )
    yield cause, seen.gradient / factor


def _batch_mean(meter: Meter, comparison: Comparison, cause: Cause) -> Cause | None:
    """A constant factor is a mean over the batch if it changes with the batch as 1/N does."""
    site = comparison.site
    rows = len(site.x)
    if cause.name != "scale" or "factor" not in cause.evidence:
        return None
    fewer = slice(rows - 1)
    again = meter.surfaces.gradient(
        site.x[fewer].reshape(-1, *meter.shape), take_rows(meter.aim, fewer)
    )
    before = site.gradient[fewer] / meter.domain.scale
    growth = float(np.linalg.norm(again) / np.linalg.norm(before))
    if abs(growth * (rows - 1) / rows - 1) > 0.01:
        return None
    factor = cause.evidence["factor"]
    return Cause(
        "batch_mean",
        f"The gradient is {factor:.3g} times the true one in a batch of {rows}, and "
        f"{factor * growth:.3g} times in a batch of {rows - 1}: the loss is a mean over the batch.",
        'Sum the loss over the batch, as with CrossEntropyLoss(reduction="sum").',
        {"factor": factor, "batch_sizes": [rows, rows - 1], "factors": [factor, factor * growth]},
    )


def _layouts(seen: _Evidence) -> Iterator[tuple[Cause, np.ndarray]]:
    gradient = seen.gradient
    shape, axes = gradient.shape, range(1, gradient.ndim)

    def cause(how: str) -> Cause:
        fix = "Undo on the gradient every transpose, flip or channel swap that the input is given."
        return Cause("layout", f"The gradient agrees once {how}.", fix, {"correction": how})

    for order in itertools.islice(itertools.permutations(axes), 1, 24):
        full = (0, *order)
        stored = gradient.reshape([shape[axis] for axis in full])
        back = tuple(np.argsort(full).tolist())
        yield (
            cause(f"reshaped to {stored.shape[1:]} and transposed by {back}"),
            stored.transpose(back),
        )
        how = f"transposed by {full} and reshaped to {shape[1:]}"
        yield cause(how), gradient.transpose(full).reshape(shape)
    for axis in axes:
        if shape[axis] in (3, 4):
            for channels in itertools.islice(itertools.permutations(range(shape[axis])), 1, None):
                how = f"axis {axis} is put in the order {channels}"
                yield cause(how), gradient.take(channels, axis)
        elif shape[axis] > 1:
            yield cause(f"axis {axis} is reversed"), np.flip(gradient, axis)


def _per_channel(seen: _Evidence) -> Iterator[tuple[Cause, np.ndarray]]:
    shape, coordinates = seen.gradient.shape[1:], seen.reading.coordinate
    ratios, position = seen.ratios()[: len(coordinates)], np.unravel_index(coordinates, shape)
    for axis, size in enumerate(shape):
        if not 1 < size <= max(MOST_CHANNELS, len(coordinates) // 3 * (len(shape) == 1)):
            continue
        factors = np.array([_median(ratios[position[axis] == index]) for index in range(size)])
        if not (factors > 0).all():
            continue
        listed = ", ".join(f"{factor:.3g}" for factor in factors)
        cause = Cause(
            "scale",
            f"Along axis {axis + 1}, the gradient is ({listed}) times the true one.",
            "Differentiate through the normalisation too: these are likely the channels' std.",
            {"axis": axis + 1, "factors": factors.tolist()},
        )
        yield cause, seen.gradient / factors.reshape((-1,) + (1,) * (len(shape) - axis - 1))


def _mismatch(seen: _Evidence, probes: Probes, comparison: Comparison) -> Cause:
    wrong = probes.coordinate[comparison.confirmed[: len(probes.coordinate)]]
    finding = "No sign, factor or layout explains it."
    if wrong.size:
        position = np.unravel_index(wrong, seen.gradient.shape[1:])
        spans = ", ".join(f"{index.min()}:{index.max() + 1}" for index in position)
        finding += f" The wrong coordinates lie within [{spans}]."
    if np.mean(seen.reading.measured == 0) > 0.5:
        finding += " The loss is flat where the gradient is not."
    fix = (
        "Check that both surfaces use the same loss, weights and preprocessing. If the gradient is "
        "a deliberate surrogate, declare it with jrb.bpda."
    )
    return Cause("mismatch", finding, fix, {})
