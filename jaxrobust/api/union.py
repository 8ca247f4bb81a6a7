"""`evaluate` under a list of threats: one evaluation for each, on the rows that are left."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.checks.check import Verdict
from jaxrobust.core.problem import Problem, read_problem
from jaxrobust.errors import InputError
from jaxrobust.host.batches import read_data
from jaxrobust.host.folder import UNION, Folder, shared_folder
from jaxrobust.host.preflight import require_fit
from jaxrobust.host.session import on_host
from jaxrobust.reports import saved
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.reports.loading import load
from jaxrobust.reports.union import UnionReport, merge, needs_another_threat, on_survivors
from jaxrobust.runtime.placement import Where
from jaxrobust.stages.presets import read_stages
from jaxrobust.stages.stage import attacks_in
from jaxrobust.threats.base import Threat

_BLOCK_BYTES = 32 << 20


def evaluate_union(
    evaluate: Callable[..., EvaluationReport],
    *,
    threat: Sequence[Threat],
    x: Any,
    y: Any,
    context: Any,
    each_in_full: bool,
    folder: str | Path | None,
    time_limit: float | None,
    **options: Any,
) -> UnionReport:
    """Call `evaluate` for each threat in turn, until all are done or one is unfinished.

    Each threat has a folder within `folder`, whose own report is the union so far.
    """
    began = time.monotonic()
    goal = options["goal"]
    x, y, context = read_data(
        x, y, context, threat, goal, folder=folder, row_ids=options["row_ids"]
    )
    options |= {"x": x, "y": y, "context": context}
    problems = for_each_threat(threat, lambda each: _fitting_problem(each, **options))
    placement = problems[0].driver.placement

    def left() -> float | None:
        return time_limit and max(time_limit - (time.monotonic() - began), 0)

    def attack(index: int, rows: np.ndarray) -> EvaluationReport:
        call = {"threat": threat[index], "folder": union.folder_for(rows), "time_limit": left()}
        if not rows.all():
            call |= _only(np.flatnonzero(rows), problems[index], goal, folder)
        try:
            return evaluate(**options | call)
        except KeyboardInterrupt:
            union.keep_interrupted(rows)
            raise

    with shared_folder(folder, UNION, placement) as kept:
        union = _Union(problems, folder, kept)
        for index in range(len(threat)):
            rows = union.next_rows(each_in_full)
            if not rows.any():
                union.add(None, rows)
                continue
            if index and left() == 0 and not union.has_begun(rows):
                return union.report(f"The time limit of {time_limit:g} s ran out.")
            report = attack(index, rows)
            if not rows.all() and _lacks_evidence(report):
                rows = np.ones_like(rows)
                report = attack(index, rows)
            union.add(report, rows)
            if report.unfinished:
                return union.report(f"Threat {index + 1} of {len(threat)}: {report.unfinished}")
            if index + 1 < len(threat) and union.saves:
                union.report(f"{index + 1} of {len(threat)} threats have been evaluated.")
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


def _fitting_problem(threat: Threat, *, model: Any, x: Any, y: Any, **options: Any) -> Problem:
    shared = {name: options[name] for name in ("key", "context", "goal", "row_ids")}
    problem = on_host(read_problem(model, threat, x, y, where=Where(options["devices"]), **shared))
    for attack in attacks_in(problem, read_stages(options["preset"], options["attacks"])):
        require_fit(problem, attack)
    return problem


def _only(index: np.ndarray, problem: Problem, goal: Any, folder: Any) -> dict[str, Any]:
    """The arguments for some of a problem's rows. They keep their ids, and so their draws."""
    x, rows = problem.rows.x, take_rows(problem.rows._replace(x=None), index)
    size = max(_BLOCK_BYTES // x[0].nbytes, 1)
    blocks = (x[index[start : start + size]] for start in range(0, len(index), size))
    return {
        "threat": problem.threat.with_rows(rows.limits),
        "x": read_data(blocks, None, needs_labels=False, folder=folder).x,
        "y": rows.aim.y if rows.aim.soft is None else rows.aim.soft,
        "goal": goal and goal.with_targets(rows.aim.target),
        "context": rows.context,
        "row_ids": rows.ids,
    }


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
