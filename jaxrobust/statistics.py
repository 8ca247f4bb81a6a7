"""Intervals and tests on counts of rows."""

import math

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


def excess_is_real(more: int, fewer: int) -> bool:
    """Whether an exact sign test shows that `more` rows truly outnumber `fewer`."""
    return lower_bound(more, more + fewer) > 0.5


def excess_is_below(more: int, fewer: int, total: int, limit: float) -> bool:
    """Whether the paired difference (more - fewer) / total is shown to be under `limit`.

    This is the score test of Tango 1998, which stays valid when few rows differ.
    """
    b = (2 * total - more + fewer) * limit - more - fewer
    share = (math.sqrt(b * b + 8 * total * fewer * limit * (1 - limit)) - b) / (4 * total)
    score = (more - fewer - total * limit) / math.sqrt(total * (2 * share + limit * (1 - limit)))
    return score < special.ndtri(LEVEL)
