"""`masking_ladder`: the runs behind the masking checks, on every row."""

from functools import partial
from typing import Any

import jax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxrobust.api.run import run
from jaxrobust.arrays import as_key
from jaxrobust.attacks.pgd import PGD
from jaxrobust.checks.ladder import NAMES, Search, ladder_runs
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import Rule, read_goal
from jaxrobust.objectives.losses import log_odds, margin
from jaxrobust.runtime.meshes import on_auto_axes
from jaxrobust.threats.base import Threat


@on_auto_axes
def masking_ladder(
    model: Model,
    threat: Threat,
    x: ArrayLike,
    y: Any,
    *,
    key: PRNGKeyArray,
    goal: Rule | None = None,
    surrogate: Model | None = None,
    eot_samples: int = 1,
    **options: Any,
) -> dict[str, Array]:
    """The arrays behind the masking checks, as a pure function. `evaluate` draws the verdicts.

    It costs up to about 2,700 forward and as many backward passes for each correct row.

    Args:
        model: As in `run`.
        threat: As in `run`.
        x: As in `run`.
        y: As in `run`.
        key: As in `run`.
        goal: As in `run`.
        surrogate: A model to transfer from. Without one, that run is left out.
        eot_samples: The draws behind each gradient of a stochastic model.
        **options: Passed to `run`, such as `tile`.

    Returns:
        Which rows each run flipped, under the keys `"1 step"`, `"20 steps"`, `"200 steps x 10"`,
        `"transfer"` and `"huge budget"`, and which were right to begin with, under
        `"clean_correct"`.
    """
    rule = read_goal(goal)
    pgd = partial(PGD, loss=log_odds if rule.classifies else None, eot_samples=eot_samples)
    flips: dict[str, Any] = {}
    for number, (attack, room, source) in enumerate(ladder_runs(threat, pgd, surrogate)):
        own = {"key": jax.random.fold_in(as_key(key), number), "goal": goal, **options}
        if source is not None:
            made = run(attack, source, room, x, y, until="budget", **own)
            rescore = PGD(0, start="clean", loss=margin if rule.classifies else None)
            judged = run(rescore, model, room, made.x_adv, y, **own)
            met = judged.loss > 0 if rule.classifies else ~judged.clean_correct
            flips[NAMES[number]] = flips["clean_correct"] & met
        elif number != Search.TWICE_THE_RADIUS:
            result = run(attack, model, room, x, y, **own)
            flips["clean_correct"], flips[NAMES[number]] = result.clean_correct, result.success
    return flips
