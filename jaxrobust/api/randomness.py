"""Attacking a stochastic model: how many draws a gradient needs, and what one draw would claim."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.arrays import take_rows, widen
from jaxrobust.attacks.pgd import PGD
from jaxrobust.core.campaign import Campaign
from jaxrobust.core.records import Cost
from jaxrobust.core.task import Rows, Task
from jaxrobust.models.combine import with_frozen_draw
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import row_losses
from jaxrobust.reports.evaluation import Randomness

_ROWS, _DRAWS = 8, 32
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 32
_FROZEN_STEPS = 40


def measure_noise(campaign: Campaign) -> float:
    """The typical row's variance of one draw's gradient, over the squared length of the mean."""
    rows = take_rows(campaign.rows, np.resize(campaign.sample()[:_ROWS], _ROWS))
    drawn = jax.jit(lambda *args: _gradients(*args))(campaign.task, campaign.guide, rows)
    campaign.charge(Cost(_ROWS * _DRAWS, _ROWS * _DRAWS))
    gradients = np.nan_to_num(np.asarray(drawn, np.float64), posinf=0, neginf=0)
    variance = gradients.var(0, ddof=1).sum(1)
    signal = np.maximum((gradients.mean(0) ** 2).sum(1) - variance / _DRAWS, variance / _DRAWS)
    return float(np.median(variance / np.where(signal > 0, signal, 1)))


def samples_for(noise: float) -> int:
    """Enough draws that the averaged noise is half the signal. Momentum does the rest."""
    return int(np.clip(math.ceil(2 * noise), _FEWEST_SAMPLES, _MOST_SAMPLES))


def frozen_draw_claim(campaign: Campaign, eot_samples: int, noise: float) -> Randomness:
    """Attack and judge on one draw, as a search that missed the randomness would."""
    task = campaign.task
    frozen = replace(task, model=with_frozen_draw(task.model, task.key), search_model=None)
    side = Campaign(frozen, campaign.rows, campaign.dispatch, journal=campaign.journal)
    side.stand_in = with_frozen_draw(campaign.guide, task.key)
    side.attack("one frozen draw", PGD(_FROZEN_STEPS, loss=task.loss), side.survivors)
    fresh = campaign.judge(campaign.rows, side.standings.points, task)
    return Randomness(eot_samples, noise, len(side.survivors), float(np.sum(1 - fresh.failure)))


def _gradients(task: Task, guide: Model, rows: Rows) -> Array:
    def one(key: Array) -> Array:
        def total(x: Array) -> Array:
            outputs = guide.predict_rows(x, jax.random.split(key, len(x)))
            return jnp.sum(row_losses(task.goal, task.loss, outputs, rows.aim))

        return jax.vmap(task.threat.movable)(widen(jax.grad(total)(rows.x))).reshape(_ROWS, -1)

    return jax.lax.map(one, jax.random.split(task.key, _DRAWS))
