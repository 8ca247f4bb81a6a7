"""The gradient check's comparison at one step, as a pure function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxrobust.arrays import as_key, count, widen
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.goals import Rule, read_goal, row_losses
from jaxrobust.objectives.losses import Loss, cross_entropy, read_loss
from jaxrobust.threats.inputs import read_inputs
from jaxrobust.transforms.differences import central_differences


class GradientErrors(NamedTuple):
    """The gradient and its estimate from the predictions, at sampled flat coordinates."""

    coordinates: Int[Array, "rows probes"]
    claimed: Float[Array, "rows probes"]
    measured: Float[Array, "rows probes"]
    relative_error: Float[Array, "rows probes"]


def relative_error(claimed: Any, measured: Any, typical: Any, xp: Any = jnp) -> Any:
    """The difference, over the larger of the two and of a typical entry of the gradient."""
    size = xp.maximum(xp.maximum(abs(claimed), abs(measured)), typical)
    return abs(claimed - measured) / xp.where(size > 0, size, 1)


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

    Args:
        model: The model. A stochastic one has the same draws on both sides.
        x: The points to compare at.
        y: Their labels.
        key: Chooses the coordinates.
        loss_gradient: A traceable `loss_gradient(x, y)` to test, in place of the model's own.
        loss: A per-example loss, by default cross-entropy.
        goal: As in `run`.
        coordinates: How many to sample on each row.
        step: By default the cube root of the dtype's precision, times the largest input.
    """
    model, rule, x = require_model(model), read_goal(goal), jnp.asarray(read_inputs(x))
    aim, chosen = rule.aim(y, len(x)), rule.choose_loss(read_loss(loss), cross_entropy)
    sampling, noise = jax.random.split(as_key(key))
    keys = jax.random.split(noise, len(x))

    def losses(points: Array) -> Array:
        outputs = model.predict_rows(points, keys)
        rule.check_outputs(outputs)
        return row_losses(rule, chosen, outputs, aim)

    with jax.default_matmul_precision("highest"):
        if loss_gradient is None:
            gradient = jax.grad(lambda points: jnp.sum(losses(points)))(x)
        else:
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
    measured = central_differences(losses, x, sampled, step)
    typical = jnp.sqrt(jnp.mean(flat**2, axis=1, keepdims=True))
    return GradientErrors(sampled, claimed, measured, relative_error(claimed, measured, typical))
