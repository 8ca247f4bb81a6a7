"""The entry points for users, whose gradient may come from outside JAX."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxrobust.arrays import as_array, as_key, count, is_traced, take_rows, widen
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.gradient.causes import misshapen, or_batch_mean
from jaxrobust.checks.gradient.measurement import compare
from jaxrobust.checks.gradient.points import choose_points
from jaxrobust.checks.gradient.subject import Subject, replicated
from jaxrobust.checks.gradient.verdict import by_design, gradient_verdict
from jaxrobust.errors import InputError
from jaxrobust.models.context import first_row, read_context
from jaxrobust.models.host import HostFunction, own_loss_gradient
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.goals import Rule, read_goal
from jaxrobust.objectives.losses import Loss, cross_entropy, loss_name, read_loss
from jaxrobust.runtime.meshes import on_auto_axes
from jaxrobust.threats.inputs import read_inputs
from jaxrobust.threats.linf import Linf
from jaxrobust.transforms.differences import central_differences
from jaxrobust.transforms.fast import plain_layout

T = TypeVar("T")

_MOST_BYTES = 1 << 26  # Of a larger batch on the host, only every so many rows go to the device.


@on_auto_axes
def check_gradient(
    model: Model,
    x: ArrayLike,
    y: Any,
    *,
    key: PRNGKeyArray,
    loss_gradient: Callable[..., Any] | None = None,
    loss: Loss | str | None = None,
    goal: Rule | None = None,
    bounds: tuple[Any, Any] | None = None,
    inputs: int = 4,
    coordinates: int = 12,
    context: Any = None,
) -> Check:
    """Test a gradient against central differences of the model's predictions, and name any fault.

    By default it costs at most 400 forward passes.

    Args:
        model: Gives the predictions.
        x: A batch to choose inputs from, right and wrong ones if there are both.
        y: Its labels.
        key: Chooses inputs and coordinates, and fixes a stochastic model's draws.
        loss_gradient: The gradient to test, as `loss_gradient(x, y)` on NumPy arrays, then the
            context if there is one, and a key last if the model is stochastic. The default is the
            model's own.
        loss: The per-example loss that it should be the gradient of, by default cross-entropy.
        goal: As in `run`.
        bounds: `(lower, upper)`, which no point sent to the model will leave.
        inputs: How many inputs to test, at least 2. A smaller batch is repeated.
        coordinates: How many coordinates to test on each.
        context: As in `run`.

    Returns:
        A check whose `cause`, on a failure, is `"zero"`, `"non_finite"`, `"shape"`, `"layout"`,
        `"sign"`, `"batch_mean"`, `"scale"`, `"row_coupling"` or `"mismatch"`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxrobust as jrb
        >>> w = jax.random.normal(jax.random.key(0), (5, 3))
        >>> model = jrb.from_function(lambda w, x: x @ w, w)
        >>> x, y = jax.random.uniform(jax.random.key(1), (8, 5)), jnp.zeros(8, int)
        >>> mean = jax.grad(lambda x, y: jrb.cross_entropy(model(x), y).mean())
        >>> jrb.check_gradient(model, x, y, key=jax.random.key(2), loss_gradient=mean).cause
        'batch_mean'
    """
    rule, key, box = read_goal(goal), as_key(key), Linf(0.0, bounds)
    batch = read_inputs(x, box)
    aim, context = rule.aim(y, len(batch)), read_context(context, len(batch))
    model = require_model(model, "model", batch, first_row(context))
    if is_traced((model, batch, aim, context, key)):
        raise InputError("check_gradient runs on the host. Under jit, use jrb.gradient_errors.")
    inputs, coordinates = int(count(inputs, "inputs", 2)), int(count(coordinates, "coordinates"))
    chosen, given = rule.choose_loss(read_loss(loss), cross_entropy), loss_gradient
    if given is None and goal is None and chosen is cross_entropy:
        given = own_loss_gradient(model)
    subject = Subject.of(model, rule.shared(), chosen, key, batch, aim, context)
    stride = 1 + batch.nbytes // _MOST_BYTES if isinstance(batch, np.ndarray) else 1
    sample: Any = batch, aim, context
    sample = take_rows(sample, np.s_[::stride]) if stride > 1 else sample
    points = _laid_out(choose_points, subject, *sample, (box.lower, box.upper), None, inputs)
    rule.check_labels(aim, rule.logits(points.scored).shape[-1])
    if not points.inputs.usable.any():
        raise InputError("No row tried has a finite loss. Check the weights and the scale of x.")
    if given and (stages := subject.bpda_stages):
        todo = "Leave out loss_gradient, to check the model's own gradient around those steps."
        return Check("gradient", Verdict.SKIPPED, by_design(stages), todo, {"bpda_stages": stages})

    batches, aims, context = jax.device_get((points.batches, points.aims, points.context))
    host, found = model.function.value, []
    if given:
        found = [_call(given, subject, *take_rows((batches, aims.y), i), context) for i in range(4)]
    elif isinstance(host, HostFunction) and host.vjp:  # In a callback, a wrong shape only raises.
        found = [host.sample_gradient(batches[0], context)]
    if found and found[0].shape != batches[0].shape:
        spent = {"forwards": len(points.scored), "backwards": 2 * inputs * len(found)}
        return misshapen(found[0].shape, batches[0].shape, loss=loss_name(chosen), **spent)
    evidence = _laid_out(compare, subject, points, coordinates, np.stack(found) if given else None)
    check = gradient_verdict(evidence)
    check.evidence["rows"] = [stride * row for row in check.evidence["rows"]]
    if check.cause != "scale" or "factor" not in check.evidence:
        return check
    few, aim = take_rows((batches, aims), np.s_[0, :inputs])
    context = take_rows(context, slice(inputs))
    if given:
        return or_batch_mean(check, evidence, _call(given, subject, few, aim.y, context))
    halved = subject.given(context).gradient(few, aim, smooth=False)[0]
    return or_batch_mean(check, evidence, halved)


@eqx.filter_jit
def _laid_out(fn: Callable[..., T], *args: Any) -> T:
    """`fn` calls the model in a loop, where a CPU is fast in only one layout."""
    call = partial(fn, *args)
    return plain_layout(call)() if jax.default_backend() == "cpu" else call()


def _call(given: Callable[..., Any], subject: Subject, x: np.ndarray, y: Any, context: Any) -> Any:
    """The user's gradient. It may use JAX itself, so it cannot be a callback."""
    arguments = (x.copy(), y) if context is None else (x.copy(), y, context)
    if not subject.model.stochastic:
        return as_array(given(*arguments), "the result of loss_gradient")
    if len(inspect.signature(given).parameters) <= len(arguments):
        raise InputError(
            "The model is stochastic, so the gradient needs the same draws as the predictions. "
            "Let loss_gradient take the model's key last, as in loss_gradient(x, y, key)."
        )
    rows = (take_rows(arguments, slice(i, i + 1)) for i in range(len(x)))
    return np.concatenate([given(*row, subject.key) for row in rows])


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
    rule, x = read_goal(goal), replicated(jnp.asarray(read_inputs(x)))
    aim, context = jax.tree.map(replicated, (rule.aim(y, len(x)), read_context(context, len(x))))
    model = require_model(model, "model", x, first_row(context))
    sampling, draws = jax.random.split(as_key(key))
    chosen = rule.choose_loss(read_loss(loss), cross_entropy)
    subject = Subject.of(model, rule, chosen, draws, x, aim, context).given(context)
    if loss_gradient is None:
        gradient = subject.gradient(x, aim, smooth=False)[0]
    else:
        with jax.default_matmul_precision("highest"):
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
    measured = central_differences(lambda x: subject.losses(subject.predict(x), aim), x, at, step)
    typical = jnp.sqrt(jnp.mean(flat**2, axis=1, keepdims=True))
    size = jnp.maximum(jnp.maximum(abs(claimed), abs(measured)), typical)
    error = abs(claimed - measured) / jnp.where(size > 0, size, 1)
    return GradientErrors(at, claimed, measured, error)
