"""The L0 threat: at most eps features change, each by any amount."""

from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxrobust.arrays import largest_magnitude, smallest_where, total, unit_max
from jaxrobust.threats.base import Point, Scalar, fit
from jaxrobust.threats.lp import LpThreat

_GAIN_BITS = 14


class L0(LpThreat):
    """At most `eps` features change. Each channel of a pixel counts as one, and so does a category.

    See `Threat` for the arguments. `SigmaZero` is the attack of choice for it.

    Examples:
        >>> threat = L0(1, bounds=(0.0, 1.0))
        >>> threat.project(jnp.array([3.0, 1.0]), origin=jnp.array([1.0, 0.25])).tolist()
        [1.0, 1.0]
    """

    order: ClassVar[float] = 0
    switch_distance: ClassVar[float] = 1.0

    if TYPE_CHECKING:  # Type checkers would otherwise make up one from the fields.
        __init__ = LpThreat.__init__

    def norm(self, delta: Point) -> Scalar:
        """How many features changed, with each one-hot group as one."""
        return total(self._by_column(jnp.abs(delta)) != 0).astype(delta.dtype)

    def radius(self, origin: Point) -> Array:
        """Each feature's range, or without bounds the size of the example's largest entry."""
        span = fit(self.upper - self.lower, origin).astype(origin.dtype)
        return jnp.where(jnp.isfinite(span), span, jnp.maximum(jnp.max(jnp.abs(origin)), 1))

    def project(self, point: Point, origin: Point) -> Point:
        """Clip, and keep the changes that bring the result nearest to `point`."""
        clipped = jnp.clip(point, *self.box(origin))
        gain = self._by_column(jnp.abs((clipped - origin) * (2 * point - clipped - origin)))
        # XLA may compute the gains twice, and round them differently. With fewer bits they nearly
        # always agree, and a running count keeps to the budget even if they do not.
        gain = jax.lax.reduce_precision(gain, jnp.finfo(gain.dtype).nexp, _GAIN_BITS).ravel()
        cut = smallest_where(lambda least: total(gain > least) <= self.eps, largest_magnitude(gain))
        counts = jnp.cumsum(jnp.concatenate([gain > cut, (gain == cut) & (gain > 0)]))
        taken = (jnp.diff(counts, prepend=0) > 0) & (counts <= self.eps)
        kept = taken.reshape(2, -1).any(0)
        if self.one_hot:
            kept = self.columns(origin.shape).group_total(kept) > 0
        return jnp.where(kept.reshape(origin.shape), clipped, origin)

    def steepest(self, gradient: Point) -> Point:
        """The gradient, with its largest entry at one. The projection makes the step sparse."""
        return unit_max(self._ascent(gradient))

    def noise(self, key: PRNGKeyArray, origin: Point, on_boundary: ArrayLike = False) -> Point:
        """A move of every feature, of which the projection keeps the largest."""
        return self.movable(jax.random.uniform(key, origin.shape, origin.dtype, -1, 1))

    def _by_column(self, values: Point) -> Point:
        """With each one-hot group's sum in its first feature, and zeros in the others."""
        if not self.one_hot:
            return values
        columns = self.columns(values.shape)
        first = ~columns.grouped
        first[columns.members[:, 0]] = True
        return jnp.where(first, columns.group_total(values.ravel()), 0).reshape(values.shape)
