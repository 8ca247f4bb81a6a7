"""The plain records that every report is made of."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxrobust.core.result import AttackResult, Status
from jaxrobust.errors import InputError
from jaxrobust.threats import L0, L1, L2, Linf, Threat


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

    @classmethod
    def of(
        cls, threat: Threat, features: tuple[int, ...], *, goal: str, knowledge: str, budget: str
    ) -> "ThreatModel":
        """State a threat in plain values."""
        eps, lower, upper = (_plain(values) for values in (threat.eps, threat.lower, threat.upper))
        bounds = None if (lower, upper) == (-np.inf, np.inf) else (lower, upper)
        mask = threat.mask
        free = None if mask is None else int(np.broadcast_to(mask, (1, *features)).sum())
        return cls(threat.name, eps, bounds, free, threat.levels, goal, knowledge, budget)

    @property
    def has_custom_goal(self) -> bool:
        """Whether success was a `Goal` of the user's, so that `y` need not hold classes."""
        return self.goal.startswith("the user's rule")

    def rebuild(self, mask: np.ndarray | None) -> Threat:
        """The threat that was stated."""
        kinds = {kind.__name__: kind for kind in (Linf, L2, L1, L0)}
        if self.norm not in kinds:
            raise InputError(f"The threat, {self.norm}, is not the library's. Pass it as threat=.")
        return kinds[self.norm](self.eps, self.bounds, mask, self.levels)


@dataclass(frozen=True, repr=False)
class Counts:
    """The rows behind a number. Clean errors are never counted as flips.

    Attributes:
        n_evaluated: All rows.
        n_clean_correct: Those that the model got right before any attack.
        n_flipped: Those of them on which an attack met its goal, verified.
        n_already_target: The correct rows whose label is their target. They are not attacked.
    """

    n_evaluated: int
    n_clean_correct: int
    n_flipped: int
    n_already_target: int = 0

    @classmethod
    def of(cls, examples: AttackResult) -> "Counts":
        """Count a result."""
        correct, flipped = int(np.sum(examples.clean_correct)), int(np.sum(examples.success))
        apart = int(np.sum(examples.status == Status.ALREADY_TARGET))
        return cls(len(examples.success), correct, flipped, apart)

    @property
    def n_eligible(self) -> int:
        """The correct rows that could be flipped, which every success rate is taken over."""
        return self.n_clean_correct - self.n_already_target

    @property
    def n_clean_errors(self) -> int:
        """The rows that were dropped, because the model was already wrong."""
        return self.n_evaluated - self.n_clean_correct

    @property
    def n_survivors(self) -> int:
        """The correct rows that the search did not flip, which is no proof that none could."""
        return self.n_eligible - self.n_flipped

    def __repr__(self) -> str:
        shown = (f"{k}={n}" for k, n in vars(self).items() if n or k != "n_already_target")
        return f"Counts({', '.join(shown)})"


@dataclass(frozen=True, eq=False)
class Inputs:
    """What was attacked, so that the examples can be shown and replayed.

    Attributes:
        x: The clean inputs.
        y: Their labels, or whatever a custom goal took.
        targets: The classes of a targeted goal.
        row_ids: Each row's id.
        mask: The threat's mask. If each row has its own, the features that any row may change.
        context: The inputs that were not attacked, or `None`.
        limits: What the threat gave as `PerRow`, among `eps`, `lower`, `upper` and `mask`.
    """

    x: np.ndarray
    y: Any
    targets: np.ndarray | None
    row_ids: np.ndarray
    mask: np.ndarray | None
    context: Any = None
    limits: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Provenance:
    """What someone needs to repeat a run, or to tell that it is another.

    Attributes:
        key: The data of the random key.
        key_type: Its implementation.
        draws: The fresh draws behind each verdict.
        matmul_precision: JAX's setting during the run.
        versions: Of jaxrobust, Python and the libraries.
        devices: The kind of each device.
        fingerprint: SHA-256 digests of the weights, the program, the data, the threat and the
            settings.
    """

    key: tuple[int, ...]
    key_type: str
    draws: int
    matmul_precision: str
    versions: dict[str, str]
    devices: tuple[str, ...]
    fingerprint: dict[str, str]


@dataclass(frozen=True)
class Adaptation:
    """A fault of the model as given, and what the search did about it.

    Attributes:
        check: The check that did not pass as given, or `"obstacles"`.
        finding: What was seen.
        action: What was done.
    """

    check: str
    finding: str
    action: str


def _plain(values: Any) -> Any:
    """The shortest decimals that give these floats, so that 0.3 does not become 0.30000001."""
    return np.asarray(values).astype(str).astype(float).tolist()
