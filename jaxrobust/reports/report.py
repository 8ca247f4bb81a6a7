"""What every report has."""

import abc
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from jaxrobust.checks.check import Check, Verdict
from jaxrobust.engine.campaign import Attempt, Cost
from jaxrobust.engine.result import AttackResult
from jaxrobust.errors import NotReportableError
from jaxrobust.threats.base import Threat


@dataclass(frozen=True)
class ThreatModel:
    """Who the attacker is. A number means nothing without it.

    Attributes:
        norm: The norm that bounds the perturbation.
        eps: Its radius: a number, or nested lists over features.
        bounds: The lowest and highest valid values, or `None`.
        free_features: How many features may change, or `None` for all.
        levels: The size of the grid that inputs lie on, or `None`.
        goal: What counts as a success.
        knowledge: What the attacker sees.
        budget: How much the attacker may spend.
    """

    norm: str
    eps: Any
    bounds: tuple[Any, Any] | None
    free_features: int | None
    levels: int | None
    goal: str
    knowledge: str
    budget: str


def describe_threat(
    threat: Threat, features: tuple[int, ...], *, goal: str, knowledge: str, budget: str
) -> ThreatModel:
    """State a threat in plain values."""
    eps, lower, upper = (_plain(values) for values in (threat.eps, threat.lower, threat.upper))
    bounds = None if (lower, upper) == (-np.inf, np.inf) else (lower, upper)
    free = None if threat.mask is None else int(np.broadcast_to(threat.mask, (1, *features)).sum())
    return ThreatModel(threat.name, eps, bounds, free, threat.levels, goal, knowledge, budget)


def _plain(values: Any) -> Any:
    """The shortest decimals that give these floats, so that 0.3 does not become 0.30000001."""
    return np.asarray(values).astype(str).astype(float).tolist()


@dataclass(frozen=True)
class Counts:
    """The rows behind a number. Clean errors are never counted as flips.

    Attributes:
        n_evaluated: All rows.
        n_clean_correct: Those that the model got right before any attack.
        n_flipped: Those of them on which an attack met its goal, verified.
    """

    n_evaluated: int
    n_clean_correct: int
    n_flipped: int

    @classmethod
    def of(cls, examples: AttackResult) -> "Counts":
        """Count a result."""
        correct, flipped = int(np.sum(examples.clean_correct)), int(np.sum(examples.success))
        return cls(len(examples.success), correct, flipped)

    @property
    def n_survivors(self) -> int:
        """The correct rows that the search did not flip, which is no proof that none could."""
        return self.n_clean_correct - self.n_flipped


@dataclass(frozen=True, repr=False, eq=False)
class Report(abc.ABC):
    """The result of a protocol. Print it for the whole story.

    Attributes:
        threat_model: The attacker's goal, room, knowledge and budget.
        examples: Each row's outcome and its worst point, as NumPy arrays.
        checks: Each check by name.
        attacks: Every attack tried, in order, with those that found nothing.
        cost: The rows that went through the model, checks included.
    """

    threat_model: ThreatModel
    examples: AttackResult
    checks: Mapping[str, Check]
    attacks: tuple[Attempt, ...]
    cost: Cost

    @property
    def counts(self) -> Counts:
        """How many rows were evaluated, right and flipped."""
        return Counts.of(self.examples)

    @property
    def reportable(self) -> bool:
        """Whether no check failed, and every required one passed."""
        return not any(check.withholds for check in self.checks.values())

    @property
    def verdict(self) -> str:
        """One line on whether the number stands, which names every check that did not pass."""
        groups = {
            verdict: [name for name, check in self.checks.items() if check.verdict == verdict]
            for verdict in (Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.SKIPPED)
        }
        labels = {Verdict.FAIL: "Failed", Verdict.INCONCLUSIVE: "Inconclusive"}
        notes = [f" {labels.get(v, 'Skipped')}: {', '.join(ns)}." for v, ns in groups.items() if ns]
        return ("REPORTABLE." if self.reportable else "WITHHELD.") + "".join(notes)

    def differences(self, other: "Report") -> list[str]:
        """How two reports' threat models differ. Their numbers compare only if this is empty."""
        ours, theirs = asdict(self.threat_model), asdict(other.threat_model)
        ours["rows"], theirs["rows"] = self.counts.n_evaluated, other.counts.n_evaluated
        differing = [name for name in ours if ours[name] != theirs[name]]
        return [f"{name} differs: {ours[name]}, against {theirs[name]}" for name in differing]

    def require_reportable(self, number: str) -> None:
        """Raise, with the evidence and the next step, unless the checks support the number."""
        if not self.reportable:
            reasons = "\n".join(str(check) for check in self.checks.values() if check.withholds)
            raise NotReportableError(f"{number} is withheld.\n{reasons}")

    @abc.abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return str(self)
