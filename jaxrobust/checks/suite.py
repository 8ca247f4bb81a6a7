"""Which checks a search gets, and the fold that measures them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrobust.checks.boundary import Boundary
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.decisions import MetricBoundary
from jaxrobust.checks.ladder import MaskingLadder
from jaxrobust.checks.metric import MetricResponse
from jaxrobust.checks.model import Gradient
from jaxrobust.checks.sample import FIRST_SAMPLE
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.checks.slopes import Slopes
from jaxrobust.checks.surrogate import Surrogates
from jaxrobust.core.problem import Problem, Purpose
from jaxrobust.core.state import State
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model
from jaxrobust.stages.stage import Stage, attacks_in

MASKING_CHECKS = (
    *("more_steps", "more_restarts", "transfer", "huge_budget"),
    *("response", "radius", "black_box", "boundary"),
)
_OF_THE_SEARCH = (*MASKING_CHECKS, "convergence", "eot", "gradient", "surrogate", "fast_gradient")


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


def search_checks(
    strict: bool = False, surrogate: Model | None = None, full: bool = False
) -> list[SanityCheck]:
    """The ladder comes first, since it needs the points as the search left them."""
    full = full or strict
    return [
        MaskingLadder(strict, surrogate, full),
        Boundary(strict, full),
        MetricResponse(full),
        Slopes(),
        MetricBoundary(strict, full),
        Surrogates(),
    ]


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
    why = "The model gets no clean input right that could be attacked, so no attack was run."
    todo = "Check the labels, the preprocessing and the channel order."
    return [
        check
        if any_correct or check.name not in MASKING_CHECKS
        else Check(check.name, Verdict.INCONCLUSIVE, why, todo)
        for check in found
    ]


def excused(checks: Sequence[Check], exact: Any) -> list[Check]:
    """If no row survives, the figure is exact, whatever was wrong with the search."""
    why = "Every input was broken, so the figure is exact and this does not matter: "
    return [
        skipped(check.name, why + check.finding)
        if exact and check.withholds and check.name.split()[0] in _OF_THE_SEARCH
        else check
        for check in checks
    ]


def is_exact(state: State) -> Any:
    """Whether there were rows to flip, and no search could do any more to them."""
    only_flips_count = not (state.maximises or state.stochastic or state.nearest)
    left = state.survivors if only_flips_count else state.open
    return state.clean.correct.any() & ~left.any()


def not_run(why: str, next_step: str = "") -> list[Check]:
    """The required checks, skipped."""
    names = "model", "gradient", *MASKING_CHECKS
    return [skipped(name, why, required=True, next_step=next_step) for name in names]


def switched_off() -> list[Check]:
    """The required checks, under `checks=False`."""
    why = "The checks were switched off (checks=False), and no figure is given without them."
    return not_run(why, "Evaluate again without checks=False.")


def without_gradient() -> list[Check]:
    """The checks of a white-box search, for a model that cannot have one."""
    why = "The model has no gradient, so no white-box search stands behind this figure."
    todo = (
        "Pass a differentiable copy as search_model=, or use jrb.evaluate_queries for a figure "
        "under a query budget."
    )
    return not_run(why, todo)[1:]
