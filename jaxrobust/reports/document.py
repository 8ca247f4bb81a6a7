"""What a report says, apart from the format that it is written in. Every string is plain text."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jaxrobust.checks.check import Check

Field = tuple[str, str]
"""A label and its paragraph."""

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Table(NamedTuple):
    """A table. A row's note is too long for a column, and goes under it."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    notes: Sequence[str] = ()

    def cells(self) -> list[list[str]]:
        """The rows as text."""
        return [[number(cell) for cell in row] for row in self.rows]

    def numeric(self) -> list[bool]:
        """Whether each column holds numbers alone."""
        columns = zip(*self.rows, strict=True) if self.rows else [[""]] * len(self.header)
        return [not any(isinstance(cell, str) for cell in column) for column in columns]


class Document(NamedTuple):
    """The verdict and the other fields in order, then the checks, the tables and the plots."""

    title: str
    fields: Sequence[Field]
    checks: Sequence[Check] = ()
    tables: Sequence[Table] = ()
    plots: Sequence[Callable[[Any], Any]] = ()


def printable(text: Any) -> str:
    """Spell out control characters, so that a name cannot start a line or drive a terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def number(value: Any) -> str:
    """A cell or a setting, as text."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if type(value) is int else printable(value)


def listed(settings: Iterable[tuple[str, Any]]) -> str:
    """Settings as `name=value`."""
    shown = ((name, f"{v:g}" if isinstance(v, float) else v) for name, v in settings)
    return ", ".join(f"{name}={value}" for name, value in shown)


def percent(share: float, bounds: tuple[float, float]) -> str:
    """A share with its interval."""
    return f"{share:.2%} (95% interval {bounds[0]:.2%} to {bounds[1]:.2%})"


def counted(count: int, noun: str) -> str:
    """A count with its noun, whose plural is regular."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    """A time, to the precision that a person wants."""
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return (
        f"{hours} h {minutes} min" if hours else "{} min {} s".format(*divmod(round(seconds), 60))
    )


def joined(parts: Iterable[str]) -> str:
    """One or more parts as a list in a sentence."""
    *others, last = parts
    return f"{', '.join(others)}{',' * (len(others) > 1)} and {last}" if others else last
