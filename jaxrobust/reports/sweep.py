"""The report of `sweep` and `tune`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.reports.document import Field, Table, counted, listed, number
from jaxrobust.reports.figures import axes_or_new, literal
from jaxrobust.reports.markup import plain_table
from jaxrobust.reports.report import Report, threat_fields


@dataclass(frozen=True, repr=False, eq=False)
class SweepReport(Report):
    """What each setting flipped. `counts` and `examples` are each row's worst case over them all.

    No check is run, so it is not reportable: give the best attack to `evaluate` for that.

    Attributes:
        settings: Each setting's values of the grid's fields, in the order of `attacks`.
        tried: Which rows each was run on, of shape (settings, rows).
        flipped: Which of them it flipped.
        best: The number of the strongest setting within the threat.
        metrics: For a goal with a metric, the worst value that each setting reached on each row,
            or NaN where it was not run.
    """

    settings: tuple[dict[str, Any], ...]
    tried: np.ndarray
    flipped: np.ndarray
    best: int
    metrics: np.ndarray | None = None

    kind = "sweep"

    @property
    def best_settings(self) -> dict[str, Any]:
        """The strongest setting, as arguments for the attack's `replace`."""
        return {name: value for name, value in self.settings[self.best].items() if name != "eps"}

    def worst_case(self, **fixed: Any) -> np.ndarray:
        """Which rows fell to any setting with these values, as in `worst_case(eps=0.1)`."""
        return np.any(self.flipped[self._having(fixed)], axis=0)

    def table(self) -> str:
        """Every setting, with its rows, its flips or its mean metric, and its cost."""
        return "\n".join(plain_table(self._tables()[0]))

    def plot(self, axes: Any = None, *, x: str | None = None, y: str | None = None) -> Any:
        """Draw a heat map over two fields. A cell is the worst case over the other fields."""
        values = {
            n: list(dict.fromkeys(each[n] for each in self.settings)) for n in self.settings[0]
        }
        # A worst case over radii would be that of the largest, so eps gets an axis if it varies.
        order = sorted(values, key=lambda name: (len(values[name]) == 1, name != "eps"))
        x = x or next((name for name in order if name != y), order[0])
        y = y or next((name for name in order if name != x), x)
        self._require_fields(x, y)
        rows = values[y] if y != x else [None]
        cells = np.array([[self._cell({y: b, x: a}) for a in values[x]] for b in rows])
        axes = axes_or_new(axes)
        image = axes.imshow(cells, cmap="Blues", aspect="auto", origin="lower")
        for (row, column), count in np.ndenumerate(cells):
            colour = "white" if image.norm(count) > 0.6 else "black"
            axes.text(column, row, number(count.item()), ha="center", va="center", color=colour)
        axes.set_xticks(range(len(values[x])), [literal(number(value)) for value in values[x]])
        axes.set_yticks(range(len(rows)), [literal(number(v)) * (y != x) for v in rows])
        title = f"Rows flipped, of {self.counts.n_eligible} correct"
        if self.metrics is not None:
            title = f"Mean worst-case {literal(self.threat_model.metric)}"
        title += "" if np.ptp(self.tried.sum(1)) == 0 else "; weak settings ran on fewer"
        axes.set(xlabel=literal(x), ylabel=literal(y) * (y != x), title=title)
        return axes

    def _having(self, fixed: dict[str, Any]) -> list[bool]:
        self._require_fields(*fixed)
        chosen = [all(_same(each[n], v) for n, v in fixed.items()) for each in self.settings]
        if not any(chosen):
            raise InputError(f"No setting has {listed(fixed.items())}.")
        return chosen

    def _cell(self, fixed: dict[str, Any]) -> float:
        if self.metrics is None:
            return int(self.worst_case(**fixed).sum())
        worst = np.fmax if self.threat_model.higher_is_worse else np.fmin
        return _mean(worst.reduce(self.metrics[self._having(fixed)]))

    def _require_fields(self, *names: str) -> None:
        if unknown := [name for name in names if name not in self.settings[0]]:
            raise InputError(f"The grid has no {unknown[0]!r}: it has {list(self.settings[0])}.")

    def _fields(self) -> list[Field]:
        best = self.attacks[self.best]
        outcome = f"flipped {best.flips:,} of"
        if self.metrics is not None:
            mean = _mean(self.metrics[self.best])
            outcome = f"gave a mean {self.threat_model.metric} of {mean:.4g} over"
        return [
            (
                "Result",
                "This compares attacks with each other. For the model's figure, use evaluate.",
            ),
            (
                "Strongest",
                f"{best.attack}({listed(best.settings.items())}), which {outcome} "
                f"{counted(best.rows, 'row')}.",
            ),
            self._rows(f"{self.counts.n_survivors:,} survived every setting"),
            *threat_fields(self.threat_model),
            self._passes(),
        ]

    def _tables(self) -> list[Table]:
        columns: list[tuple[str, list[Any]]] = [
            *((name, [each[name] for each in self.settings]) for name in self.settings[0]),
            ("rows", [attempt.rows for attempt in self.attacks]),
        ]
        if self.threat_model.has_success:
            columns.append(("flips", [attempt.flips for attempt in self.attacks]))
        if self.metrics is not None:
            columns.append((self.threat_model.metric, list(map(_mean, self.metrics))))
        columns.append(("passes", [attempt.cost.passes for attempt in self.attacks]))
        header, values = zip(*columns, strict=True)
        return [Table("Settings", header, list(zip(*values, strict=True)))]

    def _plots(self) -> list[Callable[[Any], Any]]:
        return [self.plot]


def _mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else np.nan


def _same(stored: Any, wanted: Any) -> bool:
    if isinstance(stored, float) and isinstance(wanted, int | float | np.number):
        return bool(np.isclose(stored, wanted, rtol=1e-5, atol=0))
    return stored == getattr(wanted, "__name__", wanted)
