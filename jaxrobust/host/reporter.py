"""What an evaluation has to show before its end, and what it hands on to a stronger one."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jaxtyping import Array

from jaxrobust.checks.check import Check
from jaxrobust.checks.suite import not_run
from jaxrobust.core.judge import Judgement, judge
from jaxrobust.core.problem import Problem
from jaxrobust.core.records import Attempt, Cost, attempts
from jaxrobust.core.result import AttackResult, Status
from jaxrobust.core.search import result_of
from jaxrobust.core.state import State
from jaxrobust.errors import InputError
from jaxrobust.host.confirmation import confirm
from jaxrobust.host.opening import ReportingSession
from jaxrobust.host.reporting import report_fields
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.reports.loading import load
from jaxrobust.runtime.monitor import Timer
from jaxrobust.stages.presets import PRESETS, describe
from jaxrobust.stages.stage import Stage
from jaxrobust.storage.claim import NOTES
from jaxrobust.storage.copies import private
from jaxrobust.storage.tensors import Arrays, as_bytes, as_text

_NOT_ADAPTED: dict[str, Any] = {
    "obstacles": (),
    "adaptations": (),
    "randomness": None,
    "detection": None,
}
_UNCONFIRMED = " Its successes hold on the translation, and are not yet tried on the original."


class Reporter:
    """Writes an evaluation's report, finished or not, and keeps it in the folder as the run goes.

    Args:
        session: The run.
        search: What its search is called.
        targeted: Whether its goal is `Targeted`.

    Attributes:
        checks: Those that were made before the search.
        gradient_checks: For an unfinished report, those of the gradient that the search follows.
        fields: The fields of an `EvaluationReport` that are its own, as far as they are known.
    """

    def __init__(self, session: ReportingSession, search: str, *, targeted: bool) -> None:
        self.session = session
        self.checks: list[Check] = []
        self.gradient_checks: list[Check] = []
        self.fields = {**_NOT_ADAPTED, "targeted": targeted}
        self._name = search
        self._weaker = ""
        self._notes = session.folder.read(NOTES)
        self._earlier: tuple[Attempt, ...] = ()
        self._seconds_before = float(
            self._notes.get(f"seconds of {search}", self._notes.get("seconds", 0))
        )
        self._timer = Timer(session.monitor, at_once=True)
        # Until its points are taken over, a weaker preset's report is the better of the two.
        self._inherits = "search" in self._notes and as_text(self._notes["search"]) != search

    @property
    def search(self) -> str:
        """What the report calls the search."""
        return f"{self._name}, after {self._weaker}" if self._weaker else self._name

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Save a partial report now and then, and on Ctrl-C."""
        self.session.after_attack.append(self._follow)
        try:
            self._follow()
            yield
        except KeyboardInterrupt as stop:
            if self._may_save:
                self._save(self._unfinished("It was interrupted", confirmed=False))
            self._note_time()
            if (path := self.session.folder.path) is not None:
                stop.add_note(f"{path} holds the run so far. Call again to go on.")
            raise

    def inherit_points(self) -> None:
        """Start from a weaker preset's points, if the folder had any."""
        session = self.session
        found = session.folder.journal.remember(f"search: {self._name}", self._weaker_run)
        if found:
            given = [found.get(name) for name in ("points", "gradient_distance", "gradient_harm")]
            with session.monitor.without_deadline():
                session.on_every_row("earlier points", _with_points, *given, like=())
            self._earlier = msgspec.convert(
                json.loads(as_text(found["attacks"])), tuple[Attempt, ...]
            )
            self._weaker = as_text(found["search"])
            session.charge(sum((attempt.cost for attempt in self._earlier), Cost()))
        self._inherits = False

    def finished(
        self, checks: Sequence[Check], budget: str, retry: Sequence[Stage] = ()
    ) -> EvaluationReport:
        """The whole report, not yet saved. The arguments are as in `ReportingSession.report`."""
        report = self.session.report(
            EvaluationReport, [*self.checks, *checks], budget, retry=retry, **self.fields
        )
        return self._completed(report)

    def close(self, report: EvaluationReport) -> EvaluationReport:
        """Save the whole report."""
        self.session.folder.close_run(report)
        self._write_notes(report)
        return report

    def out_of_time(self) -> EvaluationReport:
        """The report so far, which is an earlier call's if this one did not get as far."""
        folder = self.session.folder
        if self._is_behind and folder.path is not None and not folder.has_finished_report:
            return load(folder.path)
        with self.session.monitor.without_deadline():
            report = self._unfinished("The time limit ran out", confirmed=True)
        self._note_time()
        if self._may_save:
            self._save(report)
        return report

    @property
    def _is_behind(self) -> bool:
        """Whether the folder's report is of this search, and from further on."""
        saved = 0 if self._inherits else int(self._notes.get(f"passes of {self._name}", 0))
        return self.session.cost.passes < saved

    @property
    def _may_save(self) -> bool:
        folder = self.session.folder
        if folder.path is None or folder.has_finished_report:
            return False
        return not (self._inherits or self._is_behind or self.session.problem.placement.spans_hosts)

    @property
    def _seconds(self) -> float:
        return self._seconds_before + self.session.monitor.elapsed

    def _note_time(self) -> None:
        """While a weaker preset's finished report stays, no report has this run's time."""
        folder = self.session.folder
        if folder.has_finished_report and self.session.monitor.passes:
            folder.write(NOTES, self._notes | {f"seconds of {self._name}": self._seconds})

    def _follow(self) -> None:
        session = self.session
        monitor = session.monitor
        if session.problem.model.original is not None and np.isfinite(monitor.limit):
            # The original is to score each clean row and each point, and that too must end in time.
            passes = 2 * len(session.correct) * session.problem.draws
            monitor.reserve = passes * monitor.searching / max(monitor.passes, 1)
        if self._may_save:
            self._timer.run_if_due(
                lambda: self._save(self._unfinished("It was last saved", confirmed=False))
            )

    def _unfinished(self, what: str, *, confirmed: bool) -> EvaluationReport:
        """Every point has had its verdict from the model, so only an original needs to be asked."""
        session = self.session
        problem = session.problem
        examples = self._examples_so_far()
        cost = session.cost
        checks = self.checks
        stage = session.monitor.stage
        why = f'{what} during "{stage}".' if stage else f"{what} before the first attack."
        if confirmed:
            confirmation = confirm(problem, problem.model.original, examples)
            examples = confirmation.examples
            cost += confirmation.cost
        elif problem.model.original is not None:
            checks = [check for check in checks if check.name != "translation"]
            if examples.success.any():
                why += _UNCONFIRMED
        status = np.where(examples.status == Status.SURVIVED, Status.CUT_SHORT, examples.status)
        examples = replace(examples, status=status.astype(np.int32))
        checks = [*checks, *not_run("The run stopped before this check."), *self.gradient_checks]
        shared = report_fields(
            problem, examples, checks, session.records_so_far(), f"part of {self.search}"
        )
        report = EvaluationReport(
            **shared, **self.fields, cost=cost, provenance=session.provenance, unfinished=why
        )
        return self._completed(report)

    def _examples_so_far(self) -> AttackResult:
        problem = self.session.problem
        state = self.session.blocks.state(points=True)
        alone = replace(problem, placement=problem.placement.unspread(1))
        examples = jax.device_get(result_of(alone, state, state.best))
        return replace(examples, x_adv=private(state.points, self.session.folder.path))

    def _completed(self, report: EvaluationReport) -> EvaluationReport:
        return replace(report, attacks=(*self._earlier, *report.attacks), seconds=self._seconds)

    def _save(self, report: EvaluationReport) -> None:
        if self.session.folder.keep(report):
            self._write_notes(report)

    def _write_notes(self, report: EvaluationReport) -> None:
        """The notes hold what a later call needs, and a report does not have."""
        state = self.session.state
        notes = {
            "gradient_distance": state.gradient_distance,
            "gradient_harm": state.gradient_harm,
            "search": as_bytes(self._name),
            "seconds": report.seconds,
            f"passes of {self._name}": self.session.cost.passes,
        }
        self.session.folder.write(
            NOTES, {name: note for name, note in notes.items() if note is not None}
        )

    def _weaker_run(self) -> Arrays:
        """The points and the attacks of the folder's report."""
        if not self._inherits or self.session.folder.path is None:
            return {}
        try:
            report = load(self.session.folder.path)
        except InputError:
            return {}
        ours = self.session.provenance.fingerprint
        theirs = report.provenance.fingerprint
        if any(ours[part] != theirs.get(part) for part in ours if part != "settings"):
            return {}
        search = as_text(self._notes["search"])
        labels = tuple(f" ({describe(name, None)})" for name in PRESETS)
        repeated = {attempt.name for attempt in attempts(self.session.records)}
        listed = [
            asdict(a if a.name.endswith(labels) else replace(a, name=f"{a.name} ({search})"))
            for a in report.attacks
            if a.name not in repeated
        ]
        found = {
            "points": np.asarray(report.examples.x_adv),
            "attacks": as_bytes(json.dumps(listed)),
        }
        return self._notes | found


def _with_points(
    problem: Problem, state: State, points: Array, distance: Array, harm: Array | None
) -> tuple[State, tuple[()]]:
    """Another search's points count only once they have been judged again."""
    judged = judge(problem, points, state.tie_margin, with_logits=True)
    return problem.compute(_kept, state, points, judged, distance, harm), ()


def _kept(
    state: State, points: Array, judged: Judgement, distance: Array, harm: Array | None
) -> State:
    state = state.keep(points, judged, state.clean.valid).charged(judged.passes)
    distance = jnp.minimum(state.gradient_distance, jnp.where(judged.met, distance, jnp.inf))
    harm = jax.tree.map(jnp.fmax, state.gradient_harm, harm)
    return replace(state, gradient_distance=distance, gradient_harm=harm)
