"""A stochastic model: how many draws a gradient needs, and what too few would have claimed."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import widen
from jaxrobust.attacks.pgd import PGD
from jaxrobust.checks.check import Check
from jaxrobust.checks.inequality import Decision, Sample, no_weaker
from jaxrobust.checks.sample import Outcome, Run, draw_sample, plain_pgd, run_as_needed
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.core.judge import judge
from jaxrobust.core.problem import Problem, Rows, Task, row_keys
from jaxrobust.core.search import attack_rows, begin
from jaxrobust.core.state import State
from jaxrobust.models.combine import with_frozen_draw
from jaxrobust.objectives.goals import row_losses
from jaxrobust.runtime.loops import map_rows, share_out
from jaxrobust.runtime.tiles import Backend

_ROWS, _DRAWS = 8, 32
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 32
_FROZEN_STEPS, _EOT_FACTOR = 40, 4


class Eot(SanityCheck):
    """Sees whether what the search left collapses under several times its draws."""

    strict: bool = False

    def measure(self, problem: Problem, state: State, key: PRNGKeyArray) -> tuple[State, Any]:
        """Run 20 steps with more draws behind each."""
        attack = plain_pgd(problem, 20, eot_samples=_EOT_FACTOR * problem.eot_samples)
        runs = {"check: more draws": Run(attack, problem.threat)}
        return run_as_needed(problem, state, key, runs, _decide, (state.best.failure, self.strict))

    def verdicts(self, evidence: Any) -> list[Check]:
        """Whether they flipped more than the search."""
        decision, (record,) = evidence
        averaged = f"20 steps of {record.attack.eot_samples} draws"
        advice = "Robustness collapses under EOT. Raise eot_samples, on your own attacks too."
        return [decision.comparison("eot", "the search", averaged, advice)]


def _decide(given: Any, sample: Sample, runs: list[Outcome]) -> tuple[list[Array], Decision]:
    decision = no_weaker(given[0], runs[0].failure, sample, given[1])
    return [sample.first(decision.counts["rows"])], decision


def measure_noise(problem: Problem, state: State) -> tuple[State, Array]:
    """The typical row's variance of one draw's gradient, over the squared length of the mean."""
    task, chosen = problem.task(model=problem.guide), draw_sample(problem, state).place < _ROWS
    noise, passes = problem.launch(_noise, task, rows=(chosen,))
    return state.charged(passes), jnp.nanmedian(jnp.where(chosen, noise, jnp.nan))


def samples_for(noise: Any) -> Any:
    """Enough draws that the averaged noise is half the signal. Momentum does the rest."""
    return jnp.clip(jnp.ceil(2 * noise), _FEWEST_SAMPLES, _MOST_SAMPLES).astype(jnp.int32)


def _noise(backend: Backend, shared: tuple[Task], batch: tuple[Rows, Array]) -> tuple[Array, Array]:
    (task,), (rows, chosen) = shared, batch

    def noise(tile: Rows) -> Array:
        def gradient(draw: Array) -> Array:
            def total(x: Array) -> Array:
                outputs = task.model.predict_rows(x, row_keys(task.key, tile.ids, 1, draw))
                return jnp.sum(row_losses(task.goal, task.loss, outputs, tile.aim))

            moves = jax.vmap(task.threat.movable)(widen(jax.grad(total)(tile.x)))
            return jnp.nan_to_num(moves, posinf=0, neginf=0).reshape(len(moves), -1)

        gradients = lax.map(gradient, jnp.arange(_DRAWS))
        gradients /= jnp.abs(gradients).max((0, 2))[:, None]  # Squares could underflow.
        variance = gradients.var(0, ddof=1).sum(1)
        signal = jnp.maximum((gradients.mean(0) ** 2).sum(1) - variance / _DRAWS, variance / _DRAWS)
        return jnp.nan_to_num(variance / signal)

    found, scored = map_rows(noise, rows, chosen, min(_ROWS, backend.tile))
    return found, share_out(scored * np.array([_DRAWS, _DRAWS]), chosen)


def attack_one_draw(problem: Problem, state: State) -> tuple[State, tuple[Array, Array]]:
    """Attack and judge on one draw, as a search that missed the randomness would.

    Returns:
        The state, which rows would seem to survive, and how often each really fails at its point.
    """
    model, guide = (with_frozen_draw(m, problem.key) for m in (problem.model, problem.guide))
    frozen = replace(problem, model=model, repaired=guide, search_model=None, logit_model=None)
    side, attack = begin(frozen), PGD(_FROZEN_STEPS, loss=problem.loss)
    problem.driver.announce("one frozen draw")
    side, _ = attack_rows(frozen, side, attack, problem.key, side.open)
    fresh = judge(problem, side.points, state.tie_margin)
    return state.charged(side.effort.passes + fresh.passes), (side.survivors, fresh.failure)
