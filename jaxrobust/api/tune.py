"""`tune`: search a grid by successive halving, for a fraction of its cost."""

import bisect
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from jaxrobust.arrays import setting
from jaxrobust.attacks import PGD, Attack
from jaxrobust.core.problem import Problem, read_problem
from jaxrobust.errors import InputError
from jaxrobust.host.batches import read_data
from jaxrobust.host.forecast import point_passes
from jaxrobust.host.grid import Grid, Trials
from jaxrobust.host.opening import open_session
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import read_goal
from jaxrobust.objectives.rule import Rule
from jaxrobust.reports.sweep import SweepReport
from jaxrobust.runtime.devices import Devices
from jaxrobust.runtime.meshes import on_the_host
from jaxrobust.runtime.placement import MANY_STAGES, Narrowing, Where
from jaxrobust.threats.base import Threat

USUAL_GRID: dict[str, Sequence[Any]] = {
    "steps": (20, 80),
    "restarts": (1, 3),
    "step_size": (0.3, 2.0),
    "decay": (1.0,),
    "start": ("uniform", "boundary"),
    "smoothing": (0.0, 0.1),
    "loss": ("log_odds", "margin"),
}
_KEPT = 4
"""One in so many settings goes on to each next round, which has twice the rows."""
_FIRST_ROWS = 8
_NARROWING = Narrowing(2**31, 4), MANY_STAGES[1]
"""The first rounds have only a few rows, however many there are."""


@on_the_host("jrb.grid, with vmap over jrb.run or jrb.perturb")
def tune(
    model: Model,
    threat: Threat,
    x: Any,
    y: Any = None,
    *,
    key: PRNGKeyArray | int,
    context: PyTree = None,
    attack: Attack | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    share: float = 0.2,
    goal: Rule | None = None,
    search_model: Model | None = None,
    draws: int = 64,
    row_ids: Any = None,
    folder: str | Path | None = None,
    devices: Devices = None,
    tile: int | None = None,
    fast_gradient: bool = True,
    progress: bool | None = None,
) -> SweepReport:
    """Find a grid's strongest setting, and nearly all the rows that the whole grid would flip.

    Every setting gets a few rows, and the best go on to more, until one gets them all. What is left
    of the budget gives the runners-up the rows nearest to falling.

    Args:
        model: As in `run`.
        threat: As in `run`.
        x: As in `evaluate`.
        y: As in `evaluate`.
        key: As in `run`.
        context: As in `evaluate`.
        attack: As in `sweep`. The default is `PGD()`.
        grid: As in `sweep`, but with no `"eps"`. The default has 64 settings of PGD.
        share: The budget, as a share of the whole grid's passes. The halving itself is always run,
            and on a small grid or few rows costs more.
        goal: As in `sweep`.
        search_model: As in `run`.
        draws: As in `run`.
        row_ids: As in `run`.
        folder: As in `evaluate`.
        devices: As in `evaluate`.
        tile: As in `run`.
        fast_gradient: As in `run`.
        progress: As in `evaluate`.
    """
    options = {"key": key, "goal": goal, "search_model": search_model, "row_ids": row_ids}
    x, y, context = read_data(x, y, context, threat, goal, folder=folder, row_ids=row_ids)
    where = Where(devices, tile, fast_gradient, _NARROWING)
    problem = read_problem(
        model, threat, x, y, context=context, draws=draws, where=where, **options
    )
    if attack is None:
        attack = PGD(eot_samples=8 if model.stochastic else 1)
    if grid is None:
        grid = {n: v for n, v in USUAL_GRID.items() if n != "loss" or read_goal(goal).classifies}
    space, share = Grid(attack, grid, problem.threat), float(setting(share, "share", high=1))
    if "eps" in grid:
        raise InputError("The largest eps would always win. To compare radii, use jrb.sweep.")
    settings = {"protocol": "tune", "grid": space.attacks, "share": share}
    with open_session(problem, settings, folder, progress) as session:
        if (report := session.folder.finished_report()) is not None:
            return report
        trials = Trials(space, session)
        price = np.array([_price(problem, each) for each in space.attacks])
        ranking = _halve(trials, price)
        _spend_the_rest(trials, ranking, price, share)
        return trials.report(
            ranking[0], f"successive halving over {len(price)} settings of {attack.name}"
        )


def _price(problem: Problem, attack: Attack) -> int:
    """The passes that a setting spends on a row which survives."""
    points = (int(attack.steps) + 1) * int(attack.restarts) * max(attack.rivals, 1)
    return points * point_passes(problem, attack)


def _halve(trials: Trials, price: np.ndarray) -> list[int]:
    """Rank the settings, the strongest first. Rows that fall to a cheap one tell none apart."""
    sample = trials.session.sample()
    trials.run([int(price.argmin())], sample)
    rows = _unsettled(trials, sample)
    rows = rows if rows.size else sample
    ranking, racing, done, size = list(range(len(price))), len(price), 0, _FIRST_ROWS
    while racing > 1 and done < len(rows):
        _run_untried(trials, ranking[:racing], rows[done : done + size])
        done, size = done + size, 2 * size if done else size
        seen = np.ix_(np.array(ranking[:racing]), rows[:done])
        gap = np.where(trials.flipped[seen], 0, trials.loss[seen]).sum(1)
        achieved = (trials.harm if trials.session.state.maximises else trials.flipped)[seen].sum(1)
        order = np.lexsort((price[ranking[:racing]], -gap, -achieved))
        ranking[:racing], racing = [ranking[place] for place in order], math.ceil(racing / _KEPT)
    _run_untried(trials, ranking[:1], sample)
    return ranking


def _spend_the_rest(trials: Trials, ranking: list[int], price: np.ndarray, share: float) -> None:
    """The setting of rank r gets the nearest 1/r of as many rows as the budget pays for."""
    session, problem = trials.session, trials.session.problem
    rows = np.flatnonzero(session.state.open)
    slots = problem.placement.shards * problem.placement.tile
    budget = share * price.sum() * len(rows)
    rows = rows[np.argsort(-session.state.best.loss[rows], kind="stable")]

    def shares(first: int) -> np.ndarray:
        return np.minimum(first // np.arange(1, len(ranking) + 1) // slots * slots, len(rows))

    sizes = range(len(rows) * len(ranking) + slots)
    left = budget - session.cost.passes - len(problem.rows.x) * problem.draws
    affordable = bisect.bisect(
        sizes, left, key=lambda first: shares(first)[1:] @ (price[ranking[1:]] + 8)
    )
    for number, size in zip(ranking[1:], shares(max(affordable - 1, 0))[1:], strict=True):
        _run_untried(trials, [number], _unsettled(trials, rows)[:size])


def _unsettled(trials: Trials, rows: np.ndarray) -> np.ndarray:
    """Those that have not been flipped. A metric can always get worse."""
    state = trials.session.state
    return rows if state.maximises else rows[~state.flipped[rows]]


def _run_untried(trials: Trials, numbers: Sequence[int], rows: np.ndarray) -> None:
    for number in numbers:
        trials.run([number], rows[~trials.tried[number, rows]])
