"""The order of an evaluation: search, check the gradient, check the search, and conclude.

On the host, with no time limit, the gradient is checked before the search, to choose a repair.
"""

from collections.abc import Sequence
from dataclasses import replace

from jaxtyping import Array, ArrayLike

from jaxrobust.checks.check import Check
from jaxrobust.checks.model import FastGradient
from jaxrobust.checks.randomness import attack_one_draw, can_freeze, measure_noise, samples_for
from jaxrobust.checks.suite import (
    Measured,
    foregone,
    gradient_check,
    switched_off,
    verdicts,
    without_gradient,
)
from jaxrobust.models.host import has_gradient
from jaxrobust.protocol.plan import Plan
from jaxrobust.protocol.run import Run, StepWrapper


class Protocol:
    """Carries out a plan. It never looks at a value, and so works under a trace.

    The host can look, and its `AdaptiveProtocol` overrides the public steps to repair the gradient.

    Args:
        run: Holds the state.
        plan: The stages and the checks.
        wrapper: Wraps the step that measures the checks of the search.

    Attributes:
        noise: That of a stochastic model's gradient. See `measure_noise`.
        frozen: For such a model, what `attack_one_draw` gave.
    """

    def __init__(self, run: Run, plan: Plan, wrapper: StepWrapper | None = None) -> None:
        self.run = run
        self.plan = plan
        self.wrapper = wrapper
        self.noise: ArrayLike = 0.0
        self.frozen: tuple[Array, Array] | None = None

    def carry_out(self) -> list[Measured]:
        """Attack the rows, and measure the checks. Give what they saw to `conclude`."""
        self.search()
        if not self.plan.is_checked:
            measured = []
        elif not has_gradient(self.run.problem.guide):
            measured = foregone(*without_gradient())
        else:
            gradient, search = self.check()
            measured = [*gradient, *self.check_fast_gradient(), *search]
        if can_freeze(self.run.problem):
            self.frozen = self.run.on_every_row("one frozen draw", attack_one_draw)
        return measured

    def search(self) -> None:
        """Run the stages."""
        self.choose_draws()
        self.run.search(self.plan.stages)

    def check(self) -> tuple[list[Measured], list[Measured]]:
        """Measure the checks of the gradient, and those of the search."""
        return self.check_gradient(), self.check_search()

    def choose_draws(self) -> None:
        """Give each gradient of a stochastic model as many draws as its noise calls for."""
        problem = self.run.problem
        is_random = problem.model.stochastic or problem.guide.stochastic
        if is_random and has_gradient(problem.guide):
            self.noise = self.run.on_sample("noise", measure_noise)
            if self.plan.eot_samples is None:
                self.run.problem = replace(self.run.problem, eot_samples=samples_for(self.noise))

    def check_gradient(self) -> list[Measured]:
        """Compare the gradient with finite differences."""
        return self.run.check([gradient_check(self.run.problem, self.plan.stages)])

    def check_search(self) -> list[Measured]:
        """Look for signs that the search missed flips."""
        return self.run.check(self.plan.search_checks(), self.wrapper)

    def check_fast_gradient(self) -> list[Measured]:
        """Compare the gradient that a CPU's search used with the plain one."""
        return self.run.check([FastGradient()])


def conclude(
    model: Check, measured: Sequence[Measured], *, any_correct: bool, exact: bool
) -> list[Check]:
    """A report's checks, from that of the model and what `carry_out` gave, as NumPy arrays."""
    if not measured:
        return switched_off()
    return [model, *verdicts(measured, any_correct=any_correct, exact=exact)]
