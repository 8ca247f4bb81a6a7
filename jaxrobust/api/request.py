"""The arguments that `evaluate` and `estimate` share, checked and read once."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from jaxrobust.api.plan import Plan
from jaxrobust.arrays import setting
from jaxrobust.core.problem import Problem, read_problem
from jaxrobust.errors import InputError
from jaxrobust.host.batches import read_data
from jaxrobust.host.detector import guarded
from jaxrobust.host.translation import CheckedModel, checked_translation
from jaxrobust.models.model import Model, require_model
from jaxrobust.runtime.placement import Where
from jaxrobust.stages.presets import PRESETS, describe


class Request(NamedTuple):
    """An evaluation that is ready to run.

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

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Request":
        """From each of `evaluate`'s arguments, by name."""

        def named(*names: str) -> dict[str, Any]:
            return {name: given[name] for name in names}

        goal, detector, key = given["goal"], given["detector"], given["key"]
        x, y, context = read_data(
            **named("x", "y", "context", "threat", "goal", "folder", "row_ids")
        )
        classifier = checked_translation(given["model"], x, key, context)
        surrogate, search_model = (
            m and guarded(m, goal, detector)[0] for m in (given["surrogate"], given["search_model"])
        )
        asked = named("preset", "attacks", "checks", "adapt", "strict", "eot_samples")
        plan = Plan.read(**asked, surrogate=surrogate)
        features = given["features"] and require_model(given["features"], "features")
        system, rule = guarded(classifier.model, goal, detector)
        problem = read_problem(
            system,
            given["threat"],
            x,
            y,
            context=context,
            goal=rule,
            search_model=search_model,
            other_models=[other for other in (plan.surrogate, features) if other is not None],
            where=Where(**named("devices", "tile", "fast_gradient"), whole=plan.is_custom),
            **named("key", "row_ids", "draws"),
        )
        if given["time_limit"] is not None and problem.driver.placement.spans_hosts:
            raise InputError(
                "time_limit does not work across hosts, whose clocks would part them. Leave it "
                "out: with folder=, a job that is ended goes on from where it was."
            )
        plan = replace(plan, surrogate=problem.traced(plan.surrogate))
        problem = plan.fit(replace(problem, bfloat16_search=bool(given["bfloat16_search"])))
        return cls(problem, plan, classifier, problem.traced(features))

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


def read_time_limit(seconds: Any) -> float:
    """No limit is an infinite one."""
    if seconds is None or (isinstance(seconds, float) and seconds == math.inf):
        return math.inf
    if isinstance(seconds, bool | str):
        raise InputError(f"time_limit must be a number of seconds: got {seconds!r}.")
    return float(setting(seconds, "time_limit"))
