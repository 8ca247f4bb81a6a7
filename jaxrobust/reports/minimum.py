"""The report of `minimum_perturbation`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jaxrobust.arrays import setting
from jaxrobust.core.result import AttackResult
from jaxrobust.reports.document import Field, percent
from jaxrobust.reports.figures import axes_or_new, literal
from jaxrobust.reports.parts import Adaptation
from jaxrobust.reports.report import (
    WITHHELD,
    Report,
    adaptation_details,
    adaptation_fields,
    threat_fields,
)
from jaxrobust.statistics import censored_quantile, interval
from jaxrobust.transforms.repairs import Obstacle

OWN_PREDICTION = (
    "the prediction differs from the model's own first prediction, as there are no labels"
)
_QUANTILES = (0.1, 0.25, 0.75, 0.9)


@dataclass(frozen=True, repr=False, eq=False)
class DistanceReport(Report):
    """A report whose distances come only after the counts of the rows behind them.

    A distance is an upper bound. Each raises `NotReportableError` unless the report is reportable.
    """

    @property
    def success_rate(self) -> float | None:
        """The share of the correct rows that were flipped, or `None` if there are none."""
        self.require_reportable("success_rate")
        counts = self.counts
        return counts.n_flipped / counts.n_eligible if counts.n_eligible else None

    @property
    def mean_distance(self) -> float | None:
        """The mean over the flipped rows alone, or `None` if nothing flipped."""
        if not self.counts.n_flipped:
            return None
        self.require_reportable("mean_distance")
        return float(np.mean(self.examples.distance[self.examples.success], dtype=np.float64))

    @property
    def median_distance(self) -> float | None:
        """The median over all correct rows. See `quantile`."""
        return self.quantile(0.5)

    def quantile(self, share: float) -> float | None:
        """Over all correct rows, where one that was never flipped counts as infinitely far.

        It is `None` if no row is correct.
        """
        share = float(setting(share, "share", high=1))
        if not self.counts.n_eligible:
            return None
        self.require_reportable("A quantile of the distances")
        return censored_quantile(self._eligible(), share)

    def accuracy_at(self, radius: ArrayLike) -> np.ndarray:
        """The share of all rows that are right, and were not flipped within each radius."""
        self.require_reportable("accuracy_at")
        # A distance of so many levels is a difference of rounded floats, and may be a little over.
        slack = 4e-7 * np.abs(self.inputs.x[:256].astype(np.float32)).max()
        flipped = np.searchsorted(self._flipped(), np.asarray(radius) + slack, side="right")
        return (self.counts.n_clean_correct - flipped) / self.counts.n_evaluated

    def plot(self, axes: Any = None, label: str | None = None) -> Any:
        """Draw accuracy against radius on Matplotlib axes. If withheld, it is drawn as a count."""
        axes, counts = axes_or_new(axes), self.counts
        radii = np.concatenate([[0], self._flipped()])
        left = counts.n_clean_correct - np.arange(len(radii))
        whole = counts.n_evaluated if self.reportable else 1
        name = literal(label or "this search") + " (withheld)" * (not self.reportable)
        axes.step(radii, left / whole, where="post", label=name)
        axes.set_ylabel(
            f"{'Accuracy on' if self.reportable else 'Survivors of'} all {counts.n_evaluated} rows"
        )
        axes.set(
            xlabel=f"{literal(self.threat_model.norm)} radius",
            ylim=(0, 1.02 * counts.n_evaluated / whole),
        )
        axes.legend()
        return axes

    def plot_distances(self, axes: Any = None) -> Any:
        """Draw the distribution of the flipped rows' distances on Matplotlib axes."""
        axes, counts, flipped = axes_or_new(axes), self.counts, self._flipped()
        axes.hist(flipped, bins=30, range=(0, flipped.max(initial=0) or 1))
        left_out = f"{counts.n_survivors} never flipped, {counts.n_clean_errors} wrong when clean"
        title = f"Not shown: {left_out}"
        axes.set(
            xlabel=f"{literal(self.threat_model.norm)} distance", ylabel="Flipped rows", title=title
        )
        return axes

    def _flipped(self) -> np.ndarray:
        return np.sort(self.examples.distance[self.examples.success])

    def _eligible(self) -> np.ndarray:
        return eligible_distances(self.examples)[self.examples.eligible]

    def _population(self) -> list[Field]:
        counts = self.counts
        rows = (
            f"{counts.n_evaluated:,} evaluated, {counts.n_clean_correct:,} correct when clean "
            f"({counts.n_clean_errors:,} dropped as wrong), {self._already_target()}"
            f"{counts.n_flipped:,} flipped."
        )
        if not self.reportable:
            rate = WITHHELD
        elif (share := self.success_rate) is None:
            rate = f"Undefined, because {self._none_eligible()}."
        else:
            bounds = interval(counts.n_flipped, counts.n_eligible)
            rate = f"{percent(share, bounds)} of the {self._over_eligible()} were flipped."
        return [("Rows", rows), ("Success", rate), *threat_fields(self.threat_model)]

    def _distances(self) -> list[Field]:
        counts = self.counts
        if not counts.n_flipped:
            return [("Distances", "Nothing flipped, so the mean distance is undefined.")]
        if not self.reportable:
            return [("Distances", "Withheld.")]

        def shown(share: float) -> str:
            value = censored_quantile(self._eligible(), share)
            return "beyond the cap (eps)" if np.isinf(value) else f"{value:.4g}"

        quantiles = ", ".join(f"{share:.0%}: {shown(share)}" for share in _QUANTILES)
        return [
            (
                "Median",
                f"{self.threat_model.norm} distance to a flip: {shown(0.5)}, over all "
                f"{counts.n_eligible:,} {self._over_eligible()}. A stronger attack may lower it.",
            ),
            ("Quantiles", f"{quantiles}."),
            (
                "Mean",
                f"{self.mean_distance:.4g}, over the {counts.n_flipped:,} flipped rows alone.",
            ),
        ]

    def _plots(self) -> list[Callable[[Any], Any]]:
        return [self.plot_distances, self.plot]


@dataclass(frozen=True, repr=False, eq=False)
class MinimumPerturbationReport(DistanceReport):
    """Each correct row's smallest verified distance.

    Attributes:
        obstacles: As in `EvaluationReport`.
        adaptations: As in `EvaluationReport`.
    """

    obstacles: tuple[Obstacle, ...]
    adaptations: tuple[Adaptation, ...]

    kind = "minimum_perturbation"

    def _fields(self) -> list[Field]:
        adapted = adaptation_fields(self.obstacles, self.adaptations)
        return [*self._population(), *self._distances(), *adapted, self._passes()]

    def _further_fields(self) -> list[Field]:
        return adaptation_details(self.obstacles, self.adaptations)


def eligible_distances(examples: AttackResult) -> np.ndarray:
    """Each row's distance, or infinity if it was not flipped."""
    return np.where(examples.success, examples.distance, np.inf)
