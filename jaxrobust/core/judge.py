"""Verdicts, from the model as the user gave it: on clean inputs, and on what a search returns."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrobust.arrays import widen
from jaxrobust.core.problem import Problem, Rows, Task, row_keys
from jaxrobust.objectives.goals import row_losses
from jaxrobust.runtime.loops import map_rows, share_out
from jaxrobust.runtime.pacing import rowwise
from jaxrobust.runtime.tiles import Backend
from jaxrobust.statistics import convincing_counts
from jaxrobust.threats.inputs import is_valid_input
from jaxrobust.transforms.fast import plain_layout

_VERDICTS = 2**31 - 1
"""Where a row's keys for verdicts branch off from those for searches, which begin with 0."""


class Draws(enum.IntEnum):
    """A stochastic model's last verdict has draws that played no part in choosing the point."""

    DURING_SEARCH = 0
    FINAL = 1


class Judgement(NamedTuple):
    """The verdict on one point for each row. A stochastic model's is a mean over draws.

    Attributes:
        outputs: The model's outputs.
        accuracy: How often the model is right.
        failure: How often the goal is met. A stochastic model's draws are judged by `Rule.fails`.
        loss: The task's objective.
        fooled: Whether the goal is shown to be met on most draws, as `argmax` decides.
        clear: Whether it is met by more than the tie margin.
        tied: Whether it is met on an exact tie.
        valid: Whether the clean input and its labels are valid, and can be attacked.
        at_target: Whether they could be, but that the label is the target.
        feasible: Whether the point is within the threat.
        distance: Its distance from the clean input.
        passes: The forward and backward passes that this row is charged.
        harm: The goal's metric if it has one, signed so that higher is worse.
    """

    outputs: Float[Array, "rows *outputs"]
    accuracy: Float[Array, " rows"]
    failure: Float[Array, " rows"]
    loss: Float[Array, " rows"]
    fooled: Bool[Array, " rows"]
    clear: Bool[Array, " rows"]
    tied: Bool[Array, " rows"]
    valid: Bool[Array, " rows"]
    at_target: Bool[Array, " rows"]
    feasible: Bool[Array, " rows"]
    distance: Float[Array, " rows"]
    passes: Int[Array, "rows 2"]
    harm: Float[Array, " rows"] | None = None

    @property
    def correct(self) -> Bool[Array, " rows"]:
        """Whether the model is right, on most draws, on a row that can be attacked."""
        return self.valid & (self.accuracy > 0.5)

    @property
    def already_target(self) -> Bool[Array, " rows"]:
        """Whether it is right on a row whose label is its target."""
        return self.at_target & (self.accuracy > 0.5)

    @property
    def met(self) -> Bool[Array, " rows"]:
        """Whether the point is allowed, and fools the model."""
        return self.feasible & self.fooled


def judge(
    problem: Problem,
    points: Array,
    tie_margin: Any,
    rows: Any = None,
    draws: Draws = Draws.DURING_SEARCH,
    **changes: Any,
) -> Judgement:
    """Score a point for each of some rows, by default all. The others' verdicts are zeros.

    Args:
        problem: The problem.
        points: A point for each row.
        tie_margin: By how much a class must win for a success to be `clear`, for each row.
        rows: Flags for the rows to score.
        draws: Which draws judge a stochastic model.
        **changes: Fields of the task to replace, such as `threat`.
    """
    task = problem.task(search_model=None, **changes)
    count = problem.draws if task.model.stochastic else 1
    majority = convincing_counts(count, 0.5) if count > 1 else 1
    numbers = np.array([draws, count, majority], np.int32)
    chosen = problem.rows.real if rows is None else rows
    return problem.launch(_judge, task, numbers, rows=(points, tie_margin, chosen))


@rowwise(passes=lambda shared: shared[1][1])
def _judge(backend: Backend, shared: tuple[Task, Array], batch: Any) -> Judgement:
    (task, (stream, draws, majority)), (rows, points, tie_margin, chosen) = shared, batch
    goal, threat, model = task.goal, task.threat, task.model

    @jax.jit
    def score(tile: tuple[Rows, Array, Array], draw: Array) -> tuple[Any, ...]:
        rows, points, tie_margin = tile
        keys = row_keys(task.key, rows.ids, _VERDICTS, stream, draw) if model.stochastic else None
        predict = model.given(rows.context).predict_rows
        outputs = widen((plain_layout(predict) if backend.on_cpu else predict)(points, keys))
        goal.check_outputs(outputs)
        decision = goal.decide(outputs, rows.aim, tie_margin)
        fails = goal.fails(outputs, rows.aim) if model.stochastic else decision.met
        flags = goal.correct(outputs, rows.aim), fails, decision
        loss = row_losses(goal, task.loss, outputs, rows.aim)
        harm = goal.harm(outputs, rows.aim).astype(loss.dtype) if goal.has_metric else None
        return outputs, *jax.tree.map(jnp.float32, flags), loss, harm

    def sums(tile: tuple[Rows, Array, Array]) -> tuple[Any, ...]:
        if not model.stochastic:
            return score(tile, draws)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(score, tile, draws))
        return lax.fori_loop(
            0 * draws, draws, lambda n, total: jax.tree.map(jnp.add, total, score(tile, n)), zeros
        )

    totals, scored = map_rows(sums, (rows, points, tie_margin), chosen, backend.forward_tile)
    means = jax.tree.map(lambda total: total / draws.astype(total.dtype), totals)
    outputs, accuracy, failure, _, loss, harm = means
    decided = totals[3]
    origin, point = widen(rows.x), widen(points)
    valid = threat.map(is_valid_input, rows.limits, origin) & goal.valid(outputs, rows.aim)
    return Judgement(
        outputs=outputs,
        accuracy=accuracy,
        failure=failure,
        loss=loss,
        fooled=decided.met >= majority,
        clear=decided.clear >= majority,
        tied=decided.tied >= majority,
        valid=chosen & valid & ~rows.aim.at_target,
        at_target=chosen & valid & rows.aim.at_target,
        feasible=chosen & threat.map(type(threat).contains, rows.limits, point, origin),
        distance=threat.map(type(threat).norm, rows.limits, point - origin),
        passes=share_out(jnp.stack([scored * draws, 0]), chosen),
        harm=harm,
    )
