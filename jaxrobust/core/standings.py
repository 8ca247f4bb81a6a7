"""The worst verified point of each row, over all attacks."""

from typing import Any

import jax
import numpy as np

from jaxrobust.core.judge import Judgement


class Standings:
    """A point that fails more often is worse, and of two that fail alike, the higher loss.

    Args:
        x: The clean inputs.
        clean: The verdict on them.
        stochastic: Whether a later success can be worse than the first.
        nearest: Whether, of two successes, the nearer is worse.

    Attributes:
        points: Each row's worst point.
        worst: The verdict on it.
    """

    def __init__(self, x: np.ndarray, clean: Judgement, stochastic: bool, nearest: bool) -> None:
        self.points = np.array(x)
        self.worst: Any = jax.tree.map(np.copy, clean._replace(failure=clean.failure * stochastic))
        self._nearest, self._settles = nearest, not (stochastic or nearest)

    def winners(self, rows: np.ndarray, judged: Any) -> np.ndarray:
        """The jobs that set their row's new record. Ties go to the earlier."""
        records: dict[int, tuple[tuple[float, float], int]] = {}
        old, new = self._ranks(self.worst), self._ranks(judged)
        for job in np.flatnonzero(judged.feasible & ~np.isnan(judged.loss)).tolist():
            row, rank = int(rows[job]), tuple(new[job])
            if rank > (records[row][0] if row in records else tuple(old[row])):
                records[row] = rank, job
        return np.array([job for _, job in records.values()], np.int64)

    def replace(self, rows: np.ndarray, points: np.ndarray, judged: Judgement) -> None:
        """Set new records, at most one for a row."""
        self.points[rows] = points
        for kept, new in zip(self.worst, judged, strict=True):
            kept[rows] = new

    def _ranks(self, judged: Any) -> np.ndarray:
        within = judged.loss
        if self._nearest or self._settles:
            within = np.where(judged.met, -judged.distance * self._nearest, within)
        return np.stack([judged.failure, within], axis=1)
