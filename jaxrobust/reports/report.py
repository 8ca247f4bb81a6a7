"""What every report has."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.core.records import Attempt, Cost
from jaxrobust.core.result import AttackResult, Status
from jaxrobust.errors import InputError, NotReportableError
from jaxrobust.objectives.classification import Misclassify, Targeted
from jaxrobust.objectives.goals import rebuild_goal
from jaxrobust.objectives.rule import Rule
from jaxrobust.reports import gallery, markup, page, plots, saved
from jaxrobust.reports.attempts import attack_table
from jaxrobust.reports.classes import read_class_names
from jaxrobust.reports.document import Document, Field, Table, duration, listed
from jaxrobust.reports.documented import Documented
from jaxrobust.reports.methods import paragraph
from jaxrobust.reports.metric import Metric
from jaxrobust.reports.parts import Counts, Inputs, Provenance, ThreatModel, clean_rows
from jaxrobust.reports.paths import without_folders
from jaxrobust.reports.screen import one_screen
from jaxrobust.reports.trust import (
    doubt_about_labels,
    endings_in_full,
    endings_in_short,
    verdict_fields,
)
from jaxrobust.threats.base import Threat

WITHHELD = "Withheld. Each flip below is verified, but a sound, whole search may find many more."
_KEPT_AS_GIVEN = ("examples", "inputs", "class_names", "reports")
_MORE = "print(report.details()) has the evidence. report.to_html(path) adds plots and examples."


@dataclass(frozen=True, repr=False, eq=False)
class Report(Documented):
    """The result of a protocol. It prints as one screen, and `details` has the evidence.

    It names a file without its folder, so that it can be shared.

    Attributes:
        threat_model: The attacker's goal, room, knowledge and budget.
        examples: Each row's outcome and its worst point, as NumPy arrays.
        checks: Each check by name.
        attacks: Every attack tried, in order, with those that found nothing.
        cost: The rows that went through the model, checks included.
        inputs: The clean rows.
        provenance: The key, the versions, the devices and the fingerprints.
        seconds: How long the run took, if it was timed.
        unfinished: Why the run stopped before its end, or `""` if it did not.
        class_names: What to call the classes. See `with_class_names`.
    """

    threat_model: ThreatModel
    examples: AttackResult
    checks: Mapping[str, Check]
    attacks: tuple[Attempt, ...]
    cost: Cost
    inputs: Inputs
    provenance: Provenance
    _: KW_ONLY
    seconds: float | None = None
    unfinished: str = ""
    class_names: tuple[str, ...] | None = None

    kind: ClassVar[str]

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if name not in _KEPT_AS_GIVEN:
                object.__setattr__(self, name, without_folders(value))

    @property
    def counts(self) -> Counts:
        """How many rows were evaluated, right and flipped."""
        return Counts.of(self.examples)

    @property
    def reportable(self) -> bool:
        """Whether the run finished, no check failed, and every required one passed."""
        return not (self.unfinished or any(check.withholds for check in self.checks.values()))

    @property
    def verdict(self) -> str:
        """One line on whether the number stands, which names every check that did not pass.

        It also says if no row was correct, or if clean accuracy is at chance.
        """
        labels = {
            Verdict.FAIL: "Failed",
            Verdict.INCONCLUSIVE: "Inconclusive",
            Verdict.SKIPPED: "Skipped",
        }
        groups = {
            label: [name for name, check in self.checks.items() if check.verdict == verdict]
            for verdict, label in labels.items()
        }
        notes = [f" {label}: {', '.join(names)}." for label, names in groups.items() if names]
        if doubt := self._doubt_about_labels():
            notes.insert(0, f" {doubt}")
        if self.unfinished:
            notes.insert(0, f" Unfinished: {self.unfinished}")
        return ("REPORTABLE." if self.reportable else "WITHHELD.") + "".join(notes)

    @property
    def metric(self) -> Metric | None:
        """The clean and worst-case means of the goal's metric, or `None` if it has none.

        Raises:
            NotReportableError: If there is a metric, and the report is not `reportable`.
        """
        if not self.threat_model.metric or self.examples.metric is None:
            return None
        self.require_reportable(f"The worst-case {self.threat_model.metric}")
        return Metric.of(self.threat_model, self.examples)

    def rebuild_threat(self) -> Threat:
        """The threat that was given, unless it was of a class of your own."""
        return self.threat_model.rebuild(self.inputs.mask, self.inputs.limits)

    def rebuild_goal(self) -> Rule:
        """The goal that was given, unless it was a `Goal` of your own."""
        stated, targets = self.threat_model, self.inputs.targets
        if stated.goal_settings is not None:
            if (goal := rebuild_goal(stated.goal_settings, targets=targets)) is not None:
                return goal
        elif not stated.has_custom_goal:
            return Misclassify() if targets is None else Targeted(targets)
        raise InputError(f"The goal was your own: {stated.goal}. Pass it as goal=.")

    def differences(self, other: "Report") -> list[str]:
        """How two reports' threat models differ. Their numbers compare only if this is empty."""
        ours, theirs = asdict(self.threat_model), asdict(other.threat_model)
        del ours["goal_settings"]  # The goal's words say the same, and old reports have only those.
        ours["rows"], theirs["rows"] = self.counts.n_evaluated, other.counts.n_evaluated
        differing = [name for name in ours if ours[name] != theirs[name]]
        return [f"{name} differs: {ours[name]}, against {theirs[name]}" for name in differing]

    def require_reportable(self, number: str) -> None:
        """Raise, with the evidence and the next step, unless the checks support the number."""
        if not self.reportable:
            failed = [str(check) for check in self.checks.values() if check.withholds]
            reasons = [self.unfinished] if self.unfinished else failed
            raise NotReportableError("\n".join([f"{number} is withheld.", *reasons]))

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a folder that `jrb.load` opens. Saving the same report again is harmless.

        Args:
            path: The folder. Its other files are left as they are.
            overwrite: Whether to replace another report that is there, which is done atomically.

        Raises:
            InputError: If the folder has another `report.json`, or a run is using it.
        """
        saved.save(path, self.kind, self, overwrite=overwrite)

    def with_class_names(self, names: Sequence[str] | Mapping[int, str] | None) -> Self:
        """The same report, with a name for each class in all that it prints, draws and saves."""
        if names is None:
            return self
        listed_names, examples = read_class_names(names), self.examples
        seen = self._classes(), self.inputs.targets, examples.clean_prediction, examples.prediction
        highest = max((int(each.max()) for each in seen if each is not None), default=-1)
        if highest >= len(listed_names):
            raise InputError(
                f"class_names has {len(listed_names)} names, but the report has class {highest}."
            )
        return replace(self, class_names=listed_names)

    def details(self) -> str:
        """The whole report as text: the summary, each check's finding, and every attack."""
        return markup.plain(self.document())

    def methods(self, form: Literal["text", "markdown", "latex"] = "text") -> str:
        """A paragraph for a paper: the threat, the attacks, their budgets, checks and versions."""
        return paragraph(self, form)

    def to_csv(
        self,
        path: str | Path | None = None,
        *,
        class_names: Sequence[str] | None = None,
        overwrite: bool = False,
    ) -> str:
        """Give each example's outcome, and write it too if there is a path."""
        report, examples = self.with_class_names(class_names), self.examples
        flags = {"clean_correct": examples.clean_correct, "success": examples.success}
        columns = {
            "row": self.inputs.row_ids,
            "label": report._labels(),
            "status": [Status(code).name.lower() for code in examples.status.tolist()],
            **{name: flag.astype(int) for name, flag in flags.items()},
            "distance": examples.distance,
            "loss": examples.loss,
            "failure_probability": examples.failure_probability,
            **self._columns(),
            "target": report._named(self.inputs.targets),
            "clean_prediction": report._named(examples.clean_prediction),
            "adversarial_prediction": report._named(examples.prediction),
            "clean_metric": examples.clean_metric,
            "adversarial_metric": examples.metric,
        }
        if not self.threat_model.has_success:
            columns |= dict.fromkeys(flags)
        known = {name: column for name, column in columns.items() if column is not None}
        return markup.written(path, markup.comma_separated(known), overwrite)

    def to_html(
        self,
        path: str | Path | None = None,
        *,
        title: str | None = None,
        class_names: Sequence[str] | None = None,
        feature_names: Sequence[str] | None = None,
        overwrite: bool = False,
    ) -> str:
        """Give one self-contained page, which needs Matplotlib, and write it if there is a path.

        Args:
            path: Where to write it.
            title: Its heading.
            class_names: As in `with_class_names`.
            feature_names: For a table, the name of each column, such as `frame.columns`.
            overwrite: Whether to replace a file that has other content.
        """
        report, labels = self.with_class_names(class_names), self._classes()
        names = None if feature_names is None else list(feature_names)
        exhibits = [
            gallery.exhibit(
                gallery.Row(
                    int(self.inputs.row_ids[row]),
                    self.inputs.x[row],
                    None if labels is None else labels[row],
                    take_rows(self.examples, row),
                ),
                self._threat_of(row),
                report._name,
                names,
            )
            for row in gallery.rows_to_show(self.examples, labels)
        ]
        document = report.document()
        document = document._replace(title=title or document.title)
        return markup.written(path, page.whole(document, exhibits, self._provenance()), overwrite)

    def document(self) -> Document:
        """The content that every format shows."""
        notes = endings_in_full(self.examples)
        fields = [*self._verdict_fields(), *self._fields(), *self._further_fields(), *notes]
        title = f"jaxrobust {self.kind.replace('_', ' ')} report"
        plots = [*self._plots(), *self._row_plots()]
        return Document(title, fields, list(self.checks.values()), self._tables(), plots)

    def __str__(self) -> str:
        notes = endings_in_short(self.examples)
        fields = [*self._verdict_fields(), *self._fields(), *notes, ("More", _MORE)]
        return one_screen(Document("", fields, tables=self._screen_tables()))

    def _repr_html_(self) -> str:
        return page.fragment(self.document(), folded=not self._screen_tables())

    @abc.abstractmethod
    def _fields(self) -> list[Field]:
        """What goes on the one screen, after the verdict."""

    def _further_fields(self) -> list[Field]:
        """What only the long forms have."""
        return []

    def _screen_tables(self) -> list[Table]:
        """Those of `_tables` that are the result itself, and so go on the one screen."""
        return []

    def _columns(self) -> dict[str, Any]:
        return {}

    def _plots(self) -> list[Callable[[Any], Any]]:
        return []

    def _row_plots(self) -> list[Callable[[Any], Any]]:
        examples = self.examples
        if examples.metric is not None and self.threat_model.metric:
            return [partial(plots.plot_metric, examples=examples, name=self.threat_model.metric)]
        has_margins = examples.margin is not None and bool(examples.eligible.any())
        return [partial(plots.plot_margins, examples=examples)] * has_margins

    def _tables(self) -> list[Table]:
        return [attack_table(self.attacks)] * bool(self.attacks)

    def _verdict_fields(self) -> list[Field]:
        checks, doubt = list(self.checks.values()), self._doubt_about_labels()
        return verdict_fields(checks, self.unfinished, doubt, is_exact=self._is_exact())

    def _is_exact(self) -> bool:
        """Whether no stronger search could change the figure."""
        return False

    def _require_success(self, number: str) -> None:
        if not self.threat_model.has_success:
            raise NotReportableError(
                f"The goal has a metric and no success rule, so there is no {number}. Use "
                "report.metric."
            )

    def _results(self, headline: Callable[[], str]) -> list[Field]:
        """The metric if there is one, and the headline on successes if the goal has any."""
        if not self.reportable:
            return [("Result", WITHHELD if self.threat_model.has_success else "Withheld.")]
        if (metric := self.metric) is None:
            return [("Result", headline())]
        left_out = self.counts.n_evaluated - metric.n_rows
        text = metric.describe() + f" It is NaN on {left_out:,} more." * bool(
            left_out and metric.n_rows
        )
        successes = [("Successes", headline())] if self.threat_model.has_success else []
        return [("Result", text), *successes]

    def _threat_of(self, row: int) -> ThreatModel:
        """The threat that a row's example lies in."""
        return self.threat_model

    def _clean_rows(self) -> float:
        return clean_rows(self.examples)

    def _doubt_about_labels(self) -> str:
        classifies = self.threat_model.classifies
        return doubt_about_labels(self.examples, self.inputs.y if classifies else None)

    def _already_target(self) -> str:
        apart = self.counts.n_already_target
        return f"{apart:,} of them already of the target class, " * bool(apart)

    def _over_eligible(self) -> str:
        """The rows that a success rate is taken over."""
        return "correct rows" + " of other classes than the target" * bool(
            self.counts.n_already_target
        )

    def _none_eligible(self) -> str:
        """Why a success rate is undefined."""
        if self.counts.n_already_target:
            return "every correct row is already of the target class"
        return "no row was correct"

    def _rows(self, survivors: str) -> Field:
        counts, examples = self.counts, self.examples
        unseen = int(np.sum((examples.status == Status.CUT_SHORT) & ~examples.clean_correct))
        rows = f"{counts.n_evaluated:,} evaluated" + f" ({unseen:,} not reached)" * bool(unseen)
        if not self.threat_model.has_success:
            return "Rows", f"{rows}."
        return "Rows", (
            f"{rows}, {counts.n_clean_correct:,} correct when clean, "
            f"{self._already_target()}{counts.n_flipped:,} flipped, {survivors}."
        )

    def _passes(self) -> Field:
        passes = f"{self.cost.forwards:,} forward and {self.cost.backwards:,} backward passes"
        paths = (check.evidence.get("ran") for check in self.checks.values())
        ran = next((f" {path}" for path in paths if path), "")
        if self.seconds is None:
            return "Cost", f"{passes}, counted by row.{ran}"
        taken = f"{duration(self.seconds)} on {self.provenance.hardware}"
        return "Time", f"{taken}: {passes}, counted by row.{ran}"

    def _classes(self) -> np.ndarray | None:
        """`y`, if it is one class for each row."""
        y, settings = self.inputs.y, self.threat_model.goal_settings or {}
        whole = isinstance(y, np.ndarray) and y.ndim == 1 and y.dtype.kind in "iu"
        return y if whole and settings.get("kind") != "Regression" else None

    def _labels(self) -> Sequence[Any] | None:
        y = self.inputs.y
        is_column = isinstance(y, np.ndarray) and y.ndim == 1
        return self._named(self._classes()) or (list(y) if is_column else None)

    def _name(self, label: Any) -> Any:
        names = self.class_names or ()
        return names[label] if 0 <= label < len(names) else int(label)

    def _named(self, classes: Any) -> list[Any] | None:
        return None if classes is None else [self._name(label) for label in classes.tolist()]

    def _provenance(self) -> list[Field]:
        made = self.provenance
        return [
            ("Versions", ", ".join(f"{name} {version}" for name, version in made.versions.items())),
            ("Devices", f"{made.hardware}; matmul precision {made.matmul_precision}"),
            ("Key", f"{made.key_type} {list(made.key)}"),
            ("Fingerprint", listed((name, sha[:12]) for name, sha in made.fingerprint.items())),
        ]


def threat_fields(threat: ThreatModel) -> list[Field]:
    """The threat model, in words."""
    return [
        (
            "Threat",
            f"{threat.describe()}. {'Success' if threat.has_success else 'Goal'}: {threat.goal}.",
        ),
        ("Attacker", f"{threat.knowledge}. Budget: {threat.budget}."),
    ]


def adaptation_fields(obstacles: Sequence[Any], adaptations: Sequence[Any]) -> list[Field]:
    """In one field, what hid the gradient and what was done about it."""
    places = [f"{each.kind.replace('_', ' ')} at {each.source}" for each in obstacles]
    others = f", and {len(places) - 2:,} more" * (len(places) > 2)
    found = [f"Obstacles to the gradient: {', '.join(places[:2])}{others}."] * bool(places)
    said = " ".join([*found, *(each.action for each in adaptations[-1:])])
    return [("Adapted" if adaptations else "Obstacles", said)] * bool(said)


def adaptation_details(obstacles: Sequence[Any], adaptations: Sequence[Any]) -> list[Field]:
    """Each obstacle, and each fault of the model as given with what was done about it."""
    done = [("As given", f"{a.check}: {a.finding} {a.action}") for a in adaptations]
    return [*(("Obstacle", str(obstacle)) for obstacle in obstacles), *done]
