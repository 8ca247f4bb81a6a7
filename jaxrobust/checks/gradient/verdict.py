"""The gradient check's verdict, drawn on the host."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.gradient.causes import Cause, diagnose
from jaxrobust.checks.gradient.comparison import TOLERANCE, compare
from jaxrobust.checks.gradient.measurement import GradientEvidence

_AGREEING_SHARE = 0.85
_MOST_DOUBT = 0.25  # Relative to the slope. One that is known less well shows nothing.
_CHANGED = 1e-2  # A gradient that changes by more has not just been rounded differently.


def gradient_verdict(evidence: GradientEvidence) -> Check:
    """Judge one measurement, and name any fault. Index a vmapped one first."""
    evidence = jax.device_get(evidence)
    check = _judge(evidence)
    finding = "On a float32 copy of the program: " * evidence.widened + check.finding
    finding += f" The loss checked was {evidence.loss}."
    if check.passed:
        finding += (
            " This shows that the gradient belongs to the predictions, not that they are the "
            "deployed model's: check_fidelity tests that."
        )
    recorded = {
        "loss": evidence.loss,
        "rows": evidence.rows.tolist(),
        "forwards": int(evidence.forwards),
        "backwards": int(evidence.backwards),
    }
    return replace(check, finding=finding, evidence=recorded | check.evidence)


def failure(cause: Cause, figures: dict[str, Any] | None = None) -> Check:
    """The check that reports a fault."""
    figures = (figures or {}) | cause.evidence
    return Check("gradient", Verdict.FAIL, cause.finding, cause.fix, figures, cause.name)


def _judge(evidence: GradientEvidence) -> Check:
    if not evidence.usable.any():
        return skipped("gradient", "No row tried has a finite loss.", required=True)
    if cause := _non_finite(evidence) or _vanished(evidence) or _coupled(evidence):
        return failure(cause)
    if evidence.change_on_repeat > _CHANGED and evidence.change_with_batch > _CHANGED:
        finding = "Two calls on the same batch gave different gradients, so no step is usable."
        fix = "Turn Dropout off, or draw the noise from a key and pass stochastic=True."
        return Check("gradient", Verdict.INCONCLUSIVE, finding, fix)
    return _compared(evidence)


def _compared(evidence: GradientEvidence) -> Check:
    seen = compare(evidence)
    close, agrees = seen.within(0), seen.within(1).any(0)
    figures: dict[str, Any] = {
        "step": float(np.median(evidence.slopes.step)),
        "noise": float(np.median(evidence.slopes.noise)),
        "probes": agrees.size,
        "coordinates": agrees[:, 1:].size,
        "agreeing": int(close.any(0).sum()),
        "within_noise": int(np.sum(agrees & ~close.any(0))),
        "non_smooth": int(np.sum(close.any(0) & ~close.all(0))),
        "confirmed_wrong": int(seen.wrong.sum()),
        "median_error": float(np.median(np.minimum(seen.error, 2))),
        "bpda_stages": evidence.bpda_stages,
    }
    tally = f"{figures['agreeing']} of {agrees.size} probes agree with the predictions"
    if seen.wrong.any():
        cause = diagnose(evidence, seen)
        return failure(cause._replace(finding=f"{cause.finding} {tally}."), figures)
    # Noise excuses any coordinate. The slope along the gradient's sign has to be resolved.
    resolved = (seen.within(1) & (seen.doubt <= _MOST_DOUBT * seen.size))[..., 0].any(0)
    if resolved.mean() < 0.75 or agrees.mean() < _AGREEING_SHARE:
        finding = (
            f"Only {tally}, but the differences do not agree with each other either: noise, low "
            "precision or a very rough loss leaves no usable step."
        )
        fix = "Check a float32 copy of the model. Wrap a rough stage in jrb.bpda."
        return Check("gradient", Verdict.INCONCLUSIVE, finding, fix, figures)
    if noisy := figures["within_noise"]:
        tally += f" to {TOLERANCE:.0%}, and {noisy} more to within their measured noise"
    if stages := evidence.bpda_stages:
        tally = (
            f"The gradient differs by design, at {stages} declared BPDA stage(s). With the "
            f"surrogates in the forward pass too, {tally}"
        )
    return Check("gradient", Verdict.PASS, f"{tally}.", evidence=figures)


def _non_finite(evidence: GradientEvidence) -> Cause | None:
    if not (bad := int(evidence.non_finite)):
        return None
    finding = f"{bad} of the gradient's {evidence.gradient.size} entries are NaN or infinite."
    fix = "Look for a sqrt, log, norm or division at zero, also in the unused side of a where."
    return Cause("non_finite", finding, fix, {"non_finite_entries": bad})


def _vanished(evidence: GradientEvidence) -> Cause | None:
    """A gradient that is zero on every input that an attack would be run on."""
    zero, correct = evidence.size == 0, evidence.correct
    if not zero[correct if correct.any() else ~correct].all():
        return None
    found = f"The gradient is all zero on {zero.sum()} of {len(zero)} inputs"
    if evidence.saturated[zero].all():
        return Cause(
            "zero",
            f"{found}, because the softmax is saturated: the loss does not respond to the logits.",
            "Attack with loss=jrb.margin or jrb.log_odds, on logits that have had no softmax.",
            {"zero_rows": int(zero.sum()), "reason": "saturated"},
        )
    return Cause(
        "zero",
        f"{found}, yet the loss responds to the logits: a step before them is detached or flat.",
        "Look for rounding, a comparison, an integer cast, stop_gradient, detach or no_grad. "
        "Wrap such a step in jrb.bpda.",
        {"zero_rows": int(zero.sum()), "reason": "detached"},
    )


def _coupled(evidence: GradientEvidence) -> Cause | None:
    if evidence.change_on_repeat > _CHANGED or not evidence.change_with_batch > _CHANGED:
        return None
    finding = "An input's gradient changed when the other rows of its batch did."
    fix = "Put BatchNorm in inference mode, and reduce nothing over the batch but the summed loss."
    return Cause("row_coupling", finding, fix, {})
