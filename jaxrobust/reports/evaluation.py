"""The report of `evaluate`."""

from collections.abc import Callable
from dataclasses import KW_ONLY, astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.core.records import Attempt
from jaxrobust.core.result import AttackResult
from jaxrobust.errors import InputError, NotReportableError
from jaxrobust.reports import robustbench
from jaxrobust.reports.attempts import in_words, method
from jaxrobust.reports.certificates import Certificates
from jaxrobust.reports.classes import (
    ClassFigures,
    class_table,
    commonest_mistake,
    plot_classes,
    weakest_first,
)
from jaxrobust.reports.document import Field, Table, counted, joined, percent
from jaxrobust.reports.figures import axes_or_new, legend, literal
from jaxrobust.reports.parts import Adaptation, Counts, clean_rows, flips_are_final
from jaxrobust.reports.plots import plot_metric
from jaxrobust.reports.report import (
    Report,
    adaptation_details,
    adaptation_fields,
    threat_fields,
)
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
        flipped_by_checks: For `evaluate`, the rows that survived the search, and fell to a check.
        by_autoattack: Whether the search was AutoAttack's standard ensemble, on the model alone.
        certificates: What was proved of each row, if the evaluation had `certify=True`.
    """

    targeted: bool
    obstacles: tuple[Obstacle, ...]
    adaptations: tuple[Adaptation, ...]
    randomness: Randomness | None
    detection: Detection | None
    _: KW_ONLY
    flipped_by_checks: np.ndarray | None = None
    by_autoattack: bool = False
    certificates: Certificates | None = None

    kind = "evaluation"

    @property
    def clean_accuracy(self) -> float:
        """The share of all rows that the model gets right with no attack.

        For a stochastic model it is the expected accuracy over draws, as `robust_accuracy` is.

        Raises:
            NotReportableError: If the goal has only a metric.
        """
        self._require_success("clean_accuracy")
        return self._clean_rows() / self.counts.n_evaluated

    @property
    def robust_accuracy(self) -> float:
        """The share of all rows that are right when clean and survived every attack.

        It is an upper bound on the true figure. For a stochastic model it is the expected accuracy
        over fresh draws, at each row's worst point.

        Raises:
            NotReportableError: If the report is not `reportable`, or the goal was targeted, or
                has only a metric.
        """
        self._require_success("robust_accuracy")
        if self.targeted:
            raise NotReportableError(
                "A row that misses its target may still be misclassified, so a targeted evaluation "
                "has no robust_accuracy. Use target_success_rate."
            )
        self.require_reportable("robust_accuracy")
        return self._surviving() / self.counts.n_evaluated

    @property
    def certified_accuracy(self) -> float:
        """The share of all rows that are proved robust. It is a lower bound on the true figure.

        It does not rest on the search, so it is given even where `robust_accuracy` is withheld.

        Raises:
            NotReportableError: Unless the evaluation had `certify=True`, and its attacks ended.
        """
        if self.certificates is None:
            raise NotReportableError(
                "No row was bounded. That takes evaluate(..., certify=True), with the time to "
                "finish its attacks."
            )
        return self.certificates.accuracy

    @property
    def autoattack_accuracy(self) -> float:
        """The share of all rows that survived AutoAttack's standard ensemble.

        It is what that ensemble found, whatever the checks say of it, and without their flips.

        Raises:
            NotReportableError: Unless that ensemble was the search, and came to its end.
        """
        if not self.by_autoattack or self.flipped_by_checks is None:
            raise NotReportableError(
                "This figure is not AutoAttack's. That takes a finished run of "
                'preset="autoattack", on a deterministic model with no search_model.'
            )
        survivors = self.counts.n_survivors + int(self.flipped_by_checks.sum())
        return survivors / self.counts.n_evaluated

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
        """The 95% interval on the headline number, for the sampling of rows alone.

        It is exact for an accuracy or a success rate. For a goal with only a metric, it is
        `metric.worst_interval`.
        """
        self.require_reportable("The interval")
        if not self.threat_model.has_success and (metric := self.metric) is not None:
            return metric.worst_interval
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

    @property
    def per_class(self) -> dict[int, ClassFigures]:
        """The figures for each label. It is empty unless `y` holds one class for each row."""
        labels = self._classes()
        if labels is None or not self.threat_model.has_success:
            return {}
        given = self.reportable and not self.targeted
        outcomes, classes = replace(self.examples, x_adv=self.examples.distance), {}
        for label in np.unique(labels).tolist():
            rows = take_rows(outcomes, np.flatnonzero(labels == label))
            counts, held = Counts.of(rows), _surviving(rows)
            classes[label] = ClassFigures(
                counts,
                clean_rows(rows) / counts.n_evaluated,
                held / counts.n_evaluated if given else None,
                interval(held, counts.n_evaluated) if given else None,
                commonest_mistake(rows),
            )
        return classes

    def to_robustbench(
        self, folder: str | Path, model_id: str, *, overwrite: bool = False, **info: Any
    ) -> dict[str, Any]:
        """Write RobustBench's `model_info` as `model_id.json`, and the examples as `model_id.pt`.

        `reported` is `robust_accuracy`, and `autoattack_acc` is empty unless that ensemble ran. The
        tensor has the clean input for each row that was not flipped.

        Args:
            folder: Where to write them.
            model_id: What RobustBench is to call the model.
            overwrite: Whether to replace files that have other content.
            **info: Any of `link`, `name`, `authors`, `additional_data`, `number_forward_passes`,
                `dataset`, `venue` and `architecture`.

        Returns:
            The `model_info`.

        Raises:
            NotReportableError: If the report gives no `robust_accuracy`.
        """
        return robustbench.export(self, Path(folder), model_id, info, overwrite)

    def plot(self, axes: Any = None, label: str | None = None) -> Any:
        """Draw accuracy against effort on Matplotlib axes, and return those.

        It is drawn as a count where the report gives no robust accuracy, or gives an expected one.
        For a goal with only a metric, it draws each row's metric before and after.
        """
        axes, counts = axes_or_new(axes), self.counts
        if not self.threat_model.has_success:
            return plot_metric(axes, self.examples, self.threat_model.metric)
        inside = [attempt for attempt in self.attacks if not attempt.outside_threat]
        passes = np.cumsum([0, *(each.cost.passes for each in inside)]) / counts.n_evaluated
        left = counts.n_eligible - np.cumsum([0, *(each.new_flips for each in inside)])
        is_share = self.reportable and not self.targeted
        is_share &= self.examples.failure_probability is None
        scale = 100 / counts.n_evaluated if is_share else 1
        name = literal(label or "after each attack") + " (withheld)" * (not self.reportable)
        axes.step(passes, scale * left, ".-", where="post", label=name, clip_on=False)
        if self._n_certified():
            colour = axes.get_lines()[-1].get_color()
            floor = literal(f"{label}, certified" if label else "certified")
            axes.axhline(scale * self._n_certified(), color=colour, linestyle="--", label=floor)
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.set(
            title=f"{'Accuracy' if is_share else 'Survivors'} against effort",
            xlabel="Forward and backward passes, for the average row",
            ylabel="Accuracy (%)" if is_share else f"Survivors, of {counts.n_eligible} correct",
            xlim=(0, max(1.3 * passes[-1], axes.get_xlim()[1], 1)),
            ylim=(0, 100 if is_share else 1.02 * counts.n_eligible + 1),
        )
        return legend(axes)

    def plot_classes(self, axes: Any = None) -> Any:
        """Draw each class's clean and robust accuracy, or its counts if those are not given."""
        if not (classes := self.per_class):
            raise InputError(
                "This evaluation's y does not hold classes, so there are none to draw."
            )
        return plot_classes(axes_or_new(axes), classes, self._name)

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

    def _n_certified(self) -> int:
        return 0 if self.certificates is None else int(self.certificates.certified.sum())

    def _is_exact(self) -> bool:
        counts = self.counts
        return flips_are_final(self.examples) and counts.n_flipped == counts.n_eligible > 0

    def _surviving(self) -> float:
        return _surviving(self.examples)

    def _headline(self) -> str:
        if self.targeted:
            rate = self.target_success_rate
            shown = "undefined" if rate is None else percent(rate, self.interval)
            return f"Target success rate {shown}, over the {self._over_eligible()}."
        random = self.examples.failure_probability is not None
        name, clean = "Expected" if random else "Robust", f"{self.clean_accuracy:.2%}"
        clean += " by each row's majority" * (random and self.examples.clean_accuracy is None)
        return (
            f"{name} accuracy {percent(self.robust_accuracy, self.interval)}, clean {clean}."
            + " It is a mean over the model's random draws." * random
            + self._caveat()
        )

    def _caveat(self) -> str:
        if self._is_exact():
            return ""
        if not self._n_certified():
            return " A stronger attack may lower it: this is no certificate."
        if self._n_certified() == self.counts.n_survivors:
            return " Every survivor is certified, so on these rows it is exact."
        return f" On these rows the truth is from {self.certified_accuracy:.2%} up to that."

    def _certified(self) -> list[Field]:
        if (found := self.certificates) is None:
            return []
        how = f": {found.by_method()}" if self._n_certified() else ""
        undecided = counted(self.counts.n_survivors - self._n_certified(), "survivor")
        said = f"{self._share(self._n_certified())} rows{how}. That leaves {undecided} undecided."
        return [("Certified", f"{said} {found.note}".strip())]

    def _columns(self) -> dict[str, Any]:
        found = self.certificates
        return {} if found is None else {"certified": found.certified.astype(int)}

    def _fields(self) -> list[Field]:
        standing = "not flipped so far" if self.unfinished else "survived"
        return [
            *self._results(self._headline),
            self._rows(f"{self.counts.n_survivors:,} {standing}"),
            *self._certified(),
            *self._autoattack(),
            *self._weakest_class(),
            *self._detector(),
            *self._threat_fields(),
            *adaptation_fields(self.obstacles, self.adaptations),
            *self._attacks(),
            self._passes(),
        ]

    def _threat_fields(self) -> list[Field]:
        return threat_fields(self.threat_model)

    def _further_fields(self) -> list[Field]:
        adapted = adaptation_details(self.obstacles, self.adaptations)
        return [*self._draws(), *self._randomness(), *adapted]

    def _autoattack(self) -> list[Field]:
        if not self.by_autoattack or self.flipped_by_checks is None:
            return []
        said = f"Its standard ensemble leaves {self.autoattack_accuracy:.2%}."
        if more := int(self.flipped_by_checks.sum()):
            said += f" The checks flipped {counted(more, 'more row')}."
        return [("AutoAttack", said + " The checks do not support that." * (not self.reportable))]

    def _weakest_class(self) -> list[Field]:
        classes = self.per_class
        if not self.reportable or self.targeted or len(classes) < 2:
            return []
        order = weakest_first(classes)
        low, high = (
            f"{classes[label].robust_accuracy:.1%} (class {self._name(label)}, "
            f"{counted(classes[label].counts.n_evaluated, 'row')})"
            for label in (order[0], order[-1])
        )
        differ = classes[order[0]].robust_accuracy != classes[order[-1]].robust_accuracy
        return [("Classes", f"Under attack, from {low} to {high}.")] * differ

    def _attacks(self) -> list[Field]:
        if not (inside := [attempt for attempt in self.attacks if not attempt.outside_threat]):
            return []
        kinds = joined(dict.fromkeys(map(method, inside)))
        text = f"{kinds[0].upper()}{kinds[1:]}, in {counted(len(inside), 'run')}."
        if (best := self.strongest_attack) is not None:
            flips = counted(self.counts.n_flipped, "flip")
            text += f" {in_words(best)} found {best.new_flips:,} of the {flips}."
        elif self.threat_model.has_success and not self.counts.n_flipped:
            text += " None flipped a row."
        return [("Attacks", text)]

    def _draws(self) -> list[Field]:
        """How the counts of a stochastic model, which are of whole rows, bear on its headline."""
        examples, draws = self.examples, self.provenance.draws
        failure = examples.failure_probability
        if failure is None or not self.threat_model.has_success:
            return []
        survivors = examples.eligible & ~examples.success
        words = (
            f"Those counts are of whole rows: correct means right on most of {draws} draws, and "
            f"flipped means fooled on at least {convincing_counts(draws, 0.5)}."
        )
        if undecided := int(np.sum(failure[survivors] > 0.5)):
            words += f" {undecided:,} of the survivors failed on most draws all the same."
        if self.reportable and not self.targeted:
            held = 1 - failure
            words += (
                " Expected accuracy counts each row by its share of right draws instead: "
                f"{held[survivors].sum():,.1f} rows' worth from the survivors, and "
                f"{held[~survivors].sum():,.1f} from the flipped and the mostly wrong."
            )
            if held.sum(dtype=np.float64) > self._surviving():
                words += " That is more than when clean, so the clean figure stands in for it."
        return [("Draws", words)]

    def _share(self, count: float) -> str:
        n = self.counts.n_evaluated
        return f"{round(count, 1):,} of {n:,}" + f" ({count / n:.2%})" * self.reportable

    def _randomness(self) -> list[Field]:
        if (found := self.randomness) is None:
            return []
        claim = (
            f"Each gradient averaged {found.eot_samples} draws (EOT). One draw's variance is "
            f"{found.gradient_noise:.2g} times the squared length of their mean."
        )
        if self.threat_model.has_success:
            claim += (
                " An attack on a frozen draw would have claimed that "
                f"{self._share(found.frozen_survivors)} rows survive. On fresh draws, its points "
                f"leave {self._share(found.frozen_on_fresh_draws)}."
            )
        return [("Randomness", claim)]

    def _detector(self) -> list[Field]:
        if self.detection is None:
            return []
        alarms = self._share(self.detection.given.false_alarms)
        return [("Detector", f"False alarms on {alarms} clean rows.")]

    def _tables(self) -> list[Table]:
        tables = [class_table(classes, self._name)] if (classes := self.per_class) else []
        if self.detection is not None:
            header = "threshold", "false alarms", "flipped and not flagged"
            rows = [astuple(point) for point in self.detection.trade_off]
            tables.append(Table("The detector's trade-off", header, rows))
        return [*tables, *super()._tables()]

    def _plots(self) -> list[Callable[[Any], Any]]:
        wanted = {
            self.plot: self.threat_model.has_success,
            self.plot_classes: bool(self.per_class),
            self.plot_trade_off: self.detection is not None,
        }
        return [plot for plot, applies in wanted.items() if applies]


def _surviving(examples: AttackResult) -> float:
    """How many rows are right under attack: for a stochastic model, on average."""
    if (failure := examples.failure_probability) is None:
        return Counts.of(examples).n_survivors
    # The two have different draws, and an attacker can always leave the rows as they are.
    most = np.inf if examples.clean_accuracy is None else clean_rows(examples)
    return float(min(np.sum(1 - failure, dtype=np.float64), most))
