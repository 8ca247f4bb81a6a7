"""What `evaluate` and `measure` are asked to do, read once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

import equinox as eqx
import numpy as np

from jaxrobust.arrays import AnyArray, count
from jaxrobust.attacks.base import Attack
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.checks.suite import read_checks, search_checks
from jaxrobust.core.problem import Problem
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.losses import log_odds
from jaxrobust.protocol.preflight import refuse_misfits
from jaxrobust.stages.presets import AUTOATTACK, NAMED, PRESETS, describe, read_stages
from jaxrobust.stages.stage import Stage, any_is_custom
from jaxrobust.transforms.smoothing import can_be_smoothed

_TRIAL_SAMPLES = np.int32(8)
"""The draws behind each gradient, until its noise has been measured."""


class Plan(eqx.Module):
    """The stages and their name, and the user's further checks, or `None` for none at all."""

    name: str = eqx.field(static=True)
    stages: list[Stage]
    checks: list[SanityCheck] | None
    adapt: bool = eqx.field(static=True)
    strict: bool = eqx.field(static=True)
    thorough: bool = eqx.field(static=True)
    eot_samples: AnyArray | None
    surrogate: Model | None

    @classmethod
    def read(
        cls,
        preset: str | Sequence[Stage],
        attacks: Sequence[Attack] | Attack | None,
        checks: bool | Sequence[SanityCheck],
        adapt: bool,
        strict: bool = False,
        eot_samples: int | None = None,
        surrogate: Model | None = None,
        presets: Mapping[str, list[Stage]] = NAMED,
    ) -> Self:
        """Check the arguments of those names. `presets` holds the stages of each name."""
        return cls(
            stages=read_stages(preset, attacks, presets),
            name=describe(preset, attacks),
            checks=read_checks(checks),
            adapt=bool(adapt) and preset != AUTOATTACK,
            strict=bool(strict),
            thorough=preset == "thorough",
            eot_samples=None if eot_samples is None else count(eot_samples, "eot_samples"),
            surrogate=None if surrogate is None else require_model(surrogate, "surrogate"),
        )

    @property
    def is_checked(self) -> bool:
        """Whether the checks are on."""
        return self.checks is not None

    @property
    def is_autoattack(self) -> bool:
        """Whether the stages are AutoAttack's standard ensemble."""
        return self.name == describe(AUTOATTACK, None)

    @property
    def is_custom(self) -> bool:
        """Whether the user wrote any of its stages or checks."""
        return any_is_custom([*self.stages, *(self.checks or [])])

    @property
    def retry_stages(self) -> list[Stage]:
        """Those that search a few doubtful rows again. The user's own need all rows at once."""
        return [stage for stage in self.stages if not any_is_custom([stage])] or PRESETS["standard"]

    def search_checks(self) -> list[SanityCheck]:
        """Those that follow the search."""
        return [*search_checks(self.strict, self.surrogate, self.thorough), *(self.checks or [])]

    def fit(self, problem: Problem) -> Problem:
        """The problem as this plan searches it. One that it does not suit is refused."""
        if problem.model.stochastic or problem.guide.stochastic:
            samples = _TRIAL_SAMPLES if self.eot_samples is None else self.eot_samples
            problem = replace(problem, eot_samples=samples)
        guide = problem.guide.given(problem.rows.first_context)
        smooth = self.adapt and can_be_smoothed(guide, problem.rows.x)
        loss = problem.loss if problem.nearest else problem.goal.choose_loss(None, log_odds)
        problem = replace(problem, smooth=smooth, loss=loss)
        refuse_misfits(problem, self.stages, self.surrogate)
        return problem
