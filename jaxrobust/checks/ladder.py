"""The masking ladder: more effort, more knowledge and more room must never help the model.

The signs come from Athalye et al. 2018 (arXiv 1802.00420) and Carlini et al. 2019
(arXiv 1902.06705). Every rung is an independent run, so that each comparison can fail.
"""

import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxrobust.arrays import as_key, is_traced
from jaxrobust.attacks.pgd import PGD
from jaxrobust.checks.check import Check, skipped
from jaxrobust.checks.inequality import FIRST_SAMPLE, Flips, few_survive
from jaxrobust.checks.sample import Sample, judged
from jaxrobust.core.run import run
from jaxrobust.models.model import Model
from jaxrobust.objectives.evasion import Evade
from jaxrobust.objectives.goals import Rule, read_goal
from jaxrobust.objectives.losses import log_odds, margin
from jaxrobust.threats.base import Threat

LADDER_CHECKS = ("more_steps", "more_restarts", "transfer", "huge_budget")

_HUGE_FACTOR = 100
_HUGE_SURVIVORS = 0.01


class Rung(NamedTuple):
    """One run of the ladder."""

    attack: PGD
    threat: Threat | None = None
    on_surrogate: bool = False


def rungs(threat: Threat, goal: Rule, eot_samples: int = 1, **options: Any) -> dict[str, Rung]:
    """The runs that the ladder compares. They share one compiled program."""
    options |= {"loss": log_odds if goal.classifies else None, "eot_samples": eot_samples}
    xp: Any = jnp if is_traced(threat) else np
    bounded = xp.all(xp.isfinite(threat.upper - threat.lower))
    huge = threat.with_eps(xp.where(bounded, np.inf, _HUGE_FACTOR * threat.eps))
    # Over the whole domain, noise alone flips most rows. Small steps from near the clean input
    # leave it to the gradient.
    guided = PGD(200, 3, step_size=0.1, decay=1, start_radius=1 / _HUGE_FACTOR, **options)
    return {
        "1 step": Rung(PGD(1, start="clean", **options)),
        "20 steps": Rung(PGD(20, **options)),
        "200 steps x 10": Rung(PGD(200, 10, **options)),
        "transfer": Rung(PGD(100, **options), on_surrogate=True),
        "huge budget": Rung(guided, huge),
    }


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
        surrogate: A model to transfer from. Without one, that rung is left out.
        eot_samples: The draws behind each gradient of a stochastic model.
        **options: Passed to `run`, such as `tile`.

    Returns:
        Which rows each rung flipped, under the keys `"1 step"`, `"20 steps"`, `"200 steps x 10"`,
        `"transfer"` and `"huge budget"`, and which were right to begin with, under
        `"clean_correct"`.
    """
    flips = {}
    for name, rung in rungs(threat, read_goal(goal), eot_samples).items():
        own: dict[str, Any] = {
            "key": jax.random.fold_in(as_key(key), zlib.crc32(name.encode())),
            "goal": goal,
        }
        if not rung.on_surrogate:
            result = run(rung.attack, model, rung.threat or threat, x, y, **own, **options)
            flips["clean_correct"], flips[name] = result.clean_correct, result.success
        elif surrogate is not None:
            made = run(rung.attack, surrogate, threat, x, y, until="budget", **own, **options)
            classifies = read_goal(goal).classifies
            rescore = PGD(0, start="clean", loss=margin if classifies else None)
            judged = run(rescore, model, threat, made.x_adv, y, **own, **options)
            met = judged.loss > 0 if classifies else ~judged.clean_correct
            flips[name] = flips["clean_correct"] & met
    return flips


def check_ladder(sample: Sample, surrogate: Model | None) -> list[Check]:
    """Run the rungs on a sample of the correct rows, and judge the four inequalities."""
    campaign, n = sample.campaign, len(sample.rows)
    ladder = rungs(campaign.task.threat, campaign.task.goal, sample.eot_samples)

    def flips(name: str) -> Flips:
        attack, threat, on_surrogate = ladder[name]
        elsewhere = {"model": surrogate, "retire": False} if on_surrogate else {}
        return sample.flips(f"ladder: {name}", attack, threat=threat, **elsewhere)

    def compare(name: str, strong: str, weak: str) -> Check:
        return sample.compare(name, (strong, flips(strong)), (weak, flips(weak)))

    checks = [
        compare("more_steps", "20 steps", "1 step"),
        compare("more_restarts", "200 steps x 10", "20 steps"),
        skipped("transfer", "No surrogate was given.")
        if surrogate is None
        else compare("transfer", "200 steps x 10", "transfer"),
    ]
    # Where a rung beat the main search, the rows outside the sample have had too little.
    strongest = sample.verdicts["ladder: 200 steps x 10"].met[:FIRST_SAMPLE]
    if strongest.sum() > sample.searched[: len(strongest)].sum():
        rest = np.intersect1d(sample.rows[len(strongest) :], campaign.survivors)
        campaign.attack(
            sample.named("ladder: 200 steps x 10"), ladder["200 steps x 10"].attack, rest
        )

    if why := _huge_budget_does_not_apply(campaign.task.threat, campaign.task.goal):
        return [*checks, skipped("huge_budget", why)]
    verdict, counts = few_survive(flips("huge budget"), _HUGE_SURVIVORS, n, sample.strict)
    finding = "With a huge budget, {survivors} of {rows} rows survived; 1 in 100 may."
    return [*checks, judged("huge_budget", verdict, finding.format(**counts), counts)]


def _huge_budget_does_not_apply(threat: Threat, goal: Rule) -> str:
    eps, span = np.asarray(threat.eps), np.asarray(threat.upper) - np.asarray(threat.lower)
    if not goal.classifies:
        return "With a custom goal, no budget is known to be enough."
    if isinstance(goal, Evade):
        return (
            "A detector may rightly catch every large change, so no budget is known to be enough."
        )
    if (threat.mask is not None and not np.all(threat.mask)) or (eps.any() and not eps.all()):
        return "Some features are frozen, so no budget is known to be enough."
    if not eps.any() and not np.isfinite(span).all():
        return "eps is zero and there are no bounds, so there is no larger budget to try."
    return ""
