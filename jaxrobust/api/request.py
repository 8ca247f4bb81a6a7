"""The arguments that `evaluate` and `estimate` share, checked and read once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from jaxrobust.arrays import as_key, setting, take_rows
from jaxrobust.attacks.base import Attack
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.core.problem import Problem, read_problem
from jaxrobust.errors import InputError
from jaxrobust.host.batches import Data, read_data
from jaxrobust.host.detector import Detector, guarded
from jaxrobust.host.translation import CheckedModel, checked_translation
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.rule import Rule
from jaxrobust.protocol.plan import Plan
from jaxrobust.runtime.devices import Devices
from jaxrobust.runtime.placement import Where
from jaxrobust.stages.presets import PRESETS, describe
from jaxrobust.stages.stage import Stage
from jaxrobust.threats.base import Threat

_BLOCK_BYTES = 32 << 20


class Evaluation(NamedTuple):
    """An evaluation under one threat, ready to run.

    Attributes:
        problem: Its model includes any detector.
        plan: The stages and the checks.
        classifier: The model without the detector, and the check of its translation.
        features: For the binarization test.
    """

    problem: Problem
    plan: Plan
    classifier: CheckedModel
    features: Model | None

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides the run, beside the problem."""
        settings = {"protocol": "evaluate", "features": self.features, **vars(self.plan)}
        return settings | {"bfloat16_search": self.problem.bfloat16_search}

    def weaker_settings(self) -> list[dict[str, Any]]:
        """Those of the runs that this one can go on from: the same, with a lesser preset."""
        names = [describe(preset, None) for preset in PRESETS]
        lesser = list(PRESETS)[: names.index(self.plan.name)] if self.plan.name in names else []
        return [
            self.settings | {"name": name, "stages": PRESETS[preset], "thorough": False}
            for name, preset in zip(names, lesser, strict=False)
        ]


@dataclass(frozen=True)
class Request:
    """All that decides an evaluation, but its threat. The fields are `evaluate`'s arguments."""

    model: Model
    data: Data
    row_ids: ArrayLike | None
    key: PRNGKeyArray
    goal: Rule | None
    plan: Plan
    search_model: Model | None
    detector: Detector | Model | None
    features: Model | None
    draws: int
    bfloat16_search: bool
    where: Where

    @classmethod
    def read(
        cls,
        model: Model,
        threat: Threat | Sequence[Threat],
        x: Any,
        y: PyTree,
        *,
        key: PRNGKeyArray | int,
        preset: str | Sequence[Stage],
        attacks: Sequence[Attack] | Attack | None,
        goal: Rule | None,
        surrogate: Model | None,
        search_model: Model | None,
        detector: Detector | Model | None,
        features: Model | None,
        checks: bool | Sequence[SanityCheck],
        adapt: bool,
        strict: bool,
        eot_samples: int | None,
        draws: int,
        row_ids: ArrayLike | None,
        folder: str | Path | None,
        devices: Devices,
        tile: int | None,
        fast_gradient: bool,
        bfloat16_search: bool,
        context: PyTree,
    ) -> Self:
        """Read the data, and check what holds under every threat."""
        data = read_data(x, y, context, threat, goal, folder=folder, row_ids=row_ids)
        surrogate = surrogate and guarded(surrogate, goal, detector)[0]
        plan = Plan.read(preset, attacks, checks, adapt, strict, eot_samples, surrogate)
        return cls(
            model=require_model(model),
            data=data,
            row_ids=row_ids,
            key=as_key(key),
            goal=goal,
            plan=plan,
            search_model=search_model and guarded(search_model, goal, detector)[0],
            detector=detector,
            features=features and require_model(features, "features"),
            draws=draws,
            bfloat16_search=bool(bfloat16_search),
            where=Where(devices, tile, fast_gradient, whole=plan.is_custom),
        )

    def problem(self, threat: Threat) -> Problem:
        """The problem under a threat, as the plan searches it."""
        system, rule = guarded(self.model, self.goal, self.detector)
        problem = read_problem(
            system,
            threat,
            self.data.x,
            self.data.y,
            key=self.key,
            context=self.data.context,
            goal=rule,
            search_model=self.search_model,
            other_models=[other for other in (self.plan.surrogate, self.features) if other],
            row_ids=self.row_ids,
            draws=self.draws,
            where=self.where,
        )
        return self.plan.fit(replace(problem, bfloat16_search=self.bfloat16_search))

    def under(self, threat: Threat) -> Evaluation:
        """The evaluation under a threat, of a translation that has been checked."""
        classifier = checked_translation(self.model, self.data.x, self.key, self.data.context)
        problem = replace(self, model=classifier.model).problem(threat)
        plan = replace(self.plan, surrogate=problem.traced(self.plan.surrogate))
        return Evaluation(problem, plan, classifier, problem.traced(self.features))

    def of_rows(
        self, problem: Problem, index: np.ndarray, folder: str | Path | None
    ) -> tuple[Self, Threat]:
        """The request and the threat for some of a problem's rows, which keep their ids."""
        x = problem.rows.x
        rows = take_rows(problem.rows._replace(x=None), index)
        size = max(_BLOCK_BYTES // x[0].nbytes, 1)
        blocks = (x[index[start : start + size]] for start in range(0, len(index), size))
        data = Data(
            x=read_data(blocks, None, needs_labels=False, folder=folder).x,
            y=rows.aim.y if rows.aim.soft is None else rows.aim.soft,
            context=rows.context,
        )
        goal = self.goal and self.goal.with_targets(rows.aim.target)
        request = replace(self, data=data, row_ids=rows.ids, goal=goal)
        return request, problem.threat.with_rows(rows.limits)


def read_time_limit(seconds: object) -> float:
    """No limit is an infinite one."""
    if seconds is None or (isinstance(seconds, float) and seconds == math.inf):
        return math.inf
    if isinstance(seconds, bool | str):
        raise InputError(f"time_limit must be a number of seconds: got {seconds!r}.")
    return float(setting(seconds, "time_limit"))
