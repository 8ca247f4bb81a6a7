"""A run holds the state of a search, and applies pure steps to it."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from jaxtyping import PyTree

from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.checks.suite import Measured, run_checks
from jaxrobust.core.problem import Problem, Purpose
from jaxrobust.core.records import Record, records_in
from jaxrobust.core.search import begin
from jaxrobust.core.state import State
from jaxrobust.stages.stage import Stage, run_stages

T = TypeVar("T")

Step = Callable[..., tuple[State, T]]
"""A pure function of a problem and its state, which gives the next state and a result.

On the host, each of its loops and attacks also reports to the `Monitor`, which may save the run so
far, or stop it with `OutOfTimeError`."""

StepWrapper = Callable[[Step[PyTree]], Step[PyTree]]
"""Makes the checks' step run on a changed problem, such as one with a smaller radius."""


class Run(abc.ABC):
    """What the protocol needs. `WholeRun` is the pure kind, and `Session` the host's.

    Attributes:
        problem: The problem. Adaptation replaces it.
        records: Every attack tried, in order.
    """

    problem: Problem
    records: list[Record]

    @abc.abstractmethod
    def on_every_row(self, name: str, step: Step[T]) -> T:
        """Apply a step whose results are per-row arrays."""

    @abc.abstractmethod
    def on_sample(self, name: str, step: Step[T]) -> T:
        """Apply a step to as many rows as the devices hold, and keep any records in its result."""

    @abc.abstractmethod
    def search(self, stages: Sequence[Stage]) -> None:
        """Run stages on every row."""

    def check(
        self, checks: Sequence[SanityCheck], wrapper: StepWrapper | None = None
    ) -> list[Measured]:
        """Measure some checks."""
        step: Step[PyTree] = functools.partial(run_checks, checks=checks)
        name = ", ".join(type(check).__name__ for check in checks)
        evidence = self.on_sample(name, step if wrapper is None else wrapper(step))
        return list(map(Measured, checks, evidence))


class WholeRun(Run):
    """Keeps all rows on the devices, and so works under a trace."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.records = []
        self.state = begin(problem)

    def on_every_row(self, name: str, step: Step[T]) -> T:
        """Apply a step."""
        self.state, result = step(self.problem, self.state)
        return result

    def on_sample(self, name: str, step: Step[T]) -> T:
        """The sample is every row."""
        result = self.on_every_row(name, step)
        self.records += records_in(result)
        return result

    def search(self, stages: Sequence[Stage]) -> None:
        """Run stages."""
        key = self.problem.key_for(Purpose.SEARCH)
        self.on_sample("search", functools.partial(run_stages, key=key, stages=stages))
