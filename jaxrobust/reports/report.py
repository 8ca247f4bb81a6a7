"""What every report has."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from jaxrobust.checks.check import Check, Verdict
from jaxrobust.core.records import Attempt, Cost
from jaxrobust.core.result import AttackResult, Status
from jaxrobust.errors import InputError, NotReportableError
from jaxrobust.reports import markup, page, saved
from jaxrobust.reports.document import Document, Field, Table, listed
from jaxrobust.reports.documented import Documented
from jaxrobust.reports.parts import Counts, Inputs, Provenance, ThreatModel
from jaxrobust.statistics import lower_bound

WITHHELD = "Withheld. The counts below describe this search, and are no measure of the model."
_SHOWN_EXAMPLES = 8
_CHANCE_LEVEL = 0.01
"""How often a model that only guesses may pass for one that does better."""


@dataclass(frozen=True, repr=False, eq=False)
class Report(Documented):
    """The result of a protocol. Print it for the whole story.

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

    kind: ClassVar[str]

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
            notes.insert(0, f" {doubt} Check the labels, their order and the preprocessing.")
        if self.unfinished:
            notes.insert(0, f" Unfinished: {self.unfinished}")
        return ("REPORTABLE." if self.reportable else "WITHHELD.") + "".join(notes)

    def differences(self, other: "Report") -> list[str]:
        """How two reports' threat models differ. Their numbers compare only if this is empty."""
        ours, theirs = asdict(self.threat_model), asdict(other.threat_model)
        ours["rows"], theirs["rows"] = self.counts.n_evaluated, other.counts.n_evaluated
        differing = [name for name in ours if ours[name] != theirs[name]]
        return [f"{name} differs: {ours[name]}, against {theirs[name]}" for name in differing]

    def require_reportable(self, number: str) -> None:
        """Raise, with the evidence and the next step, unless the checks support the number."""
        if not self.reportable:
            failed = [str(check) for check in self.checks.values() if check.withholds]
            reasons = [self.unfinished] if self.unfinished else failed
            raise NotReportableError("\n".join([f"{number} is withheld.", *reasons]))

    def save(self, path: str | Path) -> None:
        """Write a folder that `jrb.load` opens. A report that is there is replaced atomically."""
        saved.write(path, self.kind, self)

    def to_csv(
        self, path: str | Path | None = None, *, class_names: Sequence[str] | None = None
    ) -> str:
        """Give each example's outcome, and write it too if there is a path."""
        examples = self.examples
        columns = {
            "row": self.inputs.row_ids,
            "label": self._labels(class_names),
            "status": [Status(code).name.lower() for code in examples.status.tolist()],
            "clean_correct": examples.clean_correct.astype(int),
            "success": examples.success.astype(int),
            "distance": examples.distance,
            "loss": examples.loss,
            "failure_probability": examples.failure_probability,
        } | self._columns()
        known = {name: column for name, column in columns.items() if column is not None}
        return markup.written(path, markup.comma_separated(known))

    def to_html(
        self,
        path: str | Path | None = None,
        *,
        title: str | None = None,
        class_names: Sequence[str] | None = None,
    ) -> str:
        """Give one self-contained page, which needs Matplotlib, and write it if there is a path."""
        document, examples, labels = self.document(), self.examples, self._labels(class_names)
        shown = np.lexsort((~examples.eligible, ~examples.success))[:_SHOWN_EXAMPLES]
        gallery = []
        for row in shown:
            label = "" if labels is None else f", labelled {labels[row]}"
            ending = Status(int(examples.status[row])).name.lower().replace("_", " ")
            caption = (
                f"Row {self.inputs.row_ids[row]}{label}: {ending}, at {examples.distance[row]:.4g}"
            )
            gallery.append(page.Example(caption, self.inputs.x[row], examples.x_adv[row]))
        document = document._replace(title=title or document.title)
        return markup.written(path, page.whole(document, gallery, self._provenance()))

    def document(self) -> Document:
        """The content that every format shows."""
        ordinary = (Status.SURVIVED, Status.SUCCESS, Status.CLEAN_ERROR)
        counts = {status: int(np.sum(self.examples.status == status)) for status in Status}
        notes = [
            ("Note", f"{count} row(s) ended as {status.name}. {status.message}")
            for status, count in counts.items()
            if count and status not in ordinary
        ]
        fields = [("Verdict", self.verdict), *self._fields(), *notes]
        title = f"jaxrobust {self.kind.replace('_', ' ')} report"
        return Document(title, fields, list(self.checks.values()), self._tables(), self._plots())

    @abc.abstractmethod
    def _fields(self) -> list[Field]: ...

    def _columns(self) -> dict[str, Any]:
        return {}

    def _plots(self) -> list[Callable[[Any], Any]]:
        return []

    def _tables(self) -> list[Table]:
        header = "stage", "rows", "flips", "new", "forwards", "backwards"
        rows = [
            (a.name, a.rows, a.flips, a.new_flips, a.cost.forwards, a.cost.backwards)
            for a in self.attacks
        ]
        notes = [f"{a.attack}({listed(a.settings.items())})" for a in self.attacks]
        return [Table("Attacks", header, rows, notes)] * bool(rows)

    def _clean_rows(self) -> float:
        """How many rows are right when clean: for a stochastic model, on average."""
        shares = self.examples.clean_accuracy
        return self.counts.n_clean_correct if shares is None else float(shares.sum(dtype=float))

    def _doubt_about_labels(self) -> str:
        correct = self._clean_rows()
        scored = self.counts.n_clean_correct + int(
            np.sum(self.examples.status == Status.CLEAN_ERROR)
        )
        if not correct:
            return "No row was correct." * bool(scored)
        if self.threat_model.has_custom_goal or not scored:
            return ""
        classes = max(int(np.max(self.inputs.y)) + 1, 2)
        # A few rows prove nothing either way, so accuracy that is nearer to perfect gets no remark.
        near_perfect = 2 * correct / scored >= 1 + 1 / classes
        if near_perfect or lower_bound(correct, scored, _CHANCE_LEVEL) > 1 / classes:
            return ""
        return (
            f"Clean accuracy is at chance, as far as these rows show: {round(correct, 1):,} of "
            f"{scored:,}, where guessing among {classes:,} classes gets {scored / classes:,.1f}."
        )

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
        counts = self.counts
        return "Rows", (
            f"{counts.n_evaluated:,} evaluated, {counts.n_clean_correct:,} correct when clean, "
            f"{self._already_target()}{counts.n_flipped:,} flipped, {survivors}."
        )

    def _passes(self) -> Field:
        return (
            "Cost",
            f"{self.cost.forwards:,} forward and {self.cost.backwards:,} backward passes.",
        )

    def _labels(self, names: Sequence[str] | None) -> Sequence[Any] | None:
        y = self.inputs.y
        if not (isinstance(y, np.ndarray) and y.ndim == 1 and y.dtype.kind in "iu"):
            return None
        if names is not None and y.max() >= len(names):
            raise InputError(f"class_names has {len(names)} names, but a label is {y.max()}.")
        return [label if names is None else str(names[label]) for label in y.tolist()]

    def _provenance(self) -> list[Field]:
        made = self.provenance
        devices = (f"{made.devices.count(kind)} x {kind}" for kind in dict.fromkeys(made.devices))
        return [
            ("Versions", ", ".join(f"{name} {version}" for name, version in made.versions.items())),
            ("Devices", f"{', '.join(devices)}; matmul precision {made.matmul_precision}"),
            ("Key", f"{made.key_type} {list(made.key)}"),
            ("Fingerprint", listed((name, sha[:12]) for name, sha in made.fingerprint.items())),
        ]


def threat_fields(threat: ThreatModel) -> list[Field]:
    """The threat model, in words."""
    room = [threat.norm, f"eps {_range(threat.eps)}"]
    bounds = threat.bounds
    room.append(
        "no bounds" if bounds is None else f"bounds [{_range(bounds[0])}, {_range(bounds[1])}]"
    )
    room += [f"{threat.free_features} free features"] * (threat.free_features is not None)
    room += [f"{threat.levels} levels"] * (threat.levels is not None)
    return [
        ("Threat", f"{', '.join(room)}. Success: {threat.goal}."),
        ("Attacker", f"{threat.knowledge}. Budget: {threat.budget}."),
    ]


def adaptation_fields(obstacles: Sequence[Any], adaptations: Sequence[Any]) -> list[Field]:
    """What hid the gradient, and what was done about it."""
    done = [("Adapted", f"As given, {a.check}: {a.finding} {a.action}") for a in adaptations]
    return [*(("Obstacle", str(obstacle)) for obstacle in obstacles), *done]


def _range(values: Any) -> str:
    low, high = np.min(values), np.max(values)
    return f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g} by feature"
