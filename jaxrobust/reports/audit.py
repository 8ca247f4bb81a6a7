"""The report of `audit`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrobust.reports.document import Field, Table
from jaxrobust.reports.minimum import DistanceReport
from jaxrobust.reports.report import threat_fields

_FAULTS = {
    "already_wrong": "the model was wrong on the clean input",
    "already_target": "the label is the target, so a right answer would meet the goal",
    "over_budget": "further than eps, or a frozen feature changed",
    "out_of_bounds": "outside the bounds, not a valid level or category, or not finite",
    "not_fooling": "the model still gets the example right",
    "tied": "level with the true class, which argmax prefers",
}


@dataclass(frozen=True, repr=False, eq=False)
class AuditReport(DistanceReport):
    """Someone else's examples, counted again. It says nothing of how strong their attack was.

    Attributes:
        faults: Which rows are `"already_wrong"`, `"over_budget"`, `"out_of_bounds"`,
            `"not_fooling"` and `"tied"`, and `"already_target"` if any is. A row with none of
            these is a success. A goal with only a metric has only the second and third.
        naive_success: The rows that a count with no filter would take for successes.
        naive_metric: If the goal has a metric, its value at each example, within the threat or not.
    """

    faults: dict[str, np.ndarray]
    naive_success: np.ndarray
    naive_metric: np.ndarray | None = None

    kind = "audit"

    @property
    def naive_success_rate(self) -> float:
        """The share of all rows whose example is misclassified, whatever else is true of it."""
        return float(np.mean(self.naive_success))

    @property
    def naive_mean_distance(self) -> float | None:
        """The mean distance of those examples, or `None` if there are none."""
        distances = self.examples.distance[self.naive_success]
        return float(np.mean(distances, dtype=np.float64)) if distances.size else None

    def _fields(self) -> list[Field]:
        if not self.threat_model.has_success:
            return threat_fields(self.threat_model)
        return [*self._population(), *self._distances()]

    def _columns(self) -> dict[str, Any]:
        return {name: rows.astype(int) for name, rows in self.faults.items()}

    def _tables(self) -> list[Table]:
        figures = [*self._successes(), *self._metric()]
        faults = [
            (name, int(found.sum()), _FAULTS.get(name, "")) for name, found in self.faults.items()
        ]
        return [
            Table(
                "The naive figures beside the honest ones", ("figure", "naive", "honest"), figures
            ),
            Table("Rows that do not count", ("fault", "rows", "meaning"), faults),
        ]

    def _screen_tables(self) -> list[Table]:
        return self._tables()

    def _successes(self) -> Iterator[Any]:
        if not self.threat_model.has_success:
            return
        counts, naive = self.counts, int(self.naive_success.sum())
        honest = f"{counts.n_flipped} of {counts.n_eligible}"
        yield "successes", f"{naive} of {counts.n_evaluated}", honest
        if self.reportable:
            rates = self.naive_success_rate, self.success_rate
            yield "success rate", *("undefined" if r is None else f"{r:.2%}" for r in rates)
            means = self.naive_mean_distance, self.mean_distance
            yield "mean distance", *("undefined" if m is None else m for m in means)

    def _metric(self) -> Iterator[Any]:
        if self.naive_metric is None or not self.reportable or (metric := self.metric) is None:
            return
        finite = self.naive_metric[np.isfinite(self.naive_metric)]
        naive = float(finite.mean(dtype=np.float64)) if finite.size else "undefined"
        yield f"mean {metric.name}, clean", metric.clean, metric.clean
        yield f"mean {metric.name}, attacked", naive, metric.worst

    def _plots(self) -> list[Callable[[Any], Any]]:
        return super()._plots() if self.threat_model.has_success else []
