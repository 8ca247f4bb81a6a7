"""One yes-or-no question about each row of a goal with a metric, whose boundary can be checked."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.objectives.custom import Goal
from jaxrobust.objectives.losses import Loss, Losses
from jaxrobust.objectives.parts import Parts
from jaxrobust.objectives.rule import Aim, Flags, Margins, Rule, usable

_CLEARLY = 0.02
"""The share of a metric by which it must move to be worse."""


class Question(Rule):
    """A goal whose `y` is a pair: the `y` of another goal, and what is asked of each row."""

    goal: Any

    @abc.abstractmethod
    def pose(self, clean: Array, worst: Array, aim: Aim, keys: PRNGKeyArray) -> Aim:
        """The pairs, from the other goal's aim and its outputs before and after a search."""

    def aim(self, y: Any, rows: int) -> Aim:
        """The pair as it is."""
        return Aim(y)

    def correct(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the outputs are usable, and the answer is no."""
        return usable(outputs) & ~self.fails(outputs, aim)


class OnePart(Question):
    """Make one label or pixel of each row wrong. Its boundary is like a classifier's."""

    def pose(self, clean: Array, worst: Array, aim: Aim, keys: PRNGKeyArray) -> Aim:
        """For each row, a random one of the parts that are right when clean."""
        right = ~self.goal.wrong(clean, aim) & jnp.isfinite(self.goal.margins(clean, aim))
        part = jax.vmap(jax.random.categorical)(keys, jnp.where(right, 0.0, -jnp.inf))
        return Aim((aim.y, part.astype(jnp.int32)))

    def choose_loss(self, requested: Loss | None, default: Loss) -> Loss:
        """The part's margin."""
        return part_margin

    def trusts(self, loss: Loss) -> bool:
        """Yes: it has no other."""
        return True

    def objective(self, loss: Loss, outputs: Array, aim: Aim) -> Losses:
        """The part's margin."""
        return part_margin(self.goal, outputs, aim)

    def fails(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the part is wrong."""
        y, part = aim.y
        return _take(self.goal.wrong(outputs, Aim(y)), part)

    def leads(self, outputs: Array, aim: Aim, by: Margins) -> Flags:
        """Whether it is so far on the wrong side."""
        return part_margin(self.goal, outputs, aim) > by

    def describe(self) -> str:
        """The success rule, in words."""
        return "one chosen part is wrong"


class Worse(Question):
    """Make the user's metric worse than a level for each row, by the user's loss."""

    def pose(self, clean: Array, worst: Array, aim: Aim, keys: PRNGKeyArray) -> Aim:
        """Each row's level is clearly beyond the worst that was found."""
        harm = self.goal.harm(worst, aim)
        return Aim((aim.y, harm + _CLEARLY * jnp.abs(harm)))

    def choose_loss(self, requested: Loss | None, default: Loss) -> Loss:
        """The user's."""
        return self.goal.loss

    def objective(self, loss: Loss, outputs: Array, aim: Aim) -> Losses:
        """The loss as it is."""
        return loss(outputs, aim.y[0])

    def fails(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the metric is beyond the level."""
        y, level = aim.y
        return self.goal.harm(outputs, Aim(y)) > level

    def leads(self, outputs: Array, aim: Aim, by: Margins) -> Flags:
        """The same. The user's metric has no margin."""
        return self.fails(outputs, aim)

    def describe(self) -> str:
        """The success rule, in words."""
        return f"the {self.goal.metric_name} is worse than it was"


def question_about(goal: Rule) -> Question | None:
    """The question that suits a goal. A regressor has none, as its loss is its metric."""
    if isinstance(goal, Parts):
        return OnePart(goal)
    return Worse(goal) if isinstance(goal, Goal) else None


def part_margin(goal: Parts, outputs: Array, aim: Aim) -> Losses:
    """How far each row's chosen part is on the wrong side."""
    y, part = aim.y
    return _take(goal.margins(outputs, Aim(y)), part)


def _take(values: Array, part: Array) -> Array:
    return jnp.take_along_axis(values, part[:, None], axis=1)[:, 0]
