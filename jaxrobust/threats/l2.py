"""The L2 threat: the perturbation's Euclidean length is at most eps."""

import math
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.arrays import total, unit_l2
from jaxrobust.threats.base import Point, Scalar, add_without_growth
from jaxrobust.threats.lp import LpThreat

_PROJECTION_ROUNDS = 4


class L2(LpThreat):
    """The perturbation's Euclidean length is at most `eps`.

    See `Threat` for the arguments.

    Examples:
        >>> threat = L2(2.5, bounds=None)
        >>> threat.project(jnp.array([3.0, 4.0]), origin=jnp.zeros(2)).tolist()
        [1.5, 2.0]
    """

    order: ClassVar[float] = 2
    switch_distance: ClassVar[float] = math.sqrt(2)

    if TYPE_CHECKING:  # Type checkers would otherwise make up one from the fields.
        __init__ = LpThreat.__init__

    def norm(self, delta: Point) -> Scalar:
        """The Euclidean length."""
        return jnp.sqrt(total(delta * delta))

    def project(self, point: Point, origin: Point) -> Point:
        """Project on the ball and the box together.

        The answer is `clip(t * delta)` for the largest t up to 1 that fits in the ball. Each round
        hands the length that the clipped features cannot use to the others. Every round's result
        is feasible, and it is exact once a round clips nothing new.
        """
        low, high = self.box(origin)
        delta = point - origin
        room = jnp.where(delta > 0, high - origin, origin - low)
        size, budget = jnp.abs(delta), self.radius(origin) ** 2
        scale = jnp.zeros((), origin.dtype)
        for _ in range(_PROJECTION_ROUNDS):
            clipped = scale * size >= room
            left = jnp.maximum(budget - total(jnp.where(clipped, room, 0) ** 2), 0)
            wanted = total(jnp.where(clipped, 0, size) ** 2)
            # The inner choices keep a root of zero, and a division by it, out of the derivative.
            share = left / jnp.where(wanted > left, wanted, 1)
            root = jnp.where(left > 0, jnp.sqrt(jnp.where(left > 0, share, 1)), 0)
            scale = jnp.maximum(scale, jnp.where(wanted > left, root, 1))
        return jnp.clip(add_without_growth(origin, scale * delta), low, high)

    def steepest(self, gradient: Point) -> Point:
        """The gradient of the features that may change, at length one."""
        return unit_l2(self._ascent(gradient))

    def noise(self, key: PRNGKeyArray, origin: Point, on_boundary: ArrayLike = False) -> Point:
        """Uniform in the ball, or on the sphere."""
        # The first d coordinates of a point on the sphere in d + 2 dimensions are uniform in
        # the ball (Voelker, Gosmann and Stewart 2017).
        normal = jax.random.normal(key, (origin.size + 2,), origin.dtype)
        direction = self.movable(normal[2:].reshape(origin.shape))
        extra = jnp.where(on_boundary, 0, total(normal[:2] ** 2))
        length = jnp.sqrt(total(direction**2) + extra)
        return direction / jnp.where(length > 0, length, 1)
