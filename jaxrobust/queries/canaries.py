"""Fixed inputs that are asked about again and again, to see whether the target has changed."""

import jax
import numpy as np
from jaxtyping import Array

from jaxrobust.arrays import take_rows, widen
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.errors import InputError
from jaxrobust.queries.meter import Meter
from jaxrobust.threats.base import Threat
from jaxrobust.threats.per_row import Limits

_SCORE_TOLERANCE = 1e-3
_NOISE_FACTOR = 4


class Canaries:
    """Each is a mixture of two examples' features: valid, no example's own, and near a boundary.

    It keeps the context, the bounds and the frozen features of the first of the two.

    Attributes:
        changed: Whether the answers have been seen to change.
    """

    def __init__(
        self, meter: Meter, x: np.ndarray, limits: Limits, rng: np.random.Generator
    ) -> None:
        self.meter, self.changed = meter, False
        n, interface = meter.policy.canaries, meter.oracle.interface
        first = rng.integers(len(x), size=n)
        second = (first + rng.integers(1, max(len(x), 2), size=n)) % len(x)
        self._points = np.where(rng.random((n, *x.shape[1:])) < 0.5, x[first], x[second])
        if n and (limits or meter.threat.one_hot):
            valid = jax.jit(lambda threat, *rows: threat.map(_valid, *rows))
            own = take_rows(limits, first)
            self._points = np.asarray(valid(meter.threat, own, self._points, x[first]))
        self._rows = first
        self._recalled: list[tuple[np.ndarray, int, np.ndarray]] = []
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
        if not len(self._points) or (baseline := self._ask(self._points, self._rows)) is None:
            return
        if interface.output != "labels":
            known = np.nan_to_num(baseline, posinf=0, neginf=0)
            self._allowed = _SCORE_TOLERANCE * float(np.abs(known).max())
        if interface.random:
            if (again := self._ask(self._points, self._rows)) is None:
                return
            chance = self._difference(baseline, again)
            labels = interface.output == "labels"
            self._allowed += max(2 * chance, 0.3) if labels else _NOISE_FACTOR * chance
        self._baseline = baseline

    def can_look(self) -> bool:
        """Whether there are answers to compare with, and the total can pay for more."""
        return self._baseline is not None and self.meter.can_spare_reserve(times=1)

    @property
    def has_recalled(self) -> bool:
        """Whether an earlier run's answers are waiting to be compared with the target's own."""
        return bool(self._recalled)

    def recall(self, points: np.ndarray, rows: np.ndarray, answers: np.ndarray) -> None:
        """Note the first attacked points whose answers came from the journal.

        Two targets can agree on all that looks like the data, and differ where an attack goes.
        """
        if not self.meter.oracle.interface.random:
            room = -(-len(self._points) // 2) - len(self._recalled)
            self._recalled += [
                (points[row].copy(), row, answers[:, i]) for i, row in enumerate(rows[:room])
            ]

    def look(self, *, with_recalled: bool = False) -> None:
        """Ask again, and compare. Recalled points can take the place of some canaries."""
        points, rows, expected = self._points, self._rows, self._baseline
        if with_recalled and expected is not None:
            points, rows, expected = points.copy(), rows.copy(), expected.copy()
            for place, (point, row, answer) in enumerate(self._recalled):
                points[place] = point
                rows[place] = row
                expected[:, place] = answer
        answers = None if expected is None or self.changed else self._ask(points, rows)
        self._current = answers is not None
        if answers is not None and expected is not None:
            self._looks += 1
            self._largest = max(self._largest, self._difference(expected, answers))
            self.changed = self._largest > self._allowed

    def check(self) -> Check:
        """The verdict, after the last look."""
        n = len(self._points)
        evidence = {"canaries": n, "looks": self._looks, "largest_change": self._largest}
        if not n:
            return skipped("canaries", "With canaries=0, a change in the target would go unseen.")
        if self.changed:
            return Check(
                "canaries",
                Verdict.FAIL,
                f"The answers for {n} fixed inputs changed during the run, so the results "
                "mix two versions of the target.",
                "Pin the target's version and run again. If it is random, pass random=True.",
                evidence,
            )
        if not self._current:
            finding = (
                "The fixed inputs that show whether the target changed were not answered at both "
                "the start and the end."
            )
            todo = "Run again with a budget that pays for them, while the endpoint is up."
            return Check("canaries", Verdict.INCONCLUSIVE, finding, todo, evidence)
        finding = f"The answers for {n} fixed inputs were the same at the start and at the end."
        return Check("canaries", Verdict.PASS, finding, evidence=evidence)

    def _ask(self, points: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
        answered, answers = self.meter.observe(points, rows, None)
        return answers if len(answered) == len(self._points) else None

    def _difference(self, before: np.ndarray, after: np.ndarray) -> float:
        """The mean change in the scores, or in the share of the answers that each label gets."""
        if self.meter.oracle.interface.output == "labels":
            labels = np.union1d(before, after)
            shares = [(answers[..., None] == labels).mean(0) for answers in (before, after)]
            return float(np.abs(shares[0] - shares[1]).sum(-1).mean() / 2)
        first, second = (np.nan_to_num(a, posinf=0, neginf=0).mean(0) for a in (before, after))
        return float(np.abs(first - second).mean())


def _valid(threat: Threat, mixture: Array, clean: Array) -> Array:
    """A row that the example could become, at any distance."""
    anywhere = threat.with_eps(np.inf)
    return anywhere.realise(widen(mixture).clip(*threat.box(widen(clean))), clean)
