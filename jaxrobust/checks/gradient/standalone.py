"""`check_gradient`: the check by itself, for a gradient that may come from outside JAX."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.arrays import as_array, as_key, count, is_traced, take_rows
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.gradient.causes import Cause
from jaxrobust.checks.gradient.differences import measure_slopes
from jaxrobust.checks.gradient.measurement import (
    GradientEvidence,
    gradient_batches,
    measure_gradient,
    own_gradient,
    predictor,
    summarise,
)
from jaxrobust.checks.gradient.points import Points, choose_points
from jaxrobust.checks.gradient.sharding import gather_rows
from jaxrobust.checks.gradient.verdict import failure, gradient_verdict
from jaxrobust.errors import InputError
from jaxrobust.models.captured import Captured
from jaxrobust.models.host import HostFunction, own_loss_gradient
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.goals import Aim, Rule, read_goal
from jaxrobust.objectives.losses import BUILT_IN, Loss, cross_entropy, loss_name, read_loss
from jaxrobust.threats.inputs import read_inputs
from jaxrobust.threats.linf import Linf
from jaxrobust.transforms.survey import survey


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
    chosen, rule = rule.choose_loss(read_loss(loss), cross_entropy), rule.shared()
    if loss_gradient is None and goal is None and chosen is cross_entropy:
        loss_gradient = own_loss_gradient(model)
    problem = _Problem(Captured([*model.functions(), rule, chosen]), model, rule, chosen, key)
    options = {"bounds": (box.lower, box.upper), "inputs": inputs}
    try:
        if loss_gradient is None:
            _require_host_shape(model, batch, inputs)
            evidence = problem.measure(batch, aim, coordinates=coordinates, **options)
        elif stages := survey(model, batch).bpda_stages:
            finding = f"The gradient differs by design, at {stages} declared BPDA stage(s)."
            return Check("gradient", Verdict.SKIPPED, finding, evidence={"bpda_stages": stages})
        else:
            evidence = _measure_given(problem, loss_gradient, batch, aim, coordinates, options)
    except _ShapeError as error:
        spent = {"loss": loss_name(chosen), "forwards": 2 * inputs, "backwards": 2 * inputs}
        return failure(error.args[0], spent)
    rule.check_labels(aim, evidence.classes)
    if not evidence.usable.any():
        raise InputError(
            "The loss is NaN or infinite on every row tried, so there is nothing to differentiate. "
            "Check the weights and the scale of x."
        )
    check = gradient_verdict(evidence)
    if check.cause == "scale" and "factor" in check.evidence:
        half = jax.device_get(gather_rows((batch, aim), evidence.rows))
        given = loss_gradient and _given_gradient(problem, loss_gradient, *half)
        return _or_batch_mean(check, evidence, given if loss_gradient else problem.gradient(*half))
    return check


class _Problem(eqx.Module):
    """The parts of the measurement, compiled. `captured` keeps them from using stale weights."""

    captured: Captured = eqx.field(static=True)
    model: Model
    goal: Rule
    loss: Loss = eqx.field(static=True)
    key: PRNGKeyArray

    @eqx.filter_jit
    def measure(self, x: Any, aim: Aim, **options: Any) -> GradientEvidence:
        return measure_gradient(self.model, self.goal, self.loss, x, aim, key=self.key, **options)

    @eqx.filter_jit
    def gradient(self, x: Any, aim: Aim) -> Any:
        return own_gradient(predictor(self.model, self.key), self.goal, self.loss, x, aim)[0]

    @eqx.filter_jit
    def points(self, x: Any, aim: Aim, **options: Any) -> tuple[Points, Any]:
        predict = predictor(self.model, self.key)
        points = choose_points(predict, self.goal, self.loss, x, aim, key=self.key, **options)
        return points, gradient_batches(points)

    @eqx.filter_jit
    def evidence(self, points: Points, gradients: Any, coordinates: int) -> GradientEvidence:
        predict, goal, loss = predictor(self.model, self.key), self.goal, self.loss
        at = points, predict(points.nearby), gradients[1]
        slopes = measure_slopes(predict, goal, loss, *at, key=self.key, coordinates=coordinates)
        found = summarise(goal, loss, points, gradients, slopes)
        return replace(found, forwards=found.forwards + len(points.nearby))


class _ShapeError(Exception):
    """Carries the `Cause` for a gradient whose shape is not its input's."""


def _measure_given(
    problem: _Problem, given: Callable[..., Any], x: Any, aim: Aim, coordinates: int, options: Any
) -> GradientEvidence:
    """`measure_gradient`, with the gradients taken on the host between its two compiled halves."""
    problem = replace(problem, loss=_traceable(problem.loss))
    points, batches = problem.points(x, aim, **options)
    problem.goal.check_labels(aim, problem.goal.logits(points.outputs).shape[-1])
    batches = jax.device_get(batches)
    gradients = [_given_gradient(problem, given, *take_rows(batches, i)) for i in range(4)]
    return problem.evidence(points, np.stack(gradients), coordinates)


def _given_gradient(problem: _Problem, given: Callable[..., Any], x: Any, aim: Aim) -> np.ndarray:
    if not problem.model.stochastic:
        found = as_array(given(x.copy(), aim.y), "the result of loss_gradient")
    elif len(inspect.signature(given).parameters) < 3:
        raise InputError(
            "The model is stochastic, so the gradient needs the same draws as the predictions. "
            "Let loss_gradient take the model's key too, as loss_gradient(x, y, key)."
        )
    else:
        rows = (take_rows((x, aim.y), slice(i, i + 1)) for i in range(len(x)))
        found = np.concatenate([given(*row, problem.key) for row in rows])
    _require_shape(found, x)
    return np.asarray(found, jnp.promote_types(x.dtype, np.float32))


def _traceable(loss: Loss) -> Loss:
    """A given gradient's loss is never differentiated, so it may be written in NumPy."""

    @functools.wraps(loss, updated=())
    def traced(outputs: Any, y: Any) -> Any:
        try:
            return loss(outputs, y)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            result = jax.ShapeDtypeStruct((len(outputs),), outputs.dtype)
            return jax.pure_callback(on_host, result, outputs, y)

    def on_host(outputs: Any, y: Any) -> np.ndarray:
        return np.asarray(loss(np.asarray(outputs, np.float64), jax.device_get(y)), outputs.dtype)

    return loss if loss in BUILT_IN.values() else traced


def _require_host_shape(model: Model, x: Any, inputs: int) -> None:
    """Inside a callback a wrong shape could only raise, so the first look is taken outside."""
    function = model.function.value
    if isinstance(function, HostFunction) and function.vjp is not None:
        sample = np.array(gather_rows(x, jnp.arange(2 * inputs) % len(x)))
        _require_shape(function.sample_gradient(sample), sample)


def _require_shape(gradient: Any, x: np.ndarray) -> None:
    if gradient.shape != x.shape:
        finding = f"The gradient has shape {gradient.shape}, for an input of shape {x.shape}."
        fix = "Differentiate with respect to the input as given, before any resize or reshape."
        if sorted(gradient.shape) == sorted(x.shape):
            fix = "Transpose it back to the input's layout."
        shapes = {"gradient_shape": list(gradient.shape), "input_shape": list(x.shape)}
        raise _ShapeError(Cause("shape", finding, fix, shapes))


def _or_batch_mean(check: Check, evidence: GradientEvidence, in_half_the_batch: Any) -> Check:
    """A constant factor is a mean over the batch if it doubles when the batch is halved."""
    n, factor = len(in_half_the_batch), check.evidence["factor"]
    figures = check.evidence | {
        name: check.evidence[name] + n for name in ("forwards", "backwards")
    }
    size, before = float(abs(in_half_the_batch).mean()), float(evidence.size.mean())
    if abs(size - 2 * before) > 0.1 * before:
        return replace(check, evidence=figures)
    factors = [factor, factor * size / before]
    finding = (
        f"The gradient is {factor:.3g} times the true one in a batch of {2 * n}, and "
        f"{factors[1]:.3g} times in a batch of {n}: the loss is a mean over the batch."
    )
    fix = 'Sum the loss over the batch, as with CrossEntropyLoss(reduction="sum").'
    sizes = {"batch_sizes": [2 * n, n], "factors": factors}
    return failure(Cause("batch_mean", finding, fix, sizes), figures)
