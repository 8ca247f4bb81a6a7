"""A search between its checks: adapt, search, check, and adapt again if the checks call for it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxrobust.attacks.base import Attack
from jaxrobust.checks.challenge import NO_SURVIVOR
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.gradient.measurement import MOST_PASSES
from jaxrobust.checks.model import FastGradient, Gradient, check_model
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.checks.suite import (
    MASKING_CHECKS,
    excused,
    gradient_check,
    is_exact,
    switched_off,
    without_gradient,
)
from jaxrobust.errors import NotDifferentiableError
from jaxrobust.host.adaptation import Adapter, Around
from jaxrobust.host.session import Session
from jaxrobust.models.host import has_gradient
from jaxrobust.models.model import Model
from jaxrobust.objectives.losses import margin
from jaxrobust.runtime.paced import PacedDriver
from jaxrobust.runtime.rehearsal import Rehearsal
from jaxrobust.stages.stage import Stage

_TINY_LOGITS = 1e-6


def checked_search(
    session: Session,
    stages: Sequence[Stage],
    search: Callable[[Adapter], None],
    checks: Sequence[SanityCheck] | None,
    *,
    adapt: bool,
    trial: Attack,
    around: Around | None = None,
) -> tuple[list[Check], Adapter]:
    """Give the checks of the search that gave the result, and what was adapted.

    Args:
        session: The run.
        stages: Those that `search` runs.
        search: Searches.
        checks: Those of the search, or `None` if checks are off.
        adapt: Whether to look for repairs.
        trial: The short attack that they are tried with.
        around: Wraps the step that measures `checks`.
    """
    model = check_model(session.state.clean.outputs, session.problem.rows.x)
    guided = has_gradient(session.problem.guide)
    session.stages = stages

    def search_again() -> None:
        session.suffix = ", adapted"
        search(adapter)

    options: dict[str, Any] = {"adapt": adapt, "trial": trial, "around": around}
    with prepared(session, stages, checks, **options) as (adapter, gradient):
        search(adapter)
        if checks is None:
            return switched_off(), adapter
        if gradient is None and is_exact(session.state):
            gradient = [skipped("gradient", NO_SURVIVOR)]
        elif gradient is None:
            gradient = adapter.prepare()
            if adapter.adaptations:
                search_again()
        later = session.check(checks, around) if guided else without_gradient()
    later = excused(later, is_exact(session.state))
    failed = [check for check in later if check.verdict == Verdict.FAIL]
    masked = [check for check in failed if check.name in (*MASKING_CHECKS, "surrogate")]
    if masked and (again := adapter.escalate(masked)) is not None:
        search_again()
        gradient, later = again, session.check(checks, around)
    session.suffix = ""
    exact = is_exact(session.state)
    fast = session.check([FastGradient()]) if model.passed and guided and not exact else []
    return [model, *excused([*gradient, *fast, *later], exact)], adapter


@contextlib.contextmanager
def prepared(
    session: Session,
    stages: Sequence[Stage],
    checks: Sequence[SanityCheck] | None,
    *,
    adapt: bool,
    trial: Attack,
    around: Around | None = None,
) -> Iterator[tuple[Adapter, list[Check] | None]]:
    """Choose a gradient and give its checks, while the programs to come are being compiled.

    Under a time limit, a gradient with no obstacles is checked after the search, and so has no
    checks yet. On a large model they would take all the time that there is for a first answer.
    """
    guided = has_gradient(session.problem.guide)
    session.outlook.checked = bool(checks and guided)
    gradient_checks = partial(_gradient_checks, session, stages) if checks and guided else None
    adapter = Adapter(session, adapt and guided, trial, gradient_checks, around)
    # Tracing the checks would put off the first attack, and a time limit may never let them run.
    unlimited = np.isinf(session.watch.limit)
    ahead = [*checks, FastGradient()] if checks and guided and unlimited else []
    driver = session.problem.driver
    assert isinstance(driver, PacedDriver)
    # A run that goes on keeps the order of its journal, whatever its own limit.
    hurries = np.asarray(gradient_checks is not None and not (unlimited or adapter.is_suspect))
    hurries = driver.journal.remember("order", lambda: {"hurries": hurries})["hurries"]
    with contextlib.closing(Rehearsal(driver)) as rehearsal:
        if not adapter.obstacles:  # The gradient will most likely be taken as it is.
            with contextlib.suppress(NotDifferentiableError):
                session.rehearse(rehearsal, stages, ahead)
        gradient = None if hurries else adapter.prepare()
        if session.state.open.any():
            session.rehearse(rehearsal, stages, ahead)
        yield adapter, gradient


def _gradient_checks(session: Session, stages: Sequence[Stage], guide: Model) -> list[Check]:
    problem, outputs = session.problem, session.state.clean.outputs
    if not (outputs < np.inf).all():
        return [skipped("gradient", "The model check failed.", required=True)]
    # Differences of a softmax's loss cannot resolve logits that are all nearly equal.
    tiny = problem.goal.classifies and np.abs(outputs).max() < _TINY_LOGITS
    check = Gradient((margin,)) if tiny else gradient_check(problem, stages)
    if not problem.driver.journal.is_replaying:
        session.watch.require(MOST_PASSES * len(check.losses))
    return session.check([check], lambda step: lambda p, s: step(replace(p, repaired=guide), s))
