"""`evaluate` under a list of threats: one evaluation for each, on the rows that are left."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust.api.request import Request
from jaxrobust.checks.check import Verdict
from jaxrobust.core.problem import Problem
from jaxrobust.errors import InputError
from jaxrobust.host.folder import UNION, Folder, shared_folder
from jaxrobust.host.session import on_host
from jaxrobust.reports import saved
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.reports.loading import load
from jaxrobust.reports.union import UnionReport, merge, needs_another_threat, on_survivors
from jaxrobust.runtime.monitor import Monitor
from jaxrobust.threats.base import Threat


def evaluate_union(
    evaluate: Callable[[Request, Threat, Path | None, Monitor], EvaluationReport],
    request: Request,
    threats: Sequence[Threat],
    folder: str | Path | None,
    monitor: Monitor,
    each_in_full: bool,
) -> UnionReport:
    """Call `evaluate` for each threat in turn, until all are done or one is unfinished.

    Each threat has a folder within `folder`, whose own report is the union so far.
    """
    problems = for_each_threat(threats, lambda threat: on_host(request.problem(threat)))

    def attack(index: int, rows: np.ndarray) -> EvaluationReport:
        given = request, threats[index]
        if not rows.all():
            given = request.of_rows(problems[index], np.flatnonzero(rows), folder)
        try:
            return evaluate(*given, union.folder_for(rows), Monitor(max(monitor.left, 0)))
        except KeyboardInterrupt:
            union.keep_interrupted(rows)
            raise

    with shared_folder(folder, UNION, problems[0].placement) as kept:
        union = _Union(problems, folder, kept)
        for index in range(len(threats)):
            rows = union.next_rows(each_in_full)
            if not rows.any():
                union.add(None, rows)
                continue
            if index and monitor.left <= 0 and not union.has_begun(rows):
                return union.report(f"The time limit of {monitor.limit:g} s ran out.")
            report = attack(index, rows)
            if not rows.all() and _lacks_evidence(report):
                rows = np.ones_like(rows)
                report = attack(index, rows)
            union.add(report, rows)
            if report.unfinished:
                return union.report(f"Threat {index + 1} of {len(threats)}: {report.unfinished}")
            if index + 1 < len(threats) and union.saves:
                union.report(f"{index + 1} of {len(threats)} threats have been evaluated.")
        return union.report()


def for_each_threat(threats: Sequence[Any], read: Callable[[Any], Problem]) -> list[Problem]:
    """Check the arguments against every threat before any attack, and say which is at fault."""
    if not threats:
        raise InputError("threat is an empty list. Give one threat, or a list of several.")
    problems: list[Problem] = []
    for index, threat in enumerate(threats):
        if not isinstance(threat, Threat):
            raise InputError(
                f"threat[{index}] must be a threat, such as jrb.Linf(8 / 255): got {threat!r}."
            )
        try:
            problems.append(read(threat))
        except InputError as error:
            if not index:  # The fault may be in any argument.
                raise
            raise InputError(f"threat[{index}], {threat.name}: {error}") from error
    return problems


def _lacks_evidence(report: EvaluationReport) -> bool:
    """Survivors alone may be too few for the checks, or all of one class."""
    objections = {check.verdict for check in report.checks.values() if check.withholds}
    return not report.unfinished and objections - {Verdict.SKIPPED} == {Verdict.INCONCLUSIVE}


def _holds_finished(folder: Path) -> bool:
    stored = saved.summary(folder)
    return stored is not None and stored.is_finished


class _Union:
    """The threats' reports so far, and where they are kept."""

    def __init__(
        self, problems: Sequence[Problem], folder: str | Path | None, kept: Folder
    ) -> None:
        self.problems, self.folder = problems, None if folder is None else Path(folder)
        self.reports: list[EvaluationReport | None] = []
        self.attacked = np.zeros((len(problems), len(problems[0].rows.x)), bool)
        self.saves = kept.path is not None
        self._kept = kept

    def next_rows(self, in_full: bool) -> np.ndarray:
        """Flags for the rows that the next threat is given."""
        if in_full or not self.reports:
            return np.ones_like(self.attacked[0])
        if (rows := needs_another_threat(self._merged().examples)).all():
            return rows
        # If a stronger preset has flipped more since, the earlier rows keep the work done on them.
        earlier = self._kept.journal.remember(f"rows {len(self.reports)}", lambda: {"rows": rows})
        return rows | earlier["rows"]

    def folder_for(self, rows: np.ndarray) -> Path | None:
        """The next threat's. Asking for each in full later on goes on from the first threat."""
        name = f"threat-{len(self.reports) + 1}" + "-survivors" * (not rows.all())
        return None if self.folder is None else self.folder / name

    def has_begun(self, rows: np.ndarray) -> bool:
        """Whether an earlier call got as far as the next threat."""
        return (folder := self.folder_for(rows)) is not None and folder.exists()

    def add(self, report: EvaluationReport | None, rows: np.ndarray) -> None:
        """Take the next threat's report."""
        if report is not None and not rows.all():
            report = on_survivors(report, len(rows))
            folder = self.folder_for(rows) if self.saves else None
            if folder is not None and not (report.unfinished and _holds_finished(folder)):
                report.save(folder, overwrite=True)
        self.attacked[len(self.reports)] = rows
        self.reports.append(report)

    def keep_interrupted(self, rows: np.ndarray) -> None:
        """Save the union with whatever the threat at hand had saved."""
        if self.saves and (folder := self.folder_for(rows)):
            with contextlib.suppress(InputError):
                report = load(folder)
                self.add(report, rows)
                self.report(f"It was interrupted in threat {len(self.reports)}.")

    def report(self, unfinished: str = "") -> UnionReport:
        """The union so far. It is saved too, unless the folder has a better one."""
        report = replace(self._merged(), unfinished=unfinished)
        if unfinished or not self._has_more_than(report):
            self._kept.keep(report)
        return report

    def _has_more_than(self, report: UnionReport) -> bool:
        """Whether the folder's finished union has more threats, or gave them more rows."""
        if self._kept.path is None or not self._kept.has_finished_report:
            return False
        stored = load(self._kept.path)
        ours, theirs = (each.provenance.fingerprint for each in (report, stored))
        if any(ours[part] != theirs[part] for part in ("weights", "program", "data")):
            return True  # The user saved it here.
        return len(stored.threats) > len(report.threats) or sum(stored.in_full) > sum(
            report.in_full
        )

    def _merged(self) -> UnionReport:
        reports = [*self.reports, *[None] * (len(self.problems) - len(self.reports))]
        threats = [problem.threat.with_rows(problem.rows.limits) for problem in self.problems]
        return merge(reports, self.attacked.copy(), threats)
