"""The gradient check's measurement: pure, and made of short calls of the kernels."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrobust.arrays import AnyArray, take_rows, widen
from jaxrobust.checks.gradient.differences import Slopes, measure_slopes
from jaxrobust.checks.gradient.points import Inputs, Points
from jaxrobust.checks.gradient.subject import Subject
from jaxrobust.core.kernel import Answer, Kernel
from jaxrobust.objectives.losses import BUILT_IN, loss_name
from jaxrobust.objectives.objective import Objective
from jaxrobust.runtime.loops import map_each
from jaxrobust.runtime.placement import Placement
from jaxrobust.runtime.rows import Passes


class GradientEvidence(eqx.Module):
    """What `measure_gradient` saw, for `gradient_verdict` to read.

    Attributes:
        inputs: The rows that were chosen.
        size: The gradient's mean magnitude, at the inputs or just beside.
        non_finite: How many of its entries are NaN or infinite.
        change: In a row's gradient: on a repeat, and among other rows.
        slopes: What the differences gave.
        gradient: At each input's first point, in units of scale.
        passes: The forward and the backward passes that all this took.
        loss: The name of the loss.
        bpda_stages: How many stages have a surrogate.
        widened: Whether the model was a float32 copy of the user's.
    """

    inputs: Inputs
    size: Float[Array, " inputs"]
    non_finite: Int[Array, ""]
    change: Float[Array, "2"]
    slopes: Slopes
    gradient: Float[Array, "inputs *features"]
    passes: Passes
    loss: str = eqx.field(static=True)
    bpda_stages: int = eqx.field(static=True)
    widened: bool = eqx.field(static=True, default=False)


def measure_gradient(
    placement: Placement,
    subject: Subject,
    points: Points,
    coordinates: int,
    given: list[AnyArray] | None = None,
) -> GradientEvidence:
    """Compare a gradient with differences of the model's predictions.

    Args:
        placement: Where the kernels run.
        subject: The model and the loss.
        points: Where to compare them.
        coordinates: How many coordinates to test on each input.
        given: A gradient for each of `points.batches`, to test in place of the model's own.
    """

    def ask(kernel: Kernel, numbers: list[int]) -> list[tuple[Answer, Passes]]:
        queries = [
            subject.query(points.batches[n], points.context, points.aims[n]) for n in numbers
        ]
        return map_each(lambda query: kernel.on_few(placement, query), queries)

    if given is not None:
        told = ask(subject.forward, [1])
        outputs = told[0][0].outputs
        gradients = [widen(gradient) for gradient in given]
        clean = None
    else:
        if subject.bpda_stages:  # At the inputs, what must not vanish is what attacks get.
            told = ask(subject.gradient, [0]) + ask(subject.smooth_gradient, [1, 2, 3])
        else:
            told = ask(subject.gradient, [0, 1, 2, 3])
        outputs = told[1][0].outputs
        gradients = [jnp.asarray(answer.gradient) for answer, _ in told]
        clean = told[0][0].outputs
    slopes, probed = measure_slopes(placement, subject, points, gradients[1], outputs, coordinates)
    size, non_finite, change, gradient = placement.compute_whole(
        _summary, subject.objective, points, gradients, clean
    )
    return GradientEvidence(
        inputs=points.inputs,
        size=size,
        non_finite=non_finite,
        change=change,
        slopes=slopes,
        gradient=gradient,
        passes=points.passes + probed + sum(passes for _, passes in told),
        loss=loss_name(subject.objective.loss),
        bpda_stages=subject.bpda_stages,
    )


def _summary(
    objective: Objective, points: Points, gradients: list[Array], clean: Array | None
) -> tuple[Array, Array, Array, Array]:
    """The evidence's `size`, `non_finite`, `change` and `gradient`."""
    inputs = len(points.inputs.rows)
    at_inputs, near, repeated, among_others = (g.reshape(2 * inputs, -1) for g in gradients)
    size = abs(at_inputs).mean(1)
    # A goal's own loss may have its minimum at the input, as a distance from its outputs has.
    if objective.loss not in BUILT_IN.values():
        pull = at_inputs if clean is None else objective.cotangent(clean, points.aims[0])
        stationary = (pull == 0).reshape(len(pull), -1).all(1)
        size = jnp.where(stationary, abs(near).mean(1), size)
    non_finite = jnp.maximum(jnp.sum(~jnp.isfinite(at_inputs)), jnp.sum(~jnp.isfinite(near)))
    change = abs(jnp.stack([repeated[0], among_others[0]]) - near[0]).sum(1) / abs(near[0]).sum()
    return size[:inputs], non_finite, change, take_rows(gradients[1], slice(inputs)) * points.scale
