"""How far a run has come, and how long the rest will take, for the progress display."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrobust.core.problem import Problem
from jaxrobust.core.scorer import passes_per_point
from jaxrobust.host.progress import Standing
from jaxrobust.runtime.watch import Watch
from jaxrobust.stages.round import Among, Round
from jaxrobust.stages.stage import Stage, fit_stages

_CHECKED_ROWS, _CHALLENGES, _CROSSING = 32, 400, 30
"""The checks attack about so many survivors with so many passes each, and probe every survivor."""


class Outlook:
    """Weighs the stages to come by the rows that still stand. It is a guess, made with no model.

    Attributes:
        checked: Whether the checks will follow the search.
    """

    def __init__(self, watch: Watch) -> None:
        self.checked, self._watch = False, watch
        self._stages: list[Stage] = []
        self._at, self._later_blocks, self._searched = 0, 0, math.inf

    def expect(self, problem: Problem, stages: Sequence[Stage], later_blocks: int) -> None:
        """These stages begin on a block, and will then be run on so many more."""
        self._stages, self._at = fit_stages(problem, stages), 0
        self._later_blocks, self._searched = later_blocks, math.inf

    def searched(self) -> None:
        """They have ended."""
        self._at, self._searched = len(self._stages), self._watch.passes

    def standing(self, problem: Problem, state: Any, block: np.ndarray) -> Standing:
        """Where the run is, with the state of all rows and the indices of those being searched."""
        watch, stage = self._watch, problem.driver.stage or "compiling"
        figure = figure_so_far(problem, state)
        if not (self._stages and watch.passes):
            return Standing(stage, figure=figure)
        names = [each.name for each in self._stages]
        self._at = names.index(stage, self._at) if stage in names[self._at :] else self._at
        costs = _costs(problem, self._stages, int(state.open[block].sum()), state)
        left = sum(costs[self._at + 1 :]) + self._later_blocks * sum(costs)
        if self.checked:
            rows = int(state.open[block].sum())
            checks = min(rows, _CHECKED_ROWS) * _CHALLENGES + rows * _CROSSING
            checks *= int(problem.eot_samples) if problem.model.stochastic else 1
            left += max(checks - max(watch.passes - self._searched, 0), checks / 10)
        left += watch.ahead
        seconds = min(left * watch.searching / watch.passes, max(watch.left, 0))
        return Standing(stage, watch.searching / (watch.searching + seconds), seconds, figure)


def figure_so_far(problem: Problem, state: Any) -> str:
    """What the headline would be if the run ended now."""
    goal, valid = problem.goal, state.clean.valid
    if state.maximises and valid.any():
        with np.errstate(invalid="ignore"):
            mean = np.mean(state.harm[valid]) * (1 if goal.higher_is_worse else -1)
        return f"{goal.metric_name} so far {mean:.4g}"
    right = state.survivors | state.clean.already_target
    return "" if state.nearest else f"accuracy so far {right.mean():.1%}"


def _costs(problem: Problem, stages: Sequence[Any], rows: int, state: Any) -> list[float]:
    """The passes of each stage on so many rows, if none falls."""
    placement, columns = problem.driver.placement, state.race.targets.shape[1]
    slots, costs, pairs = placement.tile * placement.shards, [], 0
    for stage in stages:
        if not isinstance(stage, Round):
            pairs = rows
        elif stage.among != Among.LAST_ROUND:
            each = min(max(stage.each, stage.share), columns) * (stage.among != Among.PAYING)
            pairs = math.ceil(each * rows)
        if (attack := getattr(stage, "attack", None)) is None:
            costs.append(0.0)
            continue
        waves = math.ceil(pairs * int(attack.restarts) / slots)
        each_job = (int(attack.steps) + 1) * int(sum(passes_per_point(problem, attack)))
        costs.append(float(waves * slots * each_job))
    return costs
