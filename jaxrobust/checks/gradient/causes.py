"""Naming the fault: find the simplest correction under which the gradient agrees."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.gradient.measurement import GradientEvidence

_FITS = 0.1  # The relative error up to which a corrected entry agrees.
_FITTING_SHARE = 0.85
_MOST_CHANNELS = 8

Corrections = Iterator[tuple[Check, np.ndarray]]


def failure(cause: str, finding: str, fix: str, **figures: Any) -> Check:
    """The check that reports a fault."""
    return Check("gradient", Verdict.FAIL, finding, fix, figures, cause)


def diagnose(evidence: GradientEvidence, wrong: np.ndarray) -> Check:
    """Explain the probes that are confirmed `wrong`."""
    gradient, coordinates = np.asarray(evidence.gradient, float), evidence.slopes.coordinates
    if wrong.any() and not gradient[wrong.any(1)].any():
        finding = f"The gradient is all zero on {wrong.any(1).sum()} inputs whose loss is not flat."
        return failure("zero", finding, "Look for a step that is detached on some inputs.")
    claimed, measured, doubt = np.asarray(evidence.slopes[:3], float)
    ratios = claimed / np.where(doubt < 2 * _FITS * abs(measured), measured, np.nan)
    position = np.unravel_index(coordinates, gradient.shape[1:])
    true, slack = measured[0, :, 1:-1], doubt[0, :, 1:-1] + _median(doubt[0, :, 1:-1])

    def fit(corrected: np.ndarray) -> float:
        """The share that agree, of the coordinates that were wrong, or are large and clear."""
        flat = corrected.reshape(len(corrected), -1)
        entries = np.take_along_axis(flat, np.asarray(coordinates), 1)
        size, small = np.maximum(abs(entries), abs(true)), flat.std(1, keepdims=True) / 4
        telling = (size > np.maximum(small, 2 * slack)) | wrong[:, 1:-1]
        agree = (abs(entries - true) < _FITS * np.maximum(size, small) + slack)[telling]
        return float(agree.mean()) if len(agree) >= 6 or wrong[:, 1:-1].sum() > 1 else 0

    # The simplest explanation comes first, and a later one must fit clearly better.
    best, to_beat = _mismatch(wrong[:, 1:-1], position), max(_FITTING_SHARE, fit(gradient))
    for check, corrected in itertools.chain(
        _constant(gradient, ratios, measured[0, :, 0]),
        _layouts(gradient),
        _per_channel(gradient, ratios[..., 1:-1], position),
    ):
        if (share := fit(corrected)) > to_beat:
            best, to_beat = check, share + 0.05
    return best


def misshapen(found: tuple[int, ...], wanted: tuple[int, ...], **figures: Any) -> Check:
    """The fault of a gradient whose shape is not its input's."""
    finding = f"The gradient has shape {found}, for an input of shape {wanted}."
    fix = "Differentiate with respect to the input as given, before any resize or transpose."
    figures |= {"gradient_shape": list(found), "input_shape": list(wanted)}
    return failure("shape", finding, fix, **figures)


def or_batch_mean(check: Check, evidence: GradientEvidence, in_half_the_batch: Any) -> Check:
    """A constant factor is a mean over the batch if it doubles when the batch is halved."""
    n, factor = len(evidence.size), check.evidence["factor"]
    before, after = float(evidence.size.mean()), float(abs(in_half_the_batch).mean())
    figures = check.evidence | {key: check.evidence[key] + n for key in ("forwards", "backwards")}
    if abs(after - 2 * before) > before / 4:
        return replace(check, evidence=figures)
    finding = f"The gradient doubles from a batch of {2 * n} to one of {n}: the loss is a mean."
    fix = 'Sum the loss over the batch, as with CrossEntropyLoss(reduction="sum").'
    figures |= {"batch_sizes": [2 * n, n], "factors": [factor, factor * after / before]}
    return failure("batch_mean", finding, fix, **figures)


def _median(values: np.ndarray) -> float:
    return float(np.nanmedian(values)) if np.isfinite(values).any() else np.nan


def _constant(gradient: np.ndarray, ratios: np.ndarray, uphill: np.ndarray) -> Corrections:
    factor, rose = _median(ratios), int(np.sum(uphill < 0))
    finding = f"The gradient is {factor:.3g} times what finite differences give."
    if factor < 0:
        finding += f" A small step against it raised the loss on {rose} of {len(uphill)} inputs."
        fix = "Negate it. It may be the gradient of a log-likelihood, or of a targeted loss."
        figures = {"factor": factor, "loss_rose_downhill": rose}
        yield failure("sign", finding, fix, **figures), gradient / factor
    elif factor > 0 and abs(factor - 1) > _FITS / 4:
        fix = (
            "Differentiate through the preprocessing too: a missing division by std, 255 or a "
            f"temperature gives such a factor. A mean over the batch gives 1/{2 * len(gradient)}."
        )
        yield failure("scale", finding, fix, factor=factor), gradient / factor


def _layouts(gradient: np.ndarray) -> Corrections:
    shape, axes = gradient.shape, range(1, gradient.ndim)

    def check(how: str) -> Check:
        fix = "Undo on the gradient every transpose, flip or channel swap that the input is given."
        return failure("layout", f"The gradient is only right once {how}.", fix, correction=how)

    for order in itertools.islice(itertools.permutations(axes), 1, 24):
        full = (0, *order)
        stored, back = gradient.reshape([shape[i] for i in full]), tuple(np.argsort(full).tolist())
        how = f"reshaped to {stored.shape[1:]} and transposed by {back}"
        yield check(how), stored.transpose(back)
        how = f"transposed by {full} and reshaped to {shape[1:]}"
        yield check(how), gradient.transpose(full).reshape(shape)
    for axis in axes:
        if shape[axis] in (3, 4):
            for order in itertools.islice(itertools.permutations(range(shape[axis])), 1, None):
                yield check(f"axis {axis} is put in the order {order}"), gradient.take(order, axis)
        elif shape[axis] > 1:
            yield check(f"axis {axis} is reversed"), np.flip(gradient, axis)


def _per_channel(gradient: np.ndarray, ratios: np.ndarray, position: Any) -> Corrections:
    most = max(_MOST_CHANNELS, position[0].size // 3 * (gradient.ndim == 2))
    fix = "Differentiate through the normalisation too: these are likely the channels' std."
    for axis, (size, index) in enumerate(zip(gradient.shape[1:], position, strict=True), 1):
        factors = [_median(ratios[:, index == i]) for i in range(size if size <= most else 0)]
        if len(factors) > 1 and all(factor > 0 for factor in factors):
            listed = ", ".join(f"{factor:.3g}" for factor in factors)
            finding = f"Along axis {axis}, the gradient is ({listed}) times the true one."
            corrected = (gradient.swapaxes(axis, -1) / factors).swapaxes(axis, -1)
            yield failure("scale", finding, fix, axis=axis, factors=factors), corrected


def _mismatch(wrong: np.ndarray, position: Any) -> Check:
    finding = "The gradient is not that of the loss, and no sign, factor or transpose explains it."
    if wrong.any():
        spans = ", ".join(f"{index[wrong].min()}:{index[wrong].max() + 1}" for index in position)
        finding += f" The wrong coordinates lie within [{spans}]."
    fix = (
        "Check that the gradient and the predictions use the same loss, weights and preprocessing. "
        "If the gradient is a deliberate surrogate, declare it with jrb.bpda."
    )
    return failure("mismatch", finding, fix)
