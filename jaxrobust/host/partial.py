"""What an evaluation has to show before its end, and what it hands on to a stronger one."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from jaxrobust.checks.check import Check
from jaxrobust.checks.suite import not_run
from jaxrobust.core.problem import Problem
from jaxrobust.core.records import Attempt, Cost, attempts
from jaxrobust.core.result import AttackResult, Status
from jaxrobust.core.search import score
from jaxrobust.core.state import State
from jaxrobust.errors import InputError
from jaxrobust.host.confirmation import confirm
from jaxrobust.host.reporting import report_fields
from jaxrobust.host.session import Session
from jaxrobust.program.compat import Jitted
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.reports.loading import load
from jaxrobust.stages.presets import PRESETS, describe
from jaxrobust.stages.stage import Stage
from jaxrobust.storage import tensors
from jaxrobust.storage.claim import NOTES

_NOT_ADAPTED: dict[str, Any] = {
    "obstacles": (),
    "adaptations": (),
    "randomness": None,
    "detection": None,
}
_SAVE_SECONDS, _SAVE_SHARE = 10, 0.02
"""A running evaluation is saved at most so often, and spends at most that share of its time so."""
_UNCONFIRMED = " Its successes hold on the translation, and are not yet tried on the original."


class Keeper:
    """Keeps the report of an evaluation in its folder, from the clean pass on.

    Args:
        session: The run.
        search: What its search is called.

    Attributes:
        checks: Those that have ended, for an unfinished report.
        gradient_checks: Likewise, those of the gradient that the search follows.
        fields: Likewise, the fields of an `EvaluationReport` that are its own.
    """

    def __init__(self, session: Session, search: str, **fields: Any) -> None:
        self.session, self.search, self.checks = session, search, list[Check]()
        self.gradient_checks: list[Check] = []
        self.fields = {**_NOT_ADAPTED, **fields}
        self._notes = session.folder.read(NOTES)
        self._earlier: tuple[Attempt, ...] = ()
        self._own_seconds = f"seconds of {search}"
        self._before = float(self._notes.get(self._own_seconds, self._notes.get("seconds", 0)))
        self._due = 0.0
        # Until its points are taken over, a weaker preset's report is the better of the two.
        self._inherits = _text(self._notes.get("search")) not in ("", search)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Save now and then, and on Ctrl-C."""
        self.session.follower = self._follow
        try:
            self._follow()
            yield
        except KeyboardInterrupt as stop:
            if self._may_save:
                self._saved(self._unfinished("It was interrupted", confirmed=False))
            self._note_time()
            if (path := self.session.folder.path) is not None:
                stop.add_note(f"{path} holds the run so far. Call again to go on.")
            raise

    def take_over(self, stages: Sequence[Stage]) -> Sequence[Stage]:
        """Start from a weaker preset's points, if the folder had any. Give the stages still due."""
        session = self.session
        label = f"search: {self.search}"
        heritage = session.problem.driver.journal.remember(label, lambda: self._heritage(stages))
        if heritage:
            given = [
                heritage.get(name) for name in ("points", "gradient_distance", "gradient_harm")
            ]
            with session.watch.excused():
                session.map(_with_points, *given)
            self._earlier = msgspec.convert(
                json.loads(_text(heritage["attacks"])), tuple[Attempt, ...]
            )
            session.charge(sum((attempt.cost for attempt in self._earlier), Cost()))
            self.search += f", after {_text(heritage['search'])}"
        self._inherits = False
        return stages[int(heritage.get("done", 0)) :]

    def finished(self, checks: Sequence[Check], budget: str) -> EvaluationReport:
        """The whole report. A run that had already ended gives it whatever the time."""
        session = self.session
        with session.watch.excused(not session.problem.driver.journal.has_grown):
            report = session.unsaved(EvaluationReport, checks, budget, **self.fields)
        return self._saved(self._completed(report))

    def out_of_time(self) -> EvaluationReport:
        """The report so far."""
        report = self._unfinished("The time limit ran out", confirmed=True)
        self._note_time()
        return self._saved(report) if self._may_save else report

    @property
    def _may_save(self) -> bool:
        """A run that is only going through its journal knows less than the folder's report."""
        driver = self.session.problem.driver
        behind = self._inherits or not driver.journal.has_grown
        folder = self.session.folder
        if folder.path is None or folder.has_finished_report:
            return False
        return not (behind or driver.placement.spans_hosts)

    def _note_time(self) -> None:
        """While a weaker preset's finished report stays, no report has this run's time."""
        folder = self.session.folder
        if folder.has_finished_report and folder.journal.has_grown:
            seconds = self._before + self.session.watch.elapsed
            folder.write(NOTES, self._notes | {self._own_seconds: seconds})

    def _follow(self) -> None:
        session, watch = self.session, self.session.watch
        if session.problem.model.original is not None and np.isfinite(watch.limit):
            # The original is to score each clean row and each point, and that too must end in time.
            passes = 2 * len(session.correct) * session.problem.draws
            watch.reserve = passes * watch.searching / max(watch.passes, 1)
        if self._may_save and (begun := watch.elapsed) >= self._due:
            self._saved(self._unfinished("It was last saved", confirmed=False))
            self._due = watch.elapsed + max((watch.elapsed - begun) / _SAVE_SHARE, _SAVE_SECONDS)

    def _unfinished(self, what: str, *, confirmed: bool) -> EvaluationReport:
        """Every point has had its verdict from the model as given, so this takes no more passes."""
        session, problem = self.session, self.session.problem
        state, cost = session.whole_state(), session.cost
        brief = replace(state, points=None, race=None)
        examples = jax.device_get(_examples(problem.goal, problem.rows.aim, brief))
        examples, checks = replace(examples, x_adv=state.points.copy()), self.checks
        stage = problem.driver.stage
        why = f'{what} during "{stage}".' if stage else f"{what} before the first attack."
        if confirmed:
            examples, spent, _ = confirm(problem, problem.model.original, examples)
            cost += spent
        elif problem.model.original is not None:
            why += _UNCONFIRMED * bool(examples.success.any())
            checks = [check for check in checks if check.name != "translation"]
        status = np.where(examples.status == Status.SURVIVED, Status.CUT_SHORT, examples.status)
        examples = replace(examples, status=status.astype(np.int32))
        pending = not_run("The run stopped before this check.")
        checks = [*checks, *pending, *self.gradient_checks]
        records, budget = session.records_so_far(), f"part of {self.search}"
        shared = report_fields(problem, examples, checks, records, budget)
        fields = shared | self.fields
        report = EvaluationReport(**fields, cost=cost, provenance=session.made, unfinished=why)
        return self._completed(report)

    def _completed(self, report: EvaluationReport) -> EvaluationReport:
        seconds = self._before + self.session.watch.elapsed
        return replace(report, attacks=(*self._earlier, *report.attacks), seconds=seconds)

    def _saved(self, report: EvaluationReport) -> EvaluationReport:
        """The notes hold what a later call needs, and a report does not have."""
        if self.session.folder.keep(report):
            state = self.session.state
            notes = {name: getattr(state, name) for name in ("gradient_distance", "gradient_harm")}
            notes |= {"search": _bytes(self.search.partition(",")[0]), "seconds": report.seconds}
            known = {name: note for name, note in notes.items() if note is not None}
            self.session.folder.write(NOTES, known)
        return report

    def _heritage(self, stages: Sequence[Stage]) -> tensors.Arrays:
        if not self._inherits or self.session.folder.path is None:
            return {}
        try:
            report = load(self.session.folder.path)
        except InputError:
            return {}
        ours, theirs = self.session.made.fingerprint, report.provenance.fingerprint
        if any(ours[part] != theirs.get(part) for part in ours if part != "settings"):
            return {}
        search = _text(self._notes["search"])
        replayed = {attempt.name for attempt in attempts(self.session.records)}
        listed = [
            asdict(a if a.name.endswith(" preset)") else replace(a, name=f"{a.name} ({search})"))
            for a in report.attacks
            if a.name not in replayed
        ]
        presets = {describe(name, None): preset for name, preset in PRESETS.items()}
        pairs = zip(stages, [] if report.unfinished else presets.get(search, []), strict=False)
        done = [*(bool(eqx.tree_equal(*pair)) for pair in pairs), False].index(False)
        found = {"points": report.examples.x_adv, "attacks": _bytes(json.dumps(listed))}
        return self._notes | found | {"done": np.asarray(done)}


@Jitted
def _examples(goal: Any, aim: Any, state: State) -> AttackResult:
    claimed = state.claimed & (not state.stochastic)
    counted: dict[str, Any] = {n: getattr(state, n) for n in ("tally", "queries", "stochastic")}
    return AttackResult.of(
        state.clean, state.points, state.best, goal=goal, aim=aim, claimed=claimed, **counted
    )


def _with_points(problem: Problem, state: State, points: Any, *by_gradients: Any) -> Any:
    """Another search's points count only once they have been judged again."""
    points, by_gradients = problem.driver.put((points, by_gradients))
    judged = score(problem, points, state.tie_margin, None)
    return problem.driver.compute(_kept, state, points, judged, *by_gradients), None


def _kept(state: State, points: Any, judged: Any, distance: Any, harm: Any) -> State:
    state = state.keep(points, judged, state.clean.valid).charged(judged.passes)
    distance = jnp.minimum(state.gradient_distance, jnp.where(judged.met, distance, jnp.inf))
    harm = jax.tree.map(jnp.fmax, state.gradient_harm, harm)
    return replace(state, gradient_distance=distance, gradient_harm=harm)


def _bytes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)


def _text(stored: np.ndarray | None) -> str:
    return "" if stored is None else stored.tobytes().decode()
