"""A detector inside the attacked system: its declaration, the loss's balance, and its trade-off."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike

from jaxrobust.arrays import setting
from jaxrobust.attacks.base import Attack
from jaxrobust.checks.sample import FIRST_SAMPLE
from jaxrobust.errors import InputError
from jaxrobust.host.session import Session
from jaxrobust.models.combine import with_alarm
from jaxrobust.models.model import Model, from_function, require_model
from jaxrobust.objectives.evasion import Evade
from jaxrobust.objectives.goals import read_goal
from jaxrobust.reports.evaluation import Detection, OperatingPoint

_BALANCES = (1, 8, 1 / 8, 64)
_FALSE_ALARM_RATES = (0.25, 0.1, 0.05, 0.01)


class Detector(eqx.Module):
    """A score for each input, above which it is flagged as an attack.

    Args:
        score: A model, or a JAX function of a batch, that gives one number a row. Of a two-class
            model it is the margin of class 1.
        threshold: A higher score raises the alarm.
    """

    score: Model
    threshold: Any

    def __init__(self, score: Model | Callable[..., Any], threshold: ArrayLike = 0.0) -> None:
        if not callable(score):
            raise InputError(f"A detector's score must be a model or a function: got {score!r}.")
        self.score = score if isinstance(score, Model) else from_function(score)
        self.threshold = setting(threshold, "threshold", low=-np.inf)


def guarded(model: Any, goal: Any, detector: Any) -> tuple[Any, Any]:
    """The model and the goal of the whole system. A bare score has the threshold 0."""
    if detector is None:
        return model, goal
    rule = read_goal(goal)
    if not rule.classifies:
        raise InputError(
            "detector= suits only misclassification and Targeted. With a custom goal or a ready "
            "one, put the detector's score in the loss and the success rule of a jrb.Goal."
        )
    detector = detector if isinstance(detector, Detector) else Detector(detector)
    evade = Evade(rule, detector.threshold, np.asarray(1, np.float32))
    return with_alarm(require_model(model), detector.score), evade


class Evasion:
    """Balances the loss of a session's `Evade` goal, and traces the detector's trade-off."""

    def __init__(self, session: Session) -> None:
        self.session, outputs = session, session.state.clean.outputs
        self._scores, top = outputs[:, -1].copy(), np.sort(outputs[:, :-1], axis=1)
        self._spread = float(np.mean(np.abs(self._scores - self.goal.threshold))) or 1.0
        self._set_weight((float(np.median(top[:, -1] - top[:, -2])) or 1.0) / self._spread)

    @property
    def goal(self) -> Any:
        """The problem's."""
        return self.session.problem.goal

    def balance(self, attack: Attack) -> None:
        """Try a few weights of the score against the logits, and keep the one that flips most."""
        rows, flips = self.session.sample()[:FIRST_SAMPLE], {}
        for factor in _BALANCES:
            goal = replace(self.goal, weight=np.asarray(factor * self.goal.weight, np.float32))
            name = f"trial: the detector's weight x {factor:g}"
            flips[factor] = self.session.attack(name, attack, rows, goal=goal).met.sum()
        self._set_weight(max(flips, key=flips.__getitem__) * self.goal.weight)

    def trade_off(self, attack: Attack) -> Detection:
        """Attack at other thresholds too. A point counts at every threshold that it is under."""
        session, own = self.session, float(str(self.goal.threshold))
        correct = session.correct
        lowest = self._fooling_scores(session.state.best, np.arange(len(correct)))
        others = np.quantile(self._scores, 1 - np.array(_FALSE_ALARM_RATES), method="higher")
        thresholds = [*np.unique(others).tolist(), np.inf]
        for threshold in thresholds:
            finite = min(threshold, max(self._scores.max(), own) + 1e4 * self._spread)
            goal = replace(self.goal, threshold=np.asarray(finite, np.float32))
            rows = np.flatnonzero(correct & ~(lowest <= finite))
            judged = session.attack(f"threshold {threshold:.4g}", attack, rows, goal=goal)
            lowest[rows] = np.fmin(lowest[rows], self._fooling_scores(judged, rows))
        evasions = {at: np.sum(correct & (lowest <= at)) for at in thresholds}
        evasions[own] = session.state.flipped.sum()
        points = {
            at: OperatingPoint(at, int(np.sum(self._scores > at)), int(count))
            for at, count in sorted(evasions.items())
        }
        return Detection(points[own], tuple(points.values()))

    def _set_weight(self, weight: float) -> None:
        self.session.change(goal=replace(self.goal, weight=np.asarray(weight, np.float32)))

    def _fooling_scores(self, judged: Any, rows: np.ndarray) -> np.ndarray:
        """The detector's score at each point that fools the classifier, and NaN at the others."""
        aim, predicted = self.session.problem.rows.aim, judged.outputs[:, :-1].argmax(1)
        met = predicted != aim.y[rows] if aim.target is None else predicted == aim.target[rows]
        return np.where(met & judged.feasible, judged.outputs[:, -1], np.nan)
