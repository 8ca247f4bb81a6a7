"""The masking ladder: more effort, more knowledge and more room must never help the model.

The signs come from Athalye et al. 2018 (arXiv 1802.00420) and Carlini et al. 2019
(arXiv 1902.06705). Every run is independent, so that each comparison can fail.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import is_traced
from jaxrobust.attacks.pgd import PGD
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.inequality import Decision, Sample, few_survive, judged, no_weaker
from jaxrobust.checks.sample import Outcome, Run, heights, plain_pgd, run_as_needed
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.core.problem import Problem
from jaxrobust.core.state import State
from jaxrobust.models.model import Model
from jaxrobust.objectives.evasion import Evade
from jaxrobust.objectives.goals import Rule
from jaxrobust.stages.stage import RunAttack, Stage
from jaxrobust.threats import L0, Threat

_HUGE_FACTOR, _HUGE_SURVIVORS = 100, 0.01
_MOST_EOT_SAMPLES = 4
_LEAST_MOVE = 1e-6


class Search(enum.IntEnum):
    """The ladder's runs."""

    ONE_STEP, TWENTY_STEPS, RESTARTS, HUGE_BUDGET, TWICE_THE_RADIUS, TRANSFER = range(6)


NAMES = "1 step", "20 steps", "200 steps x 10", "huge budget", "twice the radius", "transfer"
_COMPARISONS = {
    "more_steps": (Search.TWENTY_STEPS, Search.ONE_STEP),
    "more_restarts": (Search.RESTARTS, Search.TWENTY_STEPS),
    "radius": (Search.TWICE_THE_RADIUS, Search.TWENTY_STEPS),
    "transfer": (Search.RESTARTS, Search.TRANSFER),
}


def ladder_runs(threat: Threat, pgd: Callable[..., PGD], surrogate: Model | None) -> list[Run]:
    """The runs, in the order of `Search`. Without a surrogate, the last is left out."""
    xp: Any = jnp if is_traced(threat) else np
    bounded = xp.all(xp.isfinite(threat.upper - threat.lower))
    huge = threat.with_eps(xp.where(bounded, np.inf, _HUGE_FACTOR * threat.eps))
    # In twice the radius, steps keep their length, so that room is the only difference.
    patient = pgd(20) if isinstance(threat, L0) else pgd(40, step_size=0.5, decay=1)
    return [
        Run(pgd(1, start="clean"), threat),
        Run(pgd(20), threat),
        Run(pgd(200, 10), threat),
        # Over the whole domain, noise alone flips most rows. Small steps from near the clean input
        # leave it to the gradient.
        Run(pgd(200, 3, step_size=0.1, decay=1, start_radius=1 / _HUGE_FACTOR), huge),
        Run(patient, threat.with_eps(2 * threat.eps)),
        *[Run(pgd(100, smoothing=None), threat, surrogate)] * (surrogate is not None),
    ]


class _Evidence(NamedTuple):
    decisions: dict[str, Decision]
    response: dict[str, Array]
    exemptions: dict[str, list[Array]]
    outdone: Array


_EXEMPTIONS = {
    "huge_budget": (
        "With a custom goal, no budget is known to be enough.",
        "A detector may rightly catch every large change, so no budget is known to be enough.",
        "Some features are frozen, so no budget is known to be enough.",
        "eps is zero and there are no bounds, so there is no larger budget to try.",
    ),
    "radius": ("Doubling this eps changes nothing.",),
    "response": ("eps is zero, so nothing can move.",),
}


def _exemptions(threat: Threat, goal: Rule) -> dict[str, list[Any]]:
    """Which of `_EXEMPTIONS` hold."""
    zero, unbounded = ~jnp.any(threat.eps), jnp.isinf(threat.upper - threat.lower).any()
    frozen = (~zero & ~jnp.all(threat.eps)) | (threat.mask is not None and ~jnp.all(threat.mask))
    return {
        "huge_budget": [not goal.classifies, isinstance(goal, Evade), frozen, zero & unbounded],
        "radius": [zero | jnp.isinf(threat.eps).all()],
        "response": [zero],
    }


class MaskingLadder(SanityCheck):
    """Compares runs of plain PGD on a sample of the correct rows.

    Attributes:
        strict: Whether any violation fails, however small.
        surrogate: A model to transfer from.
    """

    strict: bool = False
    surrogate: Model | None = None

    def measure(self, problem: Problem, state: State, key: PRNGKeyArray) -> tuple[State, Any]:
        """Run each on as many rows as its comparisons need."""
        samples = problem.eot_samples.clip(max=_MOST_EOT_SAMPLES)
        pgd = functools.partial(plain_pgd, problem, eot_samples=samples)
        runs = ladder_runs(problem.threat, pgd, self.surrogate)
        named = {f"ladder: {name}": run for name, run in zip(NAMES, runs, strict=False)}
        before = state.clean, state.before_checks, state.best
        given = problem.threat, problem.goal, problem.rows.aim, before, self.strict
        return run_as_needed(problem, state, key, named, _decide, given)

    def verdicts(self, evidence: Any) -> list[Check]:
        """The four inequalities, the huge budget, and whether the loss responds at all."""
        decisions, response, exemptions, _ = evidence[0]
        checks = {
            name: decisions[name].comparison(name, NAMES[strong], NAMES[weak])
            for name, (strong, weak) in _COMPARISONS.items()
            if name in decisions
        }
        checks.setdefault("transfer", skipped("transfer", "No surrogate was given."))
        finding = "With a huge budget, {survivors} of {rows} rows survived; 1 in 100 may."
        checks["huge_budget"] = decisions["huge_budget"].check("huge_budget", finding)
        checks["response"] = _response_check(response)
        for name, flags in exemptions.items():
            if any(flags):
                checks[name] = skipped(name, _EXEMPTIONS[name][int(np.argmax(flags))])
        return list(checks.values())

    def follow_up(self, evidence: Any) -> list[Stage]:
        """The strongest run, if it beat the search."""
        strongest = evidence[1][Search.RESTARTS]
        return [RunAttack(strongest.name, strongest.attack)] * bool(evidence[0].outdone)


def _decide(given: Any, sample: Sample, runs: list[Outcome]) -> tuple[list[Array], _Evidence]:
    threat, goal, aim, (clean, searched, best), strict = given
    exemptions = _exemptions(threat, goal)
    applies = {name: ~jnp.array(flags).any() for name, flags in exemptions.items()}
    huge = few_survive(runs[Search.HUGE_BUDGET].failure, _HUGE_SURVIVORS, sample, strict)
    decisions, sizes = {"huge_budget": huge}, [jnp.int32(0)] * len(runs)
    sizes[Search.HUGE_BUDGET] = applies["huge_budget"] * huge.counts["rows"]
    for name, (strong, weak) in _COMPARISONS.items():
        if weak < len(runs):
            pair = runs[strong].failure, runs[weak].failure
            decisions[name] = no_weaker(*pair, sample, strict, searched)
            rows = applies.get(name, True) * decisions[name].counts["rows"]
            sizes[strong], sizes[weak] = (jnp.maximum(sizes[run], rows) for run in (strong, weak))

    # Where a run beat the main search, the rows outside the sample have had too little.
    needed, first = [sample.first(size) for size in sizes], sample.first()
    outdone = jnp.sum(first & (runs[Search.RESTARTS].failure > 0.5)) > jnp.sum(first & searched)
    needed[Search.RESTARTS] |= outdone & clean.correct & ~best.met
    response = _response(heights(goal, clean, aim), first, runs[: Search.RESTARTS + 1])
    return needed, _Evidence(decisions, response, exemptions, outdone)


def _response(clean: Array, rows: Array, runs: list[Outcome]) -> dict[str, Array]:
    met = jnp.stack([rows & (run.failure > 0.5) for run in runs])
    gain = jnp.stack([run.heights for run in runs]).max(0) - clean
    survived = rows & ~met.any(0)
    still = survived & ~jnp.any(gain > _LEAST_MOVE * jnp.abs(clean), axis=1)
    return {
        "rows": rows.sum(),
        "survivors": survived.sum(),
        "unmoved": still.sum(),
        "flips": met.sum(1),
    }


def _response_check(response: dict[str, Any]) -> Check:
    """Fail if the loss stays where it was, whatever the steps, their size and the restarts."""
    flips, counts = response["flips"], {k: int(v) for k, v in response.items() if k != "flips"}
    ignored = np.ptp(flips) <= 0.02 * counts["rows"] and 2 * counts["unmoved"] > counts["survivors"]
    finding = (
        "1, 20 and 200 x 10 steps flipped {} of {rows} rows. The loss did not rise on {unmoved} of "
        "the {survivors} survivors."
    ).format(", ".join(map(str, flips)), **counts)
    return judged("response", Verdict.FAIL if ignored else Verdict.PASS, finding, counts)
