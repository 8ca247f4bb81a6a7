"""The reports of `evaluate_queries` and `evaluate_transfer`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxrobust.core.result import Status
from jaxrobust.queries.ledger import Ledger, QueryPolicy
from jaxrobust.queries.oracle import Interface
from jaxrobust.reports.document import Field, duration, percent
from jaxrobust.reports.figures import axes_or_new, literal
from jaxrobust.reports.report import Report, threat_fields
from jaxrobust.statistics import interval


class QueryCurve(NamedTuple):
    """Cumulative valid failures against queries, as a step function.

    Attributes:
        queries: Budgets for each example, from 0 to the run's, wherever the count changes.
        failures: The correct rows that had been flipped within each, everything charged.
        n_clean_correct: The one denominator. It leaves out rows whose label is their target.
        n_clean_errors: The rows that were already wrong, which are never among the failures.
    """

    queries: np.ndarray
    failures: np.ndarray
    n_clean_correct: int
    n_clean_errors: int


@dataclass(frozen=True, repr=False, eq=False)
class QueryReport(Report):
    """What a budget of queries found. An unbroken row is an N-query survivor, and no more.

    Attributes:
        ledger: Each example's queries, by purpose.
        interface: What the oracle was declared to be.
        policy: The rules that the run was set up with.
    """

    ledger: Ledger
    interface: Interface
    policy: QueryPolicy

    kind = "query"

    @property
    def success_rate(self) -> float | None:
        """The share of the correct rows that were flipped, or `None` if there are none.

        Raises:
            NotReportableError: If the target changed, the run was cut short, or the goal has only
                a metric.
        """
        self._require_success("success_rate")
        self.require_reportable("success_rate")
        counts = self.counts
        return counts.n_flipped / counts.n_eligible if counts.n_eligible else None

    @property
    def cut_short(self) -> np.ndarray:
        """The rows that did not get their whole budget. They count as unbroken."""
        return np.asarray(self.examples.status == Status.CUT_SHORT)

    def curve(self) -> QueryCurve:
        """The failures found within each budget."""
        spent = np.sort(self.ledger.total[np.asarray(self.examples.success)])
        queries = np.union1d(spent, [0, self.ledger.budget])
        errors = int(np.sum(self.examples.status == Status.CLEAN_ERROR))
        failures = np.searchsorted(spent, queries, side="right")
        return QueryCurve(queries, failures, self.counts.n_eligible, errors)

    def plot(self, axes: Any = None, label: str | None = None) -> Any:
        """Draw `curve` on Matplotlib axes, new ones by default, and return them."""
        axes = axes_or_new(axes)
        curve, name = self.curve(), label or self.attacks[0].attack
        name += "" if self.reportable else " (withheld)"
        axes.step(curve.queries, curve.failures, where="post", label=literal(name))
        axes.set(
            xlabel="Queries for each example",
            ylabel=f"Rows flipped, of {curve.n_clean_correct} correct",
            title=f"{curve.n_clean_errors} clean errors are not counted",
            xlim=(0, max(self.ledger.budget, axes.get_xlim()[1])),
            ylim=(0, max(curve.n_clean_correct, 1) * 1.02),
        )
        axes.legend(loc="lower right")
        return axes

    def _columns(self) -> dict[str, Any]:
        return {"queries": self.ledger.total, **self.ledger.by_purpose}

    def _plots(self) -> list[Callable[[Any], Any]]:
        return [self.plot] * self.threat_model.has_success

    def _headline(self) -> str:
        if (rate := self.success_rate) is None:
            return f"The success rate is undefined, because {self._none_eligible()}."
        bounds = interval(self.counts.n_flipped, self.counts.n_eligible)
        return f"Success rate {percent(rate, bounds)}, over all {self._over_eligible()}."

    def _withstood(self) -> int:
        return self.ledger.budget

    def _notes(self) -> list[Field]:
        return []

    def _fields(self) -> list[Field]:
        ledger, stopped = self.ledger, int(np.sum(self.cut_short & self.examples.eligible))
        survivors = f"{self.counts.n_survivors - stopped:,} {self._withstood()}-query survivors"
        spent = ", ".join(f"{name} {column.sum():,}" for name, column in ledger.by_purpose.items())
        return [
            *self._results(self._headline),
            self._rows(survivors + f", {stopped:,} cut short" * bool(stopped)),
            *self._notes(),
            *threat_fields(self.threat_model),
            ("Target", f"Version {self.interface.version or 'not stated'}."),
            ("Queries", f"{self.cost.forwards:,}: {spent}, overhead {ledger.overhead:,}."),
            *([] if self.seconds is None else [("Time", f"{duration(self.seconds)}.")]),
        ]


class ConditionalRate(NamedTuple):
    """A success rate on selected rows, which means nothing without the share that was selected."""

    rate: float | None
    selection_fraction: float | None


@dataclass(frozen=True, repr=False, eq=False)
class TransferReport(QueryReport):
    """A `QueryReport` of candidates that were made on surrogates.

    Attributes:
        protocol: `"fixed"` if the target's answers had no say in what was sent, or `"adaptive"`.
        fooled_surrogate: The rows for which a candidate that was sent had fooled its surrogate.
    """

    protocol: Literal["fixed", "adaptive"]
    fooled_surrogate: np.ndarray

    kind = "transfer"

    @property
    def given_surrogate_success(self) -> ConditionalRate:
        """The success rate on the correct rows that fooled a surrogate, with their share."""
        self.require_reportable("given_surrogate_success")
        correct = np.asarray(self.examples.eligible)
        selected = correct & self.fooled_surrogate
        return ConditionalRate(
            float(np.mean(self.examples.success[selected])) if selected.any() else None,
            float(selected.sum() / correct.sum()) if correct.any() else None,
        )

    def _withstood(self) -> int:
        """The candidates often run out before the budget does."""
        survived = self.ledger.total[self.examples.status == Status.SURVIVED]
        return int(survived.min()) if survived.size else self.ledger.budget

    def _notes(self) -> list[Field]:
        protocols = {
            "fixed": "Fixed list: made, and ordered, with no feedback from the target.",
            "adaptive": "Adaptive selection, by the target's answers. This is a query attack.",
        }
        selected = self.examples.eligible & self.fooled_surrogate
        fooled = (
            f"Fooled on {selected.sum():,} of the {self.counts.n_eligible:,} correct rows, of "
            f"which {np.sum(self.examples.success & selected):,} flipped the target."
        )
        return [("Protocol", protocols[self.protocol]), ("Surrogates", fooled)]
