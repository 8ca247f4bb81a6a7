"""What was tried, and what it cost."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Cost:
    """Rows that really went through a model, padding and idle slots included."""

    forwards: int = 0
    backwards: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.forwards + other.forwards, self.backwards + other.backwards)

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(self.forwards - other.forwards, self.backwards - other.backwards)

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
    """

    name: str
    attack: str
    settings: dict[str, Any]
    rows: int
    flips: int
    new_flips: int
    cost: Cost
