"""Certificates for a classifier's rows: which to try, in what order, and when to give up."""

import math
import time
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxrobust.arrays import take_rows
from jaxrobust.certificates.network import require_plain
from jaxrobust.certificates.proof import prove
from jaxrobust.certificates.region import Region
from jaxrobust.certificates.scores import clean_scores, require_agreement
from jaxrobust.certificates.unsafe import Unsafe
from jaxrobust.models.model import Model
from jaxrobust.objectives.losses import margin as rivals_lead
from jaxrobust.reports.certificates import Certificates, ProofMethod
from jaxrobust.threats.base import Threat
from jaxrobust.threats.per_row import Limits

_BOXES = 4096
_PILOT_ROWS = 8
_HOPELESS = 10
"""A bound that is so many times further below zero than the clean margin is above it."""
_SMOOTHING = "jrb.certify_smoothed certifies a smoothed form of a model of any size."


def certify_rows(
    model: Model,
    threat: Threat,
    x: np.ndarray,
    y: np.ndarray,
    context: PyTree,
    *,
    earlier: Certificates | None = None,
    deadline: float = math.inf,
) -> Certificates:
    """Bound each row that the model as given gets right, from the widest clean margin down.

    Args:
        model: A traced model.
        threat: With the limits of these rows.
        x: The clean rows.
        y: Their classes.
        context: Their context.
        earlier: What a call that ran out of time had found.
        deadline: When to stop, by `time.monotonic`.
    """
    require_plain(model)
    shared, limits = threat.split()
    scores = clean_scores(model, x, context)
    clean = -np.asarray(rivals_lead(jnp.asarray(scores), y))
    order = [row for row in np.argsort(-clean, kind="stable") if clean[row] > 0]
    start = earlier or Certificates.none(len(x))
    found = Certificates(start.margin.copy(), start.method.copy())
    for count, row in enumerate(order, 1):
        if not found.method[row]:
            if time.monotonic() > deadline:
                note = f"The time limit ran out with {len(order) - count + 1:,} rows to bound."
                return replace(found, note=note, out_of_time=True)
            region = _region(shared, take_rows(limits, row), x[row])
            unsafe = Unsafe.other_than(y[row], scores.shape[1])
            proof = prove(model, take_rows(context, row), region, unsafe, boxes=_BOXES)
            if proof.margin > 0:
                require_agreement(proof.outputs, scores[row])
            found.margin[row], found.method[row] = proof.margin, proof.method
        if count == min(_PILOT_ROWS, len(order)):
            tried = order[:count]
            if (found.margin[tried] < -_HOPELESS * clean[tried]).all():
                return replace(found, note=_not_informative(found, count))
    return replace(found, note=_only_intervals(found))


@jax.jit
def _region(threat: Threat, limits: Limits, x: Array) -> Region:
    return Region.of(threat.at(limits), x)


def _only_intervals(found: Certificates) -> str:
    """Only a model that is too large for CROWN has a row that fails with no more than intervals."""
    if not np.any((found.method == ProofMethod.INTERVAL) & ~found.certified):
        return ""
    return f"The model is too large for CROWN, so only intervals were tried. {_SMOOTHING}"


def _not_informative(found: Certificates, count: int) -> str:
    return (
        f"No bound is informative. Each of the first {count}, on the rows with the widest clean "
        f"margins, was over {_HOPELESS} times too wide, so no other row was tried. "
        + (_only_intervals(found) or _SMOOTHING)
    )
