"""Trying repairs of the gradient against the real model, and searching with the one that works."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxrobust.attacks.base import Attack
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.sample import FIRST_SAMPLE
from jaxrobust.core.problem import Problem
from jaxrobust.errors import NotDifferentiableError
from jaxrobust.host.session import Session
from jaxrobust.models.combine import parts_of, with_alarm
from jaxrobust.models.model import Model
from jaxrobust.reports.parts import Adaptation
from jaxrobust.stages.round import guided
from jaxrobust.transforms.repairs.obstacles import Diagnosis, Obstacle, diagnose
from jaxrobust.transforms.repairs.repair import USUAL_WIDTH, Plan, averaged, follow_plan, sites_of

_WIDTHS = (USUAL_WIDTH, 0.03, 1.0)
_SOFT_KINDS = ("comparison", "sign", "selection", "saturation", "lookup")
_ROUGH_KINDS = ("comparison", "selection")
_NEARLY_AS_GOOD, _MOST_CHECKED, _MOST_RUNNERS_UP = 0.9, 4, 2
_WIDEST_REACH = 0.3

GradientChecks = Callable[[Model], list[Check]]


class Candidate(NamedTuple):
    """One gradient to search with, and whether the outputs are the logits before a tail."""

    name: str
    model: Model
    skips_tail: bool = False


class Trial(NamedTuple):
    """A candidate, and what a short search with it did to each row of the sample."""

    candidate: Candidate
    failure: np.ndarray
    progress: float

    @property
    def score(self) -> tuple[float, float]:
        """Flips come first."""
        return round(float(self.failure.sum()), 1), self.progress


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
        self._given = Candidate("the gradient as given", problem.guide)
        self._trials: dict[str, Trial | None] = {}
        self._chosen, self._differentiable = self._given, True
        self._parts = parts_of(problem.model)
        self._found: list[Diagnosis] = []
        if enabled and problem.search_model is None and session.state.clean.correct.any():
            found = [diagnose(m, problem.rows.x, problem.key, _reach(problem)) for m in self._parts]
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

    def prepare(self) -> list[Check]:
        """Choose a gradient before the search, and give the checks of the one chosen."""
        checks = self._check_as_given()
        failed = [check for check in checks if check.withholds]
        if not self._found or not (failed or self._has_tail or self._blocked()):
            return checks
        rough = any(check.verdict == Verdict.INCONCLUSIVE for check in failed)
        self._try_all(with_average=rough or any(o.kind in _ROUGH_KINDS for o in self.obstacles))
        return self._choose(checks, failed)

    def escalate(self, failed: Sequence[Check]) -> list[Check] | None:
        """After signs of masking, try what is left. If that does better, give its checks."""
        if not self._found:
            return None
        self._try_all(with_average=True)
        current, ranked = self._trials.get(self._chosen.name), self._ranked()
        if current is None or ranked[0].score[0] <= current.score[0]:
            return None
        checks = self._choose([], failed, better_than=current.score[0])
        return checks if self._chosen is not current.candidate else None

    def follow_up(self, attack: Attack) -> None:
        """Give all survivors what the sample had in the trials that mattered.

        Those are the chosen candidate's, and any that flipped a row which that one did not.
        """
        if (best := self._trials.get(self._chosen.name)) is None:
            return
        others = [t for t in self._ranked() if (t.failure > best.failure + 0.5).any()]
        for name, model, _ in (trial.candidate for trial in [best, *others[:_MOST_RUNNERS_UP]]):
            rows, attack = (
                np.flatnonzero(self.session.state.open),
                guided(attack, self.session.problem),
            )
            self.session.attack(f"every row: {name}", attack, rows, model=model)

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        return self.session.sample()[:FIRST_SAMPLE]

    def _blocked(self) -> bool:
        return any(obstacle.kind != "random" for obstacle in self.obstacles)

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

    def _candidates(self) -> Iterator[Candidate]:
        def candidate(name: str, width: float = USUAL_WIDTH, stage: bool = False) -> Candidate:
            model = self._mended(
                lambda f: Plan(sites_of(f.obstacles), width, f.head if stage else None, f.tail)
            )
            return Candidate(name + ", on the logits" * self._has_tail, model, self._has_tail)

        kinds = {site.kind for site in sites_of(self.obstacles)}
        if kinds.intersection(_SOFT_KINDS):
            yield from (candidate(f"surrogates of width {width:g}", width) for width in _WIDTHS)
        elif kinds or self._has_tail:
            yield candidate("straight-through surrogates" if kinds else "the gradient as given")
        if any(found.head for found in self._found):
            yield candidate("BPDA around the preprocessing", stage=True)
        if self._differentiable:
            yield self._given

    def _try_all(self, with_average: bool) -> None:
        session, found = self.session, self._found[0]
        if self._has_tail:
            session.change(logit_model=self._mended(lambda found: Plan(tail=found.tail)))
        for candidate in self._candidates():
            self._try(candidate)
        if with_average and self._ranked() and not session.problem.model.stochastic:
            name, model, skips_tail = self._ranked()[0].candidate
            if not model.nearby_points:
                nearby = averaged(model, found.reach, found.bounds)
                self._try(Candidate(f"{name}, averaged over nearby points", nearby, skips_tail))

    def _try(self, candidate: Candidate) -> None:
        if candidate.name in self._trials:
            return
        try:
            name, attack = f"trial: {candidate.name}", guided(self.attack, self.session.problem)
            judged = self.session.attack(name, attack, self._rows, model=candidate.model)
        except (NotImplementedError, TypeError, ValueError) as error:
            self._trials[candidate.name] = None
            if candidate is not self._given:
                why = f"It could not be traced with {candidate.name}: {str(error).splitlines()[0]}"
                self.adaptations.append(Adaptation("obstacles", why, "That was left out."))
            return
        left = np.where(judged.met, 0, np.nan_to_num(judged.loss, nan=-1e30))
        progress = -judged.distance[judged.met].sum() if attack.minimises else left.mean()
        self._trials[candidate.name] = Trial(
            candidate, judged.failure * judged.feasible, float(progress)
        )

    def _ranked(self) -> list[Trial]:
        return sorted(filter(None, self._trials.values()), key=lambda t: t.score, reverse=True)

    def _choose(
        self, given: list[Check], failed: Sequence[Check], better_than: float = -1
    ) -> list[Check]:
        """Take the best candidate whose gradient passes its check, if one is nearly the best."""
        ranked = [trial for trial in self._ranked() if trial.score[0] > better_than]
        if not ranked:
            return given
        good = [t for t in ranked if t.score[0] >= _NEARLY_AS_GOOD * ranked[0].score[0] - 1]
        checked = []
        for trial in good[:_MOST_CHECKED]:
            as_given = trial.candidate is self._given and given
            checked.append((trial, given if as_given else self._checks_of(trial.candidate)))
            if not any(check.withholds for check in checked[-1][1]):
                checked = checked[-1:]
                break
        trial, checks = checked[0]
        self._adopt(trial, failed)
        return checks

    def _checks_of(self, candidate: Candidate) -> list[Check]:
        checks = [] if self.check is None else self.check(candidate.model)
        if not candidate.model.nearby_points:
            return checks
        why = "The loss is too rough to compare, so the search averages its gradient."
        excused: dict[str, Any] = {
            "verdict": Verdict.SKIPPED,
            "finding": why,
            "next_step": "",
            "required": False,
        }
        return [replace(c, **excused) if c.verdict == Verdict.INCONCLUSIVE else c for c in checks]

    def _adopt(self, trial: Trial, failed: Sequence[Check]) -> None:
        self._chosen = chosen = trial.candidate
        repaired = None if chosen is self._given else chosen.model
        self.session.problem = replace(self.session.problem, repaired=repaired)
        if self._has_tail and not chosen.skips_tail:
            self.session.change(logit_model=None)
        action = f"The search used {chosen.name}, "
        action += f"which flipped {trial.score[0]:g} of {len(self._rows)} rows in a trial"
        if (given := self._trials.get(self._given.name)) and chosen is not self._given:
            action += f", against {given.score[0]:g}"
        faults = [(check.name, check.finding) for check in failed]
        for name, finding in faults or [("obstacles", "The program has steps that can mislead.")]:
            self.adaptations.append(Adaptation(name, finding, f"{action}."))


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
