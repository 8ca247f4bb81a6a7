"""The plain records that every report is made of."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxrobust.core.result import AttackResult, Status
from jaxrobust.errors import InputError
from jaxrobust.objectives.rule import Rule
from jaxrobust.reports.document import counted
from jaxrobust.threats import L0, L1, L2, Linf, PerRow, Threat
from jaxrobust.threats.per_row import Limits


@dataclass(frozen=True)
class ThreatModel:
    """Who the attacker is. A number means nothing without it.

    Where rows have their own limits, `eps`, `bounds` and `free_features` allow all that any does.

    Attributes:
        norm: The norm that bounds the perturbation.
        eps: Its radius: a number, or nested lists over features.
        bounds: The lowest and highest valid values, or `None`.
        free_features: How many features may change, or `None` for all.
        levels: The size of the grid that inputs lie on, nested lists of them, or `None`.
        goal: What counts as a success.
        knowledge: What the attacker sees.
        budget: How much the attacker may spend.
        one_hot: The groups of features in which exactly one is 1.
        per_row: The least and the most of each limit that differs by row. For `mask`, that is of
            the number of free features.
        goal_settings: The goal's `kind` and arguments. The first release did not keep them.
        metric: The name of the goal's metric, or `""`.
        higher_is_worse: Whether the attacker raises that metric.
        has_success: Whether the goal has a success rule. If not, there is no accuracy.
    """

    norm: str
    eps: Any
    bounds: tuple[Any, Any] | None
    free_features: int | None
    levels: Any
    goal: str
    knowledge: str
    budget: str
    one_hot: tuple[tuple[int, ...], ...] = ()
    per_row: dict[str, tuple[float, float]] = field(default_factory=dict, hash=False)
    goal_settings: dict[str, Any] | None = field(default=None, compare=False)
    metric: str = ""
    higher_is_worse: bool = True
    has_success: bool = True

    @classmethod
    def of(
        cls,
        threat: Threat,
        features: tuple[int, ...],
        *,
        goal: str,
        knowledge: str,
        budget: str,
        rule: Rule | None = None,
        limits: Limits | None = None,
    ) -> "ThreatModel":
        """State a threat in plain values. `limits` are its rows' own, if it has been split."""
        eps, lower, upper = (_plain(values) for values in (threat.eps, threat.lower, threat.upper))
        bounds = None if (lower, upper) == (-np.inf, np.inf) else (lower, upper)
        mask, levels = threat.mask, np.array(threat.levels).tolist()
        free = None if mask is None else int(np.broadcast_to(mask, (1, *features)).sum())
        limits = limits or threat.split()[1]
        per_row = {name: _extremes(name, values, features) for name, values in limits.items()}
        stated = cls(
            threat.name, eps, bounds, free, levels, goal, knowledge, budget, threat.one_hot, per_row
        )
        if rule is None:
            return stated
        return replace(
            stated,
            goal_settings=rule.settings(),
            metric=rule.metric_name,
            higher_is_worse=rule.higher_is_worse,
            has_success=rule.has_success,
        )

    @property
    def has_custom_goal(self) -> bool:
        """Whether success was a `Goal` of the user's, so that `y` need not hold classes."""
        if self.goal_settings is None:
            return self.goal.startswith("the user's rule")
        return self.goal_settings["kind"] == "Goal"

    @property
    def classifies(self) -> bool:
        """Whether a row counts as correct if its one predicted class is its label."""
        if self.goal_settings is None:
            return not self.has_custom_goal
        return self.goal_settings["kind"] in ("Misclassify", "Targeted")

    def describe(self) -> str:
        """What the attacker may change, in words."""
        own = {
            name: f"{_span(ends, ',.0f' if name == 'mask' else '.4g')} by row"
            for name, ends in self.per_row.items()
        }
        room = [self.norm, f"eps {own.get('eps') or _radius(self.eps)}"]
        if self.bounds is None:
            room.append("no bounds")
        else:
            lower, upper = map(_by_feature, self.bounds)
            room.append(f"bounds [{own.get('lower', lower)}, {own.get('upper', upper)}]")
        if self.free_features is not None:
            room.append(f"features that may change: {own.get('mask', self.free_features)}")
        if self.levels is not None and np.any(self.levels):
            sizes = np.array(self.levels)
            some = " where it is discrete" * (not sizes.all())
            room.append(f"{_span(sizes[sizes > 0], 'd')} allowed values a feature{some}")
        if self.one_hot:
            room.append(counted(len(self.one_hot), "one-hot group"))
        return ", ".join(room)

    def rebuild(self, mask: np.ndarray | None, limits: Limits | None = None) -> Threat:
        """The threat that was stated, from the `mask` and `limits` of the report's inputs."""
        kinds = {kind.__name__: kind for kind in (Linf, L2, L1, L0)}
        if self.norm not in kinds:
            raise InputError(f"The threat, {self.norm}, is not the library's. Pass it as threat=.")
        lower, upper = self.bounds or (None, None)
        given: dict[str, Any] = {"eps": self.eps, "lower": lower, "upper": upper, "mask": mask}
        if missing := self.per_row.keys() - (limits or {}).keys():
            raise InputError(f"{min(missing)} differs by row. Pass limits=report.inputs.limits.")
        given |= {name: PerRow(values) for name, values in (limits or {}).items()}
        groups: dict[str, Any] = {"one_hot": self.one_hot} if self.one_hot else {}
        bounds = given["lower"], given["upper"]
        return kinds[self.norm](given["eps"], bounds, given["mask"], self.levels, **groups)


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

    @property
    def hardware(self) -> str:
        """The devices, in words."""
        kinds = Counter(kind.replace("cpu (cpu)", "CPU") for kind in self.devices)
        return ", ".join(f"{count} x " * (count > 1) + kind for kind, count in kinds.items())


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


def flips_are_final(examples: AttackResult) -> bool:
    """Whether a flipped row can get no worse, as a metric or a chance of failure always can."""
    return examples.metric is None and examples.failure_probability is None


def clean_rows(examples: AttackResult) -> float:
    """How many rows are right when clean: for a stochastic model, on average."""
    if (shares := examples.clean_accuracy) is None:
        return int(np.sum(examples.clean_correct))
    return float(shares.sum(dtype=float))


def _plain(values: Any) -> Any:
    """The shortest decimals that give these floats, so that 0.3 does not become 0.30000001."""
    return np.asarray(values).astype(str).astype(float).tolist()


def _extremes(name: str, values: Any, features: tuple[int, ...]) -> tuple[float, float]:
    values = np.asarray(values)
    if name == "mask":  # Each entry stands for as many features as it is broadcast over.
        values = values.reshape(len(values), -1).sum(1) * (np.prod(features) // values[0].size)
    return _plain(values.min()), _plain(values.max())


def _span(values: Any, form: str = ".4g") -> str:
    low, high = (f"{end:{form}}" for end in (np.min(values), np.max(values)))
    return low if low == high else f"{low} to {high}"


def _by_feature(values: Any) -> str:
    return _span(values) + " by feature" * bool(np.min(values) != np.max(values))


def _radius(eps: Any) -> str:
    """Papers give a radius such as 0.03137 in 255ths."""
    if np.ndim(eps) or not 0 < eps < 1 or np.isclose(eps, round(eps, 3), rtol=1e-6):
        return _by_feature(eps)
    levels = round(255 * eps, 1)
    return f"{eps:.4g}" + f" ({levels:g}/255)" * bool(np.isclose(255 * eps, levels, rtol=1e-5))
