"""A summary as text that fits one screen of a terminal."""

import textwrap

from jaxrobust.reports.document import Document, printable
from jaxrobust.reports.markup import plain_table

LINES, WIDTH = 24, 100
_LABEL, _CUT = 12, " ..."
_KEPT_WHOLE = ("Next", "Result")


def one_screen(summary: Document) -> str:
    """The fields, with the tables before the last. Where they overflow, the longest is cut."""
    *fields, last = [(label, _wrapped(label, text)) for label, text in summary.fields]
    tables = [("", [_clipped(line) for line in plain_table(table)]) for table in summary.tables]
    blocks = [*fields, *tables, last]
    while sum(len(lines) for _, lines in blocks) > LINES:
        _, lines = max(blocks, key=_spare_lines)
        if len(lines) == 1:
            del blocks[-2]
        else:
            lines[-2:] = [_clipped(lines[-2] + _CUT)]
    return "\n".join(line for _, lines in blocks for line in lines)


def _spare_lines(block: tuple[str, list[str]]) -> tuple[bool, int]:
    label, lines = block
    return len(lines) > 1, len(lines) - 4 * (label in _KEPT_WHOLE)


def _wrapped(label: str, text: str) -> list[str]:
    indents = label.ljust(_LABEL), " " * _LABEL
    return textwrap.wrap(
        printable(text) or "-",
        WIDTH,
        initial_indent=indents[0],
        subsequent_indent=indents[1],
        break_on_hyphens=False,
    )


def _clipped(line: str) -> str:
    return line if len(line) <= WIDTH else line[: WIDTH - len(_CUT)].rsplit(" ", 1)[0] + _CUT
