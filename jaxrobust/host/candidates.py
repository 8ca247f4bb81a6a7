"""The gradients that are worth a trial on a model, from what its program shows."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxrobust.checks.sample import FIRST_SAMPLE
from jaxrobust.core.problem import Problem
from jaxrobust.host.trials import Candidate
from jaxrobust.models.combine import parts_of, with_alarm
from jaxrobust.models.model import Model
from jaxrobust.transforms.repairs.obstacles import Diagnosis, Obstacle, diagnose
from jaxrobust.transforms.repairs.repair import (
    USUAL_WIDTH,
    Plan,
    averaged,
    follow_plan,
    sites_of,
    with_edges,
)

AS_GIVEN = "the model's own gradient"
_WIDTHS = (USUAL_WIDTH, 0.03, 1.0)
_NARROWER = (1 / 4, 1 / 16)
"""A search for the nearest flip moves far less than its cap, by which the edges were measured."""
_SOFT_KINDS = ("comparison", "sign", "selection", "saturation", "lookup")
_WIDEST_REACH = 0.3
_SMOOTH = "smooth surrogate derivatives (BPDA)"


@dataclass
class Repairs:
    """What was found in a classifier and in any detector, which are repaired apart.

    With no parts, there is nothing to try.
    """

    problem: Problem
    parts: tuple[Model, ...]
    found: list[Diagnosis]

    @classmethod
    def of(cls, problem: Problem) -> "Repairs":
        """Read the problem's model."""
        rows, parts = problem.rows, parts_of(problem.model)
        found = [diagnose(m, rows.x, problem.key, _reach(problem), rows.context) for m in parts]
        # Only a classifier has logits to go back to.
        first = found[0] if problem.goal.classifies else found[0]._replace(tail=None)
        return cls(problem, parts, [first, *(each._replace(tail=None) for each in found[1:])])

    @property
    def obstacles(self) -> tuple[Obstacle, ...]:
        """What hides the gradient."""
        return tuple(dict.fromkeys(o for found in self.found for o in found.obstacles))

    @property
    def has_tail(self) -> bool:
        """Whether a last stage flattens the logits."""
        return any(found.tail for found in self.found)

    @property
    def is_suspect(self) -> bool:
        """Whether repairs are to be tried even if the gradient passes its checks."""
        purifies = any(found.loop for found in self.found)
        return self.has_tail or purifies or any(o.kind != "random" for o in self.obstacles)

    def logit_model(self) -> Model:
        """The model without its tail."""
        return self._mended([Plan(tail=found.tail) for found in self.found])

    def candidates(self) -> Iterator[Candidate]:
        """Each repair that applies."""
        kinds = {site.kind for site in sites_of(self.obstacles)}
        if kinds.intersection(_SOFT_KINDS):
            for width in _WIDTHS:
                plans = [_plan(found, width) for found in self.found]
                yield self._candidate(f"{_SMOOTH} of width {width:g}", plans)
        elif kinds or self.has_tail:
            name = "straight-through derivatives (BPDA)" if kinds else AS_GIVEN
            yield self._candidate(name, list(map(_plan, self.found)))
        yield from self._edge_aware
        if any(found.head for found in self.found):
            plans = [_plan(found)._replace(head=found.head) for found in self.found]
            yield self._candidate("BPDA around the preprocessing", plans)
        if any(found.loop for found in self.found):
            plans = [_plan(found)._replace(loop=found.loop) for found in self.found]
            yield self._candidate("the mean gradient over a purifier's iterates", plans)

    def averaged(self, candidate: Candidate) -> Candidate:
        """The mean of a candidate's gradient over nearby points."""
        threat = self.problem.threat  # An attack goes beyond the data's range.
        model = averaged(candidate.model, self.found[0].reach, (threat.lower, threat.upper))
        name = f"{candidate.name}, averaged over nearby points"
        return Candidate(name, model, candidate.skips_tail)

    @functools.cached_property
    def _edge_aware(self) -> list[Candidate]:
        rows, threat = self.problem.rows, self.problem.threat.with_rows(self.problem.rows.limits)
        plans = [
            with_edges(_plan(found), part, rows.x, threat, self.problem.key, rows.context)
            for part, found in zip(self.parts, self.found, strict=True)
        ]
        if not any(plan.moves or plan.head for plan in plans):
            return []
        name = "derivatives that are large near each step's edges"
        if codec := next((plan.head for plan in plans if plan.head), None):
            name = f"the derivative of {codec}"
        candidates = [self._candidate(name, plans)]
        for share in _NARROWER if self.problem.nearest else ():
            narrower = [plan._replace(width=share * plan.width) for plan in plans]
            candidates.append(self._candidate(f"{name}, at {share:g} of the cap", narrower))
        return [candidate._replace(knows_edges=True) for candidate in candidates]

    def _candidate(self, name: str, plans: list[Plan]) -> Candidate:
        if self.has_tail:
            name += ", taken at the logits"
        return Candidate(name, self._mended(plans), self.has_tail)

    def _mended(self, plans: list[Plan]) -> Model:
        parts = [follow_plan(part, plan) for part, plan in zip(self.parts, plans, strict=True)]
        return parts[0] if len(parts) == 1 else with_alarm(*parts)


def _plan(found: Diagnosis, width: float = USUAL_WIDTH) -> Plan:
    return Plan(sites_of(found.obstacles), width, tail=found.tail)


def _reach(problem: Problem) -> np.ndarray | None:
    """About how far a step of the attack moves each feature, if the threat says."""
    threat, x = problem.threat, problem.rows.x[:FIRST_SAMPLE].astype(np.float32)
    if np.isinf(threat.eps).any():
        return None
    spread = np.ptp(x, axis=0) if x.ndim == 2 else np.ptp(x)
    free = np.broadcast_to(True if threat.mask is None else threat.mask, x[:1].shape)[0]
    order = {"L2": 0.5, "L1": 1, "L0": 1}.get(threat.name, 0)
    even = np.broadcast_to(threat.eps, x[:1].shape)[0] / max(free.sum(), 1) ** order
    return (free * np.minimum(even, _WIDEST_REACH * spread) / 2).astype(np.float32)
