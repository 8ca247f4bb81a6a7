"""`sweep`: a grid of an attack's settings, in one compiled program."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxrobust.api.batches import read_data
from jaxrobust.api.grid import Grid, Trials
from jaxrobust.api.session import Placement, open_session
from jaxrobust.arrays import count
from jaxrobust.attacks.base import Attack
from jaxrobust.core.task import read_draws, read_task
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import Rule
from jaxrobust.objectives.losses import margin
from jaxrobust.reports.sweep import SweepReport
from jaxrobust.threats.base import Threat


def sweep(
    attack: Attack,
    grid: Mapping[str, Sequence[Any]],
    model: Model,
    threat: Threat,
    x: Any,
    y: Any = None,
    *,
    key: PRNGKeyArray,
    goal: Rule | None = None,
    search_model: Model | None = None,
    chunk: int | None = None,
    draws: int = 64,
    row_ids: Any = None,
    folder: str | Path | None = None,
    devices: Sequence[jax.Device] | int | None = None,
    tile: int | None = None,
    fast_gradient: bool = True,
    progress: bool | None = None,
) -> SweepReport:
    """Run every combination of the grid's values on every correct row.

    Numbers and starts share one compiled program. Each loss has its own.

    Args:
        attack: Gives every setting that the grid does not.
        grid: Maps the name of an attack's argument, or `"eps"`, to its values. Flips at a radius
            beyond the threat's are in the table, and not in the report's counts.
        model: As in `run`.
        threat: As in `run`.
        x: As in `evaluate`.
        y: As in `evaluate`.
        key: As in `run`.
        goal: As in `run`.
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

    Example:
        >>> import jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: x[:, 0] - 0.5, output="binary_logit")
        >>> x, y, key = np.array([[0.55], [0.65], [0.9]]), [1, 1, 1], jax.random.key(0)
        >>> found = sweep(jrb.PGD(), {"eps": [0.1, 0.2]}, model, jrb.Linf(0.2), x, y, key=key)
        >>> found.flipped.sum(1).tolist()
        [1, 2]
    """
    options = {"key": key, "goal": goal, "search_model": search_model, "row_ids": row_ids}
    x, y = read_data(x, y, needs_labels=goal is None)
    task, rows = read_task(model, threat, x, y, loss=None, default_loss=margin, **options)
    space = Grid(attack, grid, threat)
    settings = {"protocol": "sweep", "grid": [(s.attack, s.threat) for s in space.stages]}
    placement = Placement(devices, tile, fast_gradient, folder, progress)
    sizes: dict[str, Any] = {
        "draws": read_draws(draws, model),
        "jobs_per_row": 1,
        "narrowing": (1, 64),
    }
    with open_session(task, rows, settings, placement, **sizes) as session:
        trials, campaign = Trials(space, session), session.campaign
        together = (
            campaign.dispatch.room_for_copies() if chunk is None else int(count(chunk, "chunk"))
        )
        trials.run(range(len(space.stages)), np.flatnonzero(campaign.clean.correct), together)
        within = [s.threat is None or np.all(s.threat.eps <= threat.eps) for s in space.stages]
        costs = [attempt.cost.passes for attempt in campaign.attempts]
        best = np.lexsort((np.array(costs), -trials.flipped.sum(1), ~np.array(within)))[0]
        return trials.report(best, f"{len(space.stages)} settings of {attack.name}")
