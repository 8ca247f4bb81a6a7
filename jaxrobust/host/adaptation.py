"""Trying repairs of the gradient against the real model, and searching with the one that works."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import PyTree

from jaxrobust.attacks.base import Attack
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.model import Gradient
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.checks.suite import Measured, foregone, verdicts
from jaxrobust.checks.surrogate import Surrogates
from jaxrobust.core.problem import Problem
from jaxrobust.core.state import State
from jaxrobust.errors import NotDifferentiableError
from jaxrobust.host.candidates import AS_GIVEN, Repairs
from jaxrobust.host.session import Session
from jaxrobust.host.trials import Candidate, Trial, Trials
from jaxrobust.protocol.run import Step, StepWrapper
from jaxrobust.reports.parts import Adaptation
from jaxrobust.stages.round import guided
from jaxrobust.transforms.repairs.obstacles import Obstacle

_ROUGH_KINDS = ("comparison", "selection")
_MOST_CHECKED = 4
_MOST_RUNNERS_UP = 2


class Adapter:
    """Chooses the problem's `repaired` model.

    Args:
        session: The run.
        enabled: Whether to adapt at all. A user's search model is never repaired.
        attack: The short search that candidates are tried with.
        check: That of a gradient, or its verdict if that is foregone, or `None` if checks are off.
        wrapper: Gives the radius at which a surrogate has to predict its stage.

    Attributes:
        adaptations: What did not pass as given, and what was done about it.
    """

    def __init__(
        self,
        session: Session,
        enabled: bool,
        attack: Attack,
        check: Gradient | Check | None,
        wrapper: StepWrapper | None = None,
    ) -> None:
        self.session = session
        self.attack = attack
        self.check = check
        self.adaptations: list[Adaptation] = []
        self._wrapper = wrapper
        self._given = self._chosen = Candidate(AS_GIVEN, session.problem.guide)
        self._checked: dict[str, list[Measured]] = {}
        self._predictions: dict[str, list[Check]] = {}
        self._differentiable = True
        adapts = enabled and session.problem.search_model is None and session.correct.any()
        self._repairs = Repairs.of(session.problem) if adapts else Repairs(session.problem, (), [])

    @property
    def obstacles(self) -> tuple[Obstacle, ...]:
        """What hides the gradient."""
        return self._repairs.obstacles

    @property
    def is_suspect(self) -> bool:
        """Whether repairs are to be tried even if the gradient passes its checks."""
        return self._repairs.is_suspect

    @property
    def gradient(self) -> list[Measured]:
        """The check of the chosen gradient, if it has been checked."""
        return self._checked.get(self._chosen.name, [])

    def choose(self) -> None:
        """Check the model's own gradient, and if it fails or is suspect, try repairs."""
        self._checked[self._given.name] = self._check_as_given()
        if not self._repairs.found:
            return
        failed = self._objections(self._given)
        if not (failed or self.is_suspect):
            return
        rough = any(check.verdict == Verdict.INCONCLUSIVE for check in failed)
        rough |= any(obstacle.kind in _ROUGH_KINDS for obstacle in self.obstacles)
        self._try(self._trials.race, rough)
        best = self._best()
        if best and not self._passes(best.candidate) and self.session.state.open.any():
            self._try(self._trials.exhaust, rough)
            best = self._best()
        if best is not None:
            self._adopt(best, failed)

    def escalate(self, failed: Sequence[Check]) -> bool:
        """After signs of masking, try what is left, and say whether a better gradient was found.

        After a poor surrogate, any gradient that passes its checks is better.
        """
        if not self._repairs.found:
            return False
        self._try(self._trials.exhaust, with_average=True)
        if any(check.name == "surrogate" for check in failed):
            self._predictions.clear()  # A search for the nearest flips knows its radius only now.
            others = (t for t in self._trials.ranked() if t.candidate.name != self._chosen.name)
            best = next((trial for trial in others if self._passes(trial.candidate)), None)
        else:
            current = self._trials.of(self._chosen)
            best = current and self._best(better_than=current.score[0])
        if best is not None:
            self._adopt(best, failed)
        return best is not None

    def run_best_repairs(self, attack: Attack) -> None:
        """Give all survivors what the sample had in the trials that mattered.

        Those are the chosen candidate's, and any that did to some row what that one could not.
        """
        if not self._repairs.found or (best := self._trials.of(self._chosen)) is None:
            return
        others = [t for t in self._trials.ranked() if t.adds_to([best])]
        attack = guided(attack, self.session.problem)
        for name, model, *_ in (trial.candidate for trial in [best, *others[:_MOST_RUNNERS_UP]]):
            rows = np.flatnonzero(self.session.state.open)
            self.session.attack(f"every row: {name}", attack, rows, model=model)

    @functools.cached_property
    def _trials(self) -> Trials:
        return Trials(self.session, self.attack)

    def _check_as_given(self) -> list[Measured]:
        try:
            return self._check_gradient(self._given)
        except NotDifferentiableError as error:
            if not self._repairs.found:
                raise
            self._differentiable = False
            return foregone(Check("gradient", Verdict.FAIL, error.finding, error.advice))

    def _try(self, run: Callable[[Sequence[Candidate]], None], with_average: bool) -> None:
        session = self.session
        repairs = self._repairs
        trials = self._trials
        if repairs.has_tail:
            session.change(logit_model=repairs.logit_model())
        given = [self._given] if self._differentiable else []
        known = {self._given.name, *trials.untraceable}
        if self._passes(self._given):
            run([*repairs.candidates(), *given])
        else:  # A gradient that has failed its check comes last, however cheap it is.
            run(list(repairs.candidates()))
            run(given)
        if with_average and trials.ranked() and not session.problem.model.stochastic:
            leader = trials.ranked()[0].candidate
            if not (leader.model.nearby_points or leader.knows_edges):
                run([repairs.averaged(leader)])
        for name, error in trials.untraceable.items():
            if name not in known:
                why = f"The model could not be differentiated with {name}: {error}"
                self.adaptations.append(Adaptation("obstacles", why, "That repair was left out."))

    def _best(self, better_than: float = -1) -> Trial | None:
        """The best trial whose gradient passes its check, if one is nearly the best."""
        ranked = [trial for trial in self._trials.ranked() if trial.score[0] > better_than]
        good = [t for t in ranked if t.is_near(ranked[0])]
        preferred = sorted(good, key=lambda trial: not trial.candidate.knows_edges)
        passing = (trial for trial in preferred[:_MOST_CHECKED] if self._passes(trial.candidate))
        return next(passing, good[0]) if good else None

    def _passes(self, candidate: Candidate) -> bool:
        return not self._objections(candidate)

    def _objections(self, candidate: Candidate) -> list[Check]:
        """The checks of its gradient that do not pass, or else those of its surrogates."""
        name = candidate.name
        if name not in self._checked:
            self._checked[name] = self._check_gradient(candidate)
        if failed := [check for check in verdicts(self._checked[name]) if check.withholds]:
            return failed
        if name not in self._predictions:
            self._predictions[name] = verdicts(
                self._measure(Surrogates(), candidate, self._wrapper)
            )
        return [check for check in self._predictions[name] if check.withholds]

    def _check_gradient(self, candidate: Candidate) -> list[Measured]:
        if isinstance(self.check, Gradient):
            return self._measure(self.check, candidate)
        return [] if self.check is None else foregone(self.check)

    def _measure(
        self, check: SanityCheck, candidate: Candidate, wrapper: StepWrapper | None = None
    ) -> list[Measured]:
        """Measure a check as if the candidate had been chosen."""
        repaired = None if candidate is self._given else candidate.model

        def with_candidate(step: Step[PyTree]) -> Step[PyTree]:
            def changed(problem: Problem, state: State) -> tuple[State, PyTree]:
                return step(replace(problem, repaired=repaired), state)

            return changed if wrapper is None else wrapper(changed)

        return self.session.check([check], with_candidate)

    def _adopt(self, trial: Trial, failed: Sequence[Check]) -> None:
        self._chosen = chosen = trial.candidate
        repaired = None if chosen is self._given else chosen.model
        self.session.problem = replace(self.session.problem, repaired=repaired)
        if self._repairs.has_tail and not chosen.skips_tail:
            self.session.change(logit_model=None)
        problem = self.session.problem
        action = f"The attacks used {chosen.name}. In a trial, that {_in_words(trial, problem)}"
        if chosen is self._given:
            action = f"No repair did better. {action}"
        elif given := self._trials.of(self._given):
            action += f", against {_size(given)} with {self._given.name}"
        faults = [(check.name, check.finding) for check in failed]
        suspicion = "obstacles", "The model has steps whose gradient can mislead an attack."
        for name, finding in faults or [suspicion]:
            self.adaptations.append(Adaptation(name, finding, f"{action}."))


def _in_words(trial: Trial, problem: Problem) -> str:
    """What a trial did."""
    if trial.by_metric:
        return f"made the mean {problem.goal.metric_name} worse by {_size(trial)}"
    broke = f"broke {_size(trial)} of {len(trial.effect)} inputs"
    return f"{broke} on the average draw" if problem.model.stochastic else broke


def _size(trial: Trial) -> str:
    return f"{trial.effect.mean():.3g}" if trial.by_metric else f"{trial.score[0]:g}"
