"""A white-box run on the host: pure steps, applied block by block, and saved as they end."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from jaxrobust.arrays import take_rows
from jaxrobust.attacks.base import Attack
from jaxrobust.checks.sample import draw_sample
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.checks.suite import Measured
from jaxrobust.core.judge import Draws, Judgement, judge
from jaxrobust.core.problem import Problem, Purpose, within_memory
from jaxrobust.core.records import Cost, Record, effort_between, is_record, records_in
from jaxrobust.core.search import attack_rows, rescore
from jaxrobust.core.state import Effort, State
from jaxrobust.errors import NotDifferentiableError
from jaxrobust.host.blocks import Blocks
from jaxrobust.host.folder import Folder
from jaxrobust.host.forecast import Forecast
from jaxrobust.host.steps import SavedSteps
from jaxrobust.protocol.run import Run, Step, StepWrapper
from jaxrobust.runtime.monitor import OutOfTimeError, announce, current_monitor
from jaxrobust.runtime.position import leaves_named, named_leaves
from jaxrobust.stages.stage import Stage, fit_stages, named_attacks, records_of, run_stages
from jaxrobust.storage.tensors import digest
from jaxrobust.threats.base import Threat

T = TypeVar("T")

_WRONG_ROWS = 16
"""A sample has so many rows that the model gets wrong, for the gradient check."""


class Session(Run):
    """Applies steps to a data set of any size. It begins with the clean pass.

    Args:
        problem: What is attacked. Its rows are kept as NumPy arrays.
        folder: Where to save each step, and to find those of an earlier call.

    Attributes:
        correct: Which rows the model gets right when they are clean.
        monitor: Times the run.
        forecast: Says how much of it is left.
        suffix: What is added to the names of the attacks from now on.
        after_attack: Are called after each attack, when `state` has its findings.
    """

    def __init__(self, problem: Problem, folder: Folder | None = None) -> None:
        self.problem = on_host(problem)
        self.records = []
        self.folder = folder or Folder()
        self.monitor = current_monitor()
        self.steps = SavedSteps(self.folder, self.monitor)
        self.forecast = Forecast(self.monitor)
        self.blocks = Blocks(self.problem, self.folder.path)
        self.suffix = ""
        self.after_attack: list[Callable[[], None]] = []
        self._elsewhere = Cost()
        self._sampled = self.blocks.indices[0] if len(self.blocks.indices) == 1 else None
        self._attacks_in_step: list[tuple[str, Attack | None, Effort, Effort]] = []
        self._score_clean_rows()
        self.correct: np.ndarray = self.state.clean.correct

    @property
    def state(self) -> Any:
        """The `State` of all rows, as NumPy arrays. Its points may be out of date."""
        return self.blocks.state()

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
        alone = replace(self.problem, placement=self.problem.placement.unspread(1))
        return np.argsort(alone.placement.fetch(draw_sample(alone, self.state).place))

    def flags(self, rows: np.ndarray) -> np.ndarray:
        """A flag for each row, from some rows' indices."""
        return np.isin(np.arange(len(self.correct)), rows)

    def on_every_row(self, name: str, step: Step[T], *per_row: PyTree, like: PyTree = None) -> T:
        """Apply a step to each block. It takes further per-row arrays, and gives such arrays.

        Args:
            name: What the journal knows the step by.
            step: The step.
            *per_row: Its further arguments.
            like: A pytree like its result, if that is known. See `_apply`.
        """
        results: Any = None
        for index in self.blocks.indices:
            self.forecast.block = index
            given = self.blocks.padded(per_row, index)

            def with_rows(problem: Problem, state: State, given: PyTree = given) -> tuple[State, T]:
                return step(problem, state, *problem.placement.put_rows(given))

            label = f"{name} {digest([index, take_rows(per_row, index)])}"
            like = part = self._apply(label, index, with_rows, self.blocks.unpadded, like)
            results = self.blocks.spread(part, index, results)
        return results

    def on_sample(self, name: str, step: Step[T]) -> T:
        """Apply a step to all rows if they are one block, and otherwise to a block of samples."""
        if self._sampled is None:
            wrong = np.flatnonzero(~self.correct)[:_WRONG_ROWS]
            self._sampled = np.union1d(wrong, self.sample()[: self.blocks.size - len(wrong)])
        index = self.forecast.block = self._sampled

        def unpad_records(result: T, index: np.ndarray) -> T:
            def one(node: Any) -> Any:
                if not is_record(node):
                    return node
                return replace(node, effort=self.blocks.unpadded(node.effort, index))

            return jax.tree.map(one, result, is_leaf=is_record)

        result = self._apply(f"{name} {digest(index)}", index, step, unpad_records)
        self.note(
            replace(r, effort=self.blocks.spread(r.effort, index)) for r in records_in(result)
        )
        return result

    def search(self, stages: Sequence[Stage], purpose: Purpose = Purpose.SEARCH) -> None:
        """Run stages on every row."""

        def step(problem: Problem, state: State) -> tuple[State, list[Effort]]:
            self.forecast.expect(problem, stages, self.blocks.indices)
            state, records = run_stages(problem, state, problem.key_for(purpose), stages)
            return state, [record.effort for record in records]

        fitted = fit_stages(self.problem, stages)
        like = [self.state.effort] * len(named_attacks(fitted))
        efforts = self.on_every_row(purpose.name, step, like=like)
        self.note(records_of(self.problem, fitted, efforts))
        self.forecast.searched()

    def check(
        self, checks: Sequence[SanityCheck], wrapper: StepWrapper | None = None
    ) -> list[Measured]:
        """Measure checks. An attack of theirs that pays is then given to the rows not sampled."""
        measured = super().check(checks, wrapper)
        if len(self.blocks.indices) > 1:
            for check, evidence in measured:
                if stages := check.stages_for_other_rows(evidence):
                    self.search(stages, Purpose.FOLLOW_UP)
        return measured

    def attack(self, name: str, attack: Attack, rows: np.ndarray, **options: Any) -> Any:
        """Attack the rows with these indices, all with the same draws, and give their verdicts."""

        def step(problem: Problem, state: State, chosen: np.ndarray) -> tuple[State, PyTree]:
            announce(name)
            key = problem.key_for(Purpose.TRIALS)
            after, found = attack_rows(problem, state, attack, key, chosen, **options)
            return after, (found.judged, effort_between(problem, state, after))

        like = self.state.best, self.state.effort
        judged, effort = self.on_every_row(name, step, self.flags(rows), like=like)
        self.note([Record.of(self.problem, name, attack, effort)])
        return take_rows(judged, rows)

    def judge(self, points: np.ndarray, threat: Threat | None = None) -> Any:
        """The `Judgement` of a point for each row, on the draws of the last verification."""

        def step(problem: Problem, state: State, points: np.ndarray) -> tuple[State, Judgement]:
            judged = judge(problem, points, state.tie_margin, threat=threat, draws=Draws.FINAL)
            return state.charged(judged.passes), judged

        return self.on_every_row("verdicts", step, points)

    def change(self, **changes: Any) -> None:
        """Go on with another goal's loss or another logit model, and the same successes."""
        self.problem = replace(self.problem, **changes)
        self.on_every_row("rescore", lambda problem, state: (rescore(problem, state), ()), like=())

    def note(self, records: Iterable[Record]) -> None:
        """Keep records of all rows."""
        self.records += [replace(record, name=record.name + self.suffix) for record in records]

    def records_so_far(self) -> list[Record]:
        """`records`, and those of the attacks that have ended within the step under way."""
        records = list(self.records)
        index = self.forecast.block
        for name, attack, *efforts in self._attacks_in_step:
            before, after = self.blocks.unpadded(self.problem.placement.fetch(efforts), index)
            effort = self.blocks.spread(jax.tree.map(np.subtract, after, before), index)
            records.append(Record.of(self.problem, name + self.suffix, attack, effort))
        return records

    def compile_ahead(self, work: Callable[[Problem, State], object]) -> None:
        """Have the large programs of some work compiled in the background."""

        def dry_run(problem: Problem, state: State) -> tuple[State, None]:
            work(problem, state)
            return state, None

        # A host that skipped it would leave others waiting. A journal may have every answer.
        if not (self.problem.placement.spans_hosts or self.folder.journal.is_replaying):
            with self.monitor.dry_run(), contextlib.suppress(NotDifferentiableError):
                self.visit(self.blocks.indices[0], dry_run)

    def visit(self, index: np.ndarray, step: Step[T]) -> T:
        """Apply a step to a block, in narrower tiles if memory runs out. Nothing is saved."""

        def attempt(problem: Problem, state: State) -> tuple[State, T]:
            result, placement = within_memory(problem, lambda problem: step(problem, state))
            self.problem = replace(self.problem, placement=placement)
            return result

        with self.monitor.installed():
            return self.blocks.visit(self.problem, index, attempt)

    def _score_clean_rows(self) -> None:
        """A block's first state is made when it is first visited."""
        for index in self.blocks.indices:
            self.visit(index, lambda problem, state: (state, None))

    def _apply(
        self,
        label: str,
        index: np.ndarray,
        step: Step[T],
        unpad: Callable[[T, np.ndarray], T],
        like: PyTree = None,
    ) -> T:
        """A step's result on the host: from the journal, or else worked out and saved.

        The journal holds only arrays. Without `like`, the step is traced to learn their structure.
        """
        if (saved := self.steps.ended(label)) is not None:
            like = self.blocks.trace(self.problem, step) if like is None else like
            self.blocks.apply_changes(index, saved)
            return jax.tree.unflatten(jax.tree.structure(like), leaves_named("result", saved))
        self.problem = replace(
            self.problem, placement=self.steps.begin(label, self.problem.placement)
        )
        try:
            with self.monitor.without_deadline(self.folder.journal.is_replaying):
                before, after, result = self.visit(index, functools.partial(self._followed, step))
        except (KeyboardInterrupt, OutOfTimeError):
            if not self.problem.placement.spans_hosts:
                self.steps.save_position()
            raise
        finally:
            self.steps.leave()
            self.monitor.on_attack = lambda *arguments: None
        self._attacks_in_step = []
        result = unpad(self.problem.placement.fetch(result), index)
        self.steps.end(
            label,
            lambda: self.blocks.changes(before, after, index) | named_leaves("result", result),
        )
        return result

    def _followed(
        self, step: Step[T], problem: Problem, state: State
    ) -> tuple[State, tuple[State, State, T]]:
        """Apply a step, and keep what each attack in it finds, in case the run is stopped."""
        if problem.placement != self.problem.placement:  # Memory ran out, and it begins again.
            self.steps.begin_again(problem.placement)
        attacks = self._attacks_in_step = []

        def on_attack(
            searched: Problem, before: State, after: State, attack: Attack | None
        ) -> None:
            # A check may search another problem, whose successes are not this one's.
            names = "model", "threat", "goal", "rows"
            if any(getattr(searched, name) is not getattr(problem, name) for name in names):
                return
            if not attacks:
                attacks.append(("in earlier calls", None, state.effort, before.effort))
            attacks.append((self.monitor.stage, attack, attacks[-1][-1], after.effort))
            self.blocks.hold(after)
            for hook in self.after_attack:
                hook()

        self.monitor.on_attack = on_attack
        after, result = step(problem, state)
        return after, (state, after, result)


def on_host(problem: Problem) -> Problem:
    """The problem, with its rows as NumPy arrays."""
    return replace(problem, rows=problem.placement.fetch(problem.rows))
