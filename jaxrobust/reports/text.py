"""The parts of a printed report. Every string is written as plain text, never as markup."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxrobust.checks.check import Check
from jaxrobust.engine.campaign import Attempt
from jaxrobust.engine.result import AttackResult, Status
from jaxrobust.reports.report import ThreatModel

WITHHELD = "Withheld. The counts below describe this search, and are no measure of the model."

_WIDTH = 100
_LABEL = 12


def field(label: str, text: str) -> str:
    """One labelled paragraph."""
    return textwrap.fill(
        text, _WIDTH, initial_indent=label.ljust(_LABEL), subsequent_indent=" " * _LABEL
    )


def percent(share: float, bounds: tuple[float, float]) -> str:
    """A share with its interval."""
    return f"{share:.2%} (95% interval {bounds[0]:.2%} to {bounds[1]:.2%})"


def threat_lines(threat: ThreatModel) -> list[str]:
    """The threat model."""
    room = [threat.norm, f"eps {_values(threat.eps)}"]
    low, high = threat.bounds or (None, None)
    room.append(
        "no bounds" if threat.bounds is None else f"bounds [{_values(low)}, {_values(high)}]"
    )
    room += [f"{threat.free_features} free features"] * (threat.free_features is not None)
    room += [f"{threat.levels} levels"] * (threat.levels is not None)
    return [
        field("Threat", f"{', '.join(room)}. Success: {threat.goal}."),
        field("Attacker", f"{threat.knowledge}. Budget: {threat.budget}."),
    ]


def warning_lines(examples: AttackResult) -> list[str]:
    """Rows whose search ended in a way that deserves a look."""
    ordinary = (Status.SURVIVED, Status.SUCCESS, Status.CLEAN_ERROR)
    counts = {status: int(np.sum(examples.status == status)) for status in Status}
    return [
        field("Note", f"{count} row(s) ended as {status.name}. {status.message}")
        for status, count in counts.items()
        if count and status not in ordinary
    ]


def check_lines(checks: Iterable[Check]) -> list[str]:
    """Every check with its finding."""
    return ["", "Checks", *(textwrap.indent(str(check), "  ") for check in checks)]


def attack_lines(attempts: Sequence[Attempt]) -> list[str]:
    """Every attack tried, with its flips, its cost and its settings."""
    width = max((len(attempt.name) for attempt in attempts), default=0) + 2
    header = ("rows", "flips", "new", "forwards", "backwards")

    def line(name: str, cells: Sequence[Any]) -> str:
        return name.ljust(max(width, 9)) + "".join(f"{cell:>11}" for cell in cells)

    lines = ["", line("Attacks", header)]
    for a in attempts:
        figures = a.rows, a.flips, a.new_flips, a.cost.forwards, a.cost.backwards
        lines.append(line(f"  {a.name}", [f"{figure:,}" for figure in figures]))
        settings = ", ".join(f"{name}={_setting(value)}" for name, value in a.settings.items())
        indent = {"initial_indent": " " * 4, "subsequent_indent": " " * 6}
        lines.append(textwrap.fill(f"{a.attack}({settings})", _WIDTH, **indent))
    return lines


def _setting(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _values(values: Any) -> str:
    low, high = np.min(values), np.max(values)
    return f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g} by feature"
