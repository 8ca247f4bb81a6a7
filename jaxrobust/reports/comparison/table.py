"""The table of models by threats, as text, as LaTeX and as tidy columns."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxrobust.errors import InputError
from jaxrobust.reports.document import Table
from jaxrobust.reports.markup import latex_text

CLEAN, UNION = "clean", "union"
_NORM = re.compile(r"L(inf|[012])\b")
# With these, the table also compiles in a document that does not load booktabs.
_RULES = "".join(rf"\providecommand{{\{at}rule}}{{\hline}}" for at in ("top", "mid", "bottom"))


@dataclass(frozen=True)
class Cell:
    """One model's figure, clean, under a threat, or under their union.

    Attributes:
        model: The model's name.
        threat: The threat's, or `"clean"` or `"union"`.
        measure: What the figure is, such as `"robust accuracy"`.
        value: The figure, or `None`. A share runs from 0 to 1.
        interval: Its 95% interval, for the sampling of rows alone.
        rows: How many rows it is over.
        missing: Why there is no figure: `"withheld"`, `"unfinished"`, `"undefined"` or
            `"not run in full"`.
        certified: Beside a robust accuracy, the share of the rows that are certified, if known.
    """

    model: str
    threat: str
    measure: str
    value: float | None
    interval: tuple[float, float] | None
    rows: int
    missing: str = ""
    certified: float | None = None


@dataclass(frozen=True)
class PairedTest:
    """Whether two models differ under one threat, row by row. A missing figure has no test.

    Attributes:
        first: The first model's name.
        second: The second's.
        threat: The threat's, or `"union"`.
        test: Which test it is.
        rows: How many rows it paired.
        difference: The first model's figure minus the second's, on those rows. For distances, it
            is the median of the rows' differences.
        interval: The difference's 95% interval, which is not corrected.
        p_value: Two-sided.
        p_holm: The p-value after Holm's correction, for all the tests of the comparison.
    """

    first: str
    second: str
    threat: str
    test: str
    rows: int
    difference: float
    interval: tuple[float, float]
    p_value: float
    p_holm: float


@dataclass(frozen=True)
class Figures:
    """Every cell and test, with what it takes to lay them out.

    Attributes:
        cells: Model by model, with the same columns for each.
        tests: Column by column.
        are_shares: Whether the figures under attack are shares, to be shown as percentages.
        share_a_scale: Whether the clean figure is the same quantity, with no attack. If not, it is
            the clean accuracy.
        named: The columns that the user named.
    """

    cells: tuple[Cell, ...]
    tests: tuple[PairedTest, ...]
    are_shares: bool
    share_a_scale: bool
    named: frozenset[str]

    @property
    def columns(self) -> list[str]:
        """Clean, then each threat, then any union."""
        return list(dict.fromkeys(cell.threat for cell in self.cells))

    @property
    def by_model(self) -> dict[str, list[Cell]]:
        """Each model's row."""
        names = dict.fromkeys(cell.model for cell in self.cells)
        return {name: [cell for cell in self.cells if cell.model == name] for name in names}

    @property
    def measure(self) -> str:
        """What the figures under attack are."""
        return self.cells[-1].measure

    @property
    def title(self) -> str:
        """What the cells hold."""
        unit = " (%)" * self.are_shares
        return f"Clean {'and' if self.share_a_scale else 'accuracy (%) and'} {self.measure}{unit}"

    def is_share(self, cell: Cell) -> bool:
        """Whether a cell is shown as a percentage."""
        return self.are_shares or (cell.threat == CLEAN and not self.share_a_scale)

    def tables(self) -> list[Table]:
        """The figures and the tests, for a terminal, Markdown or a page."""
        rows = [[name, *map(self._text_cell, cells)] for name, cells in self.by_model.items()]
        tests = [
            (
                t.first,
                t.second,
                t.threat,
                with_interval(t.difference, t.interval, self.are_shares),
                _p_value(t.p_value),
                _p_value(t.p_holm),
            )
            for t in self.tests
        ]
        header = "first", "second", "threat", "first minus second", "p", "corrected p"
        figures = Table(f"{self.title}, with 95% intervals", ["model", *self.columns], rows)
        return [figures, *([Table(self._tests_title(), header, tests)] if tests else [])]

    def tidy(self, against: str | None) -> dict[str, list[Any]]:
        """One row for each cell, with its test against one model."""
        against = self._known(against) or self.cells[0].model
        tests = {(t.threat, frozenset((t.first, t.second))): t for t in self.tests}
        rows = []
        for cell in self.cells:
            low, high = cell.interval or (None, None)
            test = tests.get((cell.threat, frozenset((cell.model, against))))
            rows.append(
                {name: getattr(cell, name) for name in ("model", "threat", "measure", "value")}
                | {"low": low, "high": high, "rows": cell.rows, "missing": cell.missing}
                | {"against": against if test else ""}
                | {"p_value": test and test.p_value, "p_holm": test and test.p_holm}
            )
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        if any(cell.certified is not None for cell in self.cells):
            columns["certified"] = [cell.certified for cell in self.cells]
        return columns

    def latex(self, against: str | None, caption: str | None, label: str | None) -> str:
        """A booktabs `tabular`, in a `table` if there is a caption or a label."""
        if label is not None and not re.fullmatch(r"[\w:.\-/ ]+", label, re.ASCII):
            raise InputError(f"label is {label!r}. Use letters, digits and : . - _ / alone.")
        columns = self.columns
        lines = [_RULES + "%", rf"\begin{{tabular}}{{l{'c' * len(columns)}}}", r"\toprule"]
        lines += [_row(["Model", *map(self._latex_heading, columns)]), r"\midrule"]
        for name, cells in self.by_model.items():
            values, intervals = zip(*map(self._latex_cell, cells), strict=True)
            lines += [_row([latex_text(name), *values]) + "[-2pt]", _row(["", *intervals])]
            if any(proved := [_certified(cell) for cell in cells]):
                lines.append(_row(["", *(each and rf"{{\scriptsize {each}}}" for each in proved)]))
        lines += self._latex_tests(self._known(against))
        lines += [r"\bottomrule", r"\end{tabular}"]
        if caption is None and label is None:
            return "\n".join([f"% {latex_text(self._caption())}", *lines, ""])
        own = (caption or "").strip()
        own += "." * own[-1:].isalnum()
        words = latex_text(f"{own} {self._caption()}".strip())
        head = [r"\begin{table}", r"\centering", rf"\caption{{{words}}}"]
        head += [rf"\label{{{label}}}"] * (label is not None)
        return "\n".join([*head, r"\smallskip", *lines, r"\end{table}", ""])

    def _text_cell(self, cell: Cell) -> str:
        figure = with_interval(cell.value, cell.interval, self.is_share(cell)) or cell.missing
        return ", ".join(filter(None, [figure, _certified(cell)]))

    def _caption(self) -> str:
        rows = self.cells[0].rows
        words = f"{self.title}, with 95% intervals, from {rows:,} examples."
        return words + " The union is each example's worst case." * (UNION in self.columns)

    def _known(self, name: str | None) -> str | None:
        if name is not None and name not in self.by_model:
            raise InputError(f"against is {name!r}, but the models are {list(self.by_model)}.")
        return name

    def _tests_title(self) -> str:
        names = " or ".join(dict.fromkeys(test.test for test in self.tests))
        corrected = f", Holm-corrected for {len(self.tests)} tests" * (len(self.tests) > 1)
        return f"{names[0].upper()}{names[1:]}{corrected}"

    def _latex_heading(self, column: str) -> str:
        if column in (CLEAN, UNION):
            return column.capitalize()
        if column in self.named or not (norm := _NORM.match(column)):
            return latex_text(column)
        index = r"\infty" if norm[1] == "inf" else norm[1]
        return rf"$\ell_{index}${latex_text(column[norm.end() :])}"

    def _latex_cell(self, cell: Cell) -> tuple[str, str]:
        if cell.value is None or cell.interval is None:
            return rf"\textit{{{cell.missing}}}", ""
        value, low, high = (
            _latex_number(number, self.is_share(cell)) for number in (cell.value, *cell.interval)
        )
        return value, rf"{{\scriptsize [{low}, {high}]}}"

    def _latex_tests(self, against: str | None) -> list[str]:
        pairs: dict[tuple[str, str], dict[str, str]] = {}
        for test in self.tests:
            if against in (None, test.first, test.second):
                shown = _p_value(test.p_holm).replace("<", "$<$")
                pairs.setdefault((test.first, test.second), {})[test.threat] = shown
        if not pairs:
            return []
        title = rf"\small\textit{{p}}-values: {latex_text(self._tests_title())}"
        lines = [r"\midrule", _row([rf"\multicolumn{{{len(self.columns) + 1}}}{{l}}{{{title}}}"])]
        for pair, found in pairs.items():
            names = r"\multicolumn{{2}}{{l}}{{{} vs.\ {}}}".format(*map(latex_text, pair))
            lines.append(_row([names, *(found.get(c, "--") for c in self.columns[1:])]))
        return lines


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _number(value: float, is_share: bool) -> str:
    return f"{100 * value:z.1f}" if is_share else f"{value:z.4g}"


def _certified(cell: Cell) -> str:
    return "" if cell.certified is None else f"certified {_number(cell.certified, True)}"


def _latex_number(value: float, is_share: bool) -> str:
    if math.isinf(value):
        return r"$\infty$" if value > 0 else r"$-\infty$"
    return re.sub("^-", "$-$", _number(value, is_share))


def with_interval(value: float | None, bounds: tuple[float, float] | None, is_share: bool) -> str:
    """A figure and its interval as text, or nothing if there is none."""
    if value is None or bounds is None:
        return ""
    return "{} ({} to {})".format(*(_number(number, is_share) for number in (value, *bounds)))


def _p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"
