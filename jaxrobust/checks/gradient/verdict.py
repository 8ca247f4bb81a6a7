"""`check_gradient`: choose inputs, screen the gradient, compare it, and give the verdict."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.arrays import as_key, count, is_traced
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.gradient import screens
from jaxrobust.checks.gradient.causes import Cause, diagnose
from jaxrobust.checks.gradient.comparison import Comparison, compare
from jaxrobust.checks.gradient.inputs import Inputs, choose_inputs, find_domain
from jaxrobust.checks.gradient.probes import Domain, Meter, choose_probes
from jaxrobust.checks.gradient.surfaces import Surfaces
from jaxrobust.core.task import host_rng
from jaxrobust.errors import InputError
from jaxrobust.models.host import own_loss_gradient
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.goals import Rule, read_goal
from jaxrobust.objectives.losses import Loss, cross_entropy, loss_name, read_loss
from jaxrobust.threats.inputs import read_inputs
from jaxrobust.threats.linf import Linf
from jaxrobust.transforms.survey import survey

_PASSES_PER_COORDINATE = 400 / 48
_AGREEING_SHARE = 0.85
_LIMIT = (
    "This shows that two surfaces of one object agree, not that it is the deployed model: "
    "check_fidelity tests that."
)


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

    A sound model costs 96 forward passes for the coordinates, and at most 400 in all.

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
    chosen = rule.choose_loss(read_loss(loss), cross_entropy)
    if loss_gradient is None and goal is None and chosen is cross_entropy:
        loss_gradient = own_loss_gradient(model)
    surfaces = Surfaces(model, rule.shared(), chosen, key, loss_gradient)
    rng, data = host_rng(key), np.asarray(batch)
    picked = choose_inputs(
        surfaces, data, jax.device_get(aim), int(count(inputs, "inputs", 2)), rng
    )
    domain = find_domain(data, picked.x, box)
    check = _judge(surfaces, picked, domain, int(count(coordinates, "coordinates")), rng)
    recorded = {
        "loss": loss_name(chosen),
        "rows": picked.rows.tolist(),
        "forwards": surfaces.forwards,
        "backwards": surfaces.backwards,
    }
    finding = f"{check.finding} The loss checked was {loss_name(chosen)}."
    finding += f" {_LIMIT}" * check.passed
    return replace(check, finding=finding, evidence=recorded | check.evidence)


def _judge(
    surfaces: Surfaces, inputs: Inputs, domain: Domain, coordinates: int, rng: np.random.Generator
) -> Check:
    x, aim = inputs.x, inputs.aim
    gradient = surfaces.gradient(x, aim)
    if cause := screens.malformed(gradient, x) or screens.vanished(
        gradient, inputs.correct, inputs.saturated
    ):
        return _failure(cause)
    if stages := survey(surfaces.model, x).bpda_stages:
        if surfaces.loss_gradient is not None:
            return Check(
                "gradient", Verdict.SKIPPED, _by_design(stages), evidence={"bpda_stages": stages}
            )
        surfaces.smooth = True
    if stages or inputs.compared_aim is not aim:
        aim = inputs.compared_aim
        gradient = surfaces.gradient(x, aim)
        if cause := screens.malformed(gradient, x):
            return _failure(cause)
    if screens.depends_on_mates(surfaces, x, aim, gradient):
        if not screens.changed(surfaces.gradient(x, aim)[0], gradient[0]):
            return _failure(screens.ROW_COUPLING)
        return Check(
            "gradient",
            Verdict.INCONCLUSIVE,
            "Two calls on the same batch gave different gradients, so noise leaves no usable step.",
            "Turn Dropout off, or draw the noise from a key and pass stochastic=True.",
        )

    meter = Meter(surfaces, aim, domain, x.shape[1:])
    site = meter.visit(x, gradient)
    probes = choose_probes(rng, site.gradient, meter.shape, coordinates)
    budget = int(_PASSES_PER_COORDINATE * max(len(probes.coordinate), 48))
    result = compare(meter, site, probes, rng, budget)
    evidence = _summary(result) | {"coordinates": len(probes.coordinate), "bpda_stages": stages}
    tally = "{agreeing} of {probes} probes agree with the predictions".format(**evidence)
    if result.confirmed.any():
        cause = diagnose(meter, probes, result)
        return _failure(cause._replace(finding=f"{cause.finding} {tally}."), evidence)
    # Small entries agree whatever the gradient's scale. The slope along the gradient does not.
    if np.mean(result.agrees) < _AGREEING_SHARE or np.mean(result.agrees[probes.uphill]) < 0.75:
        return Check(
            "gradient",
            Verdict.INCONCLUSIVE,
            f"Only {tally}, but the differences do not agree with each other either: noise, low "
            "precision or a very rough loss leaves no usable step.",
            "Check a float32 copy of the model. Wrap a rough stage in jrb.bpda.",
            evidence,
        )
    kinks = evidence["non_smooth"]
    finding = f"{tally}." + f" {kinks} lay on non-smooth points, and agree nearby." * bool(kinks)
    if stages:
        finding = f"{_by_design(stages)} With the surrogates in the forward pass too, {finding}"
    return Check("gradient", Verdict.PASS, finding, evidence=evidence)


def _by_design(stages: int) -> str:
    return f"The gradient differs by design, at {stages} declared BPDA stage(s)."


def _summary(result: Comparison) -> dict[str, Any]:
    return {
        "step": result.step,
        "probes": len(result.error),
        "agreeing": int(result.agrees.sum()),
        "non_smooth": int(result.non_smooth.sum()),
        "confirmed_wrong": int(result.confirmed.sum()),
        "median_error": float(np.median(np.minimum(result.error, 2))),
    }


def _failure(cause: Cause, evidence: dict[str, Any] | None = None) -> Check:
    evidence = (evidence or {}) | cause.evidence
    return Check("gradient", Verdict.FAIL, cause.finding, cause.fix, evidence, cause.name)
