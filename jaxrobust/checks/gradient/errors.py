"""`gradient_errors`: a gradient beside its central differences, as a pure function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxrobust.arrays import as_key, count, widen
from jaxrobust.errors import InputError
from jaxrobust.models.context import first_row, read_context
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.goals import read_goal
from jaxrobust.objectives.losses import Loss, cross_entropy, read_loss
from jaxrobust.objectives.rule import Rule, row_losses
from jaxrobust.program.compat import explained_differentiation
from jaxrobust.threats.inputs import read_inputs
from jaxrobust.transforms.checkpointing import checkpointed
from jaxrobust.transforms.differences import central_differences


class GradientErrors(NamedTuple):
    """The gradient and its estimate from the predictions, at flat coordinates."""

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
    loss_gradient: Callable[..., Array] | None = None,
    loss: Loss | str | None = None,
    goal: Rule | None = None,
    coordinates: int = 12,
    step: ArrayLike | None = None,
    context: Any = None,
) -> GradientErrors:
    """Compare the gradient with central differences on every row, under `jit` if you like.

    It tries one step and retests nothing, so kinks and rounding show as errors. `check_gradient`
    tells those from faults. It costs `2 * coordinates` forward passes and one gradient a row.

    The arguments are `check_gradient`'s, but `loss_gradient(x, y)` must be traceable. `step` is by
    default the cube root of the dtype's precision, times the largest input.
    """
    rule = read_goal(goal)
    x = _replicated(jnp.asarray(read_inputs(x)))
    aim, context = jax.tree.map(_replicated, (rule.aim(y, len(x)), read_context(context, len(x))))
    model = require_model(model, "model", x, first_row(context)).given(context)
    sampling, draw = jax.random.split(as_key(key))
    chosen = rule.choose_loss(read_loss(loss), cross_entropy)

    @jax.jit
    def losses(x: Array) -> Array:
        outputs = model.predict_rows(x, jnp.broadcast_to(draw, len(x)))
        rule.check_outputs(outputs)
        return row_losses(rule, chosen, _replicated(outputs), aim)

    with jax.default_matmul_precision("highest"), explained_differentiation():
        if loss_gradient is None:
            lean = losses if model.on_host else checkpointed(losses)
            gradient = jax.grad(lambda x: lean(x).sum())(x)
        else:
            gradient = loss_gradient(x, aim.y, *([] if context is None else [context]))
    if gradient.shape != x.shape:
        raise InputError(f"The gradient has shape {gradient.shape}, but x has {x.shape}.")
    if step is None:
        largest = jnp.max(jnp.abs(x))
        step = float(jnp.finfo(x.dtype).eps) ** (1 / 3) * jnp.where(largest > 0, largest, 1)
    flat = widen(gradient).reshape(len(x), -1)
    shape = len(x), int(count(coordinates, "coordinates"))
    at = jax.random.randint(sampling, shape, 0, flat.shape[1])
    claimed = jnp.take_along_axis(flat, at, axis=1)
    measured = central_differences(losses, x, at, step)
    typical = jnp.sqrt(jnp.mean(flat**2, axis=1, keepdims=True))
    size = jnp.maximum(jnp.maximum(abs(claimed), abs(measured)), typical)
    error = abs(claimed - measured) / jnp.where(size > 0, size, 1)
    return GradientErrors(at, claimed, measured, error)


def _replicated(array: Array) -> Array:
    """The array, whole on every device, even if an Explicit mesh splits it."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.reshard(array, NamedSharding(sharding.mesh, PartitionSpec()))
