"""The default search for each row's nearest adversarial point."""

from typing import Any

import numpy as np

from jaxrobust.attacks import APGD, DDN, FMN, PGD, Attack, RadiusSearch, SigmaZero
from jaxrobust.core.campaign import Campaign
from jaxrobust.objectives.goals import likeliest_targets
from jaxrobust.threats import L0, L1, L2
from jaxrobust.transforms.smoothing import can_be_smoothed

EFFORTS = {"quick": 0.25, "standard": 1.0, "thorough": 5.0}
"""What each preset multiplies the steps by."""

_TARGETS, _FINALISTS = 9, 2
_SMOOTHING, _FAINT_SMOOTHING = 0.1, 0.01


class Descent:
    """A short run towards each likely class, long ones towards the nearest, and a last polish."""

    def __init__(self, campaign: Campaign, effort: float, smooth: bool, suffix: str = "") -> None:
        self.campaign, self.effort, self.suffix = campaign, effort, suffix
        self.smooth = smooth and can_be_smoothed(campaign.guide, campaign.rows.x)
        self.rows = np.flatnonzero(campaign.clean.correct)

    def scout(self, steps: int = 100) -> Attack:
        """The attack of choice for the norm."""
        kind = SigmaZero if isinstance(self.campaign.task.threat, L0) else FMN
        return kind(self._scaled(steps), **self._shared(_SMOOTHING))

    def run(self) -> None:
        """Run every stage on every correct row."""
        campaign, threat = self.campaign, self.campaign.task.threat
        self._run("opening", self.scout(200))
        finalists = self._nearest_targets()
        for rank, targets in enumerate(finalists.T, start=1):
            self._run(
                f"target {rank}",
                self.scout(600 if isinstance(threat, L0) else 300),
                targets=targets,
            )
        if isinstance(threat, L2):
            self._run("DDN", DDN(self._scaled(200), **self._shared(_SMOOTHING)))
        if not isinstance(threat, L0):
            self._run("radius search", self._radius_search(), targets=self._winning(), warm=True)
        polish = FMN(
            self._scaled(200), step_size=0.1, growth=0.01, **self._shared(_FAINT_SMOOTHING)
        )
        if isinstance(threat, L0):
            polish = FMN(self._scaled(200), **self._shared(_SMOOTHING))
        self._run("polish", polish, targets=self._winning(), warm=True)
        campaign.attack("from the cap" + self.suffix, self._radius_search(), campaign.survivors)

    def _radius_search(self) -> Attack:
        shared = self._shared(_SMOOTHING)
        if isinstance(self.campaign.task.threat, L1):
            return RadiusSearch(APGD(60, **shared), self._scaled(8))
        return RadiusSearch(PGD(40, step_size=2, decay=1, momentum=0.5, **shared), self._scaled(12))

    def _nearest_targets(self) -> np.ndarray:
        """Each row's most promising classes, of shape (rows, finalists)."""
        campaign, outputs = self.campaign, self.campaign.worst.outputs[self.rows]
        if not campaign.task.goal.steerable or outputs.shape[1] == 2:
            return np.full((len(self.rows), 1), -1)
        rivals = likeliest_targets(outputs, campaign.rows.aim.y[self.rows], _TARGETS, np)
        steer, jobs = rivals.ravel(), self.rows.repeat(rivals.shape[1])
        judged = campaign.attack(
            "targets" + self.suffix, self.scout(50), jobs, targets=steer, variants=steer
        )
        distance = np.where(judged.met, judged.distance, np.inf).reshape(rivals.shape)
        return np.take_along_axis(
            rivals, np.argsort(distance, axis=1, kind="stable")[:, :_FINALISTS], 1
        )

    def _winning(self) -> np.ndarray | None:
        """The class that each row's nearest point so far leans to."""
        campaign = self.campaign
        if not campaign.task.goal.steerable:
            return None
        return likeliest_targets(
            campaign.worst.outputs[self.rows], campaign.rows.aim.y[self.rows], 1, np
        )[:, 0]

    def _run(self, name: str, attack: Attack, **options: Any) -> None:
        self.campaign.attack(name + self.suffix, attack, self.rows, **options)

    def _scaled(self, count: int) -> int:
        return max(round(self.effort * count), 1)

    def _shared(self, smoothing: float) -> dict[str, Any]:
        return {"loss": self.campaign.task.loss, "smoothing": smoothing if self.smooth else None}
