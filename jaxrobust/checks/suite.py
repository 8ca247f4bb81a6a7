"""Which checks a search gets, and the fold that measures them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrobust.checks.black_box import BlackBox
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.convergence import Convergence
from jaxrobust.checks.inequality import FIRST_SAMPLE
from jaxrobust.checks.ladder import MaskingLadder
from jaxrobust.checks.model import Gradient
from jaxrobust.checks.randomness import Eot
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.core.problem import Problem, Purpose
from jaxrobust.core.state import State
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model
from jaxrobust.stages.stage import Stage, attacks_in

MASKING_CHECKS = (
    *("more_steps", "more_restarts", "transfer", "huge_budget"),
    *("response", "radius", "black_box"),
)


def read_checks(checks: Any) -> list[SanityCheck] | None:
    """The user's further checks, or `None` if all are off."""
    if not isinstance(checks, list | tuple | SanityCheck):
        return [] if checks else None
    listed = [checks] if isinstance(checks, SanityCheck) else list(checks)
    if not all(isinstance(check, SanityCheck) for check in listed):
        raise InputError(f"checks must be True, False or a list of SanityChecks: got {checks!r}.")
    return listed


def gradient_check(problem: Problem, stages: Sequence[Stage]) -> Gradient:
    """The check of each loss that the stages take a gradient of."""
    guided = [attack for attack in attacks_in(problem, stages) if attack.uses_gradient]
    losses = dict.fromkeys(problem.goal.choose_loss(a.loss, a.default_loss) for a in guided)
    return Gradient(tuple(losses) or (problem.loss,))


def search_checks(problem: Problem, strict: bool, surrogate: Model | None) -> list[SanityCheck]:
    """Those that need the points as the search left them come first."""
    random = [Eot(strict)] * problem.model.stochastic
    return [*random, Convergence(), MaskingLadder(strict, surrogate), BlackBox(strict)]


def run_checks(
    problem: Problem, state: State, checks: Sequence[SanityCheck]
) -> tuple[State, list[Any]]:
    """Measure each in turn, at the deployed precision. Whatever they flip counts in the result."""
    problem = replace(problem, bfloat16_search=False, widest=FIRST_SAMPLE // 2)
    state = problem.driver.compute(_mark_searched, state)
    key, evidence = problem.key_for(Purpose.CHECKS), []
    for number, check in enumerate(checks):
        state, found = check.measure(problem, state, jax.random.fold_in(key, np.int32(number)))
        evidence.append(found)
    return state, evidence


def _mark_searched(state: State) -> State:
    return replace(state, before_checks=state.flipped)


def verdicts(
    checks: Sequence[SanityCheck], evidence: Sequence[Any], any_correct: Any
) -> list[Check]:
    """Judge evidence on the host. With no correct row, the masking checks have seen nothing."""
    found = [v for check, seen in zip(checks, evidence, strict=True) for v in check.verdicts(seen)]
    why = "The model gets no row right, so there is nothing to attack."
    todo = "Check the labels, the preprocessing and the channel order."
    return [
        check
        if any_correct or check.name not in MASKING_CHECKS
        else Check(check.name, Verdict.INCONCLUSIVE, why, todo)
        for check in found
    ]


def not_run(why: str) -> list[Check]:
    """The required checks, skipped."""
    return [skipped(name, why, required=True) for name in ("model", "gradient", *MASKING_CHECKS)]
