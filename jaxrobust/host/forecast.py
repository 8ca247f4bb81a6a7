"""The cost model: the passes that a plan will take, for `estimate` and for the progress display."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrobust.attacks.base import Attack
from jaxrobust.core.problem import Problem
from jaxrobust.core.search import scorer_for
from jaxrobust.host.progress import Standing
from jaxrobust.runtime.monitor import Monitor
from jaxrobust.stages.bandit import Bandit
from jaxrobust.stages.round import Among, Round
from jaxrobust.stages.stage import Stage, fit_stages

_USUAL_SHARE = 0.5
"""A bandit may stop at once, or spend all of its budget."""
_CHALLENGED_ROWS = 32
_CHALLENGE_PASSES = 400
_CROSSING_PASSES = 30
"""The checks attack about so many survivors with so many passes each, and probe every survivor."""


def point_passes(problem: Problem, attack: Attack) -> int:
    """The passes that an attack takes to score a point."""
    return int(scorer_for(problem, attack).passes.sum())


def attack_passes(problem: Problem, attack: Attack, pairs: int) -> int:
    """Those that it takes on so many (row, target) pairs if none falls, idle slots included."""
    slots = problem.placement.tile * problem.placement.shards
    waves = math.ceil(pairs * int(attack.restarts) / slots)
    return waves * slots * (int(attack.steps) + 1) * point_passes(problem, attack)


def stage_passes(problem: Problem, stages: Sequence[Stage], rows: int, columns: int) -> list[int]:
    """Those of each fitted stage, if so many rows stand throughout and no target is given up."""
    passes = []
    pairs = 0
    for stage in stages:
        attack = stage.named_attacks[0][1]
        if isinstance(stage, Bandit):
            steps = int(stage.settings[0].attack.steps) + 1
            pairs = math.ceil(rows * _USUAL_SHARE * stage.budget / steps)
        elif not isinstance(stage, Round):
            pairs = rows * max(getattr(attack, "rivals", 1), 1)
        elif stage.among == Among.PAYING:
            pairs = 0
        elif stage.among != Among.LAST_ROUND:
            pairs = math.floor(min(max(stage.each, stage.share), columns) * rows + 0.5)
        verdicts = min(pairs, rows) * problem.draws
        passes.append(0 if attack is None else attack_passes(problem, attack, pairs) + verdicts)
    return passes


def check_passes(problem: Problem, rows: int) -> int:
    """About those that the checks of a search take, if so many rows stand."""
    challenges = min(rows, _CHALLENGED_ROWS) * _CHALLENGE_PASSES
    draws = int(problem.eot_samples) if problem.model.stochastic else 1
    return challenges * draws + rows * (_CROSSING_PASSES + problem.draws)


class Forecast:
    """Says how far a run has come, by the passes behind it and those that its plan has left.

    Attributes:
        is_checked: Whether the checks will follow the search.
        block: The indices of the rows that are being worked on.
    """

    def __init__(self, monitor: Monitor) -> None:
        self.is_checked = False
        self.block = np.zeros(0, int)
        self._monitor = monitor
        self._stages: list[Stage] = []
        self._later_blocks = 0
        self._at = 0
        self._passes_before = 0.0

    def expect(self, problem: Problem, stages: Sequence[Stage], blocks: list[np.ndarray]) -> None:
        """These stages begin on the current block, which is one of these."""
        self._stages = fit_stages(problem, stages)
        self._later_blocks = sum(block[0] > self.block[0] for block in blocks)
        self._move_to(0)

    def searched(self) -> None:
        """They have ended."""
        self._move_to(len(self._stages))

    def standing(self, problem: Problem, state: Any) -> Standing:
        """Where the run is, given the state of all rows."""
        monitor = self._monitor
        stage = monitor.stage or "compiling"
        figure = figure_so_far(problem, state)
        if not (self._stages and monitor.passes):
            return Standing(stage, figure=figure)
        self._follow(stage)
        rows = int(state.open[self.block].sum())
        planned = stage_passes(problem, self._stages, rows, state.race.targets.shape[1])
        current, *later = [*planned, check_passes(problem, rows) * self.is_checked][self._at :]
        left = max(current - (monitor.passes - self._passes_before), current / 10)
        left += sum(later) + self._later_blocks * sum(planned)
        seconds = min(left * monitor.searching / monitor.passes, max(monitor.left, 0))
        return Standing(stage, monitor.searching / (monitor.searching + seconds), seconds, figure)

    def _follow(self, name: str) -> None:
        """Move on to the first stage that has an attack of this name, unless it is under way."""
        for at in range(self._at, len(self._stages)):
            if name in dict(self._stages[at].named_attacks):
                if at > self._at:
                    self._move_to(at)
                return

    def _move_to(self, stage: int) -> None:
        self._at = stage
        self._passes_before = self._monitor.passes


def figure_so_far(problem: Problem, state: Any) -> str:
    """What the headline would be if the run ended now."""
    goal = problem.goal
    valid = state.clean.valid
    if state.maximises and valid.any():
        with np.errstate(invalid="ignore"):
            mean = np.mean(state.harm[valid]) * (1 if goal.higher_is_worse else -1)
        return f"{goal.metric_name} so far {mean:.4g}"
    right = state.survivors | state.clean.already_target
    return "" if state.nearest else f"accuracy so far {right.mean():.1%}"
