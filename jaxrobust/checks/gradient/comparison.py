"""Which probes agree with the gradient, and which contradict it."""

from typing import NamedTuple

import numpy as np

from jaxrobust.checks.gradient.errors import relative_error
from jaxrobust.checks.gradient.measurement import GradientEvidence

TOLERANCE = 0.05
"""The relative error up to which a probe agrees."""

_CERTAINTY = 2  # How many times its doubt a gap must exceed the tolerance by, to be a fault.


class Comparison(NamedTuple):
    """Slopes of shape (2, inputs, probes), for the two points near each input, in float64.

    Probe 0 runs along the gradient's sign, and the others are coordinates.
    """

    claimed: np.ndarray
    measured: np.ndarray
    doubt: np.ndarray
    size: np.ndarray  # What an error is relative to.

    @property
    def error(self) -> np.ndarray:
        """The relative error. Infinite where nothing could be measured."""
        errors = relative_error(self.claimed, self.measured, self.size, np)
        return np.nan_to_num(errors, nan=np.inf)

    def within(self, doubts: float) -> np.ndarray:
        """Whether each gap is within the tolerance, widened by so many times its doubt."""
        slack = doubts * np.nan_to_num(self.doubt)
        return abs(self.claimed - self.measured) <= TOLERANCE * self.size + slack

    @property
    def wrong(self) -> np.ndarray:
        """The probes that clearly disagree at both points. A kink can mimic a fault only at one."""
        return (~self.within(_CERTAINTY) & np.isfinite(self.measured)).all(0)


def compare(evidence: GradientEvidence) -> Comparison:
    """Read the slopes. A small coordinate's error is relative to a typical entry."""
    inputs = len(evidence.rows)
    claimed, measured, doubt = (
        np.asarray(a, np.float64).reshape(2, inputs, -1) for a in evidence.slopes[:3]
    )
    flat = (np.asarray(evidence.gradient, np.float64) * evidence.scale).reshape(inputs, -1)
    typical = np.sqrt(np.mean(flat**2, 1, keepdims=True)) * (np.arange(claimed.shape[2]) > 0)
    size = np.maximum(np.maximum(abs(claimed), abs(measured)), typical)
    return Comparison(claimed, measured, doubt, size)
