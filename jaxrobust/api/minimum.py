"""`minimum_perturbation`: each correct row's smallest verified distance, with its population."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from jaxrobust.attacks import Attack, RadiusSearch
from jaxrobust.checks.distances import check_near_zero
from jaxrobust.core.problem import Problem, read_problem
from jaxrobust.core.records import Cost
from jaxrobust.core.state import State
from jaxrobust.errors import InputError
from jaxrobust.host.batches import read_data
from jaxrobust.host.opening import open_session
from jaxrobust.host.protocol import AdaptiveProtocol
from jaxrobust.host.session import Session
from jaxrobust.host.translation import checked_translation
from jaxrobust.host.unlabelled import own_predictions
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.goals import read_goal
from jaxrobust.objectives.rule import Rule
from jaxrobust.protocol.plan import Plan
from jaxrobust.protocol.run import Step
from jaxrobust.reports.minimum import OWN_PREDICTION, MinimumPerturbationReport
from jaxrobust.runtime.devices import Devices
from jaxrobust.runtime.meshes import on_the_host
from jaxrobust.runtime.placement import MANY_STAGES, Narrowing, Where
from jaxrobust.stages.minimum import minimum_norm_attack, minimum_presets
from jaxrobust.stages.presets import read_attacks
from jaxrobust.stages.stage import attacks_in
from jaxrobust.threats.base import Threat
from jaxrobust.threats.inputs import require_threat

_NARROWING = Narrowing(4, 4), MANY_STAGES[1]
_TRIAL_STEPS = 100


@on_the_host("jrb.run with an attack such as jrb.FMN()")
def minimum_perturbation(
    model: Model,
    threat: Threat,
    x: Any,
    y: Any = None,
    *,
    key: PRNGKeyArray | int,
    context: PyTree = None,
    preset: str = "standard",
    attacks: Sequence[Attack] | Attack | None = None,
    goal: Rule | None = None,
    search_model: Model | None = None,
    checks: bool = True,
    adapt: bool = True,
    row_ids: Any = None,
    folder: str | Path | None = None,
    devices: Devices = None,
    tile: int | None = None,
    fast_gradient: bool = True,
    progress: bool | None = None,
) -> MinimumPerturbationReport:
    """Score the clean set, and find the smallest change that flips each correct row.

    The standard preset takes about 2,000 gradient steps a row. The masking checks are run at the
    median distance, and gate the distances as they gate `evaluate`.

    Args:
        model: A deterministic model.
        threat: The norm and the bounds. Its eps caps the search, and may be infinite within bounds.
            With `PerRow`, each row has its own cap.
        x: As in `evaluate`.
        y: Labels. Without any, success is a change of the model's own first prediction.
        key: Decides every random draw.
        context: As in `evaluate`.
        preset: `"quick"`, `"standard"` or `"thorough"`.
        attacks: Your own, in place of the preset. Each runs on every correct row, and one with a
            fixed radius is wrapped in a `RadiusSearch`.
        goal: As in `evaluate`, if it says what a success is. Its metric plays no part.
        search_model: As in `evaluate`.
        checks: As in `evaluate`.
        adapt: As in `evaluate`.
        row_ids: As in `run`.
        folder: As in `evaluate`.
        devices: As in `evaluate`.
        tile: As in `run`.
        fast_gradient: As in `run`.
        progress: As in `evaluate`.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: x[:, 0] - 0.5, output="binary_logit")
        >>> x, y = np.array([[0.6], [0.7], [0.9], [0.2]]), np.array([1, 1, 1, 1])
        >>> report = minimum_perturbation(model, jrb.Linf(0.3), x, y, key=jax.random.key(0))
        >>> round(report.mean_distance, 2), round(report.median_distance, 2)
        (0.15, 0.2)
    """
    if require_model(model).stochastic:
        raise InputError(
            "A stochastic model flips by chance at any distance, so it has no smallest one. "
            "Use jrb.evaluate at several radii."
        )
    if not read_goal(goal).has_success:
        raise InputError(
            "This goal has a metric but no rule for success, so there is no smallest change that "
            "meets it. Give it one, as in jrb.Regression(tolerance=...) or jrb.Goal(success=...), "
            "or use jrb.evaluate at several radii."
        )
    if attacks is not None:
        attacks = [a if a.minimises else RadiusSearch(a) for a in read_attacks(attacks)]
    plan = Plan.read(
        preset, attacks, bool(checks), adapt, presets=minimum_presets(require_threat(threat))
    )
    x, y, context = read_data(
        x, y, context, threat, goal, needs_labels=False, folder=folder, row_ids=row_ids
    )
    checked = checked_translation(model, x, key, context)
    model = checked.model
    labels, spent = (
        own_predictions(model, threat, x, key, goal, context) if y is None else (y, Cost())
    )
    where = Where(devices, tile, fast_gradient, _NARROWING, whole=plan.is_custom)
    options = {"key": key, "goal": goal, "search_model": search_model, "row_ids": row_ids}
    problem = read_problem(model, threat, x, labels, context=context, where=where, **options)
    problem = plan.fit(replace(problem, nearest=True))
    settings = {"protocol": "minimum", "stages": plan.stages, "checks": checks, "adapt": adapt}
    with open_session(problem, settings, folder, progress) as session:
        if (report := session.folder.finished_report()) is not None:
            return report
        session.charge(spent + checked.cost)
        session.widen_margin(checked.margin)
        trial = minimum_norm_attack(problem.threat, _TRIAL_STEPS)
        protocol = AdaptiveProtocol(
            session, plan, lambda step: _at_the_median(session, step), trial
        )
        found = protocol.evaluate()
        state = session.state
        found.append(check_near_zero(state.best.distance[state.flipped], session.problem.rows.x))
        names = dict.fromkeys(attack.name for attack in attacks_in(problem, plan.stages))
        report = session.report(
            MinimumPerturbationReport,
            [*checked.checks, *found],
            f"{plan.name}, with {', '.join(names)}, and eps as the cap",
            OWN_PREDICTION if y is None else "",
            retry=plan.retry_stages,
            obstacles=protocol.adapter.obstacles,
            adaptations=tuple(protocol.adapter.adaptations),
        )
        return session.folder.close_run(report)


def _at_the_median(session: Session, step: Step[Any]) -> Step[Any]:
    state = session.state
    found = np.sort(np.where(state.flipped, state.best.distance, np.inf)[state.clean.correct])
    # Midway between two rows' distances, rounding decides no comparison.
    middle = found[(len(found) - 1) // 2 :][:2].mean() if len(found) else np.inf
    radius = np.float32(middle * (1.01 if len(found) == 1 else 1))

    def narrowed(problem: Problem, state: State) -> tuple[State, Any]:
        compute = problem.compute
        after, evidence = step(_capped(problem, radius), compute(_hide, state, radius))
        return compute(_restore, after, state), evidence

    return narrowed


def _capped(problem: Problem, radius: Any) -> Problem:
    """Distances compare across rows, so rows with their own radii are capped and not scaled."""
    threat, rows = problem.threat, problem.rows
    if "eps" not in rows.limits:
        return replace(problem, threat=threat.with_eps(np.minimum(threat.eps, radius)))
    limits = rows.limits | {"eps": problem.compute(jnp.minimum, rows.limits["eps"], radius)}
    return replace(problem, rows=rows._replace(limits=limits))


def _hide(state: State, radius: Any) -> State:
    """As if no point beyond the radius had been found."""
    limit, distance = radius * (1 + 1e-5), state.gradient_distance
    hidden = replace(
        state,
        best=state.best._replace(feasible=state.best.feasible & (state.best.distance <= limit)),
        gradient_distance=jnp.where(distance <= limit, distance, jnp.inf),
    )
    return hidden.keep(state.points, state.best, jnp.zeros_like(state.flipped))


def _restore(after: State, before: State) -> State:
    nearest = jnp.minimum(after.gradient_distance, before.gradient_distance)
    after = after.keep(before.points, before.best, before.clean.correct)
    return replace(after, gradient_distance=nearest)
