"""The gradient check's comparison at one step, as a pure function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxrobust.arrays import as_key, count, take_rows, widen
from jaxrobust.checks.gradient.sharding import replicated
from jaxrobust.checks.gradient.subject import Subject
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.goals import Rule, read_goal
from jaxrobust.objectives.losses import Loss, cross_entropy, read_loss
from jaxrobust.threats.inputs import read_inputs
from jaxrobust.transforms.differences import central_differences


class GradientErrors(NamedTuple):
    """The gradient and its estimate from the predictions, at sampled flat coordinates."""

    coordinates: Int[Array, "rows probes"]
    claimed: Float[Array, "rows probes"]
    measured: Float[Array, "rows probes"]
    relative_error: Float[Array, "rows probes"]


def gradient_errors(
    model: Model,
    x: ArrayLike,
    y: Any,
    *,
    key: PRNGKeyArray,
    loss_gradient: Callable[[Array, Any], Array] | None = None,
    loss: Loss | str | None = None,
    goal: Rule | None = None,
    coordinates: int = 12,
    step: ArrayLike | None = None,
) -> GradientErrors:
    """Compare the gradient with central differences on every row, under `jit` if you like.

    It tries one step and retests nothing, so kinks and rounding show as errors. `check_gradient`
    tells those from faults. It costs `2 * coordinates` forward passes and one gradient a row.

    The arguments are `check_gradient`'s, but `loss_gradient(x, y)` must be traceable. `step` is by
    default the cube root of the dtype's precision, times the largest input.
    """
    model, rule, x = require_model(model), read_goal(goal), replicated(jnp.asarray(read_inputs(x)))
    aim = jax.tree.map(replicated, rule.aim(y, len(x)))
    sampling, draws = jax.random.split(as_key(key))
    subject = Subject.of(model, rule, rule.choose_loss(read_loss(loss), cross_entropy), draws, x)
    if loss_gradient is None:
        gradient = subject.gradients(*take_rows((x, aim), None))[0][0]
    else:
        with jax.default_matmul_precision("highest"):
            gradient = loss_gradient(x, aim.y)
    if gradient.shape != x.shape:
        raise InputError(f"The gradient has shape {gradient.shape}, but x has {x.shape}.")
    if step is None:
        largest = jnp.max(jnp.abs(x))
        step = float(jnp.finfo(x.dtype).eps) ** (1 / 3) * jnp.where(largest > 0, largest, 1)
    flat = widen(gradient).reshape(len(x), -1)
    shape = len(x), int(count(coordinates, "coordinates"))
    sampled = jax.random.randint(sampling, shape, 0, flat.shape[1])
    claimed = jnp.take_along_axis(flat, sampled, axis=1)

    def losses(points: Array) -> Array:
        return subject.losses(subject.predict(points), aim)

    measured = central_differences(losses, x, sampled, step)
    typical = jnp.sqrt(jnp.mean(flat**2, axis=1, keepdims=True))
    size = jnp.maximum(jnp.maximum(abs(claimed), abs(measured)), typical)
    error = abs(claimed - measured) / jnp.where(size > 0, size, 1)
    return GradientErrors(sampled, claimed, measured, error)
