"""The gradient check's verdict, drawn on the host."""

from dataclasses import replace

import jax
import numpy as np

from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.gradient.causes import diagnose, failure
from jaxrobust.checks.gradient.measurement import GradientEvidence

_TOLERANCE = 0.05  # The relative error up to which a probe agrees.
_CERTAINTY = 2  # By how many times its doubt an error must exceed that, to be a fault.
_MOST_DOUBT = 0.25  # A slope that is known less well shows nothing.
_MOST_ALONG_ZEROS = 0.2  # The slope that zero entries may have, as a share of a typical one.
_BLURRED = 0.02  # The doubt above which rounding may hide a coordinate's error.
_NEARLY_ALL = 0.85
_CHANGED = 0.01  # A gradient that changes by more has not just been rounded differently.


def gradient_verdict(evidence: GradientEvidence) -> Check:
    """Judge one measurement, and name any fault. Index a vmapped one first."""
    evidence = jax.device_get(evidence)
    if (check := _screen(evidence)) is None:
        check = _compare(evidence)
    where = ", on a float32 copy of the model" * evidence.widened
    finding = f"{check.finding} The loss checked was {evidence.loss}{where}."
    recorded = {"loss": evidence.loss, "rows": evidence.inputs.rows.tolist()}
    spent = {"forwards": int(evidence.passes[0]), "backwards": int(evidence.passes[1])}
    return replace(check, finding=finding, evidence=recorded | spent | check.evidence)


def by_design(stages: int) -> str:
    """What is said of surrogates, whether the user wrote them or a repair did."""
    return f"The gradient differs by design: {stages} step(s) have a surrogate derivative (BPDA)."


def _screen(evidence: GradientEvidence) -> Check | None:
    """What shows in the gradient itself, with no need of differences."""
    _, usable, correct, saturated = evidence.inputs
    if not usable.any():
        why = "The loss is NaN or infinite on every input tried, so no gradient could be checked."
        todo = "Check the labels, and any log or division in the loss."
        return skipped("gradient", why, required=True, next_step=todo)
    if bad := int(evidence.non_finite):
        finding = f"{bad} of the gradient's {2 * evidence.gradient.size} entries are not finite."
        fix = "Look for a sqrt, log, norm or division at zero, also in the unused side of a where."
        return failure("non_finite", finding, fix, non_finite_entries=bad)
    if (zero := evidence.size == 0)[correct if correct.any() else ~correct].all():
        rows = int(zero.sum())
        finding = f"The gradient is all zero on {rows} of {len(zero)} inputs, "
        if saturated[zero].all():
            finding += "because the softmax is saturated, so small changes of the logits are lost."
            fix = "Attack with loss=jrb.margin or jrb.log_odds, on logits that have had no softmax."
            return failure("zero", finding, fix, zero_rows=rows, reason="saturated")
        finding += "because a step of the model is flat or detached. PGD cannot move on it."
        fix = (
            "Find the step (rounding, a comparison, an integer cast, stop_gradient, detach, "
            "no_grad, or a trip through NumPy or Pillow) and wrap it in jrb.bpda. If the output "
            "is a vote or a look-up, pass a smooth model of the same task as search_model=."
        )
        return failure("zero", finding, fix, zero_rows=rows, reason="detached")
    on_repeat, among_others = evidence.change > _CHANGED
    if on_repeat and among_others:
        finding = "Two calls on the same batch gave different gradients, so it cannot be checked."
        fix = "Turn Dropout off, or draw the noise from a key and pass stochastic=True."
        return Check("gradient", Verdict.INCONCLUSIVE, finding, fix)
    if among_others:
        finding = "An input's gradient changed when the other inputs of its batch did."
        fix = "Put BatchNorm in inference mode, and reduce nothing over the batch but the loss."
        return failure("row_coupling", finding, fix)
    return None


def _compare(evidence: GradientEvidence) -> Check:
    error, doubt, flat = _relative(evidence)
    close, agrees = error <= _TOLERANCE, error <= _TOLERANCE + doubt
    wrong = (error > _TOLERANCE + _CERTAINTY * doubt).all(0)  # A kink misleads at one point only.
    # Noise can excuse any coordinate, so the slope along the gradient's sign has to be resolved.
    resolved = (agrees & (doubt <= (_TOLERANCE if flat else _MOST_DOUBT)))[..., 0].any(0)
    passed = resolved.mean() >= 0.75 and agrees.any(0).mean() >= _NEARLY_ALL
    figures = {
        "step": float(np.median(evidence.slopes.step)),
        "noise": float(np.median(evidence.slopes.noise)),
        "probes": wrong.size,
        "coordinates": evidence.slopes.coordinates.size,
        "agreeing": int(close.any(0).sum()),
        "non_smooth": int(np.sum(close[0] != close[1])),
        "confirmed_wrong": int(wrong.sum()),
        "median_error": float(np.median(np.fmin(error, 2))),
        "bpda_stages": evidence.bpda_stages,
    }
    tally = f"{figures['agreeing']} of {wrong.size} finite differences match the gradient"
    if wrong.any() or (flat and not passed):
        check = diagnose(evidence, wrong)
        finding = check.finding + " The loss is flat where the gradient says it slopes." * flat
        return replace(check, finding=f"{finding} Only {tally}.", evidence=figures | check.evidence)
    if not passed:
        finding = f"Only {tally}, but the loss is too noisy or rough for them to be trusted."
        fix = "Run the model in float32. If it already is, wrap its non-smooth step in jrb.bpda."
        return Check("gradient", Verdict.INCONCLUSIVE, finding, fix, figures)
    along_zeros = error[..., -1].ravel()[evidence.slopes.along_zeros]
    # Where single coordinates are resolved, they would have shown a wrong zero themselves.
    blurred = np.median(doubt[..., 1:-1]) > _BLURRED
    if blurred and along_zeros.size and np.sqrt(np.mean(along_zeros**2)) > _MOST_ALONG_ZEROS:
        finding = (
            "The loss changes with features whose gradient is zero, and rounding hides whether "
            "those entries are wrong or only lie beside a kink."
        )
        fix = "Look for a step that detaches some features, or run the model in float32."
        return Check("gradient", Verdict.INCONCLUSIVE, finding, fix, figures)
    if noisy := np.sum(agrees.any(0) & ~close.any(0)):
        tally += f", and {noisy} more do so within the model's rounding noise"
    if stages := evidence.bpda_stages:
        tally = f"{by_design(stages)} With the surrogates run in their place, {tally}"
    return Check("gradient", Verdict.PASS, f"{tally}.", evidence=figures)


def _relative(evidence: GradientEvidence) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each probe's error and doubt, and whether the loss is flat where the gradient is not."""
    claimed, measured, doubt = np.asarray(evidence.slopes[:3], float)
    gradient = np.asarray(evidence.gradient, float).reshape(len(evidence.size), -1)
    size = np.maximum(abs(claimed), abs(measured)) + np.finfo(np.float32).tiny
    # A small entry is judged against a typical one.
    size[..., 1:] = np.maximum(size[..., 1:], np.sqrt(np.mean(gradient**2, 1, keepdims=True)))
    doubt = np.nan_to_num(doubt / size)
    # One probe's doubt may be small by luck. Coordinates have a long tail of kinks.
    if (moved := doubt[..., 1:-1][measured[..., 1:-1] != 0]).size:
        doubt[..., 1:-1] += np.quantile(moved, 0.9)
    doubt[..., -1] += np.median(doubt[..., -1])
    still = (measured == 0)[..., 1:-1][claimed[..., 1:-1] != 0]
    flat = still.sum() > _NEARLY_ALL * still.size
    return abs(claimed - measured) / size, doubt, bool(flat)
