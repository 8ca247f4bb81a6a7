"""The check that the search did not stop while its loss was still rising.

The sign comes from Pintor et al. 2022 (arXiv 2106.09947).
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.inequality import Sample, judged
from jaxrobust.checks.sample import draw_sample, plain_pgd
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.core.judge import Judgement
from jaxrobust.core.problem import Problem
from jaxrobust.core.records import Record, effort_between
from jaxrobust.core.search import attack_rows
from jaxrobust.core.state import State
from jaxrobust.objectives.goals import Rule
from jaxrobust.statistics import lower_bound

_NAME = "check: 20 more steps"
_STILL_RISING = 0.05
"""The share of the rows on which a search may have stopped short."""
_LEAST_GAIN = 0.1


class Convergence(SanityCheck):
    """Goes on from where the search stopped."""

    def measure(self, problem: Problem, state: State, key: PRNGKeyArray) -> tuple[State, Any]:
        """Give 20 more steps to the survivors in the sample."""
        sample = draw_sample(problem, state)
        attack = plain_pgd(problem, 20, step_size=0.25, decay=1)
        problem.driver.announce(_NAME)
        after, found = attack_rows(problem, state, attack, key, _standing(sample, state), warm=True)
        record = Record.of(problem, _NAME, attack, effort_between(problem, state, after))
        return after, (_count(problem.goal, sample, state, found.judged), record)

    def verdicts(self, evidence: Any) -> list[Check]:
        """Fail if the loss rose markedly on more than a few rows."""
        counts = {name: int(count) for name, count in evidence[0].items()}
        rising = lower_bound(counts["rising"], counts["rows"]) > _STILL_RISING
        finding = (
            "From where the search stopped, 20 more steps raised the loss markedly on {rising} of "
            "{rows} rows, and flipped {flips}."
        ).format(**counts)
        advice = "The search stopped too soon. Use a stronger preset, or more or longer steps."
        verdict = Verdict.FAIL if rising else Verdict.PASS
        return [judged("convergence", verdict, finding, counts, advice)]


@jax.jit
def _standing(sample: Sample, state: State) -> Array:
    return sample.first() & state.survivors


@jax.jit
def _count(goal: Rule, sample: Sample, state: State, after: Judgement) -> dict[str, Array]:
    before, gain = state.best.loss, after.loss - state.best.loss
    # A gain matters if it is a real part of the climb, and would soon close the gap.
    near = after.met | ((gain > -0.5 * before) & goal.classifies)
    rising = near & (gain > jnp.maximum(_LEAST_GAIN * (before - state.clean.loss), 0))
    if state.stochastic:
        rising &= after.failure > state.best.failure + 0.25
    rising &= _standing(sample, state)
    return {"rows": sample.first().sum(), "rising": rising.sum(), "flips": after.met.sum()}
