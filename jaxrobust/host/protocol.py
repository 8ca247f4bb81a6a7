"""The protocol on the host, which repairs a gradient before the search, or after a failed check."""

from typing import Any

import numpy as np

from jaxrobust.attacks.base import Attack
from jaxrobust.checks.challenge import NO_SURVIVOR
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.model import FastGradient, Gradient, check_model
from jaxrobust.checks.suite import (
    MASKING_CHECKS,
    Measured,
    foregone,
    gradient_check,
    is_exact,
    run_checks,
    verdicts,
)
from jaxrobust.core.problem import Problem
from jaxrobust.core.search import finish
from jaxrobust.core.state import State
from jaxrobust.host.adaptation import Adapter
from jaxrobust.host.detector import Evasion
from jaxrobust.host.reporter import Reporter
from jaxrobust.host.reporting import randomness_of
from jaxrobust.host.session import Session
from jaxrobust.models.host import has_gradient
from jaxrobust.objectives.evasion import Evade
from jaxrobust.objectives.losses import margin
from jaxrobust.protocol.plan import Plan
from jaxrobust.protocol.protocol import Protocol, conclude
from jaxrobust.protocol.run import StepWrapper
from jaxrobust.stages.presets import smooth
from jaxrobust.stages.round import guided
from jaxrobust.stages.stage import run_stages

TRIAL_ATTACK = smooth(30)
"""What repairs are tried with, on a sample."""
LONG_ATTACK = smooth(100)
"""What the best of them then give every row."""
_TINY_LOGITS = 1e-6


class AdaptiveProtocol(Protocol):
    """Carries out a plan with the best gradient that it can find.

    Args:
        session: Holds the state.
        plan: The stages and the checks.
        wrapper: As in `Protocol`.
        trial: The short attack that repairs are tried with.
        reporter: Is kept up to date, for a report of a run that stops early.

    Attributes:
        adapter: Chooses the gradient.
        evasion: With a detector, balances its score against the logits.
        searched: Which rows had been flipped when the search ended.
    """

    run: Session

    def __init__(
        self,
        session: Session,
        plan: Plan,
        wrapper: StepWrapper | None = None,
        trial: Attack = TRIAL_ATTACK,
        reporter: Reporter | None = None,
    ) -> None:
        super().__init__(session, plan, wrapper)
        self.evasion = Evasion(session) if isinstance(session.problem.goal, Evade) else None
        is_guided = has_gradient(session.problem.guide)
        self.is_checked = plan.is_checked and is_guided
        gradient = self._gradient_check() if self.is_checked else None
        self.adapter = Adapter(session, plan.adapt and is_guided, trial, gradient, wrapper)
        self.searched: np.ndarray = session.state.flipped
        self._reporter = reporter
        self._is_chosen = False
        self._is_second_search = False
        session.forecast.is_checked = self.is_checked

    def evaluate(self) -> list[Check]:
        """Choose a gradient, carry out the plan, and give the verdicts."""
        session = self.run
        self.prepare()
        measured = self.carry_out()
        session.suffix = ""
        model = check_model(session.state.clean.outputs, session.problem.rows.x)
        return conclude(
            model, measured, any_correct=bool(session.correct.any()), exact=self._is_exact
        )

    def measure_defence(self) -> dict[str, Any]:
        """The report's fields on the defence. A detector's trade-off takes further attacks."""
        problem = self.run.problem
        return {
            **self._adaptations(),
            "randomness": self.frozen
            and randomness_of(problem.eot_samples, self.noise, self.frozen),
            "detection": self.evasion and self.evasion.trade_off(guided(LONG_ATTACK, problem)),
        }

    def prepare(self) -> None:
        """Choose the gradient, while the search's programs are compiled in the background.

        Under a time limit, a gradient with no obstacles is checked after the search. On a large
        model that check would take all the time that there is for a first answer.
        """
        session = self.run
        is_limited = np.isfinite(session.monitor.limit)
        hurries = self.is_checked and is_limited and not self.adapter.is_suspect
        # A run that goes on keeps the order of its journal, whatever its own limit.
        order = session.folder.journal.remember("order", lambda: {"hurries": np.asarray(hurries)})
        if not self.adapter.obstacles:  # The gradient will most likely be taken as it is.
            session.compile_ahead(self._later_steps)
        if not order["hurries"]:
            self._choose()
        if self.adapter.obstacles and session.state.open.any():
            session.compile_ahead(self._later_steps)

    def search(self) -> None:
        """Run the stages, and then follow up the repairs that did well in their trials."""
        session = self.run
        self.choose_draws()
        if self._reporter is not None:
            self._reporter.gradient_checks = verdicts(self.adapter.gradient)
            self._reporter.fields |= self._adaptations()
            if not self._is_second_search:
                self._reporter.inherit_points()
        session.search(self.plan.stages)
        if not session.problem.nearest:
            self.adapter.run_best_repairs(LONG_ATTACK)
        self.searched = session.state.flipped

    def choose_draws(self) -> None:
        """Choose a detector's weight too."""
        super().choose_draws()
        if self.evasion is not None and not self._is_second_search:
            self.evasion.balance(guided(TRIAL_ATTACK, self.run.problem))

    def check(self) -> tuple[list[Measured], list[Measured]]:
        """After signs of masking, try the other repairs, and search again if one does better."""
        gradient, search = super().check()
        found = verdicts(search, any_correct=bool(self.run.correct.any()), exact=self._is_exact)
        failed = [check for check in found if check.verdict == Verdict.FAIL]
        masked = [check for check in failed if check.name in (*MASKING_CHECKS, "surrogate")]
        if masked and self.adapter.escalate(masked):
            self._search_again()
            return super().check()
        return gradient, search

    def check_gradient(self) -> list[Measured]:
        """Give the checks that were made when the gradient was chosen.

        Under a time limit it may not be chosen yet. It is now, and if it needs a repair, the whole
        search is made again.
        """
        if self._is_chosen:
            return self.adapter.gradient
        if self._is_exact:
            return foregone(skipped("gradient", NO_SURVIVOR))
        self._choose()
        if self.adapter.adaptations:
            self._search_again()
        return self.adapter.gradient

    def check_fast_gradient(self) -> list[Measured]:
        """It is left out where it could not matter."""
        return [] if self._is_exact else super().check_fast_gradient()

    @property
    def _is_exact(self) -> bool:
        return bool(is_exact(self.run.state))

    def _choose(self) -> None:
        self.adapter.choose()
        self._is_chosen = True

    def _search_again(self) -> None:
        self._is_second_search = True
        self.run.suffix = ", adapted"
        self.search()

    def _adaptations(self) -> dict[str, Any]:
        return {"obstacles": self.adapter.obstacles, "adaptations": tuple(self.adapter.adaptations)}

    def _gradient_check(self) -> Gradient | Check:
        problem = self.run.problem
        outputs = self.run.state.clean.outputs
        if not (outputs < np.inf).all():
            return skipped("gradient", "The model check failed.", required=True)
        # Differences of a softmax's loss cannot resolve logits that are all nearly equal.
        if problem.goal.classifies and np.abs(outputs).max() < _TINY_LOGITS:
            return Gradient((margin,))
        return gradient_check(problem, self.plan.stages)

    def _later_steps(self, problem: Problem, state: State) -> None:
        """Under a limit, tracing the checks would put off the first attack."""
        run_stages(problem, state, problem.key, self.plan.stages)
        if self.is_checked and np.isinf(self.run.monitor.limit):
            gradient = [] if self._is_chosen else [gradient_check(problem, self.plan.stages)]
            run_checks(problem, state, [*gradient, *self.plan.search_checks(), FastGradient()])
            finish(problem, state)
