"""What `evaluate` and `measure` are asked to do, read once."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import numpy as np

from jaxrobust.arrays import count
from jaxrobust.checks.randomness import measure_noise, samples_for
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.checks.suite import read_checks, search_checks
from jaxrobust.core.problem import Problem
from jaxrobust.core.state import State
from jaxrobust.host.preflight import refuse_misfits
from jaxrobust.models.host import has_gradient
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.losses import log_odds
from jaxrobust.stages.presets import describe, read_stages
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
    eot_samples: Any
    surrogate: Model | None

    @classmethod
    def read(
        cls,
        preset: Any,
        attacks: Any,
        checks: Any,
        adapt: Any,
        strict: Any,
        eot_samples: Any,
        surrogate: Any,
    ) -> "Plan":
        """Check the arguments of those names."""
        stages = read_stages(preset, attacks)
        flags = bool(adapt), bool(strict), preset == "thorough"
        eot = None if eot_samples is None else count(eot_samples, "eot_samples")
        surrogate = None if surrogate is None else require_model(surrogate, "surrogate")
        return cls(describe(preset, attacks), stages, read_checks(checks), *flags, eot, surrogate)

    @property
    def is_checked(self) -> bool:
        """Whether the checks are on."""
        return self.checks is not None

    @property
    def is_custom(self) -> bool:
        """Whether the user wrote any of its stages or checks."""
        return any_is_custom([*self.stages, *(self.checks or [])])

    def later_checks(self) -> list[SanityCheck]:
        """Those that follow the search."""
        return [*search_checks(self.strict, self.surrogate, self.thorough), *(self.checks or [])]

    def choose_draws(self, problem: Problem, state: State) -> tuple[State, tuple[Any, Any]]:
        """How many draws each gradient needs, and the noise that calls for them."""
        guide = problem.guide
        if not ((problem.model.stochastic or guide.stochastic) and has_gradient(guide)):
            return state, (problem.eot_samples, 0.0)
        state, noise = measure_noise(problem, state)
        return state, (samples_for(noise) if self.eot_samples is None else self.eot_samples, noise)

    def fit(self, problem: Problem) -> Problem:
        """The problem as this plan searches it. One that it does not suit is refused."""
        if problem.model.stochastic or problem.guide.stochastic:
            samples = _TRIAL_SAMPLES if self.eot_samples is None else self.eot_samples
            problem = replace(problem, eot_samples=samples)
        guide = problem.guide.given(problem.rows.first_context)
        smooth = self.adapt and can_be_smoothed(guide, problem.rows.x)
        problem = replace(problem, smooth=smooth, loss=problem.goal.choose_loss(None, log_odds))
        refuse_misfits(problem, self.stages, self.surrogate)
        return problem
