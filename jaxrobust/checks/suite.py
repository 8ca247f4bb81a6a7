"""Which checks a search gets, and the fold that measures them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree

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
from jaxrobust.models.model import Model, Static
from jaxrobust.stages.stage import Stage, attacks_in

MASKING_CHECKS = (
    *("more_steps", "more_restarts", "transfer", "huge_budget"),
    *("response", "radius", "black_box", "boundary"),
)
_NONE_CORRECT = "The model gets no clean input right that could be attacked, so no attack was run."
_CHECK_THE_DATA = "Check the labels, the preprocessing and the channel order."
_EXACT = "Every input was broken, so the figure is exact and this does not matter:"


class Measured(NamedTuple):
    """A check, and what it saw."""

    check: SanityCheck
    evidence: PyTree


class _Foregone(SanityCheck):
    """Verdicts on a search that need no measurement."""

    checks: Static = eqx.field(static=True)

    tests_search = True

    def measure(self, problem: Problem, state: State, key: PRNGKeyArray) -> tuple[State, None]:
        return state, None

    def verdicts(self, evidence: None) -> list[Check]:
        return list(self.checks.value)


def foregone(*checks: Check) -> list[Measured]:
    """Verdicts on a search, in the form that a measurement has."""
    return [Measured(_Foregone(Static(checks, repr(checks))), None)]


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
) -> tuple[State, list[PyTree]]:
    """Measure each in turn, at the deployed precision. Whatever they flip counts in the result."""
    # They have few jobs, and would leave an accelerator's tile mostly idle.
    placement = problem.placement.capped(FIRST_SAMPLE // 2)
    problem = replace(problem, bfloat16_search=False, placement=placement)
    state = replace(state, before_checks=problem.compute(_flipped, state))
    key = problem.key_for(Purpose.CHECKS)
    evidence = []
    for number, check in enumerate(checks):
        state, found = check.measure(problem, state, jax.random.fold_in(key, np.int32(number)))
        evidence.append(found)
    return state, evidence


def _flipped(state: State) -> Array:
    return state.flipped


def verdicts(
    measured: Sequence[Measured], *, any_correct: bool = True, exact: bool = False
) -> list[Check]:
    """Judge evidence on the host.

    Args:
        measured: The checks, and their evidence as NumPy arrays.
        any_correct: Whether any row could be attacked. If not, the masking checks saw nothing.
        exact: Whether no row survives. The figure is then exact, whatever the search missed.
    """
    checks = []
    for check, evidence in measured:
        for verdict in check.verdicts(evidence):
            if not any_correct and verdict.name in MASKING_CHECKS:
                verdict = Check(verdict.name, Verdict.INCONCLUSIVE, _NONE_CORRECT, _CHECK_THE_DATA)
            elif exact and verdict.withholds and check.tests_search:
                verdict = skipped(verdict.name, f"{_EXACT} {verdict.finding}")
            checks.append(verdict)
    return checks


def is_exact(state: State) -> Bool[ArrayLike, ""]:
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
