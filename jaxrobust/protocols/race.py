"""The scheduler: race targets, restarts and variants, and spend passes where rows may fall.

Rows compete only within fixed cohorts of ids, and each job's draws come from its row, its target
and its round. So neither the batch size nor the devices change the outcome.
"""

import math

import numpy as np

from jaxrobust.attacks.apgd import APGD
from jaxrobust.attacks.base import GradientAttack
from jaxrobust.attacks.pgd import PGD
from jaxrobust.checks.black_box import score_based_attack
from jaxrobust.engine.campaign import Campaign, Outcome
from jaxrobust.objectives.goals import Misclassify, likeliest_rivals
from jaxrobust.protocols.presets import Preset, Round
from jaxrobust.threats.l1 import L1

COHORT = 1024
"""Rows whose ids have the same quotient by this share their effort."""

_MOMENTUM = 0.5
_SCOUTING_SMOOTHING = 0.1
_NO_TARGET = -1


class Race:
    """Runs a preset on a campaign.

    Attributes:
        targets: The classes that each row is steered towards, of shape (rows, targets).
        best: The highest objective that each such pair has reached.
    """

    def __init__(self, campaign: Campaign, preset: Preset, eot_samples: int, smooth: bool) -> None:
        self.campaign, self.preset = campaign, preset
        self.eot_samples, self.smooth = eot_samples, smooth
        self.targets = np.full((len(campaign.rows.x), 1), _NO_TARGET)
        self.best = np.full(self.targets.shape, -np.inf)

    def run(self) -> int:
        """Run every stage, and return the gradient steps that each survivor had at least."""
        campaign, preset = self.campaign, self.preset
        rows = campaign.survivors
        self._run("opening", self._attack(preset.opening, _SCOUTING_SMOOTHING), rows, 0 * rows)
        self._scout()
        for number, stage in enumerate(preset.rounds, start=1):
            self._race(number, stage)
        rows = self._nearest(campaign.worst.loss[:, None], preset.black_box_share)[0]
        if rows.size:
            attack = score_based_attack(campaign.task.threat, preset.queries)
            campaign.attack("black box", attack, rows, warm=True)
        return preset.minimum_effort(self.targets.shape[1])

    def _scout(self) -> None:
        """Give a few steps to each class that is likeliest at the opening's best point."""
        campaign, outputs = self.campaign, self.campaign.worst.outputs
        if not isinstance(campaign.task.goal, Misclassify) or outputs.shape[1] == 2:
            return
        self.targets = likeliest_rivals(outputs, campaign.rows.aim.y, self.preset.targets, np)
        self.best = np.full(self.targets.shape, -np.inf)
        columns, rows = np.meshgrid(np.arange(self.targets.shape[1]), campaign.survivors)
        attack = self._attack(self.preset.scouting, _SCOUTING_SMOOTHING)
        self._run("targets", attack, rows.ravel(), columns.ravel())

    def _race(self, number: int, stage: Round) -> None:
        pairs = self._nearest(self.best, stage.share, stage.everyone)
        for variant, (smoothing, step_size) in enumerate(stage.variants):
            standing = np.isin(pairs[0], self.campaign.survivors)
            name = f"round {number}" + chr(ord("a") + variant) * (len(stage.variants) > 1)
            attack = self._attack(stage.steps, smoothing, step_size)
            self._run(name, attack, pairs[0][standing], pairs[1][standing])

    def _nearest(
        self, scores: np.ndarray, share: float, everyone: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows and columns of each cohort's highest scores among its survivors."""
        survivors, ids = self.campaign.survivors, self.campaign.rows.ids
        survivors = survivors[np.argsort(ids[survivors], kind="stable")]
        cohorts, chosen = ids[survivors] // COHORT, np.zeros(scores.shape, bool)
        for cohort in np.unique(cohorts):
            rows = survivors[cohorts == cohort]
            ranked = scores[rows].astype(float)
            if everyone:
                ranked[np.arange(len(rows)), ranked.argmax(1)] = np.inf
            top = np.argsort(-ranked, axis=None, kind="stable")[: math.ceil(share * len(rows))]
            chosen[rows[top // scores.shape[1]], top % scores.shape[1]] = True
        rows, columns = np.nonzero(chosen)
        return rows, columns

    def _attack(self, steps: int, smoothing: float, step_size: float = 1.0) -> GradientAttack:
        task = self.campaign.task
        shared = {
            "loss": task.loss,
            "smoothing": smoothing if self.smooth else None,
            "eot_samples": self.eot_samples,
        }
        if isinstance(task.threat, L1):
            return APGD(steps, **shared)
        return PGD(steps, step_size=step_size, decay=1, momentum=_MOMENTUM, **shared)

    def _run(
        self, name: str, attack: GradientAttack, rows: np.ndarray, columns: np.ndarray
    ) -> None:
        if not rows.size:
            return
        targets = self.targets[rows, columns]
        outcome = self.campaign.attack(name, attack, rows, targets=targets, variants=targets + 1)
        np.fmax.at(self.best, (rows, columns), self._objective(outcome, rows, targets))

    def _objective(self, outcome: Outcome, rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if (targets == _NO_TARGET).all():
            return outcome.loss
        jobs, labels = np.arange(len(rows)), self.campaign.rows.aim.y[rows]
        return outcome.outputs[jobs, targets] - outcome.outputs[jobs, labels]
