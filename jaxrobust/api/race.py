"""The scheduler: race targets, restarts and variants, and spend passes where rows may fall.

Rows compete only within fixed cohorts of ids, and each job's draws come from its row, its target
and its round. So neither the batch size nor the devices change the outcome.
"""

import math
import string
from typing import Any

import numpy as np

from jaxrobust.api.presets import SMOOTH, Preset, Round, Variant
from jaxrobust.attacks.apgd import APGD
from jaxrobust.attacks.base import GradientAttack
from jaxrobust.attacks.pgd import PGD
from jaxrobust.attacks.sigma_zero import SigmaZero
from jaxrobust.checks.black_box import score_based_attack
from jaxrobust.core.campaign import Campaign
from jaxrobust.objectives.goals import likeliest_targets
from jaxrobust.threats import L0, L1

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

    def __init__(
        self, campaign: Campaign, preset: Preset, eot_samples: int, smooth: bool, suffix: str = ""
    ) -> None:
        self.campaign, self.preset = campaign, preset
        self.eot_samples, self.smooth, self.suffix = eot_samples, smooth, suffix
        self._enter(np.full((len(campaign.rows.x), 1), _NO_TARGET))

    def run(self) -> int:
        """Run every stage, and return the gradient steps that each survivor had at least."""
        self._open()
        self._scout()
        for number, stage in enumerate(self.preset.rounds, start=1):
            self._race(number, stage)
        self._untargeted()
        self._black_box()
        return self.preset.minimum_effort(self.targets.shape[1])

    def _enter(self, targets: np.ndarray) -> None:
        self.targets, self.best = targets, np.full(targets.shape, -np.inf)
        self.moved = np.zeros(targets.shape)

    def _open(self) -> None:
        pairs = self.campaign.survivors, 0 * self.campaign.survivors
        self._run("opening", self._attack(self.preset.opening, SMOOTH), pairs)

    def _scout(self) -> None:
        """Give a few steps to each class that is likeliest at the opening's best point."""
        campaign, outputs = (
            self.campaign,
            self.campaign.task.goal.logits(self.campaign.worst.outputs),
        )
        if not campaign.task.goal.steerable or outputs.shape[1] == 2:
            return
        self._enter(likeliest_targets(outputs, campaign.rows.aim.y, self.preset.targets, np))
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

    def _untargeted(self) -> None:
        """Give every survivor the search that targeted PGD is no match for, where there is one."""
        campaign, steps = self.campaign, 10 * self.preset.opening
        if campaign.task.model.stochastic:  # Its draws may share their errors out among classes.
            campaign.attack(
                "any class" + self.suffix, self._attack(steps, SMOOTH), campaign.survivors
            )
        if isinstance(campaign.task.threat, L0):
            like = self._attack(steps, SMOOTH)
            sparse = SigmaZero(5 * steps, loss=like.loss, smoothing=like.smoothing)
            campaign.attack("sparse" + self.suffix, sparse, campaign.survivors)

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
        """Go on from the best points with scores alone, for as long as that pays in a cohort.

        One draw of a stochastic model cannot tell a gain from luck, so that gets no such stage.
        """
        campaign = self.campaign
        cohort, scores = campaign.rows.ids // COHORT, campaign.worst.loss[:, None].astype(float)
        for number in range(0 if campaign.task.model.stochastic else _BLACK_BOX_RUNS):
            rows = self._highest(scores, self.preset.black_box_share * 2**number)[0]
            if not rows.size:
                return
            attack = score_based_attack(campaign.task.threat, self.preset.queries)
            outcome = campaign.attack(
                "black box" + self.suffix, attack, rows, variants=number, warm=True
            )
            paying = np.isin(cohort, cohort[rows[outcome.met]])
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
        return guided_attack(self.campaign, steps, variant, self.smooth, self.eot_samples, restarts)

    def _run(self, name: str, attack: GradientAttack, pairs: Pairs) -> None:
        rows, targets, campaign = pairs[0], self.targets[pairs], self.campaign
        if not rows.size:
            return
        judged = campaign.attack(
            name + self.suffix, attack, rows, targets=targets, variants=targets + 1
        )
        with np.errstate(invalid="ignore"):
            reached = judged.loss
            if (targets != _NO_TARGET).any():
                reached = campaign.task.goal.toward(
                    judged.outputs, campaign.rows.aim.y[rows], targets
                )
            self.moved[pairs] = np.fmax(self.moved[pairs], np.abs(reached - self.best[pairs]))
        self.best[pairs] = np.fmax(self.best[pairs], reached)


def guided_attack(
    campaign: Campaign,
    steps: int,
    variant: Variant,
    smooth: bool,
    eot_samples: int,
    restarts: int = 1,
) -> GradientAttack:
    """The gradient attack of the presets. All of one campaign's share a compiled program."""
    shared: dict[str, Any] = {
        "loss": campaign.task.loss,
        "smoothing": variant.smoothing if smooth else None,
        "eot_samples": eot_samples,
    }
    if isinstance(campaign.task.threat, L1):
        return APGD(steps, restarts, **shared)
    shared |= {"step_size": variant.step_size, "start": variant.start}
    return PGD(steps, restarts, decay=1, momentum=_MOMENTUM, **shared)
