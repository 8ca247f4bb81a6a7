"""`masking_ladder`: the usual signs of gradient masking, on every row."""

from functools import partial
from typing import Any

import jax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxrobust.api.run import run
from jaxrobust.arrays import as_key
from jaxrobust.attacks.pgd import PGD
from jaxrobust.checks.room import FROM_NEARBY, huge_budget
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import read_goal
from jaxrobust.objectives.losses import log_odds, margin
from jaxrobust.objectives.rule import Rule
from jaxrobust.runtime.meshes import on_auto_axes
from jaxrobust.threats.base import Threat
from jaxrobust.threats.inputs import require_threat


@on_auto_axes
def masking_ladder(
    model: Model,
    threat: Threat,
    x: ArrayLike,
    y: Any,
    *,
    key: PRNGKeyArray | int,
    goal: Rule | None = None,
    surrogate: Model | None = None,
    eot_samples: int = 1,
    context: Any = None,
    **options: Any,
) -> dict[str, Array]:
    """Which rows fall to runs of plain PGD, from one step to a huge budget, as a pure function.

    It costs up to about 2,700 forward and as many backward passes for each correct row.

    Args:
        model: As in `run`.
        threat: As in `run`.
        x: As in `run`.
        y: As in `run`.
        key: As in `run`.
        goal: As in `run`. It needs a success rule.
        surrogate: A model to transfer from. Without one, that run is left out.
        eot_samples: The draws behind each gradient of a stochastic model.
        context: As in `run`.
        **options: Passed to `run`, such as `tile`.

    Returns:
        Which rows each run flipped, under the keys `"1 step"`, `"20 steps"`, `"200 steps x 10"`,
        `"transfer"` and `"huge budget"`, and which were right to begin with, under
        `"clean_correct"`.
    """
    rule, options = read_goal(goal), options | {"context": context}
    if not rule.has_success:
        raise InputError(
            f"goal has only a metric, the {rule.metric_name}, so no row can fall. Give it a "
            "success rule, or use jrb.measure, whose checks compare on the metric."
        )
    pgd = partial(PGD, loss=log_odds if rule.classifies else None, eot_samples=eot_samples)
    runs = {
        "1 step": (pgd(1, start="clean"), threat),
        "20 steps": (pgd(20), threat),
        "200 steps x 10": (pgd(200, 10), threat),
        "huge budget": (pgd(200, 3, **FROM_NEARBY), huge_budget(require_threat(threat))),
        "transfer": (pgd(100), threat),
    }
    flips: dict[str, Any] = {}
    for number, (name, (attack, room)) in enumerate(runs.items()):
        own = {"key": jax.random.fold_in(as_key(key), number), "goal": goal, **options}
        if name != "transfer":
            result = run(attack, model, room, x, y, **own)
            flips["clean_correct"], flips[name] = result.clean_correct, result.success
        elif surrogate is not None:
            made = run(attack, surrogate, room, x, y, until="budget", **own)
            rescore = PGD(0, start="clean", loss=margin if rule.classifies else None)
            judged = run(rescore, model, room, made.x_adv, y, **own)
            met = judged.loss > 0 if rule.classifies else ~judged.clean_correct
            flips[name] = result.eligible & met
    return flips
