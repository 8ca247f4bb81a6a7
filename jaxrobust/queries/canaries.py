"""Fixed inputs that are asked about again and again, to see whether the target has changed."""

import numpy as np

from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.errors import InputError
from jaxrobust.queries.meter import NO_ROW, Meter

_SCORE_TOLERANCE = 1e-3
_NOISE_FACTOR = 4


class Canaries:
    """Each is a mixture of two examples' features: valid, no example's own, and near a boundary.

    Attributes:
        changed: Whether the answers have been seen to change.
    """

    def __init__(self, meter: Meter, x: np.ndarray, rng: np.random.Generator) -> None:
        self.meter, self.changed = meter, False
        n, interface = meter.policy.canaries, meter.oracle.interface
        first = rng.integers(len(x), size=n)
        second = (first + rng.integers(1, max(len(x), 2), size=n)) % len(x)
        self._points = np.where(rng.random((n, *x.shape[1:])) < 0.5, x[first], x[second])
        self._baseline: np.ndarray | None = None
        self._allowed, self._looks, self._largest, self._current = 0.0, 0, 0.0, False
        meter.reserved = meter.units(n) * interface.repeats
        needed, total = (2 + interface.random) * meter.reserved, meter.policy.total
        if n and total is not None and total <= needed:
            raise InputError(
                f"The canaries alone take {needed} {meter.policy.unit}, of a total of {total}. "
                "Raise the total, or pass canaries=0."
            )

    def begin(self) -> None:
        """Record the answers. For a random oracle, also how much they differ by chance."""
        interface = self.meter.oracle.interface
        if not len(self._points) or (baseline := self._ask()) is None:
            return
        if interface.output != "labels":
            known = np.nan_to_num(baseline, posinf=0, neginf=0)
            self._allowed = _SCORE_TOLERANCE * float(np.abs(known).max())
        if interface.random:
            if (again := self._ask()) is None:
                return
            chance = self._difference(baseline, again)
            labels = interface.output == "labels"
            self._allowed += max(2 * chance, 0.3) if labels else _NOISE_FACTOR * chance
        self._baseline = baseline

    def can_look(self) -> bool:
        """Whether there are answers to compare with, and the total can pay for more."""
        return self._baseline is not None and self.meter.can_spare_reserve(times=1)

    def look(self) -> None:
        """Ask again, and compare."""
        answers = None if self._baseline is None or self.changed else self._ask()
        self._current = answers is not None
        if answers is not None and self._baseline is not None:
            self._looks += 1
            self._largest = max(self._largest, self._difference(self._baseline, answers))
            self.changed = self._largest > self._allowed

    def check(self) -> Check:
        """The verdict, after the last look."""
        n = len(self._points)
        evidence = {"canaries": n, "looks": self._looks, "largest_change": self._largest}
        if not n:
            return skipped("canaries", "The policy asked for none.")
        if self.changed:
            return Check(
                "canaries",
                Verdict.FAIL,
                f"The answers for {n} fixed inputs had changed by look {self._looks}, so the "
                "results mix two targets.",
                "Pin the target's version and run again. If it is random, pass random=True.",
                evidence,
            )
        if not self._current:
            finding = "The canaries could not be asked about at both the start and the end."
            todo = "Run again with a budget that pays for them, while the endpoint is up."
            return Check("canaries", Verdict.INCONCLUSIVE, finding, todo, evidence)
        finding = f"The answers for {n} fixed inputs stayed the same, over {self._looks} look(s)."
        return Check("canaries", Verdict.PASS, finding, evidence=evidence)

    def _ask(self) -> np.ndarray | None:
        answered, answers = self.meter.observe(
            self._points, np.full(len(self._points), NO_ROW), "search"
        )
        return answers if len(answered) == len(self._points) else None

    def _difference(self, before: np.ndarray, after: np.ndarray) -> float:
        """The mean change in the scores, or in the share of the answers that each label gets."""
        if self.meter.oracle.interface.output == "labels":
            labels = np.union1d(before, after)
            shares = [(answers[..., None] == labels).mean(0) for answers in (before, after)]
            return float(np.abs(shares[0] - shares[1]).sum(-1).mean() / 2)
        first, second = (np.nan_to_num(a, posinf=0, neginf=0).mean(0) for a in (before, after))
        return float(np.abs(first - second).mean())
