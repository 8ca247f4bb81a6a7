"""Choosing the points at which the gradient is checked."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrobust.arrays import per_row, take_rows, widen
from jaxrobust.checks.gradient.subject import Subject, replicated, whole
from jaxrobust.objectives.goals import Aim

_CANDIDATES = 32
_SATURATED = 1e-4  # The most that a saturated loss moves when the top logit rises by one.
_NEARBY = 0.02  # How far each feature is moved off its input, as a fraction of its scale.


class Inputs(NamedTuple):
    """The rows that were chosen, and how the model does on them."""

    rows: Int[Array, " inputs"]
    usable: Bool[Array, " inputs"]
    correct: Bool[Array, " inputs"]
    saturated: Bool[Array, " inputs"]


class Points(NamedTuple):
    """Two points near each input, which may itself sit on a tie or a bound and have no derivative.

    `batches` holds the inputs, these points, them again, and the first of them among other rows.
    All four batches have the same `context`.
    """

    inputs: Inputs
    batches: Float[Array, "4 points *features"]
    aims: Aim
    context: Any
    room: Float[Array, "points *features"]  # From each point to the nearer bound.
    scale: Float[Array, "..."]  # The unit of every step and slope.
    scored: Float[Array, "candidates ..."]


@eqx.filter_jit
def choose_points(
    subject: Subject,
    x: Array,
    aim: Aim,
    context: Any,
    bounds: Any,
    usable: Array | None,
    inputs: int,
) -> Points:
    """Score a sample of the rows, and take right and wrong ones whose loss has not saturated."""
    for_rows, for_offsets = jax.random.split(subject.key)
    usable = jnp.ones(len(x), bool) if usable is None else replicated(usable)
    batch, scale = 2 * inputs, _scale(x, usable)
    slots = jnp.arange(-(-min(len(x), _CANDIDATES) // batch) * batch)
    rows = jnp.argsort(jax.random.uniform(for_rows, (len(x),)) - usable)[slots % len(x)]
    x, aim, context = jax.tree.map(
        lambda leaf: leaf.at[rows].get(out_sharding=whole(leaf)), (x, aim, context)
    )
    batched = jax.tree.map(lambda leaf: leaf.reshape(-1, batch, *leaf.shape[1:]), (x, context))
    outputs = jnp.concatenate(jax.lax.map(lambda b: subject.given(b[1]).predict(b[0]), batched))

    losses = subject.losses(outputs, aim)
    valid = usable[rows] & (slots < len(usable)) & jnp.isfinite(losses)
    correct, saturated, compared = jnp.ones_like(valid), jnp.zeros_like(valid), aim
    if subject.goal.classifies:
        logits = subject.goal.logits(outputs)
        correct, top = logits.argmax(1) == aim.y, logits.max(1, keepdims=True)
        raised = outputs + (outputs == top) * jnp.maximum(1, 1e-3 * abs(top))
        saturated = abs(subject.losses(raised, aim) - losses) < _SATURATED
        if aim.target is None:  # Even a sound float32 softmax loses a saturated label's term.
            others = jnp.where(jnp.arange(logits.shape[1]) == aim.y[:, None], -jnp.inf, logits)
            compared = aim._replace(y=jnp.where(saturated, others.argmax(1), aim.y))

    picks = _pick(valid, correct, saturated, inputs)
    x, aim, compared, context = take_rows((x, aim, compared, context), jnp.tile(picks, 2))
    low, high = (jnp.asarray(bound, scale.dtype) for bound in bounds)
    inward = jnp.where((x < (x.min() + x.max()) / 2) | (x <= low), _NEARBY, -_NEARBY)
    offset = inward * scale * jax.random.uniform(for_offsets, x.shape, scale.dtype, 0.5, 1.5)
    near = jnp.clip(x + offset, low, high).astype(x.dtype)
    batches = jnp.stack([x, near, near, ((near[::-1] + near.min(0)) / 2).at[0].set(near[0])])
    aims = jax.tree.map(lambda own, other: jnp.stack([own, other, other, other]), aim, compared)
    room = jnp.maximum(jnp.minimum(near - low, high - near), 0)
    chosen = take_rows(Inputs(rows, valid, correct, saturated), picks)
    return Points(chosen, batches, aims, context, room, scale, outputs)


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
