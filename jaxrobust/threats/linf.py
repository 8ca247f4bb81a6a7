"""The Linf threat: every feature may move by eps."""

import math
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray

from jaxrobust.arrays import largest_magnitude
from jaxrobust.threats.base import GRID_TOLERANCE, Point, Scalar, fit
from jaxrobust.threats.lp import LpThreat


class Linf(LpThreat):
    """Every feature may move by at most `eps`, which may be an array over features.

    See `Threat` for the arguments.

    Examples:
        >>> threat = Linf(0.25, bounds=(0.0, 1.0))
        >>> threat.project(jnp.array([2.0, -1.0]), origin=jnp.array([0.5, 0.125])).tolist()
        [0.75, 0.0]
    """

    per_feature_eps: ClassVar[bool] = True
    order: ClassVar[float] = math.inf
    switch_distance: ClassVar[float] = 1.0

    if TYPE_CHECKING:  # Type checkers would otherwise make up one from the fields.
        __init__ = LpThreat.__init__

    def norm(self, delta: Point) -> Scalar:
        """The largest change of any feature."""
        return largest_magnitude(delta)

    def radius(self, origin: Point) -> Array:
        """Each feature's eps, and no more than its range."""
        radius = jnp.minimum(fit(self.eps, origin), fit(self.upper - self.lower, origin))
        return radius.astype(origin.dtype)

    def project(self, point: Point, origin: Point) -> Point:
        """Clip each feature."""
        low, high = self.box(origin)
        radius = self.radius(origin)
        return jnp.clip(
            point, jnp.maximum(low, origin - radius), jnp.minimum(high, origin + radius)
        )

    def steepest(self, gradient: Point) -> Point:
        """The gradient's sign."""
        return jnp.sign(self._ascent(gradient))

    def noise(self, key: PRNGKeyArray, origin: Point, on_boundary: ArrayLike = False) -> Point:
        """Uniform in the cube, or one of its corners."""
        uniform = jax.random.uniform(key, origin.shape, origin.dtype, -1, 1)
        return self.movable(jnp.where(on_boundary, jnp.sign(uniform), uniform))

    def _within_radius(self, point: Point, origin: Point) -> Bool[Array, ""]:
        magnitude = jnp.maximum(jnp.abs(point), jnp.abs(origin))
        slack = jnp.finfo(point.dtype).eps * magnitude
        if self.levels is not None:
            slack += 2 * GRID_TOLERANCE * self.level(origin)
        return jnp.all(jnp.abs(point - origin) <= fit(self.eps, origin) + slack)

    def _room(self, origin: Point) -> tuple[Point, Point]:
        down, up = super()._room(origin)
        return jnp.minimum(down, self.radius(origin)), jnp.minimum(up, self.radius(origin))

    def _snap_to_shared_levels(self, point: Point, origin: Point) -> Point:
        level = self.level(origin)
        most = jnp.floor(self.radius(origin) / level + GRID_TOLERANCE / 8)
        moves = jnp.clip(jnp.round((point - origin) / level), -most, most)
        return self._move_by_levels(moves, origin)
