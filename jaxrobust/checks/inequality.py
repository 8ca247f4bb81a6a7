"""Deciding, on a sample that grows as needed, whether an inequality between attacks holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxrobust.checks.check import Verdict
from jaxrobust.statistics import excess_is_below, excess_is_real, lower_bound, upper_bound

FIRST_SAMPLE = 64
NEGLIGIBLE = 0.01
"""A violation that is shown to be under this share of the rows passes."""

Flips = Callable[[int], np.ndarray]
"""Gives how often an attack's point fails on each of the sample's first n rows, from 0 to 1."""
_CLEAR_GAP = 0.25
"""On a stochastic model, two attacks differ on a row only by more than its draws do by chance."""


class Decision(NamedTuple):
    """A verdict, and the counts that it rests on."""

    verdict: Verdict
    evidence: dict[str, Any]


def no_weaker(strong: Flips, weak: Flips, available: int, strict: bool) -> Decision:
    """Test that `strong` flips at least as many rows as `weak`."""

    def look(n: int) -> Decision:
        gap = weak(n).astype(float) - strong(n)
        a, b = strong(n) > 0.5, weak(n) > 0.5
        against = int((b & ~a & (gap > _CLEAR_GAP)).sum())
        towards = int((a & ~b & (gap < -_CLEAR_GAP)).sum())
        evidence = {
            "rows": n,
            "strong_flips": int(a.sum()),
            "weak_flips": int(b.sum()),
            "only_strong": towards,
            "only_weak": against,
        }
        if against <= towards:
            return Decision(Verdict.PASS, evidence)
        real = strict or excess_is_real(against, towards)
        return Decision(_verdict(real, excess_is_below(against, towards, n, NEGLIGIBLE)), evidence)

    return _enlarge(look, available)


def few_survive(flips: Flips, limit: float, available: int, strict: bool) -> Decision:
    """Test that no more than the share `limit` of the rows survive."""

    def look(n: int) -> Decision:
        survivors = int((flips(n) <= 0.5).sum())
        evidence = {"rows": n, "survivors": survivors}
        if survivors <= limit * n:
            return Decision(Verdict.PASS, evidence)
        real = strict or lower_bound(survivors, n) > limit
        return Decision(_verdict(real, upper_bound(survivors, n) < limit + NEGLIGIBLE), evidence)

    return _enlarge(look, available)


def _verdict(real: bool, negligible: bool) -> Verdict:
    return Verdict.FAIL if real else Verdict.PASS if negligible else Verdict.INCONCLUSIVE


def _enlarge(look: Callable[[int], Decision], available: int) -> Decision:
    n = min(FIRST_SAMPLE, available)
    while (decision := look(n)).verdict == Verdict.INCONCLUSIVE and n < available:
        n = min(2 * n, available)
    return decision
