"""A stochastic model: how many draws a gradient needs, and what too few would have claimed."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxrobust.arrays import take_rows
from jaxrobust.attacks.pgd import PGD
from jaxrobust.checks.sample import Sample, draw_sample
from jaxrobust.core.judge import judge
from jaxrobust.core.kernel import Answer, Query
from jaxrobust.core.problem import Problem
from jaxrobust.core.records import charged
from jaxrobust.core.rows import Rows, row_keys
from jaxrobust.core.search import attack_rows, begin
from jaxrobust.core.state import State
from jaxrobust.models.combine import with_frozen_draw
from jaxrobust.models.host import has_gradient
from jaxrobust.runtime.loops import map_each
from jaxrobust.runtime.monitor import announce
from jaxrobust.runtime.rows import Passes
from jaxrobust.threats.base import Threat

_ROWS = 8
_DRAWS = 32
_FEWEST_SAMPLES = 4
_MOST_SAMPLES = 32
FROZEN_STEPS = 40


def measure_noise(problem: Problem, state: State) -> tuple[State, Array]:
    """The typical row's variance of one draw's gradient, over the squared length of the mean."""
    placement = problem.placement
    kernel = problem.gradient(problem.guide, problem.loss).with_any_draw()
    rows = placement.compute_whole(_first_of_sample, problem.rows, draw_sample(problem, state))

    def gradient(draw: Array) -> tuple[Answer, Passes]:
        keys = placement.compute_whole(_keys, problem.key, rows.ids, draw)
        return kernel.on_few(placement, Query(rows.x, rows.context, keys, rows.aim))

    told = map_each(gradient, list(np.arange(_DRAWS, dtype=np.int32)))
    gradients = [answer.gradient for answer, _ in told]
    noise = placement.compute_whole(_noise, problem.threat, rows, gradients)
    return charged(problem, state, _DRAWS * told[0][1]), noise


def samples_for(noise: ArrayLike) -> Array:
    """Enough draws that the averaged noise is half the signal. Momentum does the rest."""
    return jnp.clip(jnp.ceil(2 * noise), _FEWEST_SAMPLES, _MOST_SAMPLES).astype(jnp.int32)


def _first_of_sample(rows: Rows, sample: Sample) -> Rows:
    return take_rows(rows, jnp.argsort(sample.place)[:_ROWS])


def _keys(key: PRNGKeyArray, ids: Array, draw: Array) -> PRNGKeyArray:
    return row_keys(key, ids, 1, draw)


def _noise(threat: Threat, rows: Rows, each_draw: list[Array]) -> Array:
    moves = threat.map(
        jax.vmap(Threat.movable, (None, 0)), rows.limits, jnp.stack(each_draw, axis=1)
    )
    gradients = jnp.nan_to_num(moves, posinf=0, neginf=0).reshape(len(moves), _DRAWS, -1)
    gradients /= jnp.abs(gradients).max((1, 2), keepdims=True)  # Squares could underflow.
    variance = gradients.var(1, ddof=1).sum(1)
    signal = jnp.maximum((gradients.mean(1) ** 2).sum(1) - variance / _DRAWS, variance / _DRAWS)
    return jnp.median(jnp.nan_to_num(variance / signal))


def can_freeze(problem: Problem) -> bool:
    """Whether `attack_one_draw` applies."""
    return problem.model.stochastic and has_gradient(problem.guide)


def attack_one_draw(problem: Problem, state: State) -> tuple[State, tuple[Array, Array]]:
    """Attack and judge on one draw, as a search that missed the randomness would.

    Returns:
        The state, which rows would seem to survive, and how often each really fails at its point.
    """
    model, guide = (with_frozen_draw(m, problem.key) for m in (problem.model, problem.guide))
    frozen = replace(problem, model=model, repaired=guide, search_model=None, logit_model=None)
    announce("one frozen draw")
    side = begin(frozen)
    side, _ = attack_rows(
        frozen, side, PGD(FROZEN_STEPS, loss=problem.loss), problem.key, side.open
    )
    fresh = judge(problem, side.points, state.tie_margin)
    return state.charged(side.effort.passes + fresh.passes), (side.survivors, fresh.failure)
