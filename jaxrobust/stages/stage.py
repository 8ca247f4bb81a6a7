"""What a stage is, and the fold that runs a list of them."""

import abc
import copy
from collections.abc import Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxrobust.attacks.base import Attack
from jaxrobust.core.problem import Problem
from jaxrobust.core.records import Record, effort_between
from jaxrobust.core.search import attack_rows
from jaxrobust.core.state import Effort, State
from jaxrobust.runtime.loops import for_each


class Stage(eqx.Module):
    """One step of a search. It must be pure, and keep the shapes and dtypes of the state.

    Attributes:
        name: What reports call it. Stages that share a name share a line.
    """

    name: str = eqx.field(static=True)

    @abc.abstractmethod
    def __call__(self, problem: Problem, state: State, key: PRNGKeyArray) -> State:
        """The state after this stage."""

    def fitted(self, problem: Problem) -> "Stage | None":
        """The stage as it should run on this problem, or `None` if it does not apply."""
        return self

    def least_steps(self, columns: int) -> Any:
        """The gradient steps that it promises every survivor which has so many targets."""
        return 0

    @property
    def named_attacks(self) -> list[tuple[str, Attack | None]]:
        """Its lines in a report."""
        return [(self.name, getattr(self, "attack", None))]

    def run_and_count(
        self, problem: Problem, state: State, key: PRNGKeyArray
    ) -> tuple[State, list[Effort]]:
        """The state after this stage, and what each of its `named_attacks` spent."""
        after = self(problem, state, key)
        return after, [effort_between(problem, state, after)]


def any_is_custom(steps: Iterable[Any]) -> bool:
    """Whether the user wrote any of these stages or checks. It may hold a value for each row."""
    return any(type(step).__module__.partition(".")[0] != "jaxrobust" for step in steps)


class RunAttack(Stage):
    """Run an attack, just as it is, on every row that can still be made worse."""

    attack: Attack

    def __call__(self, problem: Problem, state: State, key: PRNGKeyArray) -> State:
        """The state after this stage."""
        return attack_rows(problem, state, self.attack, key, state.open)[0]


def fit_stages(problem: Problem, stages: Iterable[Stage]) -> list[Stage]:
    """Those that apply, as they will run."""
    return [fitted for stage in stages if (fitted := stage.fitted(problem)) is not None]


def named_attacks(fitted: Iterable[Stage]) -> list[tuple[str, Attack | None]]:
    """Those of all the stages that `fit_stages` gave."""
    return [line for stage in fitted for line in stage.named_attacks]


def attacks_in(problem: Problem, stages: Iterable[Stage]) -> list[Attack]:
    """The attacks that the stages are known to run."""
    lines = named_attacks(fit_stages(problem, stages))
    return [attack for _, attack in lines if attack is not None]


def run_stages(
    problem: Problem, state: State, key: PRNGKeyArray, stages: Sequence[Stage]
) -> tuple[State, list[Record]]:
    """Run stages in turn. Each draws from its place in the list, and not from its name."""
    fitted = fit_stages(problem, stages)

    def step(before: State, item: tuple[Any, Stage]) -> tuple[State, list[Effort]]:
        number, stage = item
        return stage.run_and_count(problem, before, jax.random.fold_in(key, number))

    items = [(np.int32(number), _unnamed(stage)) for number, stage in enumerate(fitted)]
    blanks = [[state.effort] * len(stage.named_attacks) for stage in fitted]
    state, efforts = for_each(step, state, items, blanks, [stage.name for stage in fitted])
    return state, records_of(problem, fitted, [effort for each in efforts for effort in each])


def records_of(
    problem: Problem, fitted: Sequence[Stage], efforts: Sequence[Effort]
) -> list[Record]:
    """A record for each of the stages' `named_attacks`, from what each spent."""
    return [
        Record.of(problem, name, attack, effort)
        for (name, attack), effort in zip(named_attacks(fitted), efforts, strict=True)
    ]


def _unnamed(stage: Stage) -> Stage:
    """Stages that differ only in their names and numbers are then compiled once."""
    stage = copy.copy(stage)
    object.__setattr__(stage, "name", "")
    return stage
