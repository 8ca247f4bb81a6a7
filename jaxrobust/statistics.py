"""Intervals and tests on counts of rows."""

import math
from typing import Any

import numpy as np
import scipy  # It loads `stats` and `optimize` only when they are used.
from scipy import special

LEVEL = 0.05
"""One minus the confidence of every bound and interval."""


def lower_bound(count: float, total: int, level: float = LEVEL) -> float:
    """The exact one-sided lower bound on a proportion (Clopper and Pearson 1934)."""
    return float(special.betaincinv(count, total - count + 1, level)) if count else 0.0


def upper_bound(count: float, total: int, level: float = LEVEL) -> float:
    """The exact one-sided upper bound on a proportion."""
    return 1 - lower_bound(total - count, total, level)


def interval(count: float, total: int) -> tuple[float, float]:
    """The exact two-sided interval on a proportion."""
    return lower_bound(count, total, LEVEL / 2), upper_bound(count, total, LEVEL / 2)


FEWEST_DRAWS = 5
"""Below this, not even a failure on every draw shows that it happens more often than not."""


def convincing_counts(totals: Any, share: float) -> np.ndarray:
    """For each total, the fewest events whose lower bound is over `share`."""
    return scipy.stats.binom.isf(LEVEL, totals, share).astype(np.int32) + 1


def paired_interval(more: int, fewer: int, total: int) -> tuple[float, float]:
    """The two-sided interval on the paired difference (more - fewer) / total."""

    def upper(more: int, fewer: int) -> float:
        def excess(limit: float) -> float:
            return _paired_score(more, fewer, total, limit) - special.ndtri(LEVEL / 2)

        start, end = max((more - fewer) / total, -1 + 1e-9) + 1e-12, 1 - 1e-9
        if more == total or excess(end) > 0:
            return 1.0
        return scipy.optimize.brentq(excess, start, end)

    return -upper(fewer, more), upper(more, fewer)


def median_interval(values: np.ndarray) -> tuple[float, float]:
    """The interval on a median from order statistics. It is unbounded below 6 values."""
    ordered, n = np.sort(values), len(values)
    tails = special.bdtr(np.arange(n), n, 0.5)
    if not (outside := int(np.sum(tails <= LEVEL / 2))):
        return -math.inf, math.inf
    return float(ordered[outside - 1]), float(ordered[-outside])


def censored_quantile(values: np.ndarray, share: float) -> float:
    """The usual interpolated quantile, where infinity stands for "beyond what was searched"."""
    ordered, position = np.sort(values), share * (len(values) - 1)
    low, high = float(ordered[math.floor(position)]), float(ordered[math.ceil(position)])
    return high if math.isinf(high) else low + (high - low) * (position % 1)


def _paired_score(more: int, fewer: int, total: int, limit: float) -> float:
    """The score statistic of Tango 1998, which stays valid when few rows differ."""
    b = (2 * total - more + fewer) * limit - more - fewer
    root = abs(b * b + 8 * limit * (1 - limit) * total * fewer) ** 0.5
    variance = total * ((root - b) / (2 * total) + limit * (1 - limit))
    return (more - fewer - total * limit) / (abs(variance) + 1e-30) ** 0.5
