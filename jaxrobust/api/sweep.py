"""`sweep`: a grid of an attack's settings, in one compiled program."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from jaxrobust.arrays import count
from jaxrobust.attacks.base import Attack
from jaxrobust.core.problem import Problem, read_problem
from jaxrobust.core.records import Cost
from jaxrobust.host.batches import read_data
from jaxrobust.host.grid import Grid, Trials
from jaxrobust.host.opening import open_session
from jaxrobust.models.model import Model
from jaxrobust.objectives.rule import Rule
from jaxrobust.reports.sweep import SweepReport
from jaxrobust.runtime.devices import Devices
from jaxrobust.runtime.meshes import on_the_host
from jaxrobust.runtime.placement import Narrowing, Where
from jaxrobust.runtime.tiles import choose_tiling, memory_of
from jaxrobust.threats.base import Threat

_NARROWING = Narrowing(1, 64), Narrowing(1, 64)


@on_the_host("jrb.grid, with vmap over jrb.run or jrb.perturb")
def sweep(
    attack: Attack,
    grid: Mapping[str, Sequence[Any]],
    model: Model,
    threat: Threat,
    x: Any,
    y: Any = None,
    *,
    key: PRNGKeyArray | int,
    context: PyTree = None,
    goal: Rule | None = None,
    search_model: Model | None = None,
    chunk: int | None = None,
    draws: int = 64,
    row_ids: Any = None,
    folder: str | Path | None = None,
    devices: Devices = None,
    tile: int | None = None,
    fast_gradient: bool = True,
    progress: bool | None = None,
) -> SweepReport:
    """Run every combination of the grid's values on every correct row.

    Numbers and starts share one compiled program. Each loss has its own.

    Args:
        attack: Gives every setting that the grid does not.
        grid: Maps the name of an attack's argument, or `"eps"`, to its values. Flips at a radius
            beyond the threat's are in the table, and not in the report's counts. With a `PerRow`
            radius, `"eps"` is the largest row's, and the others are scaled with it.
        model: As in `run`.
        threat: As in `run`.
        x: As in `evaluate`.
        y: As in `evaluate`.
        key: As in `run`.
        context: As in `evaluate`.
        goal: As in `run`. With a metric, the best setting is the one that makes its mean worst.
        search_model: As in `run`.
        chunk: How many settings are vmapped together. By default, as many as fit in an
            accelerator's memory, and on a CPU one.
        draws: As in `run`.
        row_ids: As in `run`.
        folder: As in `evaluate`.
        devices: As in `evaluate`.
        tile: As in `run`.
        fast_gradient: As in `run`.
        progress: As in `evaluate`.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: x[:, 0] - 0.5, output="binary_logit")
        >>> x, y, key = np.array([[0.55], [0.65], [0.9]]), [1, 1, 1], jax.random.key(0)
        >>> found = sweep(jrb.PGD(), {"eps": [0.1, 0.2]}, model, jrb.Linf(0.2), x, y, key=key)
        >>> found.flipped.sum(1).tolist()
        [1, 2]
    """
    options = {"key": key, "goal": goal, "search_model": search_model, "row_ids": row_ids}
    x, y, context = read_data(x, y, context, threat, goal, folder=folder, row_ids=row_ids)
    where = Where(devices, tile, fast_gradient, _NARROWING)
    problem = read_problem(
        model, threat, x, y, context=context, draws=draws, where=where, **options
    )
    space = Grid(attack, grid, problem.threat)
    together = _room_for_copies(problem) if chunk is None else int(count(chunk, "chunk"))
    settings = {"protocol": "sweep", "grid": [space.attacks, space.threats]}
    with open_session(problem, settings, folder, progress) as session:
        if (report := session.folder.finished_report()) is not None:
            return report
        trials = Trials(space, session)
        state = session.state
        rows = np.flatnonzero(state.open if state.maximises else session.correct)
        trials.run(range(len(space.attacks)), rows, together)
        wider = np.array([np.any(room.eps > problem.threat.eps) for room in space.threats])
        costs = {record.name: Cost.of(record.effort).passes for record in session.records}
        passes = np.array([costs[name] for name in trials.names])
        achieved = (trials.harm if state.maximises else trials.flipped)[:, rows].sum(1)
        best = np.lexsort((passes, -achieved, wider))[0]
        return trials.report(best, f"{len(space.attacks)} settings of {attack.name}")


def _room_for_copies(problem: Problem) -> int:
    """How many searches fit in the tile that an accelerator would take for more rows."""
    placement = problem.placement
    if placement.on_cpu:
        return 1
    memory = memory_of(placement.mesh.local_devices[0])
    guide = problem.guide.given(problem.rows.first_context)
    return max(choose_tiling(guide, problem.rows.x, memory).accelerator // placement.tile, 1)
