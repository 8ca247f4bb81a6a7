"""`measure`: the search and the checks of `evaluate`, as one pure function."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from jaxrobust.api.union import for_each_threat
from jaxrobust.attacks.base import Attack
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.checks.suite import Measured, is_exact
from jaxrobust.core.problem import Problem, read_problem
from jaxrobust.core.screening import screen
from jaxrobust.core.search import finish
from jaxrobust.host.measurement import Measurement, UnionMeasurement
from jaxrobust.host.reporting import least_steps
from jaxrobust.host.source import Source
from jaxrobust.models.model import Model, is_model
from jaxrobust.objectives.rule import Rule
from jaxrobust.protocol.plan import Plan
from jaxrobust.protocol.protocol import Protocol
from jaxrobust.protocol.run import WholeRun
from jaxrobust.reports.union import needs_another_threat
from jaxrobust.runtime.devices import Devices
from jaxrobust.runtime.meshes import on_auto_axes
from jaxrobust.runtime.placement import Where
from jaxrobust.stages.stage import Stage
from jaxrobust.threats.base import Threat


@on_auto_axes
def measure(
    model: Model,
    threat: Threat | list[Threat] | tuple[Threat, ...],
    x: ArrayLike,
    y: Any,
    *,
    key: PRNGKeyArray,
    context: PyTree = None,
    preset: str | Sequence[Stage] = "standard",
    checks: bool | Sequence[SanityCheck] = True,
    attacks: Sequence[Attack] | Attack | None = None,
    goal: Rule | None = None,
    surrogate: Model | None = None,
    search_model: Model | None = None,
    adapt: bool = True,
    strict: bool = False,
    eot_samples: int | None = None,
    draws: int = 64,
    row_ids: ArrayLike | None = None,
    devices: Devices = None,
    tile: int | None = None,
    fast_gradient: bool = True,
    bfloat16_search: bool = False,
    each_in_full: bool = False,
) -> Measurement | UnionMeasurement:
    """Attack and check as `evaluate` does, under `jit`, `vmap` and sharding, with no callback.

    The arguments are `evaluate`'s. It softens derivatives unless `adapt` is false, but chooses no
    repair: pass `search_model=jrb.repair(model, x, threat=threat)`. All rows stay on the devices,
    and under a trace they follow the sharding of `x`. What `evaluate` would refuse in the values,
    such as a row outside the bounds, fails the report's `model` check. With a list of threats,
    `examples` is each row's worst case, and `report()` gives a `UnionReport`.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: x[:, 0] - 0.5, output="binary_logit")
        >>> x, y = jnp.array([[0.55], [0.9], [0.8], [0.2]]), jnp.array([1, 1, 1, 1])
        >>> measured = jax.jit(jrb.measure)(model, jrb.Linf(0.1), x, y, key=jax.random.key(0))
        >>> measured.examples.success.tolist(), measured.report().robust_accuracy
        ([True, False, False, False], 0.5)
    """
    plan = Plan.read(preset, attacks, checks, adapt, strict, eot_samples, surrogate)

    def read(threat: Threat) -> Problem:
        problem = read_problem(
            model,
            threat,
            x,
            y,
            key=key,
            context=context,
            goal=goal,
            search_model=search_model,
            other_models=[] if plan.surrogate is None else [plan.surrogate],
            row_ids=row_ids,
            draws=draws,
            where=Where(devices, tile, fast_gradient),
        )
        return plan.fit(replace(problem, bfloat16_search=bool(bfloat16_search)))

    if not isinstance(threat, list | tuple):
        return _measurement(read(threat), plan)
    first, *later = for_each_threat(threat, read)
    union = UnionMeasurement.of(_measurement(first, plan))
    for problem in later:
        if not each_in_full:  # Shapes are static, so the other rows stay, as padding does.
            rows = problem.rows._replace(real=needs_another_threat(union.examples))
            problem = replace(problem, rows=rows)
        union = union.add(_measurement(problem, plan))
    return union


def _measurement(problem: Problem, plan: Plan) -> Measurement:
    plan = replace(plan, surrogate=problem.traced(plan.surrogate))
    by_row, others = problem.apply(_measure, plan)
    return Measurement(
        **by_row,
        **others,
        threat=problem.threat,
        goal=problem.goal,
        key=problem.key,
        search=plan.name,
        draws=problem.draws,
        source_of_gradients=problem.source_of_gradients,
        source=Source.of(problem),
    )


def _measure(problem: Problem, plan: Plan) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of a `Measurement` that have a row axis, and the other arrays."""
    run = WholeRun(problem)
    screening = run.on_sample("screening", screen)
    protocol = Protocol(run, plan)
    measured = protocol.carry_out()
    examples = run.on_every_row("verification", finish)
    by_row = {
        "examples": examples.voided(),
        "rows": problem.rows,
        "outputs": run.state.clean.outputs,
        "frozen": protocol.frozen,
    }
    return by_row, {
        "screening": screening,
        "records": run.records,
        "measured": [Measured(_without_models(check), evidence) for check, evidence in measured],
        "effort": run.state.effort,
        "exact": is_exact(run.state),
        "draws_and_noise": (run.problem.eot_samples, protocol.noise),
        "least_steps": least_steps(problem, run.state, plan.stages),
    }


def _without_models(check: SanityCheck) -> SanityCheck:
    """Verdicts need no weights, so a measurement carries none."""
    return jax.tree.map(lambda node: None if is_model(node) else node, check, is_leaf=is_model)
