"""The L1 threat: the changes of all features add up to at most eps."""

from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxrobust.arrays import largest_magnitude, smallest_where, total, unit_max
from jaxrobust.threats.base import Point, Scalar, add_without_growth
from jaxrobust.threats.lp import LpThreat


class L1(LpThreat):
    """The absolute changes of all features add up to at most `eps`.

    See `Threat` for the arguments. `APGD` is the attack of choice for it.

    Examples:
        >>> threat = L1(0.5, bounds=(0.0, 1.0))
        >>> threat.project(jnp.array([3.0, 1.0]), origin=jnp.array([0.875, 0.25])).tolist()
        [1.0, 0.625]
    """

    order: ClassVar[float] = 1
    switch_distance: ClassVar[float] = 2.0

    if TYPE_CHECKING:  # Type checkers would otherwise make up one from the fields.
        __init__ = LpThreat.__init__

    def norm(self, delta: Point) -> Scalar:
        """The sum of the absolute changes."""
        return total(jnp.abs(delta))

    def project(self, point: Point, origin: Point) -> Point:
        """Project on the ball and the box together (Croce and Hein 2021, arXiv 2103.01208).

        Every move shrinks by one amount, the smallest that fits, and stops at the box. Clipping
        after a projection on the ball alone can waste most of the budget.
        """
        low, high = self.box(origin)
        delta = point - origin
        size, room = jnp.abs(delta), jnp.where(delta > 0, high - origin, origin - low)

        def moves(shrink: Array) -> Point:
            return jnp.clip(size - shrink, 0, room)

        radius = self.radius(origin)
        shrink = smallest_where(
            lambda shrink: total(moves(shrink)) <= radius, largest_magnitude(size)
        )
        # Bisection has no derivative. A Newton step from its result has the right one.
        sliding = jnp.maximum(total((size > shrink) & (size - shrink < room)), 1)
        excess = jnp.where(shrink > 0, total(moves(shrink)) - radius, 0) / sliding
        shrink += excess - jax.lax.stop_gradient(excess)
        return jnp.clip(add_without_growth(origin, jnp.sign(delta) * moves(shrink)), low, high)

    def steepest(self, gradient: Point) -> Point:
        """The gradient, with its largest entry at one. The projection then makes the step sparse.

        The steepest direction proper moves a single feature, and stalls once that is at its bound.
        """
        return unit_max(self._ascent(gradient))

    def noise(self, key: PRNGKeyArray, origin: Point, on_boundary: ArrayLike = False) -> Point:
        """Uniform in the ball, or on its boundary."""
        laplace = jax.random.laplace(key, (origin.size + 1,), origin.dtype)
        direction = self.movable(laplace[1:].reshape(origin.shape))
        length = self.norm(direction) + jnp.where(on_boundary, 0, jnp.abs(laplace[0]))
        return direction / jnp.where(length > 0, length, 1)
