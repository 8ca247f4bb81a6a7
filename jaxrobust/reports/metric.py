"""A goal's metric as a report's headline."""

from dataclasses import dataclass

import numpy as np

from jaxrobust.core.result import AttackResult
from jaxrobust.reports.document import counted
from jaxrobust.reports.parts import ThreatModel
from jaxrobust.statistics import mean_interval


@dataclass(frozen=True)
class Metric:
    """The mean of a goal's metric over the rows, before and after the attack.

    Attributes:
        name: What the goal calls it.
        higher_is_worse: True for an error, and False for a score such as accuracy.
        clean: The mean on the clean inputs.
        clean_interval: Its 95% interval, by Student's t, for the sampling of rows alone.
        worst: The mean at the worst point found for each row. A stronger search may worsen it.
        worst_interval: Its interval.
        n_rows: The rows in both means: all but those whose metric is NaN.
    """

    name: str
    higher_is_worse: bool
    clean: float
    clean_interval: tuple[float, float]
    worst: float
    worst_interval: tuple[float, float]
    n_rows: int

    @classmethod
    def of(cls, threat: ThreatModel, examples: AttackResult) -> "Metric":
        """Average a result."""
        both = np.array([examples.clean_metric, examples.metric], np.float64)
        both = both[:, ~np.isnan(both).any(axis=0)]
        with np.errstate(invalid="ignore"):
            clean, worst = (both.sum(axis=1) / np.float64(both.shape[1])).tolist()
        intervals = mean_interval(both[0]), mean_interval(both[1])
        name, direction, rows = threat.metric, threat.higher_is_worse, both.shape[1]
        return cls(name, direction, clean, intervals[0], worst, intervals[1], rows)

    def describe(self) -> str:
        """Both means with their intervals, in words."""
        if not self.n_rows:
            return f"The {self.name} is undefined, because it is NaN on every row."
        return (
            f"Worst-case {self.name} {_with_interval(self.worst, self.worst_interval)}, clean "
            f"{_with_interval(self.clean, self.clean_interval)}. Each is a mean over "
            f"{counted(self.n_rows, 'row')}. A stronger attack may "
            f"{'raise' if self.higher_is_worse else 'lower'} it further."
        )


def _with_interval(mean: float, ends: tuple[float, float]) -> str:
    known = " (95% interval {:.4g} to {:.4g})".format(*ends) * bool(np.isfinite(ends).all())
    return f"{mean:.4g}{known}"
