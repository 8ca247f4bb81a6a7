"""The gradient check's measurement, as a pure function."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrobust.arrays import take_rows, widen
from jaxrobust.checks.gradient.differences import STEPS, Slopes, measure_slopes
from jaxrobust.checks.gradient.points import Inputs, Points, choose_points
from jaxrobust.checks.gradient.subject import Subject
from jaxrobust.models.context import first_row
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import Aim, Rule
from jaxrobust.objectives.losses import BUILT_IN, Loss, loss_name
from jaxrobust.transforms.precision import in_float32, uses_half_precision

MOST_PASSES = 416
"""What a measurement costs by default."""


class GradientEvidence(eqx.Module):
    """What `measure_gradient` saw, for `gradient_verdict` to read."""

    inputs: Inputs
    size: Float[Array, " inputs"]  # The gradient's mean magnitude, at the inputs or just beside.
    non_finite: Int[Array, ""]
    change: Float[Array, "2"]  # In a row's gradient: on a repeat, and among other rows.
    slopes: Slopes
    gradient: Float[Array, "inputs *features"]  # At each input's first point, in units of scale.
    forwards: Int[Array, ""]
    backwards: Int[Array, ""]
    loss: str = eqx.field(static=True)
    bpda_stages: int = eqx.field(static=True)
    widened: bool = eqx.field(static=True, default=False)


def measure_gradient(
    model: Model,
    goal: Rule,
    loss: Loss,
    x: Array,
    aim: Aim,
    *,
    key: PRNGKeyArray,
    bounds: tuple[Any, Any],
    context: Any = None,
    usable: Bool[Array, " rows"] | None = None,
    inputs: int = 4,
    coordinates: int = 12,
    widen_half: bool = False,
) -> GradientEvidence:
    """Compare a model's gradient with differences of its predictions, under any transformation.

    By default it costs at most 384 forward and 32 backward passes, and 8 more of each with BPDA.
    It chooses among the `usable` rows. With `widen_half`, it measures a float32 copy of a program
    that holds half-precision values. The rest is as in `check_gradient`, but is not validated.
    """
    example = jnp.zeros((2 * inputs, *x.shape[1:]), x.dtype)
    traced = model.given(first_row(context))
    widened = widen_half and not model.on_host and uses_half_precision(traced, example, key)
    if widened:
        model, x = in_float32(model, x.dtype), widen(x)
    subject = Subject.of(model, goal, loss, key, x, aim, context)
    points = choose_points(subject, x, aim, context, bounds, usable, inputs)
    return replace(compare(subject, points, coordinates), widened=widened)


@eqx.filter_jit
def compare(
    subject: Subject, points: Points, coordinates: int, given: Any = None
) -> GradientEvidence:
    """The evidence on the subject's own gradient, or on one `given` for `points.batches`."""
    subject = subject.given(points.context)
    if given is None:
        stack = points.batches, points.aims
        gradients, (clean, outputs, _, _) = jax.lax.map(lambda b: subject.gradient(*b), stack)
        pull = jax.grad(lambda z: subject.losses(z, take_rows(points.aims, 0)).sum())(clean)
        stationary = (pull == 0).reshape(len(pull), -1).all(1)
        if subject.bpda_stages:  # At the inputs, what must not vanish is what attacks get.
            gradients = gradients.at[0].set(subject.gradient(*take_rows(stack, 0), smooth=False)[0])
    else:
        gradients, outputs = given, subject.predict(points.batches[1])
        stationary = jnp.all(gradients[0] == 0, tuple(range(1, gradients.ndim - 1)))
    gradients, inputs = widen(gradients), len(points.inputs.rows)
    flat = gradients.reshape(4, 2 * inputs, -1)
    # A goal's own loss may have its minimum at the input, as a distance from its outputs has.
    beside = stationary & (subject.loss not in BUILT_IN.values())
    size = jnp.where(beside, abs(flat[1]).mean(1), abs(flat[0]).mean(1))
    backwards = 2 * inputs * (4 + bool(subject.bpda_stages))
    forwards = backwards + 2 * inputs * (2 * (len(STEPS) + coordinates + 1) + (given is not None))
    return GradientEvidence(
        inputs=points.inputs,
        size=size[:inputs],
        non_finite=jnp.sum(~jnp.isfinite(flat[:2]), (1, 2)).max(),
        change=abs(flat[2:, 0] - flat[1, 0]).sum(1) / abs(flat[1, 0]).sum(),
        slopes=measure_slopes(subject, points, gradients[1], outputs, coordinates),
        gradient=gradients[1, :inputs] * points.scale,
        forwards=jnp.int32(len(points.scored) + forwards),
        backwards=jnp.int32(backwards),
        loss=loss_name(subject.loss),
        bpda_stages=subject.bpda_stages,
    )
