"""The check that minimum distances do not pile up at zero."""

import numpy as np

from jaxrobust.arrays import AnyArray
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.statistics import lower_bound

_OF_THE_RANGE, _OF_THE_OTHERS = 5e-5, 0.01
_BY_CHANCE = 0.04
"""The share of the rows that may lie so near a boundary with nothing amiss."""


def check_near_zero(distances: AnyArray, x: np.ndarray) -> Check:
    """Near zero is under a hundredth of the upper quartile, or 1/20,000 of the inputs' range."""
    if not (n := len(distances)):
        return Check("near_zero", Verdict.PASS, "No adversarial example was found.")
    spans = np.ptp(x[:256].astype(np.float32), axis=0)
    span = float(np.median(spans) if x.ndim == 2 else spans.max())
    limit = max(_OF_THE_RANGE * span, _OF_THE_OTHERS * float(np.quantile(distances, 0.75)))
    near = int(np.sum(distances <= limit))
    finding = f"{near} of {n} adversarial examples are almost unperturbed (within {limit:.2g})."
    evidence = {"rows": n, "near_zero": near, "limit": limit}
    if near < 2 or lower_bound(near, n) <= _BY_CHANCE:
        return Check("near_zero", Verdict.PASS, finding, evidence=evidence)
    causes = (
        "A cluster at zero has two usual causes. Inputs that the model already gets wrong have "
        "leaked in: check the labels and the success rule. Or the inputs have a scale or a channel "
        "order that the model was not trained on: check the preprocessing."
    )
    return Check("near_zero", Verdict.FAIL, finding, causes, evidence)
