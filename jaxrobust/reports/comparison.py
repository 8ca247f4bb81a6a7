"""`compare`: models on one frozen set of examples, with accuracy kept apart from robustness."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.reports.document import Document, Table
from jaxrobust.reports.documented import Documented
from jaxrobust.reports.minimum import OWN_PREDICTION, DistanceReport, eligible_distances
from jaxrobust.reports.report import Report, threat_fields
from jaxrobust.statistics import censored_quantile, median_interval, paired_interval


@dataclass(frozen=True)
class Gap:
    """The first model minus the second, on the rows that all the models get right.

    Attributes:
        first: The first's name.
        second: The second's.
        measure: `"survival"`, the share of those rows that survived, or `"distance"`, for the
            median of each row's difference in distance.
        difference: Above zero if the first held up better. `None` if a report is withheld, or there
            are no such rows.
        interval: Its paired 95% interval.
    """

    first: str
    second: str
    measure: str
    difference: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Documented):
    """Reports side by side.

    Attributes:
        reports: Each by name.
        common: The rows that every model gets right, less any whose label is their target.
        gaps: One for each pair.
        caveats: How the attackers' knowledge or budgets differ.
    """

    reports: Mapping[str, Report]
    common: np.ndarray
    gaps: tuple[Gap, ...]
    caveats: tuple[str, ...]

    def document(self) -> Document:
        """The content that every format shows."""
        first = next(iter(self.reports.values()))
        rows = (
            f"{first.counts.n_evaluated:,} evaluated, {self.common.sum():,} right for every model."
        )
        fields = [
            ("Rows", rows),
            threat_fields(first.threat_model)[0],
            *(("Caveat", c) for c in self.caveats),
        ]
        header = ["model", "verdict", "correct", "flipped", "wrong or flipped", "flipped of common"]
        distances = isinstance(first, DistanceReport)
        header += ["median, own rows", "median, common"] * distances
        counts = [self._counts(name, report, distances) for name, report in self.reports.items()]
        gaps = [
            (
                gap.first,
                gap.second,
                gap.measure,
                *(
                    ("withheld or undefined", "")
                    if gap.interval is None
                    else (gap.difference, "{:.4g} to {:.4g}".format(*gap.interval))
                ),
            )
            for gap in self.gaps
        ]
        paired = ("first", "second", "measure", "first minus second", "interval")
        tables = [Table("Counts", header, counts), Table("On the common rows", paired, gaps)]
        return Document("jaxrobust comparison", fields, tables=tables)

    def _counts(self, name: str, report: Report, distances: bool) -> list[Any]:
        counts, examples = report.counts, report.examples
        cells: list[Any] = [name, "reportable" if report.reportable else "withheld"]
        cells += [
            counts.n_clean_correct,
            counts.n_flipped,
            counts.n_clean_errors + counts.n_flipped,
        ]
        cells.append(int(examples.success[self.common].sum()))
        for rows in (examples.eligible, self.common) * distances:
            known = report.reportable and rows.any()
            cells.append(
                censored_quantile(eligible_distances(examples)[rows], 0.5) if known else ""
            )
        return cells


def compare(*reports: Any, **named: Report) -> Comparison:
    """Compare reports of one kind, made on the same examples under the same threat.

    Raw counts mix accuracy with robustness, since each model is attacked only where it is right.
    The gaps are paired, on the rows that all get right. Survival uses Tango's score interval, and
    distance the order statistics of the rows' differences.

    Args:
        *reports: Two or more, or one list or mapping of them.
        **named: Reports by name, as in `compare(baseline=a, defended=b)`.

    Raises:
        InputError: If the examples, the threats or the kinds of report differ.
    """
    given = (
        reports[0]
        if len(reports) == 1 and isinstance(reports[0], Mapping | list | tuple)
        else reports
    )
    pairs = (
        given.items()
        if isinstance(given, Mapping)
        else ((f"model {i}", r) for i, r in enumerate(given, 1))
    )
    by_name = {str(name): report for name, report in pairs} | named
    if len(by_name) < 2 or not all(isinstance(report, Report) for report in by_name.values()):
        raise InputError("compare needs two or more reports, as from jrb.evaluate or jrb.load.")
    caveats = []
    for (one, first), (other, second) in itertools.pairwise(by_name.items()):
        _require_comparable(one, first, other, second)
        caveats += [f"Between {one} and {other}, {what}." for what in first.differences(second)]
    common = np.all([report.examples.eligible for report in by_name.values()], axis=0)
    gaps = tuple(_gap(*a, *b, common) for a, b in itertools.combinations(by_name.items(), 2))
    return Comparison(by_name, common, gaps, tuple(caveats))


def _require_comparable(one: str, first: Report, other: str, second: Report) -> None:
    ours, theirs = first.provenance.fingerprint, second.provenance.fingerprint
    if first.kind != second.kind:
        raise InputError(f"{one} is a report of {first.kind}, and {other} one of {second.kind}.")
    unlabelled = first.threat_model.goal == second.threat_model.goal == OWN_PREDICTION
    if ours["data"] != theirs["data"] and not (
        unlabelled and np.array_equal(first.inputs.x, second.inputs.x)
    ):
        raise InputError(
            f"{one} and {other} were made on different examples, labels or targets, or in another "
            "order. Freeze one set, unfiltered, and give it to every model."
        )
    if ours["threat"] != theirs["threat"]:
        what = "; ".join(first.differences(second)) or "the masks or the dtypes differ"
        raise InputError(f"{one} and {other} were made under different threats: {what}.")


def _gap(one: str, first: Report, other: str, second: Report, common: np.ndarray) -> Gap:
    measure = "distance" if isinstance(first, DistanceReport) else "survival"
    if not (first.reportable and second.reportable and common.any()):
        return Gap(one, other, measure, None, None)
    if measure == "distance":
        a, b = (eligible_distances(report.examples)[common] for report in (first, second))
        gaps = np.subtract(a, b, out=np.zeros_like(a), where=a != b)  # Two unbroken rows tie.
        middle = float(
            np.quantile(gaps, 0.5, method="linear" if np.isfinite(gaps).all() else "nearest")
        )
        return Gap(one, other, measure, middle, median_interval(gaps))
    a, b = first.examples.success[common], second.examples.success[common]
    more, fewer, n = int(np.sum(b & ~a)), int(np.sum(a & ~b)), int(common.sum())
    return Gap(one, other, measure, (more - fewer) / n, paired_interval(more, fewer, n))
