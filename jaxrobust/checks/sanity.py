"""What a check of a search is: a pure measurement, and verdicts drawn from it on the host."""

import abc
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import PRNGKeyArray

from jaxrobust.checks.check import Check
from jaxrobust.core.problem import Problem
from jaxrobust.core.state import State
from jaxrobust.stages.stage import Stage


class SanityCheck(eqx.Module):
    """A test of whether a search's number can be trusted.

    Attributes:
        tests_search: Whether it tests only the search, and so does not matter if no row survives.
    """

    tests_search: ClassVar[bool] = False

    @abc.abstractmethod
    def measure(self, problem: Problem, state: State, key: PRNGKeyArray) -> tuple[State, Any]:
        """The state with all that the check found and spent, and evidence, as a pytree of arrays.

        It must be pure. Any `Record` in the evidence is listed among the report's attacks.
        """

    @abc.abstractmethod
    def verdicts(self, evidence: Any) -> list[Check]:
        """Judge the evidence, which is now NumPy arrays, and put it in words."""

    def stages_for_other_rows(self, evidence: Any) -> list[Stage]:
        """What is owed to rows that `measure` never saw, in data too large to hold at once."""
        return []
