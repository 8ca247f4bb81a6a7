"""The comparison: its figures, its tests and its exports."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.reports import markup, page
from jaxrobust.reports.comparison import outcomes, plots
from jaxrobust.reports.comparison.lineup import Lineup
from jaxrobust.reports.comparison.outcomes import Outcome, Summary
from jaxrobust.reports.comparison.table import (
    CLEAN,
    UNION,
    Cell,
    Figures,
    PairedTest,
    with_interval,
)
from jaxrobust.reports.document import Document, Field, Table, counted
from jaxrobust.reports.documented import Documented
from jaxrobust.reports.minimum import DistanceReport
from jaxrobust.reports.report import Report
from jaxrobust.statistics import holm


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
        threat: The threat's name.
    """

    first: str
    second: str
    measure: str
    difference: float | None
    interval: tuple[float, float] | None
    threat: str = ""


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Documented):
    """Models by threats. Print it, or export it. A withheld figure is withheld in every form.

    Attributes:
        reports: Each model's report or reports, as they were given.
        common: The rows that every model gets right, less any whose label is their target.
        gaps: One for each threat and pair of models, on those rows, unless the goal has a metric.
        caveats: How the attackers' knowledge or budgets differ.
    """

    reports: Mapping[str, Any]
    common: np.ndarray
    gaps: tuple[Gap, ...]
    caveats: tuple[str, ...]

    @property
    def cells(self) -> tuple[Cell, ...]:
        """Each model's figures: clean, under each threat, and under the union of several."""
        return self._figures.cells

    @property
    def tests(self) -> tuple[PairedTest, ...]:
        """One for each pair of models that have a figure, under each threat and the union."""
        return self._figures.tests

    def to_latex(
        self,
        path: str | Path | None = None,
        *,
        caption: str | None = None,
        label: str | None = None,
        against: str | None = None,
        overwrite: bool = False,
    ) -> str:
        """Give the table with its corrected p-values, and write it too if there is a path.

        It has booktabs' rules, and plain ones in a document that does not load that package.

        Args:
            path: The file to write.
            caption: Plain text, which a sentence on the table's contents follows.
            label: For references. With this or a caption, the `tabular` is put in a `table`.
            against: Show only this model's pairs. The correction is still for all the tests.
            overwrite: Whether to replace a file that has other content.
        """
        notes = "".join(f"% {markup.latex_text(text)}\n" for _, text in self._warnings())
        return markup.written(path, notes + self._figures.latex(against, caption, label), overwrite)

    def to_csv(
        self, path: str | Path | None = None, *, against: str | None = None, overwrite: bool = False
    ) -> str:
        """Give the columns of `to_frame`, and write them too if there is a path."""
        return markup.written(path, markup.comma_separated(self._figures.tidy(against)), overwrite)

    def to_frame(self, *, against: str | None = None) -> Any:
        """A pandas frame with a row for each cell, in which a missing figure is NaN.

        Args:
            against: The model that each p-value is against. By default it is the first.
        """
        try:
            import pandas as pd
        except ImportError as error:
            raise InputError("to_frame needs pandas: pip install pandas") from error
        numbers = dict.fromkeys(("value", "low", "high", "p_value", "p_holm"), float)
        return pd.DataFrame(self._figures.tidy(against)).astype(numbers)

    def to_html(
        self, path: str | Path | None = None, *, title: str | None = None, overwrite: bool = False
    ) -> str:
        """Give one self-contained page, which needs Matplotlib, and write it if there is a path."""
        document = self.document()
        document = document._replace(title=title or document.title)
        return markup.written(path, page.whole(document, [], []), overwrite)

    def plot(self, axes: Any = None) -> Any:
        """Draw each figure with its interval on Matplotlib axes, and return those."""
        return plots.draw_figures(self._figures, axes)

    def plot_curves(self, axes: Any = None, *, norm: str | None = None) -> Any:
        """Draw every model's accuracy against the radius on Matplotlib axes, and return those.

        It takes reports of `minimum_perturbation`, evaluations at several radii, or sweeps over
        `eps`. A sweep runs no checks, so it is drawn as a dashed count of survivors.

        Args:
            axes: By default, those of a new figure.
            norm: Which to draw, such as `"L2"`, if there are curves in more than one.
        """
        return plots.draw_curves(self._lineup, axes, norm)

    def document(self) -> Document:
        """The content that every format shows."""
        lineup = self._lineup
        stated = next(iter(lineup.threats.values()))
        right = f", of which every model gets {self.common.sum():,} right" * stated.has_success
        fields = [("Rows", f"{counted(len(self.common), 'row')}{right}.")]
        for name, threat in lineup.threats.items():
            fields.append(
                ("Threat", f"{name}: " * (name in lineup.named) + f"{threat.describe()}.")
            )
        fields += [("Goal", f"{stated.goal[:1].upper()}{stated.goal[1:]}."), *self._warnings()]
        tables = self._figures.tables() + ([self._gaps(), self._counts()] if self.gaps else [])
        curves = [partial(self.plot_curves, norm=norm) for norm in plots.norms_with_curves(lineup)]
        tables = [table for table in tables if table.rows]
        return Document("jaxrobust comparison", fields, tables=tables, plots=[self.plot, *curves])

    @cached_property
    def _lineup(self) -> Lineup:
        return Lineup.read([], self.reports)

    @cached_property
    def _figures(self) -> Figures:
        rows = {model: _columns(self._lineup, model) for model in self.reports}
        cells = [each.cell(model, name) for model in rows for name, each in rows[model].items()]
        _, *attacked = next(iter(rows.values())).items()
        found = {
            (one, other, name): difference
            for name, _ in attacked
            for one, other in itertools.combinations(rows, 2)
            if (difference := rows[one][name].minus(rows[other][name]))
        }
        corrected = holm([difference.p_value for difference in found.values()])
        tests = (
            PairedTest(*names, **difference._asdict(), p_holm=p_holm)
            for (names, difference), p_holm in zip(found.items(), corrected, strict=True)
        )
        are_shares = attacked[0][1].summary is Summary.SHARE
        one_scale = outcomes.has_clean_counterpart(self._lineup.first)
        return Figures(tuple(cells), tuple(tests), are_shares, one_scale, self._lineup.named)

    def _warnings(self) -> Iterator[Field]:
        """Why each missing figure is missing, and the caveats."""
        lineup = self._lineup
        for model, own in lineup.reports.items():
            union = lineup.union(model) if len(own) < len(lineup.threats) else None
            for threat, report in (own | ({"the union": union} if union else {})).items():
                if not report.reportable:
                    failed = (name for name, check in report.checks.items() if check.withholds)
                    why = report.unfinished or f"Checks that did not pass: {', '.join(failed)}."
                    yield "Withheld", f"{model}, under {threat}. {why}"
            if union and not union.unfinished:
                how = "For each threat's own figure, evaluate with each_in_full=True."
                yield "Note", f"Later threats attacked only the survivors of {model}. {how}"
        yield from (("Caveat", caveat) for caveat in self.caveats)

    def _counts(self) -> Table:
        distances = isinstance(self._lineup.first, DistanceReport)
        header = ["model", "threat", "correct", "flipped", "wrong or flipped", "flipped of common"]
        rows = []
        for model, own in self._lineup.reports.items():
            for threat, report in own.items():
                counts, median = report.counts, outcomes.survival(report, self.common).cell("", "")
                row = [model, threat, counts.n_clean_correct, counts.n_flipped]
                row.append(counts.n_clean_errors + counts.n_flipped)
                row.append(int(report.examples.success[self.common].sum()))
                rows += [row + [median.missing or median.value] * distances] * report.reportable
        return Table("Counts", header + ["median, common"] * distances, rows)

    def _gaps(self) -> Table:
        rows = [
            (
                gap.first,
                gap.second,
                gap.threat,
                with_interval(gap.difference, gap.interval, gap.measure == "survival"),
            )
            for gap in self.gaps
            if gap.interval is not None
        ]
        measure = "survival (%)" if self._figures.are_shares else "distance"
        title = f"Gaps in {measure} on the rows that every model gets right, with 95% intervals"
        return Table(title, ("first", "second", "threat", "first minus second"), rows)


def compare(*reports: Any, **named: Any) -> Comparison:
    """Set models side by side, under one threat or several, on the same examples.

    Each model gets its clean figure, its figure under each threat, and that of the union, which is
    each row's worst case. Each pair of models gets a paired test, and the p-values are corrected
    for their number by Holm's method. Those figures mix accuracy with robustness, so the `gaps`
    compare only the rows that every model gets right.

    Args:
        *reports: Two or more models, or one list or mapping of them. A model is a report, the
            report of a union, a list with a report for each threat, or a mapping from your names
            for the threats to their reports.
        **named: Models by name, as in `compare(baseline=[a, b], defended=[c, d])`.

    Raises:
        InputError: If the examples, the threats or the kinds of report differ between models.
    """
    lineup = Lineup.read(reports, named)
    every = [lineup.overall(model) for model in lineup.given]
    # A run that stopped early may not have seen every row.
    finished = [report for report in every if not report.unfinished] or every
    common = np.all([report.examples.eligible for report in finished], axis=0)
    gaps = tuple(
        _gap(*one, *other, threat, common)
        for threat in lineup.threats
        for one, other in itertools.combinations(lineup.under(threat).items(), 2)
        if not outcomes.has_metric(lineup.first)
    )
    return Comparison(lineup.given, common, gaps, tuple(lineup.caveats()))


def _columns(lineup: Lineup, model: str) -> dict[str, Outcome]:
    own, union, overall = lineup.reports[model], lineup.union(model), lineup.overall(model)
    why = "unfinished" if union and union.unfinished else "not run in full"
    absent = replace(outcomes.attacked(overall), missing=why)
    each = {
        name: outcomes.attacked(own[name]) if name in own else absent for name in lineup.threats
    }
    if len(each) > 1 and absent.summary is not Summary.MEDIAN:  # Distances have no one unit.
        each[UNION] = outcomes.attacked(union) if union else outcomes.worst_case([*each.values()])
    return {CLEAN: outcomes.clean(overall)} | each


def _gap(one: str, first: Report, other: str, second: Report, threat: str, rows: np.ndarray) -> Gap:
    ours, theirs = outcomes.survival(first, rows), outcomes.survival(second, rows)
    if (found := ours.minus(theirs)) is None:
        return Gap(one, other, ours.measure, None, None, threat)
    return Gap(one, other, ours.measure, found.difference, found.interval, threat)
