"""A document as plain text, Markdown and LaTeX, and columns as CSV. Text stays text in each."""

import csv
import io
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrobust.reports.document import Document, Table, printable
from jaxrobust.storage.files import export_text

_WIDTH, _LABEL = 100, 12
_LIGATURE = re.compile(r"([-',])(?=\1)")
# pdfLaTeX stops at these characters, which are common in the names of threats and defences.
_GREEK = {
    unicodedata.lookup(f"GREEK {case} LETTER {name.replace('ambda', 'amda')}"): name
    for case, names in {
        "SMALL": "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho "
        "sigma tau upsilon phi chi psi omega",
        "CAPITAL": "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega",
    }.items()
    for name in names.split()
}
_SYMBOLS = _GREEK | {"\N{SCRIPT SMALL L}": "ell", "∞": "infty", "≤": "leq", "≥": "geq"}
_LATEX = {
    **{symbol: rf"\ensuremath{{\{name}}}" for symbol, name in _SYMBOLS.items()},
    **{chr(0x2080 + digit): rf"\textsubscript{{{digit}}}" for digit in range(10)},
    '"': r"\texttt{\char34}",
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},
}


def written(path: str | Path | None, text: str, overwrite: bool) -> str:
    """Write the text if there is a path, and give it back."""
    if path is not None:
        export_text(path, text, overwrite=overwrite)
    return text


def plain(document: Document) -> str:
    """For a terminal."""
    lines = [_wrapped(text, label.ljust(_LABEL), " " * _LABEL) for label, text in document.fields]
    if document.checks:
        lines += ["", "Checks"]
    for check in document.checks:
        head = f"{check.name}: {check.verdict}" + f" ({check.cause})" * bool(check.cause)
        lines.append(_wrapped(f"{head}. {check.finding}", "  ", "    "))
        lines += [_wrapped(f"Next: {check.next_step}", "    ", "    ")] * bool(check.next_step)
    for table in document.tables:
        lines += ["", *plain_table(table)]
    return "\n".join(lines)


def plain_table(table: Table) -> list[str]:
    """A title, and aligned columns."""
    rows = [list(map(printable, table.header)), *table.cells()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [table.title]
    for row, note in zip(rows, ["", *(table.notes or [""] * len(table.rows))], strict=True):
        cells = zip(row, widths, table.numeric(), strict=True)
        lines.append("".join(f"  {c.rjust(n) if right else c.ljust(n)}" for c, n, right in cells))
        lines += [_wrapped(note, " " * 4, " " * 6)] * bool(note)
    return [line.rstrip() for line in lines]


def markdown(document: Document) -> str:
    """For an issue, a README or a paper's repository."""
    blocks = [f"# {markdown_text(document.title)}"]
    blocks += [f"**{label}.** {markdown_text(text)}" for label, text in document.fields]
    for table in map(_with_notes_as_a_column, _all_tables(document)):
        rule = ["---:" if right else "---" for right in table.numeric()]
        header, *rows = ([markdown_text(c) for c in row] for row in (table.header, *table.cells()))
        lines = (f"| {' | '.join(row)} |" for row in (header, rule, *rows))
        blocks += [f"## {markdown_text(table.title)}", "\n".join(lines)]
    return "\n\n".join(blocks) + "\n"


def latex(document: Document) -> str:
    """For a paper's appendix."""
    tables = Table(document.title, ["", ""], document.fields), *_all_tables(document)
    return "\n\n".join(map(_latex_table, tables)) + "\n"


def comma_separated(columns: Mapping[str, Iterable[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)

    file = io.StringIO()
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    csv.writer(file).writerows(map(cell, row) for row in rows)
    return file.getvalue()


def _wrapped(text: str, first: str, others: str) -> str:
    whole: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(
        printable(text), _WIDTH, initial_indent=first, subsequent_indent=others, **whole
    )


def _all_tables(document: Document) -> list[Table]:
    """The checks as a table, and then the others."""
    rows = [(c.name, str(c.verdict), f"{c.finding} {c.next_step}".strip()) for c in document.checks]
    checks = [Table("Checks", ["check", "verdict", "finding"], rows)] * bool(rows)
    return [*checks, *document.tables]


def _with_notes_as_a_column(table: Table) -> Table:
    if not table.notes:
        return table
    rows = [[*row, note] for row, note in zip(table.rows, table.notes, strict=True)]
    return Table(table.title, [*table.header, "details"], rows)


def markdown_text(text: str) -> str:
    """Text that Markdown shows as it is."""
    escaped = re.sub(
        r"[\\`*_\[\]|$~#!@]|:(?=//)|(?<=www)\.", lambda match: "\\" + match[0], printable(text)
    )
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def latex_text(text: str) -> str:
    """Text that LaTeX sets as it is."""
    escaped = "".join(_LATEX.get(character, character) for character in printable(text))
    return _LIGATURE.sub(r"\1{}", escaped)


def _latex_table(table: Table) -> str:
    """As wide as the text. Each row is a `tabular` of its own, so that pages can end anywhere."""
    widths = "".join(rf"p{{\dimexpr{share:.3f}\linewidth-2\tabcolsep}}" for share in _shares(table))
    sides = [r"\raggedleft " if right else r"\raggedright " for right in table.numeric()]

    def line(cells: Sequence[str]) -> str:
        row = " & ".join(side + latex_text(cell) for side, cell in zip(sides, cells, strict=True))
        return rf"\noindent\begin{{tabular}}[t]{{{widths}}}{row}\tabularnewline\end{{tabular}}\par"

    lines = [rf"\subsubsection*{{{latex_text(table.title)}}}", r"{\footnotesize\tabcolsep=3pt"]
    lines += [line(table.header) + r"\nobreak\smallskip\hrule\smallskip"] * any(table.header)
    for row, note in zip(table.cells(), table.notes or [""] * len(table.rows), strict=True):
        small = rf"\nobreak{{\scriptsize\raggedright\leftskip=2em {latex_text(note)}\par}}"
        lines.append(line(row) + small * bool(note) + r"\smallskip")
    return "\n".join([*lines, "}"])


def _shares(table: Table) -> list[float]:
    """Each column's share of a line: room for its longest word, and more for long sentences."""
    needs = []
    for column in zip(table.header, *table.cells(), strict=True):
        word = max(map(len, " ".join(column).split()), default=0)
        needs.append(3 + word + max(map(len, column)) // 10)
    return [0.995 * need / sum(needs) for need in needs]
