"""The range of a value, what a layer must provide, and the allowances for rounding.

Every range holds a value's exact result, and every result that float32 can give in any order of
summation. The errors of sums are those of Higham 2002, "Accuracy and Stability of Numerical
Algorithms", chapter 3.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array

from jaxrobust.program import Value

ROUNDOFF = 2.0**-24
SPARE = 8
"""Roundings added to each count, for the few operations that put a bound together."""
LARGEST = 2.0**60
"""Nothing is claimed of a row in which a value may be larger. So no sum can overflow."""
UNDERFLOW = 2.0**-40
"""More than is lost if 2**25 terms each have a factor under 2**-126, and one under `LARGEST`."""


def relative_error(roundings: int) -> float:
    """The most that so many roundings can change a sum, as a share of its terms' magnitudes."""
    share = (roundings + SPARE) * ROUNDOFF
    return share / (1 - share) if share < 0.5 else math.inf


def inner(a: Array, b: Array) -> Array:
    """The sum of the products of two arrays of one shape."""
    return jnp.vdot(a, b, precision="highest")


class Range(NamedTuple):
    """The least and the most that each entry can be, and what it is at the region's centre."""

    low: Array
    high: Array
    centre: Array

    @property
    def magnitude(self) -> Array:
        """The largest absolute value of each entry."""
        return jnp.maximum(-self.low, self.high)

    @property
    def width(self) -> Array:
        """No entry is further than this from its centre."""
        return self.high - self.low

    def rise(self, direction: Array) -> Array:
        """The most that `direction . (value - centre)` can be."""
        return by_sign(direction, self.high - self.centre, self.centre - self.low)

    def narrowed(self, up: Array, down: Array) -> "Range":
        """The range, given that no entry goes further than this above or below its centre."""
        up, down = (far + relative_error(1) * (far + jnp.abs(self.centre)) for far in (up, down))
        low = jnp.where(self.centre - down > self.low, self.centre - down, self.low)
        high = jnp.where(self.centre + up < self.high, self.centre + up, self.high)
        return Range(low, high, self.centre)


def by_sign(direction: Array, above: Array, below: Array) -> Array:
    """The most that `direction . change` can be, for changes from `-below` to `above`."""
    return inner(jnp.maximum(direction, 0), above) + inner(jnp.maximum(-direction, 0), below)


class Slopes(NamedTuple):
    """Those of each unit's upper and lower line, stacked, and the limits of useful others."""

    start: Array
    least: Array
    most: Array


class Relaxation(NamedTuple):
    """Linear bounds on a layer's change from its centre, in the changes of its inputs.

    Attributes:
        pull: Takes a direction of the output, and `None` or other slopes. Gives a direction for
            each input, and an offset that is never negative. The output's change along its
            direction is at most the inputs' changes along theirs, plus that offset.
        slopes: Those that may be optimised, if any.
    """

    pull: Callable[[Array, Array | None], tuple[Sequence[Array], Array | float]]
    slopes: Slopes | None = None


class Layer(Protocol):
    """One or more steps of a program, as a function of the values that vary."""

    @property
    def inputs(self) -> Sequence[Value]:
        """The values that vary."""

    @property
    def output(self) -> Value:
        """Its result."""

    def forward(self, ranges: Sequence[Range]) -> Range:
        """The output's range, by interval arithmetic."""

    def relax(self, ranges: Sequence[Range]) -> Relaxation:
        """Linear bounds that hold while the inputs are within these ranges."""

    def unstable(self, given: Range) -> Array | None:
        """The entries of an input whose range decides how tight those bounds are, if any does."""
