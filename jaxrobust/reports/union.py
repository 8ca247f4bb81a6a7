"""The report of `evaluate` under several threats."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.core.best import Rank
from jaxrobust.core.records import Cost
from jaxrobust.core.result import AttackResult
from jaxrobust.errors import InputError
from jaxrobust.objectives.rule import Decision
from jaxrobust.reports.certificates import under_every
from jaxrobust.reports.document import Field, Table, counted, percent
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.reports.figures import axes_or_new, legend, literal
from jaxrobust.reports.parts import ThreatModel, flips_are_final
from jaxrobust.reports.report import Report
from jaxrobust.storage.tensors import digest
from jaxrobust.threats.base import Threat
from jaxrobust.threats.per_row import Limits

_ALL_ROWS = "all_rows"
_ROOM = ("norm", "eps", "bounds", "free_features", "levels", "one_hot", "per_row")
"""The fields of a `ThreatModel` that come from the threat."""


@dataclass(frozen=True)
class AnyOf(ThreatModel):
    """An attacker who picks one of several threats for each row. `parts` has their limits."""

    parts: tuple[ThreatModel, ...] = ()

    def describe(self) -> str:
        """Each threat in words, under the number that the checks and tables give it."""
        each = (f"({number}) {part.describe()}" for number, part in enumerate(self.parts, 1))
        return f"Any one of {'; '.join(each)}"

    def rebuild(self, mask: np.ndarray | None, limits: Limits | None = None) -> Threat:
        """A union is no single threat."""
        raise InputError("A union has several threats. Take each from its own entry of `reports`.")


@dataclass(frozen=True, repr=False, eq=False)
class UnionReport(EvaluationReport):
    """An evaluation under several threats, in which a row survives only if it survives each.

    `robust_accuracy`, `counts`, `examples` and `metric` are of each row's worst case. The checks
    and attacks are those of all the threats, so the figure is withheld if any threat's checks fail.

    Attributes:
        reports: Each threat's own report, or `None` if it was given no row. One that was given
            only the earlier threats' survivors holds just those rows, and has no figure.
        attacked: Which rows each threat was given, of shape (threats, rows).
        worst_threat: For each row, the index of the threat that its example is from: the first
            that flipped it, or else the one with the highest loss. With a metric it is the one with
            the worst value, and on a stochastic model the one that fooled the most draws.
    """

    threat_model: AnyOf
    reports: tuple[EvaluationReport | None, ...]
    attacked: np.ndarray
    worst_threat: np.ndarray

    kind = "union"

    @property
    def threats(self) -> tuple[ThreatModel, ...]:
        """The threats, in the order given."""
        return self.threat_model.parts

    @property
    def in_full(self) -> tuple[bool, ...]:
        """Whether each threat was given every row, and so has a figure of its own."""
        return tuple(bool(rows.all()) for rows in self.attacked)

    def differences(self, other: Report) -> list[str]:
        """How two reports' threat models differ. Their numbers compare only if this is empty."""
        if isinstance(other, UnionReport):
            return super().differences(other)
        ours, theirs = self.threat_model.describe(), other.threat_model.describe()
        return [f"threat differs: {ours}, against {theirs}"]

    def plot(self, axes: Any = None, label: str | None = None) -> Any:
        """Draw the survivors as each threat is added, on Matplotlib axes, and return those."""
        if not self.threat_model.has_success:
            return super().plot(axes, label)
        axes, correct = axes_or_new(axes), self.counts.n_eligible
        left = correct - np.cumsum([0, *self._new_flips()])
        names = (f"+ {literal(t.norm)} ({number})" for number, t in enumerate(self.threats, 1))
        name = literal(label or "after each threat") + " (withheld)" * (not self.reportable)
        axes.plot(["clean", *names], left, "o-", label=name)
        axes.set(
            title="Survivors as each threat is added",
            ylabel=f"Survivors, of {correct} correct",
            ylim=(0, 1.02 * correct + 1),
        )
        return legend(axes)

    def _threat_of(self, row: int) -> ThreatModel:
        return self.threats[self.worst_threat[row]]

    def _new_flips(self) -> list[int]:
        """How many rows each threat flipped that no earlier one had."""
        flipped = np.zeros_like(self.attacked)
        for flags, rows, report in zip(flipped, self.attacked, self.reports, strict=True):
            flags[rows] = report is not None and report.examples.success
        return np.diff(np.logical_or.accumulate(flipped).sum(axis=1), prepend=0).tolist()

    def _own_figure(self, index: int) -> str:
        if (report := self.reports[index]) is None:
            return "not begun" if self.unfinished else "not run, as no row was left"
        if not self.in_full[index]:
            flipped, given = report.counts.n_flipped, counted(report.counts.n_evaluated, "row")
            return (
                f"flipped {flipped:,} of the {given} left. For its own figure, pass "
                "each_in_full=True"
            )
        if not report.reportable:
            return "withheld by itself too"
        if (metric := report.metric) is not None:
            return f"worst-case {metric.name} {metric.worst:.4g} by itself"
        if not self.targeted:
            return f"accuracy {percent(report.robust_accuracy, report.interval)} by itself"
        rate = report.target_success_rate
        shown = "undefined" if rate is None else percent(rate, report.interval)
        return f"target success rate {shown} by itself"

    def _each_threat(self) -> list[Field]:
        return [
            (f"Threat {index + 1}", f"{threat.norm}: {self._own_figure(index)}.")
            for index, threat in enumerate(self.threats)
        ]

    def _fields(self) -> list[Field]:
        result, *others = super()._fields()
        return [result, *self._each_threat(), *others]

    def _columns(self) -> dict[str, Any]:
        return super()._columns() | {"threat": self.worst_threat + 1}

    def _tables(self) -> list[Table]:
        worst = np.bincount(self.worst_threat[self.examples.eligible], minlength=len(self.threats))
        flips = ("flipped", "first to flip") * self.threat_model.has_success
        rows = [
            (
                f"({index + 1}) {self.threats[index].describe()}",
                report.counts.n_evaluated,
                *(report.counts.n_flipped, new) * bool(flips),
                int(worst[index]),
                report.cost.passes,
            )
            for index, (report, new) in enumerate(zip(self.reports, self._new_flips(), strict=True))
            if report is not None
        ]
        header = "threat", "rows given", *flips, "rows' worst case", "passes"
        return [Table("Threats", header, rows), *super()._tables()]


def is_worse(new: AttackResult, kept: AttackResult, higher_is_worse: bool) -> Any:
    """Whether each row's outcome under another threat is worse for the model than the one kept."""

    def rank(examples: AttackResult) -> Rank:
        success: Any = examples.success
        harm = examples.metric
        if harm is not None and not higher_is_worse:
            harm = -harm
        decision = Decision(success, success, success)
        return Rank.of(decision, examples.loss, harm=harm, failure=examples.failure_probability)

    return rank(new).beats(rank(kept)) & (new.success | ~kept.success)


def needs_another_threat(examples: AttackResult) -> Any:
    """The rows for the next threat: the survivors, or all if none has fallen.

    A metric or a chance of failure can always get worse, so with those it is all rows too.
    """
    settles = flips_are_final(examples)
    return (examples.eligible & ~examples.success) | ~(examples.success.any() & settles)


def on_survivors(report: EvaluationReport, total: int) -> EvaluationReport:
    """Withhold the figure of a report that was given only what earlier threats left of the rows."""
    check = Check(
        _ALL_ROWS,
        Verdict.SKIPPED,
        f"Of {total:,} rows, this threat was given only the {report.counts.n_evaluated:,} that "
        "survived the earlier threats of a union. So it has no figure of its own.",
        "Read the union's figure, or pass each_in_full=True.",
    )
    return replace(report, checks={_ALL_ROWS: check, **report.checks})


def worst_cases(
    reports: Sequence[EvaluationReport | None], attacked: np.ndarray
) -> tuple[AttackResult, np.ndarray]:
    """Each row's worst outcome, and the index of the report that has it. The first has all rows."""
    (_, first), *later = ((i, report) for i, report in enumerate(reports) if report is not None)
    examples, source = jax.tree.map(np.array, first.examples), np.zeros(attacked.shape[1], int)
    for index, report in later:
        rows = np.flatnonzero(attacked[index])
        kept = take_rows(replace(examples, x_adv=None), rows)
        worse = is_worse(report.examples, kept, first.threat_model.higher_is_worse)
        for ours, theirs in zip(*map(jax.tree.leaves, (examples, report.examples)), strict=True):
            ours[rows[worse]] = theirs[worse]
        source[rows[worse]] = index
    return examples, source


def merge(
    reports: Sequence[EvaluationReport | None],
    attacked: np.ndarray,
    threats: Sequence[Threat],
) -> UnionReport:
    """The union of one model's reports, of which the first has every row.

    Args:
        reports: One for each threat, or `None` where there is none.
        attacked: Which of the first's rows each has.
        threats: The threats, each with the limits of all rows.
    """
    made = {index: report for index, report in enumerate(reports) if report is not None}
    first, parts = made[0], list(made.values())
    examples, worst_threat = worst_cases(reports, attacked)

    def named(name: str, index: int) -> str:
        return f"{name} (threat {index + 1})"

    checks = [
        replace(check, name=named(check.name, index))
        for index, report in made.items()
        for check in report.checks.values()
        if check.name != _ALL_ROWS
    ]
    threat_digest = digest([report.provenance.fingerprint["threat"] for report in parts])
    fingerprint = first.provenance.fingerprint | {"threat": threat_digest}
    times = [report.seconds for report in parts if report.seconds is not None]
    proved = [None if report is None else report.certificates for report in reports]
    return UnionReport(
        threat_model=_any_of([_stated(threat, first) for threat in threats], first),
        examples=examples,
        checks={check.name: check for check in checks},
        attacks=tuple(
            replace(attempt, name=named(attempt.name, index))
            for index, report in made.items()
            for attempt in report.attacks
        ),
        cost=sum((report.cost for report in parts), Cost()),
        inputs=replace(first.inputs, mask=None, limits={}),
        provenance=replace(first.provenance, fingerprint=fingerprint),
        targeted=first.targeted,
        obstacles=tuple({str(o): o for report in parts for o in report.obstacles}.values()),
        adaptations=tuple(dict.fromkeys(a for report in parts for a in report.adaptations)),
        randomness=None,
        detection=None,
        certificates=under_every(proved, attacked),
        reports=tuple(reports),
        attacked=attacked,
        worst_threat=worst_threat,
        seconds=sum(times) if times else None,
        unfinished=next((report.unfinished for report in parts if report.unfinished), ""),
    )


def _stated(threat: Threat, first: EvaluationReport) -> ThreatModel:
    attacker = first.threat_model
    words = {name: getattr(attacker, name) for name in ("goal", "knowledge", "budget")}
    room = ThreatModel.of(threat, first.inputs.x.shape[1:], **words)
    return replace(attacker, **{name: getattr(room, name) for name in _ROOM})


def _any_of(threats: Sequence[ThreatModel], first: EvaluationReport) -> AnyOf:
    """The goal and the attacker are the same under every threat."""
    room: dict[str, Any] = dict.fromkeys(_ROOM) | {
        "one_hot": (),
        "per_row": {},
        "norm": " or ".join(threat.norm for threat in threats),
        "eps": [float(np.max(threat.eps)) for threat in threats],
    }
    return AnyOf(**vars(first.threat_model) | room, parts=tuple(threats))
