"""Faults that show in the gradient itself, before any finite difference is taken."""

import numpy as np

from jaxrobust.checks.gradient.causes import Cause
from jaxrobust.checks.gradient.surfaces import Surfaces
from jaxrobust.objectives.goals import Aim

_COUPLING = 1e-2


def malformed(gradient: np.ndarray, x: np.ndarray) -> Cause | None:
    """The wrong shape, or values that are not finite."""
    if gradient.shape != x.shape:
        permuted = sorted(gradient.shape) == sorted(x.shape)
        return Cause(
            "shape",
            f"The gradient has shape {gradient.shape}, for an input of shape {x.shape}.",
            "Transpose it back to the input's layout."
            if permuted
            else "Differentiate with respect to the input as given, before any resize or reshape.",
            {"gradient_shape": list(gradient.shape), "input_shape": list(x.shape)},
        )
    if bad := int(np.sum(~np.isfinite(gradient))):
        return Cause(
            "non_finite",
            f"{bad} of the gradient's {gradient.size} entries are NaN or infinite.",
            "Look for a sqrt, log, norm or division at zero, also in the unused side of a where.",
            {"non_finite_entries": bad},
        )
    return None


def vanished(gradient: np.ndarray, correct: np.ndarray, saturated: np.ndarray) -> Cause | None:
    """A gradient that is zero on every input that an attack would be run on."""
    zero = ~np.any(gradient.reshape(len(gradient), -1), axis=1)
    attacked = correct if correct.any() else ~correct
    if not zero[attacked].all():
        return None
    found = f"The gradient is all zero on {zero.sum()} of {len(zero)} inputs"
    if saturated[zero].all():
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


def depends_on_mates(surfaces: Surfaces, x: np.ndarray, aim: Aim, gradient: np.ndarray) -> bool:
    """Whether the first row's gradient changes when the other rows do."""
    wide = x.astype(np.float64)
    mates = ((wide[::-1] + wide.min(0) + 2 * wide.mean(0)) / 4).astype(x.dtype)
    mates[0] = x[0]
    return changed(surfaces.gradient(mates, aim)[0], gradient[0])


def changed(after: np.ndarray, before: np.ndarray) -> bool:
    """Whether two gradients differ by more than rounding."""
    return bool(np.linalg.norm(after - before) > _COUPLING * np.linalg.norm(before))


ROW_COUPLING = Cause(
    "row_coupling",
    "An input's gradient changed when the other rows of its batch did.",
    "Put BatchNorm in inference mode, and reduce nothing over the batch but the summed loss.",
    {},
)
