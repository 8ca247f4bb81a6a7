"""Choosing the points at which the gradient is checked."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrobust.arrays import per_row, take_rows, widen
from jaxrobust.checks.gradient.sharding import gather_rows, replicated
from jaxrobust.objectives.goals import Aim, Rule, row_losses
from jaxrobust.objectives.losses import Loss

_CANDIDATES = 32
_SATURATED = 1e-4  # The most that a saturated loss moves when the top logit rises by one.
_NEARBY = 0.02  # How far each feature is moved off its input, as a fraction of its scale.


class Points(NamedTuple):
    """Some inputs, each twice over, and a point near each.

    Real inputs sit on ties and clipping bounds, where the loss has no derivative. Near them it has.
    """

    rows: Int[Array, " points"]
    usable: Bool[Array, " points"]
    correct: Bool[Array, " points"]
    saturated: Bool[Array, " points"]
    x: Float[Array, "points *features"]
    aim: Aim
    nearby: Float[Array, "points *features"]
    nearby_aim: Aim
    room: Float[Array, "points *features"]  # From `nearby` to the nearer bound.
    scale: Float[Array, "..."]  # The unit of every step and slope.
    outputs: Float[Array, "candidates ..."]


def choose_points(
    predict: Callable[[Array], Array],
    goal: Rule,
    loss: Loss,
    x: Array,
    aim: Aim,
    *,
    key: PRNGKeyArray,
    bounds: tuple[Any, Any],
    usable: Array | None = None,
    inputs: int,
) -> Points:
    """Score a sample of the rows, and take right and wrong ones whose loss has not saturated."""
    for_rows, for_offsets = jax.random.split(key)
    usable = jnp.ones(len(x), bool) if usable is None else replicated(jnp.asarray(usable))
    batch = 2 * inputs
    slots = jnp.arange(-(-min(len(x), _CANDIDATES) // batch) * batch)
    rows = jnp.argsort(jax.random.uniform(for_rows, (len(x),)) - usable)[slots % len(x)]
    sample, aim = gather_rows((x, aim), rows)
    outputs = jax.lax.map(predict, sample.reshape(-1, batch, *x.shape[1:]))
    outputs = widen(outputs.reshape(len(rows), *outputs.shape[2:]))
    goal.check_outputs(outputs)

    losses = row_losses(goal, loss, outputs, aim)
    valid = usable[rows] & (slots < len(x)) & jnp.isfinite(losses)
    correct, saturated, nearby_aim = jnp.ones_like(valid), jnp.zeros_like(valid), aim
    if goal.classifies:
        logits = goal.logits(outputs)
        correct = logits.argmax(1) == aim.y
        top = logits.max(1, keepdims=True)
        raised = outputs + (outputs == top) * jnp.maximum(1, 1e-3 * abs(top))
        saturated = abs(row_losses(goal, loss, raised, aim) - losses) < _SATURATED
        if aim.target is None:  # Even a sound float32 softmax loses a saturated label's term.
            others = jnp.where(jnp.arange(logits.shape[1]) == aim.y[:, None], -jnp.inf, logits)
            nearby_aim = aim._replace(y=jnp.where(saturated, others.argmax(1), aim.y))

    picks = jnp.tile(_pick(valid, correct, saturated, inputs), 2)
    low, high = (jnp.asarray(bound, widen(sample).dtype) for bound in bounds)
    chosen, scale = widen(sample[picks]), _scale(x, usable)
    inward = jnp.where((chosen < (chosen.min() + chosen.max()) / 2) | (chosen <= low), 1, -1)
    offset = _NEARBY * scale * jax.random.uniform(for_offsets, chosen.shape, scale.dtype, 0.5, 1.5)
    nearby = jnp.clip(chosen + inward * offset, low, high).astype(x.dtype)
    room = jnp.maximum(jnp.minimum(nearby - low, high - nearby), 0)
    picked = take_rows((rows, valid, correct, saturated, sample, aim), picks)
    return Points(*picked, nearby, take_rows(nearby_aim, picks), room, scale, outputs)


def _pick(valid: Array, correct: Array, saturated: Array, inputs: int) -> Array:
    """A right row, then up to half from the wrong ones, then right ones. Too few are repeated."""
    order = jnp.argsort(saturated)
    right, wrong = (valid & correct)[order], (valid & ~correct)[order]
    turns = [right & (right.cumsum() == 1), wrong & (wrong.cumsum() <= inputs // 2), right, wrong]
    ranked = order[jnp.argsort(jnp.select(turns, [0, 1, 2, 3], 4))]
    return ranked[jnp.arange(inputs) % jnp.maximum(valid.sum(), 1)]


def _scale(x: Array, usable: Array) -> Array:
    """Images and signals have one scale. The columns of a table each have their own."""
    axis, counted = 0 if x.ndim == 2 else None, per_row(usable, x) & jnp.isfinite(x)
    low = replicated(widen(jnp.where(counted, x, jnp.inf).min(axis)))
    high = replicated(widen(jnp.where(counted, x, -jnp.inf).max(axis)))
    scale = jnp.maximum(high - low, 0.1 * jnp.maximum(abs(low), abs(high)))
    return jnp.where(scale > 0, scale, jnp.where(scale.max() > 0, scale.max(), 1))
