"""Trying repairs of the gradient against the real model, and searching with the one that works."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrobust.attacks.base import Attack
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.sample import FIRST_SAMPLE
from jaxrobust.core.problem import Problem
from jaxrobust.errors import NotDifferentiableError
from jaxrobust.host.session import Session
from jaxrobust.host.trials import Candidate, Trial, Trials
from jaxrobust.models.combine import parts_of, with_alarm
from jaxrobust.models.model import Model
from jaxrobust.reports.parts import Adaptation
from jaxrobust.stages.round import guided
from jaxrobust.transforms.repairs.obstacles import Diagnosis, Obstacle, diagnose
from jaxrobust.transforms.repairs.repair import USUAL_WIDTH, Plan, averaged, follow_plan, sites_of

_WIDTHS = (USUAL_WIDTH, 0.03, 1.0)
_SOFT_KINDS = ("comparison", "sign", "selection", "saturation", "lookup")
_ROUGH_KINDS = ("comparison", "selection")
_MOST_CHECKED, _MOST_RUNNERS_UP = 4, 2
_WIDEST_REACH = 0.3
_SMOOTH = "smooth surrogate derivatives (BPDA)"

GradientChecks = Callable[[Model], list[Check]]


class Adapter:
    """Chooses the problem's `repaired` model.

    Args:
        session: The run.
        enabled: Whether to adapt at all. A user's search model is never repaired.
        attack: The short search that candidates are tried with.
        check: Gives a model's gradient checks, or `None` if checks are off.

    Attributes:
        adaptations: What did not pass as given, and what was done about it.
    """

    def __init__(
        self,
        session: Session,
        enabled: bool,
        attack: Attack,
        check: GradientChecks | None,
    ) -> None:
        self.session, self.attack, self.check = session, attack, check
        problem = session.problem
        self.adaptations: list[Adaptation] = []
        self._given = Candidate("the model's own gradient", problem.guide)
        self._checked: dict[str, list[Check]] = {}
        self._chosen, self._differentiable = self._given, True
        self._parts = parts_of(problem.model)
        self._found: list[Diagnosis] = []
        if enabled and problem.search_model is None and session.correct.any():
            rows, reach = problem.rows, _reach(problem)
            found = [diagnose(m, rows.x, problem.key, reach, rows.context) for m in self._parts]
            # Only a classifier has logits to go back to.
            self._found = [
                f._replace(tail=None) if i or not problem.goal.classifies else f
                for i, f in enumerate(found)
            ]
        self._has_tail = any(found.tail for found in self._found)

    @property
    def obstacles(self) -> tuple[Obstacle, ...]:
        """What hides the gradient."""
        return tuple(dict.fromkeys(o for found in self._found for o in found.obstacles))

    @property
    def is_suspect(self) -> bool:
        """Whether repairs are to be tried even if the gradient passes its check."""
        purifies = any(found.loop for found in self._found)
        return self._has_tail or purifies or any(o.kind != "random" for o in self.obstacles)

    @property
    def checks(self) -> list[Check]:
        """Those of the chosen gradient, if it has been checked."""
        return self._checked.get(self._chosen.name, [])

    def prepare(self) -> list[Check]:
        """Choose a gradient before the search, and give the checks of the one chosen."""
        checks = self._checked[self._given.name] = self._check_as_given()
        failed = [check for check in checks if check.withholds]
        if not self._found or not (failed or self.is_suspect):
            return checks
        rough = any(check.verdict == Verdict.INCONCLUSIVE for check in failed)
        rough |= any(obstacle.kind in _ROUGH_KINDS for obstacle in self.obstacles)
        self._try(self._trials.race, rough)
        best = self._best()
        if best and not self._passes(best.candidate) and self.session.state.open.any():
            self._try(self._trials.exhaust, rough)
            best = self._best()
        return checks if best is None else self._adopt(best, failed)

    def escalate(self, failed: Sequence[Check]) -> list[Check] | None:
        """After signs of masking, try what is left. If that does better, give its checks."""
        if not self._found:
            return None
        self._try(self._trials.exhaust, with_average=True)
        current = self._trials.of(self._chosen)
        best = current and self._best(better_than=current.score[0])
        return None if best is None else self._adopt(best, failed)

    def follow_up(self, attack: Attack) -> None:
        """Give all survivors what the sample had in the trials that mattered.

        Those are the chosen candidate's, and any that did to some row what that one could not.
        """
        if not self._found or (best := self._trials.of(self._chosen)) is None:
            return
        others = [t for t in self._trials.ranked() if t.adds_to([best])]
        for name, model, _ in (trial.candidate for trial in [best, *others[:_MOST_RUNNERS_UP]]):
            rows, attack = (
                np.flatnonzero(self.session.state.open),
                guided(attack, self.session.problem),
            )
            self.session.attack(f"every row: {name}", attack, rows, model=model)

    @functools.cached_property
    def _trials(self) -> Trials:
        return Trials(self.session, self.attack)

    def _check_as_given(self) -> list[Check]:
        try:
            return [] if self.check is None else self.check(self._given.model)
        except NotDifferentiableError as error:
            if not self._found:
                raise
            self._differentiable = False
            finding, _, advice = str(error).partition(". ")
            return [Check("gradient", Verdict.FAIL, f"{finding}.", advice)]

    def _mended(self, plan: Callable[[Diagnosis], Plan]) -> Model:
        """A classifier and its detector are repaired apart, so that each can have its stages."""
        parts = [follow_plan(m, plan(f)) for m, f in zip(self._parts, self._found, strict=True)]
        return parts[0] if len(parts) == 1 else with_alarm(*parts)

    def _repairs(self) -> Iterator[Candidate]:
        def candidate(name: str, width: float = USUAL_WIDTH, bypass: str = "") -> Candidate:
            def plan(f: Diagnosis) -> Plan:
                head = f.head if bypass == "head" else None
                loop = f.loop if bypass == "loop" else None
                return Plan(sites_of(f.obstacles), width, head, f.tail, loop)

            name += ", taken at the logits" * self._has_tail
            return Candidate(name, self._mended(plan), self._has_tail)

        kinds = {site.kind for site in sites_of(self.obstacles)}
        if kinds.intersection(_SOFT_KINDS):
            yield from (candidate(f"{_SMOOTH} of width {width:g}", width) for width in _WIDTHS)
        elif kinds or self._has_tail:
            yield candidate("straight-through derivatives (BPDA)" if kinds else self._given.name)
        if any(found.head for found in self._found):
            yield candidate("BPDA around the preprocessing", bypass="head")
        if any(found.loop for found in self._found):
            yield candidate("the mean gradient over a purifier's iterates", bypass="loop")

    def _try(self, run: Callable[[Sequence[Candidate]], None], with_average: bool) -> None:
        session, found, trials = self.session, self._found[0], self._trials
        if self._has_tail:
            session.change(logit_model=self._mended(lambda found: Plan(tail=found.tail)))
        given, known = [self._given] * self._differentiable, {self._given.name, *trials.untraceable}
        # A gradient that has failed its check comes last, however cheap it is.
        sound = self._passes(self._given)
        run([*self._repairs(), *given * sound])
        run(given * (not sound))
        if with_average and trials.ranked() and not session.problem.model.stochastic:
            name, model, skips_tail = trials.ranked()[0].candidate
            if not model.nearby_points:
                threat = self.session.problem.threat  # An attack goes beyond the data's range.
                nearby = averaged(model, found.reach, (threat.lower, threat.upper))
                run([Candidate(f"{name}, averaged over nearby points", nearby, skips_tail)])
        for name, error in trials.untraceable.items():
            if name not in known:
                why = f"The model could not be differentiated with {name}: {error}"
                self.adaptations.append(Adaptation("obstacles", why, "That repair was left out."))

    def _best(self, better_than: float = -1) -> Trial | None:
        """The best trial whose gradient passes its check, if one is nearly the best."""
        ranked = [trial for trial in self._trials.ranked() if trial.score[0] > better_than]
        good = [t for t in ranked if t.is_near(ranked[0])]
        passing = (trial for trial in good[:_MOST_CHECKED] if self._passes(trial.candidate))
        return next(passing, good[0]) if good else None

    def _passes(self, candidate: Candidate) -> bool:
        if candidate.name not in self._checked:
            self._checked[candidate.name] = self._checks_of(candidate)
        return not any(check.withholds for check in self._checked[candidate.name])

    def _checks_of(self, candidate: Candidate) -> list[Check]:
        checks = [] if self.check is None else self.check(candidate.model)
        if not candidate.model.nearby_points:
            return checks
        why = "The loss is too rough for finite differences, so the attacks average its gradient."
        excused: dict[str, Any] = {
            "verdict": Verdict.SKIPPED,
            "finding": why,
            "next_step": "",
            "required": False,
        }
        return [replace(c, **excused) if c.verdict == Verdict.INCONCLUSIVE else c for c in checks]

    def _adopt(self, trial: Trial, failed: Sequence[Check]) -> list[Check]:
        self._chosen = chosen = trial.candidate
        repaired = None if chosen is self._given else chosen.model
        self.session.problem = replace(self.session.problem, repaired=repaired)
        if self._has_tail and not chosen.skips_tail:
            self.session.change(logit_model=None)
        problem = self.session.problem
        action = f"The attacks used {chosen.name}. In a trial, that {_in_words(trial, problem)}"
        action = "No repair did better. " * (chosen is self._given) + action
        if (given := self._trials.of(self._given)) and chosen is not self._given:
            action += f", against {_size(given)} with {self._given.name}"
        faults = [(check.name, check.finding) for check in failed]
        suspicion = "obstacles", "The model has steps whose gradient can mislead an attack."
        for name, finding in faults or [suspicion]:
            self.adaptations.append(Adaptation(name, finding, f"{action}."))
        return self._checked[chosen.name]


def _in_words(trial: Trial, problem: Problem) -> str:
    """What a trial did."""
    if trial.by_metric:
        return f"made the mean {problem.goal.metric_name} worse by {_size(trial)}"
    broke = f"broke {_size(trial)} of {len(trial.effect)} inputs"
    return broke + " on the average draw" * problem.model.stochastic


def _size(trial: Trial) -> str:
    return f"{trial.effect.mean():.3g}" if trial.by_metric else f"{trial.score[0]:g}"


def _reach(problem: Problem) -> np.ndarray | None:
    """About how far a step of the attack moves each feature, if the threat says."""
    threat, x = problem.threat, problem.rows.x[:FIRST_SAMPLE].astype(np.float32)
    if np.isinf(threat.eps).any():
        return None
    spread = np.ptp(x, axis=0) if x.ndim == 2 else np.ptp(x)
    free = np.broadcast_to(True if threat.mask is None else threat.mask, x[:1].shape)[0]
    order = {"L2": 0.5, "L1": 1, "L0": 1}.get(threat.name, 0)
    even = np.broadcast_to(threat.eps, x[:1].shape)[0] / max(free.sum(), 1) ** order
    return (free * np.minimum(even, _WIDEST_REACH * spread) / 2).astype(np.float32)
