"""What was tried, and what it cost."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxrobust.attacks.base import Attack
from jaxrobust.core.problem import Problem
from jaxrobust.core.state import Effort, State
from jaxrobust.objectives.losses import loss_name
from jaxrobust.runtime.rows import Passes, share_out


@dataclass(frozen=True)
class Cost:
    """Rows that really went through a model, padding and idle slots included."""

    forwards: int = 0
    backwards: int = 0

    @classmethod
    def of(cls, effort: Effort) -> "Cost":
        """The sum over the rows."""
        return cls(*map(int, np.asarray(effort.passes, np.int64).sum(0)))

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.forwards + other.forwards, self.backwards + other.backwards)

    @property
    def passes(self) -> int:
        """Both kinds together."""
        return self.forwards + self.backwards


@dataclass(frozen=True)
class Attempt:
    """One attack that was tried.

    Attributes:
        name: The stage that it belongs to.
        attack: The attack's name.
        settings: Its settings.
        rows: How many rows it was run on.
        flips: How many of them it flipped, verified.
        new_flips: How many of those count in the result, and no earlier attack had flipped.
        cost: Its passes, with verification.
        outside_threat: Whether a check ran it in a wider threat, so that its flips do not count.
    """

    name: str
    attack: str
    settings: dict[str, Any]
    rows: int
    flips: int
    new_flips: int
    cost: Cost
    outside_threat: bool = False


class Record(eqx.Module):
    """An `Attempt` as a pytree, with its effort on each row."""

    name: str = eqx.field(static=True)
    attack: Attack | None
    loss: str = eqx.field(static=True)
    effort: Effort
    outside_threat: bool = eqx.field(static=True, default=False)

    @classmethod
    def of(
        cls,
        problem: Problem,
        name: str,
        attack: Attack | None,
        effort: Effort,
        outside_threat: bool = False,
    ) -> "Record":
        """Note the loss that the attack took on this problem."""
        loss = attack and problem.goal.choose_loss(attack.loss, attack.default_loss)
        return cls(name, attack, loss_name(loss or problem.loss), effort, outside_threat)


def charged(problem: Problem, state: State, passes: Passes) -> State:
    """The state with passes counted that were made for no row in particular."""
    return state.charged(problem.compute(share_out, passes, problem.rows.real))


def effort_between(problem: Problem, before: State, after: State) -> Effort:
    """What was spent on the way from one state to another."""
    return problem.compute(_difference, after.effort, before.effort)


def _difference(after: Effort, before: Effort) -> Effort:
    return jax.tree.map(lambda a, b: a - b, after, before)


def is_record(node: object) -> bool:
    """For `is_leaf`, so that a walk over a pytree keeps each record whole."""
    return isinstance(node, Record)


def records_in(tree: PyTree) -> list[Record]:
    """The records anywhere in a pytree, such as a check's evidence."""
    return list(filter(is_record, jax.tree.leaves(tree, is_leaf=is_record)))


def merged(records: Iterable[Record]) -> list[Record]:
    """One record for each name, in the order in which they first came."""
    by_name: dict[str, Record] = {}
    for record in records:
        if (first := by_name.setdefault(record.name, record)) is not record:
            effort = jax.tree.map(np.add, first.effort, record.effort)
            by_name[record.name] = replace(first, effort=effort)
    return list(by_name.values())


def attempts(records: Iterable[Record]) -> tuple[Attempt, ...]:
    """What a report lists, from records on the host. A stage that had no rows is left out."""
    return tuple(
        Attempt(
            name=record.name,
            attack=record.attack.name if record.attack else record.name,
            settings=(record.attack.settings() if record.attack else {}) | {"loss": record.loss},
            rows=int(np.count_nonzero(record.effort.attacks)),
            flips=int(np.count_nonzero(record.effort.successes)),
            new_flips=int(record.effort.flips.sum()),
            cost=Cost.of(record.effort),
            outside_threat=record.outside_threat,
        )
        for record in merged(records)
        if record.effort.attacks.any()
    )
