"""The report of `evaluate`."""

from dataclasses import dataclass

import numpy as np

from jaxrobust.engine.campaign import Attempt
from jaxrobust.errors import NotReportableError
from jaxrobust.reports import text
from jaxrobust.reports.report import Report
from jaxrobust.statistics import interval


@dataclass(frozen=True, repr=False, eq=False)
class EvaluationReport(Report):
    """A `Report` with a headline number, which it gives only if the checks allow.

    Attributes:
        targeted: Whether the goal was a chosen class.
    """

    targeted: bool

    @property
    def clean_accuracy(self) -> float:
        """The share of all rows that the model gets right with no attack."""
        return self.counts.n_clean_correct / self.counts.n_evaluated

    @property
    def robust_accuracy(self) -> float:
        """The share of all rows that are right when clean and survived every attack.

        It is an upper bound on the true figure. For a stochastic model it is the expected accuracy
        over fresh draws, at each row's worst point.

        Raises:
            NotReportableError: If the report is not `reportable`, or the goal was targeted.
        """
        if self.targeted:
            raise NotReportableError(
                "A row that misses its target may still be misclassified, so a targeted evaluation "
                "has no robust_accuracy. Use target_success_rate."
            )
        self.require_reportable("robust_accuracy")
        return self._surviving() / self.counts.n_evaluated

    @property
    def target_success_rate(self) -> float | None:
        """The share of the correct rows that reached their target, or `None` if there are none.

        Raises:
            NotReportableError: If the report is not `reportable`, or the goal was not targeted.
        """
        if not self.targeted:
            raise NotReportableError("This evaluation had no targets. Use robust_accuracy.")
        self.require_reportable("target_success_rate")
        counts = self.counts
        return counts.n_flipped / counts.n_clean_correct if counts.n_clean_correct else None

    @property
    def interval(self) -> tuple[float, float]:
        """The exact 95% interval on the headline number, for the sampling of rows alone."""
        self.require_reportable("The interval")
        counts = self.counts
        if self.targeted:
            return interval(counts.n_flipped, counts.n_clean_correct)
        return interval(self._surviving(), counts.n_evaluated)

    @property
    def strongest_attack(self) -> Attempt | None:
        """The attack that added the most flips, if any added one."""
        strongest = max(self.attacks, key=lambda attempt: attempt.new_flips, default=None)
        return strongest if strongest and strongest.new_flips else None

    def _surviving(self) -> float:
        failure = self.examples.failure_probability
        return self.counts.n_survivors if failure is None else float(np.sum(1 - failure))

    def _headline(self) -> str:
        if not self.reportable:
            return text.WITHHELD
        if self.targeted:
            rate = self.target_success_rate
            shown = "undefined" if rate is None else text.percent(rate, self.interval)
            return f"Target success rate {shown}, over the correct rows."
        name = "Robust" if self.examples.failure_probability is None else "Expected"
        return (
            f"{name} accuracy {text.percent(self.robust_accuracy, self.interval)}, clean "
            f"{self.clean_accuracy:.2%}. A stronger search may find more: this is no certificate."
        )

    def __str__(self) -> str:
        counts, best = self.counts, self.strongest_attack
        rows = (
            f"{counts.n_evaluated:,} evaluated, {counts.n_clean_correct:,} correct when clean, "
            f"{counts.n_flipped:,} flipped, {counts.n_survivors:,} survived."
        )
        strongest = f"{best.name}, with {best.new_flips:,} flips." if best else "None found a flip."
        cost = f"{self.cost.forwards:,} forward and {self.cost.backwards:,} backward passes."
        lines = [
            text.field("Verdict", self.verdict),
            text.field("Result", self._headline()),
            text.field("Rows", rows),
            *text.threat_lines(self.threat_model),
            text.field("Strongest", strongest),
            text.field("Cost", cost),
            *text.warning_lines(self.examples),
            *text.check_lines(self.checks.values()),
            *text.attack_lines(self.attacks),
        ]
        return "\n".join(lines)
