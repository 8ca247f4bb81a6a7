"""The gradient check's measurement, as a pure function."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrobust.arrays import take_rows, widen
from jaxrobust.checks.gradient.differences import STEPS, Slopes, measure_slopes
from jaxrobust.checks.gradient.points import Points, choose_points
from jaxrobust.checks.gradient.sharding import replicated
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import Aim, Rule, row_losses
from jaxrobust.objectives.losses import Loss, loss_name
from jaxrobust.program.compat import explained_differentiation
from jaxrobust.transforms.bpda import through_surrogates
from jaxrobust.transforms.precision import in_float32, uses_half_precision
from jaxrobust.transforms.survey import survey


class GradientEvidence(eqx.Module):
    """What `measure_gradient` saw. `gradient_verdict` reads it."""

    rows: Int[Array, " inputs"]
    usable: Bool[Array, " inputs"]
    correct: Bool[Array, " inputs"]
    saturated: Bool[Array, " inputs"]
    size: Float[Array, " inputs"]  # The gradient's mean magnitude, at the inputs themselves.
    non_finite: Int[Array, ""]
    change_with_batch: Float[Array, ""]  # In one row's gradient, relative to its size.
    change_on_repeat: Float[Array, ""]
    slopes: Slopes
    gradient: Float[Array, "inputs *features"]  # At each input's first nearby point.
    scale: Float[Array, "..."]
    forwards: Int[Array, ""]
    backwards: Int[Array, ""]
    loss: str = eqx.field(static=True)
    classes: int = eqx.field(static=True)
    bpda_stages: int = eqx.field(static=True)
    widened: bool = eqx.field(static=True)


def measure_gradient(
    model: Model,
    goal: Rule,
    loss: Loss,
    x: Array,
    aim: Aim,
    *,
    key: PRNGKeyArray,
    bounds: tuple[Any, Any],
    usable: Bool[Array, " rows"] | None = None,
    inputs: int = 4,
    coordinates: int = 12,
    widen_half: bool = False,
) -> GradientEvidence:
    """Compare a model's gradient with differences of its predictions, under any transformation.

    By default it costs at most 384 forward and 32 backward passes, in batches of `2 * inputs`.

    Args:
        model: The model. A stochastic one has the same draws in every call.
        goal: The goal, without its per-row arrays.
        loss: The per-example loss whose gradient is checked.
        x: A batch to choose inputs from.
        aim: Its labels.
        key: Chooses inputs and coordinates, and fixes a stochastic model's draws.
        bounds: `(lower, upper)`, which no point will leave. They may be infinite.
        usable: The rows that it may choose. By default, all.
        inputs: How many inputs to test.
        coordinates: How many coordinates to test on each.
        widen_half: Whether to measure a float32 copy of a program that has half-precision values.
    """
    example = jnp.zeros((2 * inputs, *x.shape[1:]), x.dtype)
    widened = widen_half and not model.on_host and uses_half_precision(model, example, key)
    if widened:
        model, x = in_float32(model, x.dtype), widen(x)
    stages = survey(model, x).bpda_stages
    predict = predictor(model, key)
    smooth = through_surrogates(predict) if stages else predict
    points = choose_points(
        predict, goal, loss, x, aim, key=key, bounds=bounds, usable=usable, inputs=inputs
    )

    batches = gradient_batches(points)
    gradients, outputs = jax.lax.map(lambda b: own_gradient(smooth, goal, loss, *b), batches)
    if stages:  # Whether it vanishes at the inputs is asked of the gradient that an attack gets.
        gradients = gradients.at[0].set(own_gradient(predict, goal, loss, points.x, points.aim)[0])
    slopes = measure_slopes(
        smooth, goal, loss, points, outputs[1], gradients[1], key=key, coordinates=coordinates
    )
    return summarise(goal, loss, points, gradients, slopes, stages=stages, widened=widened)


def predictor(model: Model, key: PRNGKeyArray) -> Callable[[Array], Array]:
    """The model with its draws fixed. It is traced once, however often it is called."""

    @jax.jit
    def predict(x: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return replicated(model.predict_rows(x, jnp.broadcast_to(key, len(x))))

    return predict


def own_gradient(
    predict: Callable[[Array], Array], goal: Rule, loss: Loss, x: Array, aim: Aim
) -> tuple[Array, Array]:
    """The gradient of each row's loss, and the outputs."""

    def total(x: Array) -> tuple[Array, Array]:
        outputs = predict(x)
        return row_losses(goal, loss, outputs, aim).sum(), outputs

    with explained_differentiation():
        gradient, outputs = jax.grad(total, has_aux=True)(x)
    return widen(gradient), outputs


def gradient_batches(points: Points) -> tuple[Array, Aim]:
    """Four batches: the inputs, the nearby points twice, and the first of those among others."""
    x, nearby = points.x, points.nearby
    others = ((nearby[::-1] + nearby.min(0)) / 2).at[0].set(nearby[0])
    aims = points.aim, *[points.nearby_aim] * 3
    return jnp.stack([x, nearby, nearby, others]), jax.tree.map(lambda *a: jnp.stack(a), *aims)


def summarise(
    goal: Rule,
    loss: Loss,
    points: Points,
    gradients: Float[Array, "4 points *features"],
    slopes: Slopes,
    *,
    stages: int = 0,
    widened: bool = False,
) -> GradientEvidence:
    """Reduce the gradients of `gradient_batches` to evidence, and count the passes."""
    n = len(points.x)
    at_inputs, nearby, repeated, among_others = gradients.reshape(4, n, -1)
    backwards = n * (len(gradients) + bool(stages))
    differences = 2 * n * (len(STEPS) + slopes.coordinates.shape[1])

    def change(after: Array) -> Array:
        return abs(after[0] - nearby[0]).sum() / abs(nearby[0]).sum()

    each = points.rows, points.usable, points.correct, points.saturated, abs(at_inputs).mean(1)
    return GradientEvidence(
        *take_rows(each, slice(n // 2)),
        non_finite=jnp.max(jnp.sum(~jnp.isfinite(gradients[:2, : n // 2]).reshape(2, -1), 1)),
        change_with_batch=change(among_others),
        change_on_repeat=change(repeated),
        slopes=slopes,
        gradient=gradients[1, : n // 2],
        scale=points.scale,
        forwards=jnp.int32(len(points.outputs) + backwards + differences),
        backwards=jnp.int32(backwards),
        loss=loss_name(loss),
        classes=goal.logits(points.outputs).shape[-1],
        bpda_stages=stages,
        widened=widened,
    )
