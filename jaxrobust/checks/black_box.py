"""The check that a search with scores alone does not beat the one with gradients."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.attacks.square import Square
from jaxrobust.checks.check import Check
from jaxrobust.checks.inequality import Decision, Sample, no_weaker
from jaxrobust.checks.sample import Outcome, Run, run_as_needed
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.core.problem import Problem
from jaxrobust.core.state import State
from jaxrobust.stages.round import guided

_QUERIES = 1000
_ADVICE = (
    "The gradients mislead, or the white-box search is too weak. Try a stronger preset, wrap rough "
    "steps in jrb.bpda, or give a smooth search_model."
)


class BlackBox(SanityCheck):
    """Compares an independent score-based run with all that gradients flipped."""

    strict: bool = False

    def measure(self, problem: Problem, state: State, key: PRNGKeyArray) -> tuple[State, Any]:
        """Only a row that gradients left standing can count against them, so those come first."""
        attack = guided(Square(_QUERIES), problem)
        runs = {f"check: {attack.name}": Run(attack, problem.threat)}
        return run_as_needed(problem, state, key, runs, _decide, (state, self.strict))

    def verdicts(self, evidence: Any) -> list[Check]:
        """Whether scores alone flipped more."""
        decision, (record,) = evidence
        name, counts = record.attack.name, decision.counts
        if counts["weak_flips"]:
            return [decision.comparison("black_box", "the white-box search", name, _ADVICE)]
        left = counts["rows"] - counts["strong_flips"]
        finding = f"Gradients left {left} of {{rows}} rows. {name} flipped none."
        return [decision.check("black_box", finding)]


def _decide(given: Any, sample: Sample, runs: list[Outcome]) -> tuple[list[Array], Decision]:
    (state, strict), (run,) = given, runs
    white_box = jnp.isfinite(state.gradient_distance).astype(jnp.float32)
    white_box = state.best.failure if state.stochastic else white_box
    decision = no_weaker(white_box, run.failure, sample, strict)
    compared = (white_box <= 0.5) | jnp.any(run.failure > 0.5)
    return [sample.first(decision.counts["rows"]) & compared], decision
