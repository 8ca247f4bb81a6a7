"""Randomised smoothing (Cohen et al. 2019, arXiv 1902.02918), with a rule for stopping early.

The votes are looked at each time that their number doubles. Each look has an exact lower bound at
its own share of alpha, so all of them hold at once, wherever the rule stops.
"""

from collections.abc import Callable
from dataclasses import dataclass

from scipy import special

from jaxrobust.statistics import lower_bound, upper_bound

BLOCK = 100
"""Draws are made in blocks of this size. The first block only chooses the class."""
_CLOSE_ENOUGH = 0.1
"""With no radius to decide, it stops once more draws could add less than this, in sigmas."""
_FUTILE = 1e-3
"""The level of the upper bounds. They only end the draws, so no certificate rests on them."""


@dataclass(frozen=True)
class StoppingRule:
    """When to stop drawing for a row. Its radii are in units of sigma.

    Attributes:
        alpha: The chance of a false certificate.
        draws: The most for a row, in whole blocks.
        radius: The one radius to decide, if there is one.
    """

    alpha: float
    draws: int
    radius: float | None

    @property
    def looks(self) -> list[tuple[int, float]]:
        """The draws at each look, and its level. The last has half of alpha to itself."""
        early = [BLOCK << n for n in range(self.draws.bit_length()) if BLOCK << n < self.draws]
        if not early:
            return [(self.draws, self.alpha)]
        return [*((n, self.alpha / 2 / len(early)) for n in early), (self.draws, self.alpha / 2)]

    @property
    def largest_radius(self) -> float:
        """What a row gets if every draw agrees."""
        draws, level = self.looks[-1]
        return _radius(lower_bound(draws, draws, level))

    def certified(self, votes_in: Callable[[range], int]) -> tuple[float, int]:
        """A row's radius and its draws, given a count of its class's votes in any blocks."""
        votes = drawn = 0
        radius = 0.0
        for draws, level in self.looks:
            votes += votes_in(range(1 + drawn // BLOCK, 1 + draws // BLOCK))
            drawn = draws
            radius = max(radius, _radius(lower_bound(votes, draws, level)))
            hope = min(_radius(upper_bound(votes, draws, _FUTILE)), self.largest_radius)
            if self._is_decided(radius, hope):
                break
        return radius, drawn

    def _is_decided(self, radius: float, hope: float) -> bool:
        if self.radius is not None:
            return radius >= self.radius or hope < self.radius
        return hope == 0 or (radius > 0 and hope - radius < _CLOSE_ENOUGH)


def _radius(probability: float) -> float:
    return max(float(special.ndtri(probability)), 0.0)
