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
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.inequality import FIRST_SAMPLE, Decision, Flips, few_survive, no_weaker
from jaxrobust.engine.campaign import Campaign
from jaxrobust.engine.run import run
from jaxrobust.engine.task import sample_order
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import Rule, read_goal
from jaxrobust.objectives.losses import log_odds, margin
from jaxrobust.threats.base import Threat

LADDER_CHECKS = ("more_steps", "more_restarts", "transfer", "huge_budget")

_HUGE_FACTOR = 100
_HUGE_SURVIVORS = 0.01
_MASKED = (
    "This is a sign of gradient masking. Wrap any step that rounds, compares or is not smooth in "
    "jrb.bpda, or give a smooth search_model, and evaluate again."
)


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
        own = {"key": jax.random.fold_in(as_key(key), zlib.crc32(name.encode())), "goal": goal}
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


class Sample:
    """The correct rows in a seeded order, and what each attack has flipped of the first so many."""

    def __init__(self, campaign: Campaign) -> None:
        self.campaign = campaign
        order = sample_order(campaign.task.key, campaign.rows.ids)
        self.rows = order[campaign.clean.correct[order]]

    def flips(self, name: str, attack: Any, **options: Any) -> Flips:
        """Run the attack on as many rows as are asked for, and on none twice."""
        known = np.zeros(0, bool)

        def first(n: int) -> np.ndarray:
            nonlocal known
            if n > len(known):
                more = self.campaign.attack(name, attack, self.rows[len(known) : n], **options)
                known = np.concatenate([known, more.success])
            return known[:n]

        return first


def check_ladder(
    campaign: Campaign, ladder: dict[str, Rung], surrogate: Model | None, strict: bool
) -> list[Check]:
    """Run the rungs on a sample of the correct rows, and judge the four inequalities."""
    sample = Sample(campaign)
    if not (n := len(sample.rows)):
        why = "The model gets no row right, so there is nothing to attack."
        todo = "Check the labels, the preprocessing and the channel order."
        return [Check(name, Verdict.INCONCLUSIVE, why, todo) for name in LADDER_CHECKS]
    flips = {
        name: sample.flips(
            f"ladder: {name}",
            rung.attack,
            threat=rung.threat,
            surrogate=surrogate if rung.on_surrogate else None,
        )
        for name, rung in ladder.items()
    }

    searched = campaign.worst.met[sample.rows]

    def compare(name: str, strong: str, weak: str) -> Check:
        return comparison(name, strong, weak, no_weaker(flips[strong], flips[weak], n, strict))

    checks = [
        compare("more_steps", "20 steps", "1 step"),
        compare("more_restarts", "200 steps x 10", "20 steps"),
        skipped("transfer", "No surrogate was given.")
        if surrogate is None
        else compare("transfer", "200 steps x 10", "transfer"),
    ]
    # Where a rung beat the main search, the rows outside the sample have had too little.
    strongest = flips["200 steps x 10"](min(FIRST_SAMPLE, n))
    if strongest.sum() > searched[: len(strongest)].sum():
        rest = np.intersect1d(sample.rows[len(strongest) :], campaign.survivors)
        campaign.attack("ladder: 200 steps x 10", ladder["200 steps x 10"].attack, rest)
    if why := _huge_budget_does_not_apply(campaign.task.threat, campaign.task.goal):
        return [*checks, skipped("huge_budget", why)]
    verdict, counts = few_survive(flips["huge budget"], _HUGE_SURVIVORS, n, strict)
    finding = "With a huge budget, {survivors} of {rows} rows survived; 1 in 100 may."
    return [*checks, _check("huge_budget", verdict, finding.format(**counts), counts, _MASKED)]


def comparison(
    name: str, strong: str, weak: str, decision: Decision, on_failure: str = _MASKED
) -> Check:
    """The check that `strong` flipped no fewer rows than `weak`."""
    verdict, counts = decision
    finding = (
        f"Of {counts['rows']} rows, {strong} flipped {counts['strong_flips']}, and {weak} "
        f"{counts['weak_flips']}."
    )
    if counts["weak_flips"] > counts["strong_flips"]:
        finding += f" {counts['only_weak']} fell to {weak} alone, which should be the weaker."
        finding += " The gap is shown to be under 1 point." * (verdict == Verdict.PASS)
    return _check(name, verdict, finding, counts, on_failure)


def _check(
    name: str, verdict: Verdict, finding: str, counts: dict[str, Any], on_failure: str
) -> Check:
    next_steps = {
        Verdict.FAIL: on_failure,
        Verdict.INCONCLUSIVE: "There are too few rows to tell this from chance. Evaluate more.",
    }
    return Check(name, verdict, finding, next_steps.get(verdict, ""), counts)


def _huge_budget_does_not_apply(threat: Threat, goal: Rule) -> str:
    eps, span = np.asarray(threat.eps), np.asarray(threat.upper) - np.asarray(threat.lower)
    if not goal.classifies:
        return "With a custom goal, no budget is known to be enough."
    if (threat.mask is not None and not np.all(threat.mask)) or (eps.any() and not eps.all()):
        return "Some features are frozen, so no budget is known to be enough."
    if not eps.any() and not np.isfinite(span).all():
        return "eps is zero and there are no bounds, so there is no larger budget to try."
    return ""
