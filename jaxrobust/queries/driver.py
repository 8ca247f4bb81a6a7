"""The query loop in Python, for endpoints: every live row gets one query a round."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.checks.check import Check
from jaxrobust.core.best import Rank
from jaxrobust.core.result import AttackResult, Status, first_that_applies
from jaxrobust.objectives.rule import Decision
from jaxrobust.queries.assessor import Assessment, Assessor
from jaxrobust.queries.canaries import Canaries
from jaxrobust.queries.ledger import Ledger, Purpose, QueryPolicy
from jaxrobust.queries.meter import Meter
from jaxrobust.queries.oracle import Interface
from jaxrobust.queries.proposers import Proposer

Progress = Callable[[str, int, int], None]
"""Told the name of some work, how many of its steps are done, and how many it has."""

CONFIRMING_LEAD = 3
"""By how many fresh observations a random oracle's successes must lead, at the first attempt."""


def held_back(interface: Interface, policy: QueryPolicy, has_metric: bool) -> int:
    """The observations of each row that its search must leave, for confirming the result."""
    return CONFIRMING_LEAD if interface.random else int(has_metric and policy.confirm)


class QueryRun(NamedTuple):
    """What a run under a budget found and spent.

    Attributes:
        examples: Each row's outcome.
        ledger: Each row's queries.
        canaries: The check that the target did not change.
        stopped: Why the run ended early, or an empty string.
    """

    examples: AttackResult
    ledger: Ledger
    canaries: Check
    stopped: str


class Driver:
    """Checks the clean rows, searches the correct ones, and confirms each success.

    With a metric, it searches every row to its budget, and then asks about the worst point again.

    Attributes:
        clean: What the answers said of each clean row.
        kept: What they said of its `best` point.
    """

    def __init__(
        self,
        meter: Meter,
        assess: Assessor,
        proposer: Proposer,
        x: np.ndarray,
        starts_outside: bool,
        canaries: Canaries,
    ) -> None:
        self.canaries = canaries
        self.meter, self.assess, self.proposer, self.x = meter, assess, proposer, x
        n, interface = len(x), meter.oracle.interface
        self.starts_outside, self.maximises = starts_outside, assess.goal.has_metric
        self.checked, self.success, self.unverified = np.zeros((3, n), bool)
        self.clean, self.kept = Assessment.blank(n), Assessment.blank(n)
        self.best, self.distance = np.array(x), np.zeros(n, np.float32)
        self.closest, self.points = np.full(n, np.inf, np.float32), np.zeros(n, np.int32)
        self.attempts, self.unanswered = np.zeros(n, int), np.zeros(n, bool)
        self.needed = interface.repeats * (1 + held_back(interface, meter.policy, self.maximises))

    def run(self, progress: Progress) -> QueryRun:
        """Go on until every row is broken or out of budget, or something stops the run."""
        meter, canaries = self.meter, self.canaries
        rounds = 0
        try:
            if meter.budget >= meter.oracle.interface.repeats:
                canaries.begin()
                self._check_clean()
            while not meter.stopped and (live := self._live()).size:
                progress("querying", meter.budget - int(meter.left[live].max()), meter.budget)
                self._search(live)
                rounds += 1
                if rounds % meter.policy.canary_every == 0 and not meter.stopped:
                    self._look_midway(canaries)
            if self.maximises and not meter.stopped:
                self._confirm_worst()
            canaries.look()
            # Answers from the journal say nothing of the target as it is now.
            is_due = meter.replayed or canaries.has_recalled
            while is_due and not canaries.changed and canaries.can_look():
                canaries.look(with_recalled=True)
                is_due = meter.replayed
        except KeyboardInterrupt:  # The queries are paid for, so their results are kept.
            meter.stopped = "The run was interrupted."
        return QueryRun(self._result(), meter.ledger(), canaries.check(), meter.stopped)

    def _look_midway(self, canaries: Canaries) -> None:
        if self.meter.can_spare_reserve():
            canaries.look()
        if canaries.changed:
            self.meter.stopped = "The target changed."

    def _live(self) -> np.ndarray:
        if self.maximises:
            open_rows = ~np.isnan(self.clean.metric)
        else:
            open_rows = self.clean.correct & ~self.assess.aim.at_target & ~self.success
        return np.flatnonzero(
            open_rows & ~self.proposer.exhausted & (self.meter.left >= self.needed)
        )

    def _observe(
        self, points: np.ndarray, rows: np.ndarray, purpose: Purpose
    ) -> tuple[np.ndarray, Assessment]:
        answered, answers = self.meter.observe(points[rows], rows, purpose)
        if not answered.size:
            return answered, Assessment.blank(0)
        if purpose == "clean" and not self.checked.any():
            self.assess.screen(answers)
        # A label says little, unless it is that of a flip.
        telling = "confirmation" if self.meter.oracle.interface.output == "labels" else "search"
        if self.meter.replayed and purpose == telling:
            self.canaries.recall(points, rows[answered], answers)
        return rows[answered], self.assess(answers, rows[answered])

    def _check_clean(self) -> None:
        size = self.meter.policy.batch_size
        for batch in np.split(np.arange(len(self.x)), range(size, len(self.x), size)):
            rows, seen = self._observe(self.x, batch, "clean")
            self.checked[rows] = True
            self.clean.put(rows, seen)
            self.kept.put(rows, seen)

    def _search(self, live: np.ndarray) -> None:
        proposer = self.proposer
        rows, seen = self._observe(proposer.points, live, "search")
        self.points[rows] += 1
        self.unanswered[live] = ~np.isin(live, rows)
        crossed = rows[seen.met]
        self.closest[crossed] = np.minimum(self.closest[crossed], proposer.distance[crossed])

        allowed = proposer.feasible[rows] & ~seen.refused
        new = self._rank(seen)
        old = self._rank(take_rows(self.kept, rows))
        if self.maximises:
            better = gained = allowed & new.beats(old)
        else:  # A later point wins a tie, as in the pool.
            better = allowed & ~old.beats(new)
            gained = seen.met
        self.meter.reject(rows[seen.refused | (proposer.candidates & ~gained)])
        kept = rows[better]
        self.best[kept], self.distance[kept] = proposer.points[kept], proposer.distance[kept]
        self.kept.put(kept, take_rows(seen, better))
        if not self.maximises:
            self._confirm(rows[allowed & seen.met])
        elif not self.meter.oracle.interface.random:  # It stands if the run is stopped early.
            self.success[kept] = seen.met[better] & self.clean.correct[kept]
        proposer.tell(rows, seen.loss, seen.met)

    def _rank(self, seen: Assessment) -> Rank:
        harm = seen.metric if self.assess.goal.higher_is_worse else -seen.metric
        decision = Decision(seen.met, seen.met, seen.met)  # type: ignore[arg-type]
        return Rank.of(decision, seen.loss, harm=harm if self.maximises else None)

    def _confirm_worst(self) -> None:
        """Take each metric from a fresh answer: the worst of many noisy ones is partly luck."""
        moved, flipped = self.distance > 0, self.kept.met & self.clean.correct
        self._confirm(np.flatnonzero(moved & flipped))
        if held_back(self.meter.oracle.interface, self.meter.policy, self.maximises):
            self._ask_again(np.flatnonzero(moved & ~flipped))

    def _ask_again(self, rows: np.ndarray) -> tuple[np.ndarray, Assessment]:
        rows, seen = self._observe(self.best, rows, "confirmation")
        self.kept.put(rows[~seen.refused], take_rows(seen, ~seen.refused))
        return rows, seen

    def _confirm(self, found: np.ndarray) -> None:
        if self.meter.oracle.interface.random:
            self._confirm_by_lead(found)
            return
        # One answer of a deterministic oracle stands, unless a second one contradicts it.
        self.success[found] = self.unverified[found] = True
        if found.size and self.meter.policy.confirm:
            rows, seen = self._ask_again(found)
            self.success[rows] = seen.met

    def _confirm_by_lead(self, rows: np.ndarray) -> None:
        """Ask afresh until successes lead failures by enough, or no longer lead at all.

        A row needs a longer lead at each attempt, so a long search cannot get there by luck.
        """
        lead, asked, failures = np.zeros((3, len(self.x)))
        needed = CONFIRMING_LEAD + self.attempts
        self.attempts[rows] += 1
        while rows.size:
            rows, seen = self._ask_again(rows)
            lead[rows] += np.where(seen.met, 1, -1)
            asked[rows], failures[rows] = asked[rows] + 1, failures[rows] + seen.failure
            self.kept.failure[rows] = failures[rows] / asked[rows]
            self.success[rows] = lead[rows] >= needed[rows]
            rows = rows[(lead[rows] > 0) & ~self.success[rows]]

    def _result(self) -> AttackResult:
        cut_short = ~self.checked | self.unanswered
        cut_short[self._live()] = True
        endings = {
            Status.CUT_SHORT: cut_short,
            Status.CLEAN_ERROR: ~self.clean.correct,
            Status.ALREADY_TARGET: self.assess.aim.at_target,
            Status.SUCCESS: self.success,
            Status.UNVERIFIED: self.unverified,
            Status.NO_START: np.isinf(self.closest) & self.starts_outside,
        }
        return AttackResult(
            x_adv=self.best,
            clean_correct=self.clean.correct,
            success=self.success,
            distance=self.distance,
            status=first_that_applies(endings, np),
            loss=self.kept.loss,
            points=self.points,
            zero_gradients=0 * self.points,
            non_finite=0 * self.points,
            failure_probability=self.kept.failure if self.meter.oracle.interface.random else None,
            closest=self.closest if self.starts_outside else None,
            **self._readings(),
        )

    def _readings(self) -> dict[str, Any]:
        """The predictions, margins and metrics, where the goal and the interface have them."""
        goal, interface = self.assess.goal, self.meter.oracle.interface
        has_logits = interface.output != "labels" and interface.top_k is None
        known = {
            "prediction": goal.classifies,
            "margin": goal.classifies and has_logits,
            "metric": goal.has_metric,
        }
        return {
            prefix + name: getattr(seen, name)
            for prefix, seen in (("clean_", self.clean), ("", self.kept))
            for name, is_known in known.items()
            if is_known
        }
