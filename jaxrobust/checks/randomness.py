"""A stochastic model: how many draws a gradient needs, and what too few would have claimed."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrobust.arrays import widen
from jaxrobust.attacks.pgd import PGD
from jaxrobust.checks.sample import draw_sample
from jaxrobust.core.judge import judge
from jaxrobust.core.problem import Problem, Rows, Task, row_keys
from jaxrobust.core.search import attack_rows, begin
from jaxrobust.core.state import State
from jaxrobust.models.combine import with_frozen_draw
from jaxrobust.models.host import has_gradient
from jaxrobust.objectives.goals import row_losses
from jaxrobust.runtime.loops import map_rows, share_out
from jaxrobust.runtime.tiles import Backend
from jaxrobust.threats.base import Threat
from jaxrobust.transforms.checkpointing import checkpointed
from jaxrobust.transforms.fast import plain_layout

_ROWS, _DRAWS = 8, 32
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 32
_FROZEN_STEPS = 40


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
        model = task.model.given(tile.context)

        def gradient(draw: Array) -> Array:
            def total(x: Array) -> Array:
                outputs = model.predict_rows(x, row_keys(task.key, tile.ids, 1, draw))
                return jnp.sum(row_losses(task.goal, task.loss, outputs, tile.aim))

            lean = total if model.on_host else checkpointed(total)
            moves = task.threat.map(Threat.movable, tile.limits, widen(jax.grad(lean)(tile.x)))
            return jnp.nan_to_num(moves, posinf=0, neginf=0).reshape(len(moves), -1)

        gradients = lax.map(gradient, jnp.arange(_DRAWS))
        gradients /= jnp.abs(gradients).max((0, 2))[:, None]  # Squares could underflow.
        variance = gradients.var(0, ddof=1).sum(1)
        signal = jnp.maximum((gradients.mean(0) ** 2).sum(1) - variance / _DRAWS, variance / _DRAWS)
        return jnp.nan_to_num(variance / signal)

    measure = plain_layout(noise) if backend.on_cpu else noise
    found, scored = map_rows(measure, rows, chosen, min(_ROWS, backend.tile))
    return found, share_out(scored * np.array([_DRAWS, _DRAWS]), chosen)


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
    side, attack = begin(frozen), PGD(_FROZEN_STEPS, loss=problem.loss)
    problem.driver.announce("one frozen draw")
    side, _ = attack_rows(frozen, side, attack, problem.key, side.open)
    fresh = judge(problem, side.points, state.tie_margin)
    return state.charged(side.effort.passes + fresh.passes), (side.survivors, fresh.failure)
