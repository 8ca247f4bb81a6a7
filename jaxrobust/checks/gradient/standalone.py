"""`check_gradient`: the check by itself, for a gradient that may come from outside JAX."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.arrays import as_array, as_key, count, is_traced, take_rows
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.gradient.causes import failure
from jaxrobust.checks.gradient.measurement import GradientEvidence, compare
from jaxrobust.checks.gradient.points import choose_points
from jaxrobust.checks.gradient.subject import Subject
from jaxrobust.checks.gradient.verdict import gradient_verdict
from jaxrobust.errors import InputError
from jaxrobust.models.host import HostFunction, own_loss_gradient
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.goals import Rule, read_goal
from jaxrobust.objectives.losses import Loss, cross_entropy, loss_name, read_loss
from jaxrobust.threats.inputs import read_inputs
from jaxrobust.threats.linf import Linf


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
) -> Check:
    """Test a gradient against central differences of the model's predictions, and name any fault.

    By default it costs at most 400 forward passes.

    Args:
        model: Gives the predictions.
        x: A batch to choose inputs from, right and wrong ones if there are both.
        y: Its labels.
        key: Chooses inputs and coordinates, and fixes a stochastic model's draws.
        loss_gradient: The gradient to test, as `loss_gradient(x, y)` on NumPy arrays, with a key
            last if the model is stochastic. The default is the model's own.
        loss: The per-example loss that it should be the gradient of, by default cross-entropy.
        goal: As in `run`.
        bounds: `(lower, upper)`, which no point sent to the model will leave.
        inputs: How many inputs to test, at least 2. A smaller batch is repeated.
        coordinates: How many coordinates to test on each.

    Returns:
        A check whose `cause`, on a failure, is `"zero"`, `"non_finite"`, `"shape"`, `"layout"`,
        `"sign"`, `"batch_mean"`, `"scale"`, `"row_coupling"` or `"mismatch"`.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxrobust as jrb
        >>> w = jax.random.normal(jax.random.key(0), (5, 3))
        >>> model = jrb.from_function(lambda w, x: x @ w, w)
        >>> x, y = jax.random.uniform(jax.random.key(1), (8, 5)), jnp.zeros(8, int)
        >>> mean = jax.grad(lambda x, y: jrb.cross_entropy(model(x), y).mean())
        >>> jrb.check_gradient(model, x, y, key=jax.random.key(2), loss_gradient=mean).cause
        'batch_mean'
    """
    model, rule, key = require_model(model), read_goal(goal), as_key(key)
    box = Linf(0.0, bounds)
    batch = read_inputs(x, box)
    aim = rule.aim(y, len(batch))
    if is_traced((model, batch, aim, key)):
        raise InputError("check_gradient runs on the host. Under jit, use jrb.gradient_errors.")
    inputs, coordinates = int(count(inputs, "inputs", 2)), int(count(coordinates, "coordinates"))
    chosen, given = rule.choose_loss(read_loss(loss), cross_entropy), loss_gradient
    if given is None and goal is None and chosen is cross_entropy:
        given = own_loss_gradient(model)
    subject = Subject.of(model, rule.shared(), chosen, key, batch)
    points = choose_points(subject, batch, aim, (box.lower, box.upper), None, inputs)
    rule.check_labels(aim, rule.logits(points.scored).shape[-1])
    if not points.inputs.usable.any():
        raise InputError("No row tried has a finite loss. Check the weights and the scale of x.")
    if given and (stages := subject.bpda_stages):
        finding = f"The gradient differs by design, at {stages} declared BPDA stage(s)."
        return Check("gradient", Verdict.SKIPPED, finding, evidence={"bpda_stages": stages})

    batches, aims = jax.device_get((points.batches, points.aims))
    if given:
        found = [_call(given, subject, *take_rows((batches, aims.y), i)) for i in range(4)]
    else:
        found = _sample_on_host(model, batches[0])
    if found and found[0].shape != batches[0].shape:
        spent = {"forwards": len(points.scored), "backwards": 2 * inputs * len(found)}
        return _misshapen(found[0].shape, batches[0].shape, loss=loss_name(chosen), **spent)
    evidence = compare(subject, points, coordinates, np.stack(found) if given else None)
    check = gradient_verdict(evidence)
    if check.cause != "scale" or "factor" not in check.evidence:
        return check
    x, aim = take_rows((batches, aims), np.s_[0, :inputs])
    if given:
        return _or_batch_mean(check, evidence, _call(given, subject, x, aim.y))
    return _or_batch_mean(check, evidence, subject.gradients(*take_rows((x, aim), None))[0])


def _call(given: Callable[..., Any], subject: Subject, x: np.ndarray, y: Any) -> Any:
    """The user's gradient. It may use JAX itself, so it cannot be a callback."""
    if not subject.model.stochastic:
        return as_array(given(x.copy(), y), "the result of loss_gradient")
    if len(inspect.signature(given).parameters) < 3:
        raise InputError(
            "The model is stochastic, so the gradient needs the same draws as the predictions. "
            "Let loss_gradient take the model's key too, as loss_gradient(x, y, key)."
        )
    rows = (take_rows((x, y), slice(i, i + 1)) for i in range(len(x)))
    return np.concatenate([given(*row, subject.key) for row in rows])


def _sample_on_host(model: Model, x: np.ndarray) -> list[np.ndarray]:
    """Inside a callback a wrong shape could only raise, so the first look is taken outside."""
    host = model.function.value
    return [host.sample_gradient(x)] if isinstance(host, HostFunction) and host.vjp else []


def _misshapen(found: tuple[int, ...], wanted: tuple[int, ...], **figures: Any) -> Check:
    finding = f"The gradient has shape {found}, for an input of shape {wanted}."
    fix = "Differentiate with respect to the input as given, before any resize or transpose."
    figures |= {"gradient_shape": list(found), "input_shape": list(wanted)}
    return failure("shape", finding, fix, **figures)


def _or_batch_mean(check: Check, evidence: GradientEvidence, in_half_the_batch: Any) -> Check:
    """A constant factor is a mean over the batch if it doubles when the batch is halved."""
    n, factor = len(evidence.size), check.evidence["factor"]
    before, after = float(evidence.size.mean()), float(abs(in_half_the_batch).mean())
    figures = check.evidence | {key: check.evidence[key] + n for key in ("forwards", "backwards")}
    if abs(after - 2 * before) > 0.1 * before:
        return replace(check, evidence=figures)
    finding = f"The gradient doubles from a batch of {2 * n} to one of {n}: the loss is a mean."
    fix = 'Sum the loss over the batch, as with CrossEntropyLoss(reduction="sum").'
    figures |= {"batch_sizes": [2 * n, n], "factors": [factor, factor * after / before]}
    return failure("batch_mean", finding, fix, **figures)
