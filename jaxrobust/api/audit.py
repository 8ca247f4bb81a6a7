"""`audit`: count someone else's adversarial examples again."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxrobust.arrays import as_array
from jaxrobust.checks.distances import check_near_zero
from jaxrobust.checks.model import check_model
from jaxrobust.core.problem import Problem, read_problem
from jaxrobust.core.records import Cost
from jaxrobust.core.result import AttackResult
from jaxrobust.errors import InputError
from jaxrobust.host import provenance
from jaxrobust.host.batches import read_data
from jaxrobust.host.opening import open_session
from jaxrobust.host.replay import Replayed, replay
from jaxrobust.host.unlabelled import own_predictions
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.rule import Rule
from jaxrobust.reports.audit import AuditReport
from jaxrobust.reports.minimum import OWN_PREDICTION
from jaxrobust.reports.parts import ThreatModel
from jaxrobust.runtime.devices import Devices
from jaxrobust.runtime.meshes import on_the_host
from jaxrobust.runtime.placement import Where
from jaxrobust.storage.copies import private
from jaxrobust.threats.base import Threat


@on_the_host("the model itself on the examples, and the threat's contains")
def audit(
    model: Model,
    threat: Threat,
    x: Any,
    y: Any,
    x_adv: Any,
    *,
    key: PRNGKeyArray | int | None = None,
    goal: Rule | None = None,
    draws: int = 64,
    devices: Devices = None,
    tile: int | None = None,
    context: Any = None,
) -> AuditReport:
    """Rebuild the counts behind examples that any library made, and show the naive figure too.

    It costs about six forward passes a row, and searches for nothing.

    Args:
        model: The model that was attacked.
        threat: The budget and the bounds that the examples claim to keep to.
        x: All the clean inputs, unfiltered.
        y: Their labels. With `None`, success is a change of the model's own first prediction.
        x_adv: One example for each row of `x`.
        key: Needed for a stochastic model.
        goal: As in `run`. In a metric, an example outside the threat counts as its clean input.
        draws: As in `run`.
        devices: As in `run`.
        tile: As in `run`.
        context: As in `run`.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: x[:, 0] - 0.5, output="binary_logit")
        >>> x, x_adv = np.array([[0.55], [0.9], [0.2]]), np.array([[0.48], [0.4], [0.2]])
        >>> report = audit(model, jrb.Linf(0.1), x, [1, 1, 1], x_adv)
        >>> report.naive_success_rate, report.success_rate
        (1.0, 0.5)
    """
    if require_model(model).stochastic and (key is None or y is None):
        raise InputError("To audit a stochastic model, pass both key and y.")
    key = jax.random.key(0) if key is None else key
    x, y, context = read_data(x, y, context, threat, goal, needs_labels=False, x_adv=x_adv)
    labels, spent = (
        own_predictions(model, threat, x, key, goal, context) if y is None else (y, Cost())
    )
    options: dict[str, Any] = {"goal": goal, "context": context, "where": Where(devices, tile)}
    problem = read_problem(model, threat, x, labels, key=key, draws=draws, **options)
    points = _read_examples(x_adv, problem.rows.x)
    with open_session(problem, {"protocol": "audit", "x_adv": points}) as session:
        replayed = replay(session, points)
    clean, judged = replayed.clean, replayed.judged
    faults = _faults(session.problem, replayed)
    rows, state = session.problem.rows, session.state
    naive_metric = None
    if problem.goal.has_metric:  # An example that breaks the rules does no harm.
        naive_metric = judged.harm if problem.goal.higher_is_worse else -judged.harm
        judged = judged._replace(harm=np.where(judged.feasible, judged.harm, clean.harm))
    unsearched: dict[str, Any] = {"claimed": state.claimed, "tally": state.tally}
    unsearched |= {"goal": problem.goal, "aim": rows.aim}
    examples = AttackResult.of(clean, points, judged, stochastic=model.stochastic, **unsearched)
    words = {
        "goal": OWN_PREDICTION if y is None else problem.goal.describe(),
        "knowledge": "Not known: the examples were made elsewhere",
        "budget": "not known",
    }
    near_zero = check_near_zero(examples.distance[examples.success], rows.x)
    checks = check_model(clean.outputs, rows.x), near_zero
    return AuditReport(
        threat_model=ThreatModel.of(
            problem.threat, rows.x.shape[1:], rule=problem.goal, limits=rows.limits, **words
        ),
        examples=examples,
        checks={check.name: check for check in checks},
        attacks=(),
        cost=session.cost + spent,
        inputs=provenance.snapshot(
            rows.x, rows.aim, rows.ids, problem.threat, rows.context, rows.limits
        ),
        provenance=session.provenance,
        faults=faults,
        naive_success=judged.fooled,
        naive_metric=naive_metric,
    )


def _read_examples(x_adv: Any, x: Any) -> np.ndarray:
    points = private(np.asarray(as_array(x_adv, "x_adv")))
    if points.shape != x.shape:
        raise InputError(
            f"x_adv has shape {points.shape}, and x {x.shape}. Give one example for every row, in "
            "the same layout, with the clean input wherever the attack gave none."
        )
    if points.dtype.kind in "iub":
        raise InputError(f"x_adv has dtype {points.dtype}. Put it on the scale of x, as floats.")
    return points.astype(x.dtype)


def _faults(problem: Problem, replayed: Replayed) -> dict[str, np.ndarray]:
    """Why each example does not count, if it does not."""
    clean, judged, within, outside = replayed
    level = np.full(len(within), -np.finfo(np.float32).tiny)
    is_level = np.asarray(problem.goal.leads(judged.outputs, problem.rows.aim, level))
    tied = is_level & ~judged.fooled & (not problem.model.stochastic)
    faults = {
        "already_wrong": ~clean.correct & ~clean.already_target,
        "over_budget": ~within & np.isfinite(judged.distance),
        "out_of_bounds": outside,
        "not_fooling": ~judged.fooled & ~tied,
        "tied": tied,
    }
    if not problem.goal.has_success:
        faults = {name: faults[name] for name in ("over_budget", "out_of_bounds")}
    if clean.already_target.any():
        faults["already_target"] = clean.already_target
    return faults
