"""The arguments of `compare`, read into models by threats, and refused if they do not compare."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.reports.comparison.outcomes import attacked
from jaxrobust.reports.comparison.table import CLEAN, UNION
from jaxrobust.reports.minimum import OWN_PREDICTION, DistanceReport
from jaxrobust.reports.parts import ThreatModel
from jaxrobust.reports.report import Report

_ROOM = "norm", "eps", "bounds", "free_features", "levels", "one_hot", "per_row"


class Run(NamedTuple):
    """One model under one threat.

    Attributes:
        name: The user's name for the threat, if any.
        threat: As it was stated.
        report: `None` where a union attacked only the survivors of its earlier threats.
    """

    name: str
    threat: ThreatModel
    report: Report | None

    @property
    def heading(self) -> str:
        """Such as `Linf 8/255`. For distances, eps is only a cap, and is left out."""
        norm, eps = self.threat.norm, self.threat.eps
        if np.ndim(eps) or "eps" in self.threat.per_row or isinstance(self.report, DistanceReport):
            return norm
        steps = np.round(255 * eps)
        in_steps = len(f"{eps:.6g}") > 6 and abs(255 * eps - steps) < 1e-4 * steps
        return f"{norm} {steps:.0f}/255" if in_steps else f"{norm} {eps:.4g}"

    def has_threat_of(self, other: "Run") -> bool:
        """Only a fingerprint tells two masks of one size apart, so it is used if both have one."""
        if self.report and other.report:
            return _fingerprint(self.report, "threat") == _fingerprint(other.report, "threat")
        return all(getattr(self.threat, name) == getattr(other.threat, name) for name in _ROOM)


@dataclass(frozen=True, eq=False)
class Lineup:
    """Reports on the same rows, for each model and threat.

    Attributes:
        given: Each model's argument.
        threats: Each by name, in the first model's order.
        named: The names that the user chose.
        reports: Each model's, by threat. One that was not run in full is left out.
    """

    given: dict[str, Any]
    threats: dict[str, ThreatModel]
    named: frozenset[str]
    reports: dict[str, dict[str, Report]]

    @classmethod
    def read(cls, unnamed: Sequence[Any], named: Mapping[str, Any]) -> "Lineup":
        """Line up the arguments of `compare`."""
        given = _by_model(unnamed, named)
        runs = {model: _runs(model, value) for model, value in given.items()}
        if sum(map(len, runs.values())) < 2:
            raise InputError("compare needs two or more reports, as from jrb.evaluate or jrb.load.")
        every = [(model, run.report) for model in runs for run in runs[model] if run.report]
        every += [(model, value) for model, value in given.items() if _is_union(value)]
        for one, other in itertools.pairwise(every):
            _require_comparable(*one, *other)
        leader = next(iter(runs))
        runs = {model: _in_order(leader, runs[leader], model, own) for model, own in runs.items()}
        names = _names(list(zip(*runs.values(), strict=True)))
        return cls(
            given,
            {name: run.threat for name, run in zip(names, runs[leader], strict=True)},
            frozenset(run.name for own in runs.values() for run in own if run.name),
            {
                model: {name: r.report for name, r in zip(names, own, strict=True) if r.report}
                for model, own in runs.items()
            },
        )

    @property
    def first(self) -> Report:
        """A report of the first model on all the rows."""
        return self.overall(next(iter(self.given)))

    def union(self, model: str) -> Report | None:
        """The report of a model's union, if it was given as one."""
        return self.given[model] if _is_union(self.given[model]) else None

    def overall(self, model: str) -> Report:
        """A report on all the rows, and a finished one if there is any."""
        own = filter(None, [*self.reports[model].values(), self.union(model)])
        return min(own, key=lambda report: bool(report.unfinished))

    def under(self, threat: str) -> dict[str, Report]:
        """Each model's report, if it has one."""
        return {model: own[threat] for model, own in self.reports.items() if threat in own}

    def caveats(self) -> Iterator[str]:
        """What differs without making the comparison meaningless."""
        for threat in self.threats:
            where = f" under {threat}" * (len(self.threats) > 1)
            for (one, first), (other, second) in itertools.pairwise(self.under(threat).items()):
                for what in first.differences(second):
                    yield f"Between {one} and {other}{where}, {what}."
        for model, own in self.reports.items():
            if self.overall(model).examples.failure_probability is not None:
                yield f"{model} is stochastic, so its figures are expectations over draws."
            if len({_fingerprint(report, "program") for report in own.values()}) > 1:
                yield f"The reports of {model} have the same weights, but not the same code."


def _by_model(unnamed: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    is_collection = len(unnamed) == 1 and isinstance(unnamed[0], Mapping | list | tuple)
    given = unnamed[0] if is_collection else unnamed
    if not isinstance(given, Mapping):
        given = {f"model {number}": value for number, value in enumerate(given, 1)}
    names = [*map(str, given), *named]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two models are named {repeated[0]!r}.")
    return dict(zip(names, [*given.values(), *named.values()], strict=True))


def _runs(model: str, value: Any) -> list[Run]:
    if _is_union(value):
        parts = zip(value.threats, value.reports, value.in_full, strict=True)
        return [Run("", threat, report if in_full else None) for threat, report, in_full in parts]
    if isinstance(value, Mapping):
        pairs = [(str(name), report) for name, report in value.items()]
    else:
        pairs = [("", report) for report in (value if isinstance(value, list | tuple) else [value])]
    strays = [type(r).__name__ for _, r in pairs if not isinstance(r, Report) or _is_union(r)]
    if strays or not pairs:
        raise InputError(
            f"compare needs reports, as from jrb.evaluate or jrb.load, but {model} has "
            f"{f'a {strays[0]}' if strays else 'none'}. Give each model one report, or a list or "
            "mapping with a report for each single threat."
        )
    runs = [Run(name, report.threat_model, report) for name, report in pairs]
    if any(one.has_threat_of(other) for one, other in itertools.combinations(runs, 2)):
        raise InputError(
            f"{model} has two reports under one threat. A model's list holds one for each threat, "
            "and other models get arguments of their own."
        )
    if len({_fingerprint(report, "weights") for _, report in pairs}) > 1:
        raise InputError(
            f"The reports of {model} were made with different weights, so they have no union. "
            "Give each model an argument of its own."
        )
    return runs


def _in_order(leader: str, wanted: Sequence[Run], model: str, runs: Sequence[Run]) -> list[Run]:
    """A model's runs, in the order of the leader's threats."""
    left, ordered, lacking = list(runs), [], []
    for run in wanted:
        at = next((at for at, other in enumerate(left) if other.has_threat_of(run)), None)
        if at is None:
            lacking.append(run)
        else:
            ordered.append(left.pop(at))
    if lacking and left:
        ours, theirs = lacking[0].threat, left[0].threat
        differing = [name for name in _ROOM if getattr(ours, name) != getattr(theirs, name)]
        what = "the masks, the limits of single rows or the dtypes differ"
        if differing:
            what = f"{differing[0]} differs: {ours.describe()}, against {theirs.describe()}"
        raise InputError(
            f"{leader} and {model} were made under different threats: {what}. For one model under "
            "several threats, give its reports as a list: compare(name=[a, b])."
        )
    if extra := lacking or left:
        raise InputError(f"{model if lacking else leader} has no report under {extra[0].heading}.")
    return ordered


def _names(columns: Sequence[Sequence[Run]]) -> list[str]:
    """The user's name for each threat, or else a short one that no other has."""
    chosen = [sorted({run.name for run in column if run.name}) for column in columns]
    taken = [CLEAN, UNION]
    for own in chosen:
        if len(own) > 1:
            raise InputError(f"One threat is named both {own[0]!r} and {own[1]!r}.")
        if own and own[0] in taken:
            raise InputError(f"A threat is named {own[0]!r}, and so is another column.")
        taken += own
    names: list[str] = []
    for own, (run, *_) in zip(chosen, columns, strict=True):
        names.append(own[0] if own else _unused(run.heading, taken + names))
    return names


def _unused(name: str, taken: Sequence[str]) -> str:
    numbered = (f"{name} ({number})" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def _require_comparable(one: str, first: Report, other: str, second: Report) -> None:
    if first.kind != second.kind and {first.kind, second.kind} != {"evaluation", "union"}:
        raise InputError(f"{one} has a report of {first.kind}, and {other} one of {second.kind}.")
    unlabelled = first.threat_model.goal == second.threat_model.goal == OWN_PREDICTION
    if _fingerprint(first, "data") != _fingerprint(second, "data") and not (
        unlabelled and np.array_equal(first.inputs.x, second.inputs.x)
    ):
        both = f"The reports of {one}" if one == other else f"{one} and {other}"
        raise InputError(
            f"{both} were made on different examples, labels, targets or context, or in another "
            "order. Freeze one set, unfiltered, and give it to every model."
        )
    ours, theirs = attacked(first).measure, attacked(second).measure
    if ours != theirs:
        raise InputError(f"{one} has a {ours}, and {other} a {theirs}. Give them one goal.")


def _is_union(value: Any) -> bool:
    return isinstance(value, Report) and value.kind == "union"


def _fingerprint(report: Report, part: str) -> str:
    return report.provenance.fingerprint[part]
