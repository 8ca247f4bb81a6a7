"""`check_gradient`, for users whose gradient may come from outside JAX."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from jaxrobust.arrays import as_array, count, take_rows
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.gradient.causes import misshapen, or_batch_mean
from jaxrobust.checks.gradient.measurement import measure_gradient
from jaxrobust.checks.gradient.points import Points, choose_points
from jaxrobust.checks.gradient.subject import Subject
from jaxrobust.checks.gradient.verdict import by_design, gradient_verdict
from jaxrobust.core.problem import Problem, read_problem
from jaxrobust.errors import InputError
from jaxrobust.models.host import HostFunction, own_loss_gradient
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.losses import Loss, cross_entropy, loss_name, read_loss
from jaxrobust.objectives.rule import Rule
from jaxrobust.runtime.meshes import callers_mesh, on_the_host
from jaxrobust.runtime.monitor import current_monitor
from jaxrobust.runtime.placement import Where
from jaxrobust.threats.linf import Linf

_MOST_BYTES = 1 << 26  # Of a larger batch on the host, only every so many rows go to the device.


@on_the_host("jrb.gradient_errors")
def check_gradient(
    model: Model,
    x: ArrayLike,
    y: Any,
    *,
    key: PRNGKeyArray | int,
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
    inputs = int(count(inputs, "inputs", 2))
    coordinates = int(count(coordinates, "coordinates"))
    problem = read_problem(
        model,
        Linf(0.0, bounds),
        x,
        y,
        key=key,
        context=context,
        goal=goal,
        loss=read_loss(loss),
        default_loss=cross_entropy,
        where=Where(devices=None if callers_mesh(x, require_model(model).weights) else 1),
    )
    # The check has too few rows to spread over devices.
    problem = replace(problem, placement=problem.placement.unspread(2 * inputs))
    if loss_gradient is None and goal is None and problem.loss is cross_entropy:
        loss_gradient = own_loss_gradient(problem.model)
    with current_monitor().installed():
        return _check(problem, loss_gradient, inputs, coordinates)


def _check(
    problem: Problem, given: Callable[..., Any] | None, inputs: int, coordinates: int
) -> Check:
    placement = problem.placement
    subject = Subject.of(problem, problem.model, problem.loss, problem.key)
    points = _points(problem, subject, inputs)
    if given and (stages := subject.bpda_stages):
        todo = "Leave out loss_gradient, to check the model's own gradient around those steps."
        return Check("gradient", Verdict.SKIPPED, by_design(stages), todo, {"bpda_stages": stages})

    batches, aims, context = jax.device_get((points.batches, points.aims, points.context))
    function = problem.model.function.value
    found = []
    if given:
        found = [
            _call(given, problem, x, aim.y, context) for x, aim in zip(batches, aims, strict=True)
        ]
    elif isinstance(function, HostFunction) and function.vjp:
        found = [function.sample_gradient(batches[0], context)]  # A callback would only raise.
    spent = 2 * inputs * len(found)
    if found and found[0].shape != batches[0].shape:
        figures = {"forwards": int(np.asarray(points.passes)[0]), "backwards": spent}
        return misshapen(found[0].shape, batches[0].shape, loss=loss_name(problem.loss), **figures)
    evidence = measure_gradient(placement, subject, points, coordinates, found if given else None)
    if given:
        evidence = replace(evidence, passes=evidence.passes + spent)
    check = gradient_verdict(evidence)
    if check.cause != "scale" or "factor" not in check.evidence:
        return check

    x, aim, context = take_rows((batches[0], aims[0], context), slice(inputs))
    if given:
        return or_batch_mean(check, evidence, _call(given, problem, x, aim.y, context))
    halved = subject.gradient(placement, subject.query(x, context, aim)).gradient
    return or_batch_mean(check, evidence, halved)


def _points(problem: Problem, subject: Subject, inputs: int) -> Points:
    rows = problem.rows
    goal = problem.goal
    no_rows = np.zeros((0, *problem.survey().outputs.shape[1:]))
    jax.eval_shape(goal.check_outputs, problem.survey().outputs)
    goal.check_labels(rows.aim, goal.logits(no_rows).shape[-1])
    if isinstance(rows.x, np.ndarray):
        rows = take_rows(rows, np.s_[:: 1 + rows.x.nbytes // _MOST_BYTES])
    rows = problem.placement.put_whole(rows)
    bounds = problem.threat.lower, problem.threat.upper
    points = choose_points(problem.placement, subject, rows, rows.real, bounds, inputs)
    if not np.any(jax.device_get(points.inputs.usable)):
        raise InputError("No row tried has a finite loss. Check the weights and the scale of x.")
    return points


def _call(
    given: Callable[..., Any], problem: Problem, x: np.ndarray, y: Any, context: PyTree
) -> Any:
    """The user's gradient. It may use JAX itself, so it cannot be a callback."""
    arguments = (x.copy(), y) if context is None else (x.copy(), y, context)
    if not problem.model.stochastic:
        return as_array(given(*arguments), "the result of loss_gradient")
    if len(inspect.signature(given).parameters) <= len(arguments):
        raise InputError(
            "The model is stochastic, so the gradient needs the same draws as the predictions. "
            "Let loss_gradient take the model's key last, as in loss_gradient(x, y, key)."
        )
    rows = (take_rows(arguments, slice(i, i + 1)) for i in range(len(x)))
    return np.concatenate([given(*row, problem.key) for row in rows])
