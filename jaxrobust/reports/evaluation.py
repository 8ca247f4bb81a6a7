"""The report of `evaluate`."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from jaxrobust.core.records import Attempt
from jaxrobust.errors import InputError, NotReportableError
from jaxrobust.reports.document import Field, Table, percent
from jaxrobust.reports.figures import axes_or_new, literal
from jaxrobust.reports.parts import Adaptation
from jaxrobust.reports.report import WITHHELD, Report, adaptation_fields, threat_fields
from jaxrobust.statistics import convincing_counts, interval
from jaxrobust.transforms.repairs import Obstacle


@dataclass(frozen=True)
class Randomness:
    """How a stochastic model was attacked, and what ignoring its randomness would have claimed.

    Attributes:
        eot_samples: The draws behind each gradient.
        gradient_noise: The variance of one draw's gradient, over the squared length of the mean.
        frozen_survivors: The rows that are right on one frozen draw, after an attack on that draw.
        frozen_on_fresh_draws: How many are right at those same points, on fresh draws, on average.
    """

    eot_samples: int
    gradient_noise: float
    frozen_survivors: int
    frozen_on_fresh_draws: float


@dataclass(frozen=True)
class OperatingPoint:
    """A detector at one threshold.

    Attributes:
        threshold: A higher score raises the alarm.
        false_alarms: How many of all the clean rows raise it.
        evasions: How many correct rows were flipped without raising it.
    """

    threshold: float
    false_alarms: int
    evasions: int


@dataclass(frozen=True)
class Detection:
    """A detector at its own threshold, and at others in rising order."""

    given: OperatingPoint
    trade_off: tuple[OperatingPoint, ...]


@dataclass(frozen=True, repr=False, eq=False)
class EvaluationReport(Report):
    """A `Report` with a headline number, which it gives only if the checks allow.

    Attributes:
        targeted: Whether the goal was a chosen class.
        obstacles: What hid the gradient, if the evaluation looked.
        adaptations: The checks that did not pass as given, and what was done about each.
        randomness: For a stochastic model.
        detection: For a model with a detector.
    """

    targeted: bool
    obstacles: tuple[Obstacle, ...]
    adaptations: tuple[Adaptation, ...]
    randomness: Randomness | None
    detection: Detection | None

    kind = "evaluation"

    @property
    def clean_accuracy(self) -> float:
        """The share of all rows that the model gets right with no attack.

        For a stochastic model it is the expected accuracy over draws, as `robust_accuracy` is.
        """
        return self._clean_rows() / self.counts.n_evaluated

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

        Rows whose label is their target are left out.

        Raises:
            NotReportableError: If the report is not `reportable`, or the goal was not targeted.
        """
        if not self.targeted:
            raise NotReportableError("This evaluation had no targets. Use robust_accuracy.")
        self.require_reportable("target_success_rate")
        counts = self.counts
        return counts.n_flipped / counts.n_eligible if counts.n_eligible else None

    @property
    def interval(self) -> tuple[float, float]:
        """The exact 95% interval on the headline number, for the sampling of rows alone."""
        self.require_reportable("The interval")
        counts = self.counts
        if self.targeted:
            return interval(counts.n_flipped, counts.n_eligible)
        return interval(self._surviving(), counts.n_evaluated)

    @property
    def strongest_attack(self) -> Attempt | None:
        """The attack that added the most flips, if any added one."""
        strongest = max(self.attacks, key=lambda attempt: attempt.new_flips, default=None)
        return strongest if strongest and strongest.new_flips else None

    @property
    def false_alarm_rate(self) -> float | None:
        """The share of all clean rows that the detector flags, or `None` if there is none."""
        found = self.detection
        return None if found is None else found.given.false_alarms / self.counts.n_evaluated

    def plot(self, axes: Any = None, label: str | None = None) -> Any:
        """Draw the survivors against the passes spent, on Matplotlib axes, and return those."""
        axes, correct = axes_or_new(axes), self.counts.n_eligible
        passes = np.cumsum([0, *(attempt.cost.passes for attempt in self.attacks)])
        left = correct - np.cumsum([0, *(attempt.new_flips for attempt in self.attacks)])
        name = literal(label or "after each attack") + " (withheld)" * (not self.reportable)
        axes.step(passes, left, ".-", where="post", label=name)
        axes.set(
            xlabel="Passes", ylabel=f"Survivors, of {correct} correct", ylim=(0, 1.02 * correct + 1)
        )
        axes.legend()
        return axes

    def plot_trade_off(self, axes: Any = None) -> Any:
        """Draw the detector's false alarms against the attacks that got past it."""
        if self.detection is None:
            raise InputError("This evaluation had no detector, so there is no trade-off to draw.")
        axes, counts, given = axes_or_new(axes), self.counts, self.detection.given
        curve = [(point.false_alarms, point.evasions) for point in self.detection.trade_off]
        axes.plot(*zip(*curve, strict=True), ".-")
        axes.plot(given.false_alarms, given.evasions, "o", label=f"threshold {given.threshold:.4g}")
        axes.set_xlabel(f"False alarms, of {counts.n_evaluated} clean rows")
        axes.set_ylabel(f"Flipped and not flagged, of {counts.n_eligible} correct")
        axes.legend()
        return axes

    def _surviving(self) -> float:
        failure, clean = self.examples.failure_probability, self.examples.clean_accuracy
        if failure is None:
            return self.counts.n_survivors
        # The two have different draws, and an attacker can always leave the rows as they are.
        most = np.inf if clean is None else self._clean_rows()
        return float(min(np.sum(1 - failure, dtype=np.float64), most))

    def _headline(self) -> str:
        if not self.reportable:
            return WITHHELD
        if self.targeted:
            rate = self.target_success_rate
            shown = "undefined" if rate is None else percent(rate, self.interval)
            return f"Target success rate {shown}, over the {self._over_eligible()}."
        random = self.examples.failure_probability is not None
        name, clean = "Expected" if random else "Robust", f"{self.clean_accuracy:.2%}"
        clean += " by each row's majority" * (random and self.examples.clean_accuracy is None)
        return (
            f"{name} accuracy {percent(self.robust_accuracy, self.interval)}, clean "
            f"{clean}. A stronger search may find more: this is no certificate."
        )

    def _fields(self) -> list[Field]:
        best = self.strongest_attack
        strongest = f"{best.name}, with {best.new_flips:,} flips." if best else "None found a flip."
        return [
            ("Result", self._headline()),
            self._rows(f"{self.counts.n_survivors:,} survived"),
            *self._draws(),
            *threat_fields(self.threat_model),
            *self._system_fields(),
            *adaptation_fields(self.obstacles, self.adaptations),
            ("Strongest", strongest),
            self._passes(),
        ]

    def _draws(self) -> list[Field]:
        """How the counts of a stochastic model, which are of whole rows, bear on its headline."""
        examples, draws = self.examples, self.provenance.draws
        if (failure := examples.failure_probability) is None:
            return []
        survivors = examples.eligible & ~examples.success
        words = (
            f"Those counts are of whole rows: correct means right on most of {draws} draws, and "
            f"flipped means fooled on at least {convincing_counts(draws, 0.5)}."
        )
        if undecided := int(np.sum(failure[survivors] > 0.5)):
            words += f" {undecided:,} of the survivors failed on most draws all the same."
        if not self.targeted:
            held = 1 - failure
            words += (
                " Expected accuracy counts each row by its share of right draws instead: "
                f"{held[survivors].sum():,.1f} rows' worth from the survivors, and "
                f"{held[~survivors].sum():,.1f} from the flipped and the mostly wrong."
            )
            if held.sum(dtype=np.float64) > self._surviving():
                words += " That is more than when clean, so the clean figure stands in for it."
        return [("Draws", words)]

    def _system_fields(self) -> list[Field]:
        fields, n = [], self.counts.n_evaluated

        def share(count: float) -> str:
            return f"{round(count, 1):,} of {n:,}" + f" ({count / n:.2%})" * self.reportable

        if (found := self.randomness) is not None:
            claim = (
                f"Each gradient averaged {found.eot_samples} draws, whose noise is "
                f"{found.gradient_noise:.2g} times their mean, in variance. An attack on a frozen "
                f"draw would have claimed that {share(found.frozen_survivors)} rows survive. On "
                f"fresh draws, its points leave {share(found.frozen_on_fresh_draws)}."
            )
            fields.append(("Randomness", claim))
        if self.detection is not None:
            alarms = share(self.detection.given.false_alarms)
            fields.append(("Detector", f"False alarms on {alarms} clean rows."))
        return fields

    def _tables(self) -> list[Table]:
        if self.detection is None:
            return super()._tables()
        header = "threshold", "false alarms", "flipped and not flagged"
        rows = [astuple(point) for point in self.detection.trade_off]
        return [Table("The detector's trade-off", header, rows), *super()._tables()]

    def _plots(self) -> list[Callable[[Any], Any]]:
        return [self.plot] + [self.plot_trade_off] * (self.detection is not None)
