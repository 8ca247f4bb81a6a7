"""Verdicts, from the model as the user gave it: on clean inputs, and on what a search returns."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxrobust.arrays import take_rows, widen
from jaxrobust.core.devices import Launcher
from jaxrobust.core.task import VERDICT_STREAM, Rows, Task, row_keys
from jaxrobust.core.tiles import Backend
from jaxrobust.objectives.goals import TIE_MARGIN, magnitude, row_losses
from jaxrobust.statistics import convincing_majority
from jaxrobust.threats.base import Threat
from jaxrobust.threats.inputs import is_valid_input

_BLOCK = 256


class Judgement(NamedTuple):
    """The verdict on one point for each row. A stochastic model's is a mean over draws.

    Attributes:
        outputs: The model's outputs.
        accuracy: How often the model is right.
        failure: How often the goal is met.
        loss: The task's objective.
        lead: The tie margin that these outputs call for.
        valid: Whether the clean input and its labels are valid.
        feasible: Whether the point is within the threat.
        distance: Its distance from the clean input.
        bar: What `failure` must exceed for a success.
    """

    outputs: Float[Array, "rows *outputs"]
    accuracy: Float[Array, " rows"]
    failure: Float[Array, " rows"]
    loss: Float[Array, " rows"]
    lead: Float[Array, " rows"]
    valid: Bool[Array, " rows"]
    feasible: Bool[Array, " rows"]
    distance: Float[Array, " rows"]
    bar: Float[Array, " rows"]

    @property
    def correct(self) -> Bool[Array, " rows"]:
        """Whether the model is right, on most draws."""
        return self.valid & (self.accuracy > 0.5)

    @property
    def met(self) -> Bool[Array, " rows"]:
        """Whether the point is allowed, and is shown to meet the goal on most draws."""
        return self.feasible & (self.failure > self.bar)


def judge(
    launch: Launcher, task: Task, rows: Rows, points: Array, draws: int, chunk: int | None = None
) -> tuple[Judgement, int]:
    """Score a point for each row. Also give the forward passes made.

    The model runs outside any compiled loop where possible, because XLA runs most convolution
    layouts tens of times slower inside one, and a verdict may not use a rewritten model.

    Args:
        launch: Where to run.
        task: The model, the threat and the goal.
        rows: The clean rows. Under a trace, their number is a multiple of `launch.shards`.
        points: The point to score for each.
        draws: How many draws judge a stochastic model.
        chunk: The rows in each call, by default `launch.chunk(rows)`.
    """
    n, draws = len(points), draws if task.model.stochastic else 1

    def draw(number: Any, batch: tuple[Rows, Array]) -> Judgement:
        return launch(_judge_once, task, number, batch)

    if launch.traced:
        if draws == 1:
            return draw(np.int32(0), (rows, points)), n
        total = lax.fori_loop(
            np.int32(1),
            np.int32(draws),
            lambda number, total: _add(total, draw(number, (rows, points))),
            draw(np.int32(0), (rows, points)),
        )
        return _mean(total, draws), n * draws

    chunk = chunk or launch.chunk(n)
    inputs, parts = jax.device_get((rows, points)), []
    for start in range(0, n, chunk):
        batch = take_rows(inputs, np.minimum(np.arange(start, start + chunk), n - 1))
        each = (launch.fetch(draw(np.int32(number), batch)) for number in range(draws))
        parts.append(_mean(functools.reduce(_add, each), draws))
    joined = jax.tree.map(lambda *leaves: np.concatenate(leaves)[:n], *parts)
    return joined, len(parts) * chunk * draws


def distances(threat: Threat, points: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Each point's distance from its clean input, a block of rows at a time."""
    blocks = (slice(start, start + _BLOCK) for start in range(0, len(x), _BLOCK))
    return np.concatenate([_distances(threat, points[rows], x[rows]) for rows in blocks])


@jax.jit
def _distances(threat: Threat, points: Array, x: Array) -> Array:
    return jax.vmap(threat.norm)(widen(points) - widen(x))


_AVERAGED = ("outputs", "accuracy", "failure", "loss", "lead")


def _add(total: Judgement, one: Judgement) -> Judgement:
    return one._replace(**{name: getattr(total, name) + getattr(one, name) for name in _AVERAGED})


def _mean(total: Judgement, draws: int) -> Judgement:
    bar = (convincing_majority(draws) - 0.5) / draws if draws > 1 else 0.5
    means = {name: getattr(total, name) / draws for name in _AVERAGED}
    return total._replace(**means, bar=0 * total.bar + bar)


def _judge_once(backend: Backend, task: Task, draw: Array, batch: tuple[Rows, Array]) -> Judgement:
    goal, threat, (rows, points) = task.goal, task.threat, batch
    path = jnp.full_like(rows.ids, VERDICT_STREAM), rows.stream, jnp.full_like(rows.ids, draw)
    keys = row_keys(task.key, rows.ids, *path) if task.model.stochastic else None
    outputs = widen(task.model.predict_rows(points, keys))
    goal.check_outputs(outputs)
    origin, point = widen(rows.x), widen(points)
    return Judgement(
        outputs=outputs,
        accuracy=goal.correct(outputs, rows.aim).astype(jnp.float32),
        failure=goal.met(outputs, rows.aim, rows.lead).astype(jnp.float32),
        loss=row_losses(goal, task.loss, outputs, rows.aim),
        lead=TIE_MARGIN * magnitude(goal.logits(outputs)).astype(jnp.float32),
        valid=jax.vmap(is_valid_input, (None, 0))(threat, origin) & goal.valid(outputs, rows.aim),
        feasible=jax.vmap(threat.contains)(point, origin),
        distance=_distances(threat, point, origin),
        bar=jnp.full(len(points), 0.5, jnp.float32),
    )
