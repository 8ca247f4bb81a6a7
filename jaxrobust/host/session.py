"""A white-box run on the host: the pure stages and checks, block by block, and their report."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxrobust.attacks.base import Attack
from jaxrobust.checks.check import Check
from jaxrobust.checks.sample import draw_sample
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.checks.suite import run_checks, verdicts
from jaxrobust.core.judge import Draws, judge
from jaxrobust.core.problem import Problem, Purpose
from jaxrobust.core.records import Cost, Record, effort_between, records_in
from jaxrobust.core.screening import SOFTMAX_MESSAGE, refuse_faults
from jaxrobust.core.search import attack_rows, finish, rescore
from jaxrobust.core.state import State
from jaxrobust.errors import InputError
from jaxrobust.host import provenance
from jaxrobust.host.blocks import Blocks
from jaxrobust.host.confirmation import confirm, with_margin
from jaxrobust.host.folder import Folder, shared_folder
from jaxrobust.host.outlook import Outlook, figure_so_far
from jaxrobust.host.progress import Display, Standing, open_display
from jaxrobust.host.reference import reference_of
from jaxrobust.host.reporting import report_fields
from jaxrobust.host.witness import Witness
from jaxrobust.program.compat import under_transformation
from jaxrobust.reports.parts import Provenance
from jaxrobust.reports.report import Report
from jaxrobust.runtime.paced import PacedDriver
from jaxrobust.runtime.rehearsal import Rehearsal
from jaxrobust.runtime.watch import Watch
from jaxrobust.stages.stage import Stage, run_stages
from jaxrobust.storage.copies import private

R = TypeVar("R", bound=Report)
T = TypeVar("T")
Step = Callable[..., tuple[State, T]]
"""A pure function of a problem and its state, which gives the next state and a result."""

_WRONG_ROWS = 16
_OWN = "model", "threat", "goal", "rows"


class Session:
    """Applies pure steps to a data set of any size, and keeps their records.

    Attributes:
        problem: The problem, whose rows are NumPy arrays. Adaptation replaces it.
        records: Every attack tried, in order.
        suffix: What is added to the names of the attacks from now on.
        made: What the report will say of the run.
        correct: Which rows the model gets right when they are clean.
        folder: Where the run and its report are kept, and points that are too many for memory.
        watch: Times the run.
        outlook: Says how much of it is left.
        stages: Those that search a doubtful row again, when the report is written.
        follower: Is called after each attack, when `state` has its findings.
    """

    made: Provenance

    def __init__(self, problem: Problem, folder: Folder | None = None) -> None:
        self.problem = on_host(problem)
        self.folder = folder or Folder()
        self._witness = Witness(self.folder)
        self.records: list[Record] = []
        self.stages: Sequence[Stage] = ()
        self.suffix = ""
        self._elsewhere = Cost()
        self._blocks = Blocks(self.problem, self.folder.path)
        self._fetch = problem.driver.placement.fetch
        self._sampled: np.ndarray | None = None
        self._unnoted: list[tuple[str, Attack, Any, Any]] = []
        self._block = self._blocks.indices[0]
        driver = problem.driver
        self.watch = driver.watch if isinstance(driver, PacedDriver) else Watch()
        self.outlook = Outlook(self.watch)
        self.follower: Callable[[], None] = lambda: None
        self.map(lambda problem, state: (state, None))
        self.correct: np.ndarray = self.state.clean.correct

    @property
    def state(self) -> Any:
        """The state of all rows, as NumPy arrays, whose points may be out of date."""
        return self._blocks.state()

    def whole_state(self) -> Any:
        """The same with its points, which takes a copy of a block of `x`."""
        return self._blocks.state(points=True)

    def records_so_far(self) -> list[Record]:
        """`records`, and those of the attacks that have ended within the step under way."""
        records = list(self.records)
        for name, attack, *efforts in self._unnoted:
            before, after = (self._blocks.spread(self._fetch(e), self._block) for e in efforts)
            effort = jax.tree.map(np.subtract, after, before)
            records.append(Record.of(self.problem, name + self.suffix, attack, effort))
        return records

    def standing(self) -> Standing:
        """Where the run is."""
        return self.outlook.standing(self.problem, self.state, self._block)

    @property
    def cost(self) -> Cost:
        """All passes so far."""
        return Cost.of(self.state.effort) + self._elsewhere

    def charge(self, cost: Cost) -> None:
        """Count passes that were made elsewhere."""
        self._elsewhere += cost

    def sample(self) -> np.ndarray:
        """The indices of the correct rows, in the checks' order."""
        return self.order()[: np.sum(self.state.clean.correct)]

    def order(self) -> np.ndarray:
        """The indices of all rows, with the correct ones first, as the key shuffles them."""
        return np.argsort(self._fetch(draw_sample(self.problem, self.state).place))

    def map(self, step: Step[Any], *per_row: Any) -> Any:
        """Apply a step to every row, with further per-row arrays. It gives per-row arrays too."""
        results = None
        for index in self._blocks.indices:
            given = self._blocks.padded(per_row, index)
            part = self._visit(index, lambda *at, g=given: step(*at, *g))
            results = self._blocks.spread(self._fetch(part), index, results)
        return results

    def on_sample(self, step: Step[T]) -> T:
        """Apply a step to all rows if they are one block, and otherwise to a block of samples."""
        if self._sampled is None and len(self._blocks.indices) > 1:
            wrong = np.flatnonzero(~self.correct)[:_WRONG_ROWS]
            self._sampled = np.union1d(wrong, self.sample()[: self._blocks.size - len(wrong)])
        return self._fetch(self._visit(self._sample_index, step))

    def run(self, stages: Sequence[Stage], purpose: Purpose = Purpose.SEARCH) -> None:
        """Run stages on every row."""
        step = functools.partial(run_stages, key=self.problem.key_for(purpose), stages=stages)
        for number, index in enumerate(self._blocks.indices, start=1):
            self.outlook.expect(self.problem, stages, len(self._blocks.indices) - number)
            self.note(self._fetch(self._visit(index, step)), index)
        self.outlook.searched()

    def attack(self, name: str, attack: Attack, rows: np.ndarray, **options: Any) -> Any:
        """`search` the rows with these indices, all with the same draws, and give each verdict."""
        key = self.problem.key_for(Purpose.TRIALS)

        def step(problem: Problem, state: State, chosen: np.ndarray) -> tuple[State, Any]:
            problem.driver.announce(name)
            after, found = attack_rows(problem, state, attack, key, chosen, **options)
            return after, (found.judged, effort_between(problem, state, after))

        judged, effort = self.map(step, self.flags(rows))
        self.note([Record.of(self.problem, name, attack, effort)])
        return jax.tree.map(lambda leaf: leaf[rows], judged)

    def check(self, checks: Sequence[SanityCheck], around: Any = None) -> list[Check]:
        """Measure checks and judge them. `around` wraps the step that measures."""
        step = functools.partial(run_checks, checks=checks)
        evidence = self.on_sample(around(step) if around else step)
        self.note(records_in(evidence), self._sample_index)
        for check, seen in zip(checks, evidence, strict=True):
            if self._sampled is not None:
                self.run(check.follow_up(seen), Purpose.FOLLOW_UP)
        return verdicts(checks, evidence, self.correct.any())

    def rehearse(
        self, driver: Rehearsal, stages: Sequence[Stage], checks: Sequence[SanityCheck]
    ) -> None:
        """Have the programs of some stages and checks compiled in the background."""

        def step(problem: Problem, state: State) -> tuple[State, None]:
            problem = replace(problem, driver=driver)
            run_stages(problem, state, problem.key, stages)
            run_checks(problem, state, checks)
            return state, None

        driver.go_through(lambda: self._blocks.visit(self.problem, self._sample_index, step))

    def judge(self, points: np.ndarray, **changes: Any) -> Any:
        """The verdict on a point for each row, on the draws of the last verification."""

        def step(problem: Problem, state: State, points: Any) -> tuple[State, Any]:
            judged = judge(problem, points, state.tie_margin, draws=Draws.FINAL, **changes)
            return problem.driver.compute(State.charged, state, judged.passes), judged

        return self.map(step, points)

    def widen_margin(self, margin: float) -> None:
        """From now on, search a row until its success leads by at least `margin`."""
        if margin:
            self.map(lambda problem, state: (with_margin(state, margin), None))

    def change(self, **changes: Any) -> None:
        """Go on with another goal's loss or another logit model, and the same successes."""
        self.problem = replace(self.problem, **changes)
        self.map(lambda problem, state: (rescore(problem, state), None))

    def flags(self, rows: np.ndarray) -> np.ndarray:
        """A flag for each row, from some rows' indices."""
        return np.isin(np.arange(len(self.problem.rows.x)), rows)

    def note(self, records: Iterable[Record], index: np.ndarray | None = None) -> None:
        """Keep records, whose efforts are for all rows or for a block."""
        for record in records:
            effort = record.effort if index is None else self._blocks.spread(record.effort, index)
            self.records.append(replace(record, name=record.name + self.suffix, effort=effort))

    def screen(self) -> None:
        """Refuse labels and models that would make every verdict meaningless."""
        goal, outputs = self.problem.goal, self.state.clean.outputs
        goal.check_labels(self.problem.rows.aim, goal.logits(outputs).shape[-1])
        if self._blocks.visit(self.problem, self._blocks.indices[0], refuse_faults):
            raise InputError(SOFTMAX_MESSAGE)
        self._witness.confirm(self.problem, self.state, self._outputs_at)

    def detach(self) -> None:
        """Leave the folder as it is from here on."""
        self.folder = Folder()
        self._witness = Witness(self.folder)
        self.problem.driver.journal = self.folder.journal

    def report(
        self, kind: type[R], checks: Iterable[Check], budget: str, rule: str = "", **fields: Any
    ) -> R:
        """Verify the best points once more, and write the report, in the folder too if any."""
        report = self.unsaved(kind, checks, budget, rule, **fields)
        self.folder.keep(report)
        return report

    def unsaved(
        self, kind: type[R], checks: Iterable[Check], budget: str, rule: str = "", **fields: Any
    ) -> R:
        """`report`, with the folder left as it is."""
        self.problem.driver.announce("verifying the examples")
        problem = self.problem
        examples = replace(self.map(_finish_without_points), x_adv=self.whole_state().points)
        confirmed = confirm(problem, reference_of(problem.model), examples, self.stages)
        self.charge(confirmed.cost)
        checks = confirmed.noted(checks)
        shared = report_fields(problem, confirmed.examples, checks, self.records, budget, rule)
        seconds = self.watch.elapsed
        return kind(**shared, **fields, cost=self.cost, provenance=self.made, seconds=seconds)

    def _outputs_at(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """These passes are not counted, so that a resumed run costs what a whole one does."""

        def step(problem: Problem, state: State, points: Any, chosen: Any) -> tuple[State, Any]:
            return state, judge(problem, points, state.tie_margin, chosen).outputs

        if not len(rows):
            return self.state.clean.outputs[rows]
        for_all_rows = np.zeros(self.problem.rows.x.shape, points.dtype)
        for_all_rows[rows] = points
        return self.map(step, for_all_rows, self.flags(rows))[rows]

    def _save_points(self) -> None:
        if self._block is self._blocks.indices[0]:
            self._witness.update(self.problem, self._block, self._blocks.state)

    def _visit(self, index: np.ndarray, step: Step[T]) -> T:
        """Apply a step to a block, and keep what it finds on the way in case it is stopped."""

        def observed(problem: Problem, state: State) -> tuple[State, T]:
            self._block, self._unnoted, driver = index, [], problem.driver
            if not isinstance(driver, PacedDriver):
                return step(problem, state)

            def observe(searched: Problem, now: State, attack: Attack) -> None:
                # A check may search another problem, whose successes are not this one's.
                if all(getattr(searched, name) is getattr(problem, name) for name in _OWN):
                    before = self._unnoted[-1][-1] if self._unnoted else state.effort
                    self._unnoted.append((driver.stage, attack, before, now.effort))
                    self._blocks.hold(now)
                    self._save_points()
                    self.follower()

            driver.observer = observe
            after, result = step(problem, state)
            driver.raise_stop()
            self._unnoted = []
            return after, result

        result = self._blocks.visit(self.problem, index, observed)
        self._save_points()
        return result

    @property
    def _sample_index(self) -> np.ndarray:
        return self._blocks.indices[0] if self._sampled is None else self._sampled


def _finish_without_points(problem: Problem, state: State) -> tuple[State, Any]:
    state, examples = finish(problem, state)
    return state, replace(examples, x_adv=None)  # type: ignore[arg-type]


@contextlib.contextmanager
def open_session(
    problem: Problem,
    settings: Mapping[str, Any],
    folder: str | Path | None = None,
    progress: bool | Display | None = False,
    watch: Watch | None = None,
    weaker: Iterable[Mapping[str, Any]] = (),
) -> Iterator[Session]:
    """Begin a run, or go on with the one in the folder.

    Args:
        problem: What is attacked.
        settings: All else that decides the run.
        folder: Where it is kept.
        progress: Whether to show it, or where.
        watch: Holds its time limit. The clean pass is always made.
        weaker: The settings of other runs whose folder this one may take over.
    """
    placement, watch = problem.driver.placement, watch or Watch()
    driver = PacedDriver(placement, watch)
    problem = replace(on_host(problem), driver=driver)
    digests = provenance.of_problem(problem, settings)
    follows = (provenance.of_problem(problem, other) for other in weaker)
    with (
        shared_folder(folder, digests, placement, follows) as kept,
        open_display(progress) as display,
    ):
        driver.journal = kept.journal
        if kept.path is not None:  # Every report on the way shares this one copy.
            problem = replace(problem, rows=private(problem.rows, kept.path))
        watch.tick = lambda: display.update(Standing("scoring the clean rows"))
        with watch.excused():
            session = Session(problem, kept)
            devices = list(placement.mesh.devices.flat)
            session.made = provenance.record(digests, problem.key, problem.draws, devices)
            session.screen()

        def tick() -> None:
            # Fetching the state takes every host, and they would not all be due at once.
            if display.is_due:
                alone = not placement.spans_hosts
                display.update(session.standing() if alone else Standing(driver.stage))

        watch.tick = tick
        yield session
        outcome = "out of time" if watch.ran_out else "finished"
        display.end_part(outcome, figure_so_far(session.problem, session.state))


def on_host(problem: Problem) -> Problem:
    """The problem, with its rows as NumPy arrays."""
    if under_transformation():
        raise InputError("This runs on the host. Under jit or vmap, use jrb.run or jrb.measure.")
    return replace(problem, rows=problem.driver.placement.fetch(problem.rows))
