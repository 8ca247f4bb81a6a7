"""The scheduler of the presets, a multi-armed bandit: the evidence spends the budget.

Each turn gives one setting of an attack to the (row, target) pairs where it is likeliest to pay.
Every cohort of rows chooses for itself, and stops by itself.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrobust.attacks.base import Attack
from jaxrobust.core.problem import Problem
from jaxrobust.core.search import add_findings, choose_points, search
from jaxrobust.core.state import Effort, State, without_points
from jaxrobust.errors import InputError
from jaxrobust.runtime.loops import Count, count_turns, for_each
from jaxrobust.stages.allocation import Ledger, Limits, first_turn, learn, next_turn
from jaxrobust.stages.round import guided
from jaxrobust.stages.stage import Stage

_METRIC_FACTOR = 3
"""With a metric every row can be made worse, and not just those near a flip."""
_MOST_TURNS = 1000
"""Turns grow with what has been spent, so no finite budget lasts for so many."""


class Setting(eqx.Module):
    """One arm of a `Bandit`.

    Attributes:
        name: What reports call it.
        attack: It is fitted to the problem, as that of a `Round` is.
        warm: The share of a start's features that are those of the row's best point. Between 0 and
            1, its runs hop from basin to basin.
    """

    name: str = eqx.field(static=True)
    attack: Attack
    warm: float = 0.0


class _Carry(NamedTuple):
    """The state ranks points by the untargeted loss, so warm runs keep `starts` of their own."""

    state: State
    starts: Float[Array, "rows *features"]
    ledger: Ledger


class Bandit(Stage):
    """Share a budget among rows, targets and settings, by what their runs have gained so far.

    It goes on with the targets of the last `Round`. A classifier's run is worth its estimated
    chance of a flip. Under any other goal, it is worth the share that it is expected to add to its
    row's loss or metric.

    Attributes:
        settings: The first is each pair's first run, which every row's best pair is sure to get.
            The others compete for the pairs that have had it.
        budget: No turn begins after so many steps, for each row that was open at the start. A goal
            with a metric has three times as many.
        patience: The most steps that one more flip is worth. It stops when the flips that are
            estimated to be left would not repay another turn.
        when: Says whether it applies to a problem.
    """

    settings: list[Setting]
    budget: float
    patience: float
    when: Callable[[Problem], bool] | None = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        if not (self.settings and all(isinstance(each, Setting) for each in self.settings)):
            raise InputError(
                'A Bandit needs a list of settings, such as [Setting("short", jrb.PGD(10))]: '
                f"got {self.settings!r}."
            )

    def fitted(self, problem: Problem) -> "Bandit | None":
        """With each attack guided, if it applies."""
        if self.when is not None and not self.when(problem):
            return None
        settings = [
            replace(each, attack=guided(each.attack, problem, each.warm > 0))
            for each in self.settings
        ]
        factor = _METRIC_FACTOR if problem.goal.has_metric else 1
        return replace(self, settings=settings, budget=self.budget * factor, when=None)

    def least_steps(self, columns: int) -> Any:
        """Those of the first run."""
        return self.settings[0].attack.gradient_steps

    @property
    def named_attacks(self) -> list[tuple[str, Attack | None]]:
        """A line for each setting."""
        return [(each.name, each.attack) for each in self.settings]

    def __call__(self, problem: Problem, state: State, key: PRNGKeyArray) -> State:
        """The state after this stage."""
        return self.run_and_count(problem, state, key)[0]

    def run_and_count(
        self, problem: Problem, state: State, key: PRNGKeyArray
    ) -> tuple[State, list[Effort]]:
        """Take turns, until no cohort wants another."""
        steps = [(each.attack.steps + 1) * each.attack.restarts for each in self.settings]
        limits = Limits(self.budget * 1.0, self.patience * 1.0, steps)
        names = [each.name for each in self.settings]
        arms = [
            (np.int32(number), each.attack, each.warm * 1.0)
            for number, each in enumerate(self.settings)
        ]

        def take_turn(turn: Count, carry: _Carry) -> _Carry:
            turn_key = jax.random.fold_in(key, turn)

            def pull(carry: _Carry, arm: tuple[Count, Attack, float]) -> tuple[_Carry, None]:
                return _pull(problem, carry, turn_key, *arm), None

            state, starts, ledger = for_each(pull, carry, arms, [None] * len(arms), names)[0]
            known = problem.goal, problem.rows, without_points(state), ledger
            return _Carry(state, starts, problem.compute(next_turn, limits, *known))

        ledger = problem.compute(first_turn, limits, without_points(state))
        first = _Carry(state, state.points, ledger)
        last, _ = count_turns(take_turn, first, _MOST_TURNS, lambda carry: carry.ledger.jobs)
        return last.state, last.ledger.efforts


def _pull(
    problem: Problem, carry: _Carry, key: PRNGKeyArray, setting: Count, attack: Attack, warm: float
) -> _Carry:
    """Run one setting, in the cohorts that have chosen it, if there are any."""
    jobs = problem.compute(Ledger.jobs_of, carry.ledger, setting)

    def run(_: Count, carry: _Carry) -> _Carry:
        state, starts, ledger = carry
        at_starts = replace(state, points=starts)
        found = search(problem, at_starts, attack, key, jobs, targets=state.race.targets, warm=warm)
        after = add_findings(problem, state, found, attack)
        seen = without_points(state), without_points(after), without_points(found)
        ledger, race, is_best = problem.compute(
            learn, problem.goal, problem.rows, ledger, setting, *seen
        )
        starts = choose_points(problem, is_best, found.points, starts)
        return _Carry(replace(after, race=race), starts, ledger)

    return count_turns(run, carry, 1, lambda _: jobs)[0]
