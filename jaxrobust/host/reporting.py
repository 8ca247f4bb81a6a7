"""The parts of a report that `measure` and the protocols on the host make alike."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxrobust.checks.check import Check
from jaxrobust.core.problem import Problem
from jaxrobust.core.records import Record, attempts
from jaxrobust.core.result import AttackResult
from jaxrobust.core.state import State
from jaxrobust.host.provenance import snapshot
from jaxrobust.reports.evaluation import Randomness
from jaxrobust.reports.parts import ThreatModel
from jaxrobust.stages.stage import Stage, fit_stages


def report_fields(
    problem: Any,
    examples: AttackResult,
    checks: Iterable[Check],
    records: Iterable[Record],
    budget: str,
    rule: str = "",
) -> dict[str, Any]:
    """All of a `Report` but its cost and provenance, from a `Problem` or a `Measurement`."""
    rows, rule = problem.rows, rule or problem.goal.describe()
    if problem.draws > 1 and not problem.goal.has_success:
        rule += f", in the mean over {problem.draws} fresh draws"
    elif problem.draws > 1:
        rule += f", shown to hold on most of {problem.draws} fresh draws"
    knowledge = f"White box, with the gradients of {problem.source_of_gradients}"
    stated = ThreatModel.of(
        problem.threat,
        rows.x.shape[1:],
        goal=rule,
        knowledge=knowledge,
        budget=budget,
        rule=problem.goal,
        limits=rows.limits,
    )
    return {
        "threat_model": stated,
        "examples": examples,
        "checks": {check.name: check for check in checks},
        "attacks": attempts(records),
        "inputs": snapshot(rows.x, rows.aim, rows.ids, problem.threat, rows.context, rows.limits),
    }


def least_steps(problem: Problem, state: State, stages: Sequence[Stage]) -> Any:
    """The gradient steps that the stages promise every survivor."""
    columns = state.race.targets.shape[1]
    return sum(stage.least_steps(columns) for stage in fit_stages(problem, stages))


def budget_in_words(search: str, steps: Any) -> str:
    """The effort of a search that `describe` has named."""
    return search + f", in which every survivor had at least {steps} gradient steps" * bool(steps)


def randomness_of(eot_samples: Any, noise: Any, frozen: tuple[Any, Any]) -> Randomness:
    """The report's account of what `attack_one_draw` gave."""
    survivors, failure = frozen
    return Randomness(
        int(eot_samples), float(noise), int(survivors.sum()), float(np.sum(1 - failure))
    )
