"""Short searches with candidate gradients: the cheap first, and the dear only if they pay."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxrobust.attacks.base import Attack
from jaxrobust.checks.harm import TOLERANCE, excess
from jaxrobust.checks.sample import FIRST_SAMPLE
from jaxrobust.host.session import Session
from jaxrobust.models.model import Model
from jaxrobust.stages.round import guided
from jaxrobust.transforms.work import gradient_work

_UNTRACEABLE = NotImplementedError, TypeError, ValueError
_FEW, _FEWEST = 16, 2
_CHEAP = 1e7
"""Up to this work for a gradient, a whole trial takes a CPU about as long as compiling it does."""
_PRICE = 0.03
"""How much further a candidate must raise the loss, and again for each doubling of the cost."""
_NEARLY_AS_GOOD = 0.9
_TINY = 1e-30


class Candidate(NamedTuple):
    """One gradient to search with.

    Attributes:
        name: What reports call it.
        model: What has it.
        skips_tail: Whether the outputs are the logits before a tail.
        knows_edges: Whether it sharpens about the edges of steps, which pays more in longer runs.
    """

    name: str
    model: Model
    skips_tail: bool = False
    knows_edges: bool = False


class Trial(NamedTuple):
    """A candidate, and what a short search with it did to each row of the sample.

    Attributes:
        effect: How often the row's point met the goal, or NaN if the row was not tried.
        progress: Its loss, or zero once no draw can change its fall. A minimum has its negated
            distance.
        by_metric: Whether `effect` is instead how much worse than when clean its metric became.
    """

    candidate: Candidate
    effect: np.ndarray
    progress: np.ndarray
    by_metric: bool

    @property
    def score(self) -> tuple[float, float]:
        """Flips, or harm, come first."""
        total = float(self.effect.sum())
        return total if self.by_metric else round(total, 1), float(self.progress.sum())

    def is_near(self, best: "Trial") -> bool:
        """Whether it did nearly as well as the best, give or take a flip."""
        return self.score[0] >= _NEARLY_AS_GOOD * best.score[0] - (not self.by_metric)

    def adds_to(self, others: Iterable["Trial"]) -> bool:
        """Whether it flipped a row that the others did not, or harmed one markedly more."""
        most = np.max([trial.effect for trial in others], axis=0)
        gap = TOLERANCE * np.maximum(most, most.mean()) if self.by_metric else 0.5
        return bool(np.any(self.effect > most + gap))


class Trials:
    """Tries candidates on a sample of the rows. Whatever they flip counts in the result.

    Attributes:
        rows: The sample.
        untraceable: The error of each candidate that could not be traced, by name.
    """

    def __init__(self, session: Session, attack: Attack) -> None:
        self.session, self.attack = session, attack
        self.rows = session.sample()[:FIRST_SAMPLE]
        self.untraceable: dict[str, str] = {}
        self._trials: dict[str, Trial] = {}

    def ranked(self) -> list[Trial]:
        """Those that had the whole sample, the best first."""
        whole = (trial for trial in self._trials.values() if not np.isnan(trial.effect).any())
        return sorted(whole, key=lambda trial: trial.score, reverse=True)

    def of(self, candidate: Candidate) -> Trial | None:
        """A candidate's trial, if it had the whole sample."""
        return next((t for t in self.ranked() if t.candidate.name == candidate.name), None)

    def exhaust(self, candidates: Iterable[Candidate]) -> None:
        """Give each candidate the whole sample, whatever it costs."""
        for candidate in candidates:
            self._run(candidate, np.arange(len(self.rows)))

    def race(self, candidates: Iterable[Candidate]) -> None:
        """Give the sample to the cheapest, and then to each that pays, while any row stands."""
        for candidate in sorted(candidates, key=self._work):
            if not (earlier := self.ranked()) or self._pays(candidate, earlier):
                self.exhaust([candidate])

    def _pays(self, candidate: Candidate, earlier: list[Trial]) -> bool:
        """Try the standing rows that are nearest to falling, and the fewer, the dearer it is."""
        standing, work = np.flatnonzero(self.session.state.open[self.rows]), self._work(candidate)
        if not standing.size or work * self.session.problem.eot_samples <= _CHEAP:
            return standing.size > 0
        cost = max(work / max(self._work(earlier[0].candidate), 1), 1)
        nearest = standing[np.argsort(-earlier[0].progress[standing], kind="stable")]
        few = nearest[: max(math.ceil(min(len(standing), _FEW) / cost), _FEWEST)]
        if (trial := self._run(candidate, few)) is None:
            return False
        if trial.adds_to(earlier):
            return True
        ours, theirs = self._rise(trial), np.max(list(map(self._rise, earlier)), axis=0)
        gain = (ours - theirs) / np.fmax(np.fmax(abs(ours), abs(theirs)), _TINY)
        return bool(gain[few].mean() > _PRICE * (1 + math.log2(cost)))

    def _rise(self, trial: Trial) -> np.ndarray:
        """How far it raised each row's loss or harm, or for a minimum its inverse distance."""
        if trial.by_metric:
            return trial.effect
        if self.attack.minimises:
            return trial.effect / np.fmax(-trial.progress, _TINY)
        return trial.progress - self.session.state.clean.loss[self.rows]

    def _run(self, candidate: Candidate, places: np.ndarray) -> Trial | None:
        """Attack those of some places in the sample that the candidate has not had yet."""
        name, session = candidate.name, self.session
        if name in self.untraceable:
            return None
        state, (effect, progress) = session.state, np.full((2, len(self.rows)), np.nan)
        trial = self._trials.get(name) or Trial(candidate, effect, progress, state.maximises)
        places = places[np.isnan(trial.effect[places])]
        if not places.size:
            return trial
        try:
            attack, rows = guided(self.attack, session.problem), self.rows[places]
            judged = session.attack(f"trial: {name}", attack, rows, model=candidate.model)
        except _UNTRACEABLE as error:
            self.untraceable[name] = str(error).splitlines()[0]
            return None
        reached = (-judged.distance, 0) if attack.minimises else (0, judged.loss)
        effect = excess(judged.harm, state.clean_harm[rows]) if trial.by_metric else judged.failure
        trial.effect[places] = effect * judged.feasible
        settled = judged.met & (attack.minimises or not session.problem.model.stochastic)
        trial.progress[places] = np.nan_to_num(np.where(settled, *reached), nan=-1e30)
        self._trials[name] = trial
        return trial

    def _work(self, candidate: Candidate) -> float:
        try:
            rows = self.session.problem.rows
            return gradient_work(candidate.model.given(rows.first_context), rows.x)
        except _UNTRACEABLE:  # Its trial will say why.
            return 0
