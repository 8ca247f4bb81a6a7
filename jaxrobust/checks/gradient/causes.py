"""Naming the fault: find the simplest correction under which the gradient agrees."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxrobust.checks.gradient.comparison import TOLERANCE, Comparison
from jaxrobust.checks.gradient.differences import MOST_CHANNELS
from jaxrobust.checks.gradient.measurement import GradientEvidence

_FITS = 2 * TOLERANCE
_FITTING_SHARE = 0.85


class Cause(NamedTuple):
    """A fault's id, what showed it, the fix, and any further evidence."""

    name: str
    finding: str
    fix: str
    evidence: dict[str, Any]


Corrections = Iterator[tuple[Cause, np.ndarray]]


def diagnose(evidence: GradientEvidence, seen: Comparison) -> Cause:
    """Explain a confirmed disagreement."""
    gradient, rows = np.asarray(evidence.gradient, np.float64), len(evidence.rows)
    if not gradient[wrong_rows := seen.wrong.any(1)].any():
        finding = f"The gradient is all zero on {wrong_rows.sum()} inputs whose loss does move."
        fix = "Look for a step that is detached, or run without gradients, on some inputs."
        return Cause("zero", finding, fix, {})
    coordinates = np.asarray(evidence.slopes.coordinates[:rows])
    position = np.unravel_index(coordinates, gradient.shape[1:])
    measured, doubt = seen.measured[0, :, 1:], seen.doubt[0, :, 1:]

    def fit(corrected: np.ndarray) -> float:
        """The share that agree, of the coordinates that are large and well measured."""
        flat = (corrected * evidence.scale).reshape(rows, -1)
        claimed = np.take_along_axis(flat, coordinates, 1)
        size = np.maximum(abs(claimed), abs(measured))
        telling = (size > np.sqrt(np.mean(flat**2, 1, keepdims=True)) / 4) & (doubt < size / 4)
        agree = abs(claimed - measured) < _FITS * size + doubt
        return float(np.mean(agree[telling])) if telling.sum() >= 4 else 0.0

    known = seen.doubt < 2 * _FITS * abs(seen.measured)
    ratios = np.where(known, seen.claimed, np.nan) / np.where(known, seen.measured, 1)
    # The simplest explanation comes first, and a later one must fit clearly better.
    best, best_fit = None, max(_FITTING_SHARE - 0.05, fit(gradient) - 0.05)
    for cause, corrected in itertools.chain(
        _constant(gradient, ratios, seen.measured[0, :, 0]),
        _layouts(gradient),
        _per_channel(gradient, ratios[..., 1:], position),
    ):
        if (share := fit(corrected)) > best_fit + 0.05:
            best, best_fit = cause, share
    return best or _mismatch(seen, position)


def _median(values: np.ndarray) -> float:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if known.size else np.nan


def _constant(gradient: np.ndarray, ratios: np.ndarray, uphill: np.ndarray) -> Corrections:
    factor = _median(ratios)
    finding = f"The gradient is {factor:.3g} times the true one."
    if factor < 0:
        rose = int(np.sum(uphill < 0))
        finding += f" A small step down it raised the loss on {rose} of {len(uphill)} inputs."
        fix = "Negate it. It may be the gradient of a log-likelihood, or of a targeted loss."
        evidence = {"factor": factor, "loss_rose_downhill": rose}
        yield Cause("sign", finding, fix, evidence), gradient / factor
    elif factor > 0 and abs(factor - 1) > TOLERANCE / 2:
        fix = (
            "Differentiate through the preprocessing too: a missing division by std, 255 or a "
            f"temperature gives such a factor. A mean over the batch gives 1/{2 * len(gradient)}."
        )
        yield Cause("scale", finding, fix, {"factor": factor}), gradient / factor


def _layouts(gradient: np.ndarray) -> Corrections:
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


def _per_channel(gradient: np.ndarray, ratios: np.ndarray, position: Any) -> Corrections:
    shape = gradient.shape[1:]
    for axis, size in enumerate(shape):
        if not 1 < size <= max(MOST_CHANNELS, position[0].size // 3 * (len(shape) == 1)):
            continue
        factors = np.array([_median(ratios[:, position[axis] == index]) for index in range(size)])
        if (factors > 0).all():
            listed = ", ".join(f"{factor:.3g}" for factor in factors)
            cause = Cause(
                "scale",
                f"Along axis {axis + 1}, the gradient is ({listed}) times the true one.",
                "Differentiate through the normalisation too: these are likely the channels' std.",
                {"axis": axis + 1, "factors": factors.tolist()},
            )
            yield cause, gradient / factors.reshape((-1,) + (1,) * (len(shape) - axis - 1))


def _mismatch(seen: Comparison, position: Any) -> Cause:
    finding = "No sign, factor or layout explains it."
    if (wrong := seen.wrong[:, 1:]).any():
        spans = ", ".join(f"{index[wrong].min()}:{index[wrong].max() + 1}" for index in position)
        finding += f" The wrong coordinates lie within [{spans}]."
    if np.mean(seen.measured == 0) > 0.5:
        finding += " The loss is flat where the gradient is not."
    fix = (
        "Check that the gradient and the predictions use the same loss, weights and preprocessing. "
        "If the gradient is a deliberate surrogate, declare it with jrb.bpda."
    )
    return Cause("mismatch", finding, fix, {})
