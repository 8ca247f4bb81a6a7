"""Intervals and tests over rows."""

import math
from collections.abc import Sequence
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


def mean_interval(values: np.ndarray) -> tuple[float, float]:
    """Student's interval on a mean. It is unbounded for one value, or if any is not finite."""
    values = np.asarray(values, np.float64)
    if len(values) < 2 or not np.isfinite(values).all():
        return -math.inf, math.inf
    reach = special.stdtrit(len(values) - 1, 1 - LEVEL / 2) * _standard_error(values)
    return float(values.mean() - reach), float(values.mean() + reach)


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


def sign_test(more: int, fewer: int) -> float:
    """The exact two-sided p-value that a pair falls either way alike.

    On the rows where two models' outcomes differ, this is McNemar's exact test.
    """
    return min(1.0, 2 * float(special.bdtr(min(more, fewer), more + fewer, 0.5)))


def paired_t_test(differences: np.ndarray) -> float:
    """The two-sided p-value that the mean of the rows' differences is zero."""
    differences = np.asarray(differences, np.float64)
    if len(differences) < 2 or not np.isfinite(differences).all() or not differences.any():
        return 1.0
    error = _standard_error(differences)
    score = abs(differences.mean()) / error if error else math.inf
    return 2 * float(special.stdtr(len(differences) - 1, -score))


def holm(p_values: Sequence[float]) -> list[float]:
    """The p-values, corrected so that the chance of any false finding among them is held."""
    order, corrected = np.argsort(p_values), np.empty(len(p_values))
    scaled = np.take(p_values, order) * np.arange(len(order), 0, -1)
    corrected[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return corrected.tolist()


def _standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values))


def _paired_score(more: int, fewer: int, total: int, limit: float) -> float:
    """The score statistic of Tango 1998, which stays valid when few rows differ."""
    b = (2 * total - more + fewer) * limit - more - fewer
    root = abs(b * b + 8 * limit * (1 - limit) * total * fewer) ** 0.5
    variance = total * ((root - b) / (2 * total) + limit * (1 - limit))
    return (more - fewer - total * limit) / (abs(variance) + 1e-30) ** 0.5
