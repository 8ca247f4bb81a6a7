"""A report's headline row by row, which is what a union and a paired test need."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxrobust import statistics
from jaxrobust.reports.comparison.table import Cell
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.reports.minimum import DistanceReport, MinimumPerturbationReport, eligible_distances
from jaxrobust.reports.report import Report


class Summary(enum.Enum):
    """How the rows' values become one figure."""

    SHARE = enum.auto()
    MEAN = enum.auto()
    MEDIAN = enum.auto()


class Difference(NamedTuple):
    """One outcome minus another, on the rows that both are over."""

    test: str
    rows: int
    difference: float
    interval: tuple[float, float]
    p_value: float


@dataclass(frozen=True, eq=False)
class Outcome:
    """One value for each row.

    Attributes:
        measure: What their summary is called.
        summary: How it is taken.
        values: Booleans for a share, unless the model is stochastic.
        rows: Which of them it is over.
        higher_is_worse: For the model.
        missing: Why there is no figure, if there is none.
        ceiling: The most that a share can be.
        certified: The rows that are proved robust, if any was bounded.
    """

    measure: str
    summary: Summary
    values: np.ndarray
    rows: np.ndarray
    higher_is_worse: bool = False
    missing: str = ""
    ceiling: float = 1.0
    certified: np.ndarray | None = None

    def cell(self, model: str, threat: str) -> Cell:
        """The figure with its interval, unless it is missing."""
        values = self.values[self.rows].astype(np.float64)
        n = len(values)
        if missing := self.missing or "undefined" * (n == 0):
            return Cell(model, threat, self.measure, None, None, n, missing)
        if self.summary is Summary.SHARE:
            count = min(float(values.sum()), self.ceiling * n)
            value, bounds = count / n, statistics.interval(count, n)
        elif self.summary is Summary.MEAN:
            value, bounds = float(values.mean()), statistics.mean_interval(values)
        else:
            value = statistics.censored_quantile(values, 0.5)
            bounds = statistics.median_interval(values)
        proved = None if self.certified is None else float(self.certified.mean())
        return Cell(model, threat, self.measure, value, bounds, n, certified=proved)

    def minus(self, other: "Outcome") -> Difference | None:
        """The paired difference and its test, or `None` if either is missing."""
        rows = self.rows & other.rows
        if self.missing or other.missing or not rows.any():
            return None
        a, b = (outcome.values[rows].astype(np.float64) for outcome in (self, other))
        gaps = np.subtract(a, b, out=np.zeros_like(a), where=a != b)  # Two unbroken rows tie.
        more, fewer, n = int(np.sum(gaps > 0)), int(np.sum(gaps < 0)), len(gaps)
        by_sign = statistics.sign_test(more, fewer)
        if self.summary is Summary.MEDIAN:
            middle = np.quantile(
                gaps, 0.5, method="linear" if np.isfinite(gaps).all() else "nearest"
            )
            return Difference(
                "sign test", n, float(middle), statistics.median_interval(gaps), by_sign
            )
        if self.values.dtype == other.values.dtype == bool:
            bounds = statistics.paired_interval(more, fewer, n)
            return Difference("exact McNemar test", n, (more - fewer) / n, bounds, by_sign)
        bounds, p_value = statistics.mean_interval(gaps), statistics.paired_t_test(gaps)
        return Difference("paired t-test", n, float(gaps.mean()), bounds, p_value)


def clean(report: Report) -> Outcome:
    """With no attack. No check bears on it, but an unfinished run may not have seen every row."""
    examples, missing = report.examples, "unfinished" * bool(report.unfinished)
    if has_metric(report):
        return _metric(report, "clean", np.asarray(examples.clean_metric), missing)
    shares = examples.clean_correct if examples.clean_accuracy is None else examples.clean_accuracy
    every = np.ones(len(shares), bool)
    return Outcome("clean accuracy", Summary.SHARE, np.asarray(shares), every, missing=missing)


def attacked(report: Report) -> Outcome:
    """The headline."""
    examples, missing = report.examples, why_missing(report)
    eligible, flipped = np.asarray(examples.eligible), np.asarray(examples.success)
    if has_metric(report):
        return _metric(report, "worst-case", np.asarray(examples.metric), missing)
    if isinstance(report, DistanceReport):
        distances = eligible_distances(examples)
        return Outcome("median distance", Summary.MEDIAN, distances, eligible, missing=missing)
    if not has_clean_counterpart(report):
        measure = "target " * (report.inputs.targets is not None) + "success rate"
        return Outcome(measure, Summary.SHARE, flipped, eligible, True, missing)
    every = np.ones_like(eligible)
    held = Outcome("robust accuracy", Summary.SHARE, eligible & ~flipped, every, missing=missing)
    if examples.failure_probability is None:
        found = getattr(report, "certificates", None)
        return replace(held, certified=found and found.certified)
    # As in the report: the attacker can always leave the rows as they are.
    shares = examples.clean_accuracy
    ceiling = 1.0 if shares is None else float(np.mean(shares, dtype=np.float64))
    return replace(held, values=1 - np.asarray(examples.failure_probability), ceiling=ceiling)


def survival(report: Report, rows: np.ndarray) -> Outcome:
    """How well these rows held, all of which are right when clean."""
    if isinstance(report, DistanceReport):
        return replace(attacked(report), measure="distance", rows=rows)
    held = ~np.asarray(report.examples.success)
    return Outcome("survival", Summary.SHARE, held, rows, missing=why_missing(report))


def worst_case(outcomes: Sequence[Outcome]) -> Outcome:
    """Each row's worst value. It is missing if any of them is."""
    first = outcomes[0]
    worst = np.max if first.higher_is_worse else np.min
    proved = [outcome.certified for outcome in outcomes if outcome.certified is not None]
    return replace(
        first,
        values=worst([outcome.values for outcome in outcomes], axis=0),
        rows=np.all([outcome.rows for outcome in outcomes], axis=0),
        missing=next((outcome.missing for outcome in outcomes if outcome.missing), ""),
        ceiling=min(outcome.ceiling for outcome in outcomes),
        certified=np.all(proved, axis=0) if len(proved) == len(outcomes) else None,
    )


def has_metric(report: Report) -> bool:
    """Whether the headline is the mean of a metric."""
    measured = bool(report.threat_model.metric) and report.examples.metric is not None
    return measured and not isinstance(report, MinimumPerturbationReport)


def has_clean_counterpart(report: Report) -> bool:
    """Whether the headline is an accuracy or a metric, and so has a value with no attack."""
    return has_metric(report) or (isinstance(report, EvaluationReport) and not report.targeted)


def why_missing(report: Report) -> str:
    """What stands in place of a report's figure, or nothing if it has one."""
    return "" if report.reportable else "unfinished" if report.unfinished else "withheld"


def _metric(report: Report, when: str, values: np.ndarray, missing: str) -> Outcome:
    stated, examples = report.threat_model, report.examples
    measure = f"{when} {stated.metric}"
    clean, worst = np.array([examples.clean_metric, examples.metric], np.float64)
    rows = ~np.isnan(clean) & ~np.isnan(worst)
    return Outcome(measure, Summary.MEAN, values, rows, stated.higher_is_worse, missing)
