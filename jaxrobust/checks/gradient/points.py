"""Choosing the points at which the gradient is checked."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxrobust.arrays import AnyArray, per_row, take_rows, widen
from jaxrobust.checks.gradient.subject import Subject, losses
from jaxrobust.core.rows import Rows
from jaxrobust.objectives.objective import Objective
from jaxrobust.objectives.rule import Aim
from jaxrobust.runtime.placement import Placement
from jaxrobust.runtime.rows import Passes

_CANDIDATES = 32
_SATURATED = 1e-4  # The most that a saturated loss moves when the top logit rises by one.
_NEARBY = 0.02  # How far each feature is moved off its input, as a fraction of its scale.


class Inputs(NamedTuple):
    """The ids of the rows that were chosen, and how the model does on them."""

    rows: Int[Array, " inputs"]
    usable: Bool[Array, " inputs"]
    correct: Bool[Array, " inputs"]
    saturated: Bool[Array, " inputs"]


class Points(NamedTuple):
    """Two points near each input, which may itself sit on a tie or a bound and have no derivative.

    Attributes:
        inputs: The rows that they are near.
        batches: The inputs, these points, them again, and the first of them among other rows.
        aims: The labels of each batch.
        context: That of all four.
        room: From each point to the nearer bound.
        scale: The unit of every step and slope.
        passes: Those that the choice took.
    """

    inputs: Inputs
    batches: list[Float[Array, "points *features"]]
    aims: list[Aim]
    context: PyTree
    room: Float[Array, "points *features"]
    scale: Float[Array, "..."]
    passes: Passes


def choose_points(
    placement: Placement,
    subject: Subject,
    rows: Rows,
    usable: Bool[AnyArray, " rows"],
    bounds: tuple[ArrayLike, ArrayLike],
    inputs: int,
) -> Points:
    """Score a sample of the rows, and take right and wrong ones whose loss has not saturated."""
    sample, scale = placement.compute_whole(_Sample(2 * inputs), subject.key, rows, usable)
    answer, passes = subject.forward.on_few(placement, subject.query(sample.x, sample.context))
    told = subject.objective, subject.key, sample, answer.outputs, scale, bounds, passes
    return placement.compute_whole(_Choice(inputs), *told)


@dataclass(frozen=True)
class _Sample:
    """Takes whole batches of rows at random, with `real` set for the usable, and the scale."""

    batch: int

    def __call__(self, key: PRNGKeyArray, rows: Rows, usable: Array) -> tuple[Rows, Array]:
        count = len(rows.x)
        slots = jnp.arange(-(-min(count, _CANDIDATES) // self.batch) * self.batch)
        order = jnp.argsort(jax.random.uniform(jax.random.split(key)[0], (count,)) - usable)
        sample = take_rows(rows._replace(real=usable), order[slots % count])
        return sample._replace(real=sample.real & (slots < count)), _scale(rows.x, usable)


@dataclass(frozen=True)
class _Choice:
    """Chooses so many inputs from a sample that has been scored."""

    inputs: int

    def __call__(
        self,
        objective: Objective,
        key: PRNGKeyArray,
        sample: Rows,
        outputs: Array,
        scale: Array,
        bounds: tuple[Array, Array],
        passes: Array,
    ) -> Points:
        seen, compared = _assess(objective, sample, outputs)
        picks = _pick(seen.usable, seen.correct, seen.saturated, self.inputs)
        chosen, compared = take_rows((sample, compared), jnp.tile(picks, 2))
        x = chosen.x
        low, high = (jnp.asarray(bound, scale.dtype) for bound in bounds)
        inward = jnp.where((x < (x.min() + x.max()) / 2) | (x <= low), _NEARBY, -_NEARBY)
        lengths = jax.random.uniform(jax.random.split(key)[1], x.shape, scale.dtype, 0.5, 1.5)
        near = jnp.clip(x + inward * scale * lengths, low, high).astype(x.dtype)
        among_others = ((near[::-1] + near.min(0)) / 2).at[0].set(near[0])
        return Points(
            inputs=take_rows(seen, picks),
            batches=[x, near, near, among_others],
            aims=[chosen.aim, compared, compared, compared],
            context=chosen.context,
            room=jnp.maximum(jnp.minimum(near - low, high - near), 0),
            scale=scale,
            passes=passes,
        )


def _assess(objective: Objective, sample: Rows, outputs: Array) -> tuple[Inputs, Aim]:
    """How the model does on each row, and the labels to compare its gradient under."""
    goal = objective.goal
    aim = sample.aim
    goal.check_outputs(outputs)
    loss = losses(objective, outputs, aim)
    usable = sample.real & jnp.isfinite(loss)
    if not goal.classifies:
        return Inputs(sample.ids, usable, jnp.ones_like(usable), jnp.zeros_like(usable)), aim
    logits = goal.logits(outputs)
    top = logits.max(1, keepdims=True)
    raised = outputs + (outputs == top) * jnp.maximum(1, 1e-3 * abs(top))
    saturated = abs(losses(objective, raised, aim) - loss) < _SATURATED
    seen = Inputs(sample.ids, usable, logits.argmax(1) == aim.y, saturated)
    if aim.target is not None:
        return seen, aim
    # Even a sound float32 softmax loses a saturated label's term.
    others = jnp.where(jnp.arange(logits.shape[1]) == aim.y[:, None], -jnp.inf, logits)
    return seen, aim._replace(y=jnp.where(saturated, others.argmax(1), aim.y))


def _pick(valid: Array, correct: Array, saturated: Array, inputs: int) -> Array:
    """A right row, then up to half from the wrong ones, then right ones. Too few are repeated."""
    order = jnp.argsort(saturated)
    right, wrong = (valid & correct)[order], (valid & ~correct)[order]
    turns = [right & (right.cumsum() == 1), wrong & (wrong.cumsum() <= inputs // 2), right, wrong]
    ranked = order[jnp.argsort(jnp.select(turns, [0, 1, 2, 3], 4))]
    return ranked[jnp.arange(inputs) % jnp.maximum(valid.sum(), 1)]


def _scale(x: Array, usable: Array) -> Array:
    """Images and signals have one scale. The columns of a table each have their own."""
    axis = 0 if x.ndim == 2 else None
    counted = per_row(usable, x) & jnp.isfinite(x)
    low = widen(jnp.where(counted, x, jnp.inf).min(axis))
    high = widen(jnp.where(counted, x, -jnp.inf).max(axis))
    scale = jnp.maximum(high - low, 0.1 * jnp.maximum(abs(low), abs(high)))
    return jnp.where(scale > 0, scale, jnp.where(scale.max() > 0, scale.max(), 1))
