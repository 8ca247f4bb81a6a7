"""A detector inside the attacked system: its declaration, the loss's balance, and its trade-off."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike

from jaxrobust.arrays import setting
from jaxrobust.attacks.base import Attack
from jaxrobust.checks.inequality import FIRST_SAMPLE
from jaxrobust.core.campaign import Campaign
from jaxrobust.errors import InputError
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
            model it is the lead of class 1.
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
    if not read_goal(goal).classifies:
        raise InputError("With a custom goal, put the detector in its loss and its success rule.")
    detector = detector if isinstance(detector, Detector) else Detector(detector)
    evade = Evade(read_goal(goal), detector.threshold, np.asarray(1, np.float32))
    return with_alarm(require_model(model), detector.score), evade


class Evasion:
    """Watches a campaign for each row's lowest score at a point that fools the classifier."""

    def __init__(self, campaign: Campaign) -> None:
        self.campaign, outputs = campaign, campaign.clean.outputs
        self._scores, self._lowest = outputs[:, -1].copy(), np.full(len(outputs), np.inf)
        campaign.observers.append(self._observe)
        top = np.sort(outputs[:, :-1], axis=1)
        self._spread = float(np.mean(np.abs(self._scores - self.goal.threshold))) or 1.0
        self._set_weight((float(np.median(top[:, -1] - top[:, -2])) or 1.0) / self._spread)

    @property
    def goal(self) -> Any:
        """The campaign's."""
        return self.campaign.task.goal

    def balance(self, attack: Attack) -> None:
        """Try a few weights of the score against the logits, and keep the one that flips most."""
        rows, flips = self.campaign.sample()[:FIRST_SAMPLE], {}
        for factor in _BALANCES:
            goal = replace(self.goal, weight=np.asarray(factor * self.goal.weight, np.float32))
            name = f"trial: the detector's weight x {factor:g}"
            flips[factor] = self.campaign.attack(
                name, attack, rows, goal=goal, seed="trial"
            ).met.sum()
        self._set_weight(max(flips, key=flips.__getitem__) * self.goal.weight)

    def trade_off(self, attack: Attack) -> Detection:
        """Attack at other thresholds too. A point counts at every threshold that it is under."""
        campaign, own = self.campaign, float(str(self.goal.threshold))
        others = np.quantile(self._scores, 1 - np.array(_FALSE_ALARM_RATES), method="higher")
        thresholds = [*np.unique(others).tolist(), np.inf]
        for threshold in thresholds:
            finite = min(threshold, max(self._scores.max(), own) + 1e4 * self._spread)
            goal = replace(self.goal, threshold=np.asarray(finite, np.float32))
            rows = np.flatnonzero(campaign.clean.correct & ~(self._lowest <= finite))
            campaign.attack(f"threshold {threshold:.4g}", attack, rows, goal=goal)
        given = replace(self._point(own), evasions=int(campaign.flipped.sum()))
        points = {threshold: self._point(threshold) for threshold in thresholds} | {own: given}
        return Detection(given, tuple(points[threshold] for threshold in sorted(points)))

    def _point(self, threshold: float) -> OperatingPoint:
        evaded = (
            self.campaign.clean.correct & np.isfinite(self._lowest) & (self._lowest <= threshold)
        )
        return OperatingPoint(threshold, int(np.sum(self._scores > threshold)), int(evaded.sum()))

    def _set_weight(self, weight: float) -> None:
        self.campaign.change_goal(replace(self.goal, weight=np.asarray(weight, np.float32)))

    def _observe(self, rows: np.ndarray, judged: Any) -> None:
        aim, predicted = self.campaign.rows.aim, judged.outputs[:, :-1].argmax(1)
        met = predicted != aim.y[rows] if aim.target is None else predicted == aim.target[rows]
        fooled = met & judged.feasible
        np.fmin.at(self._lowest, rows[fooled], judged.outputs[fooled, -1])
