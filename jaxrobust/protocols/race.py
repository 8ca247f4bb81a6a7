"""The scheduler: race targets, restarts and variants, and spend passes where rows may fall.

Rows compete only within fixed cohorts of ids, and each job's draws come from its row, its target
and its round. So neither the batch size nor the devices change the outcome.
"""

import math
import string
from typing import Any

import numpy as np

from jaxrobust.attacks.apgd import APGD
from jaxrobust.attacks.base import GradientAttack
from jaxrobust.attacks.pgd import PGD
from jaxrobust.checks.black_box import score_based_attack
from jaxrobust.engine.campaign import Campaign, Outcome
from jaxrobust.objectives.goals import Misclassify, likeliest_rivals
from jaxrobust.protocols.presets import SMOOTH, Preset, Round, Variant
from jaxrobust.threats.l1 import L1

COHORT = 1024
"""Rows whose ids have the same quotient by this share their effort."""

_MOMENTUM = 0.5
_BLACK_BOX_RUNS = 4
_NO_TARGET = -1

Pairs = tuple[np.ndarray, np.ndarray]
"""The rows, and the columns in `Race.targets`, of some (row, target) pairs."""


class Race:
    """Runs a preset on a campaign.

    Attributes:
        targets: The classes that each row is steered towards, of shape (rows, targets).
        best: The highest objective that each such pair has reached. At zero the row falls.
        moved: How far each pair's results in the last round lay from its best before them.
    """

    def __init__(self, campaign: Campaign, preset: Preset, eot_samples: int, smooth: bool) -> None:
        self.campaign, self.preset = campaign, preset
        guide = campaign.task.search_model or campaign.task.model
        self.eot_samples, self.smooth = eot_samples, smooth and not guide.on_host
        self._enter(np.full((len(campaign.rows.x), 1), _NO_TARGET))

    def run(self) -> int:
        """Run every stage, and return the gradient steps that each survivor had at least."""
        self._open()
        self._scout()
        for number, stage in enumerate(self.preset.rounds, start=1):
            self._race(number, stage)
        self._black_box()
        return self.preset.minimum_effort(self.targets.shape[1])

    def _enter(self, targets: np.ndarray) -> None:
        self.targets, self.best = targets, np.full(targets.shape, -np.inf)
        self.moved = np.zeros(targets.shape)

    def _open(self) -> None:
        """Search untargeted. A model that cannot be rewritten goes on with its own gradient."""
        pairs = self.campaign.survivors, 0 * self.campaign.survivors
        try:
            self._run("opening", self._attack(self.preset.opening, SMOOTH), pairs)
        except (NotImplementedError, TypeError, ValueError):
            if not self.smooth:
                raise
            self.smooth = False
            self._open()

    def _scout(self) -> None:
        """Give a few steps to each class that is likeliest at the opening's best point."""
        campaign, outputs = self.campaign, self.campaign.worst.outputs
        if not isinstance(campaign.task.goal, Misclassify) or outputs.shape[1] == 2:
            return
        self._enter(likeliest_rivals(outputs, campaign.rows.aim.y, self.preset.targets, np))
        columns, rows = np.meshgrid(np.arange(self.targets.shape[1]), campaign.survivors)
        attack = self._attack(self.preset.scouting, SMOOTH)
        self._run("targets", attack, (rows.ravel(), columns.ravel()))

    def _race(self, number: int, stage: Round) -> None:
        scores = np.where(self._within_reach(), self.best, np.nan)
        if stage.everyone:
            scores[np.arange(len(scores)), self.best.argmax(1)] = np.inf
        rows, columns = self._highest(scores, stage.share)
        self.moved[:] = 0
        for letter, variant in zip(string.ascii_lowercase, stage.variants, strict=False):
            name = f"round {number}" + letter * (len(stage.variants) > 1)
            standing = np.isin(rows, self.campaign.survivors)
            attack = self._attack(stage.steps, variant, stage.restarts)
            self._run(name, attack, (rows[standing], columns[standing]))

    def _within_reach(self) -> np.ndarray:
        """Where restarts agree, more of them will not close a wide gap."""
        campaign = self.campaign
        if not campaign.task.goal.classifies:  # A custom loss has no known value at success.
            return np.ones(self.best.shape, bool)
        cohort = np.unique(campaign.rows.ids // COHORT, return_inverse=True)[1]
        most = np.zeros(cohort.max() + 1)
        np.maximum.at(most, cohort, self.moved.max(1))
        return -self.best <= self.preset.reach * most[cohort, None]

    def _black_box(self) -> None:
        """Go on from the best points with scores alone, for as long as that pays in a cohort."""
        campaign = self.campaign
        cohort, scores = campaign.rows.ids // COHORT, campaign.worst.loss[:, None].astype(float)
        for number in range(_BLACK_BOX_RUNS):
            rows = self._highest(scores, self.preset.black_box_share * 2**number)[0]
            if not rows.size:
                return
            attack = score_based_attack(campaign.task.threat, self.preset.queries)
            outcome = campaign.attack("black box", attack, rows, variants=number, warm=True)
            paying = np.isin(cohort, cohort[rows[outcome.success]])
            scores = np.where(paying, campaign.worst.loss, np.nan)[:, None]

    def _highest(self, scores: np.ndarray, share: float) -> Pairs:
        """Each cohort's highest scores among its survivors. NaN is never chosen."""
        survivors, ids = self.campaign.survivors, self.campaign.rows.ids
        survivors = survivors[np.argsort(ids[survivors], kind="stable")]
        cohorts, chosen = ids[survivors] // COHORT, np.zeros(scores.shape, bool)
        for cohort in np.unique(cohorts):
            rows = survivors[cohorts == cohort]
            top = np.argsort(-scores[rows], axis=None, kind="stable")[
                : math.ceil(share * len(rows))
            ]
            chosen[rows[top // scores.shape[1]], top % scores.shape[1]] = True
        rows, columns = np.nonzero(chosen & ~np.isnan(scores))
        return rows, columns

    def _attack(self, steps: int, variant: Variant, restarts: int = 1) -> GradientAttack:
        task = self.campaign.task
        shared: dict[str, Any] = {
            "loss": task.loss,
            "smoothing": variant.smoothing if self.smooth else None,
            "eot_samples": self.eot_samples,
        }
        if isinstance(task.threat, L1):
            return APGD(steps, restarts, **shared)
        shared |= {"step_size": variant.step_size, "start": variant.start}
        return PGD(steps, restarts, decay=1, momentum=_MOMENTUM, **shared)

    def _run(self, name: str, attack: GradientAttack, pairs: Pairs) -> None:
        rows, targets = pairs[0], self.targets[pairs]
        if not rows.size:
            return
        outcome = self.campaign.attack(name, attack, rows, targets=targets, variants=targets + 1)
        with np.errstate(invalid="ignore"):
            reached = self._objective(outcome, rows, targets)
            self.moved[pairs] = np.fmax(self.moved[pairs], np.abs(reached - self.best[pairs]))
        self.best[pairs] = np.fmax(self.best[pairs], reached)

    def _objective(self, outcome: Outcome, rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if (targets == _NO_TARGET).all():
            return outcome.loss
        jobs, labels = np.arange(len(rows)), self.campaign.rows.aim.y[rows]
        return outcome.outputs[jobs, targets] - outcome.outputs[jobs, labels]
