"""The inputs that a bound is over, and how far a linear function can rise among them."""

import math

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrobust.arrays import AnyArray, smallest_where
from jaxrobust.certificates.ranges import ROUNDOFF, UNDERFLOW, Range, inner, relative_error
from jaxrobust.errors import CannotBoundError
from jaxrobust.threats import L1, L2, Linf, Threat
from jaxrobust.threats.base import GRID_TOLERANCE, fit

_NORM_ROUNDINGS = 128
"""By so many roundings `Threat.contains` lets a norm exceed eps."""
_LEAST_SQUARE = 2.0**-100


class Region(eqx.Module):
    """A box, cut by an L1 or L2 ball around its centre unless `order` is infinite."""

    box: Range
    radius: Array
    order: float = eqx.field(static=True, default=math.inf)

    @staticmethod
    def between(low: AnyArray, high: AnyArray) -> "Region":
        """A box alone."""
        box = Range(*map(jnp.asarray, (low, high, (low + high) / 2)))
        return Region(box, jnp.zeros((), box.low.dtype))

    @staticmethod
    def of(threat: Threat, x: Array) -> "Region":
        """One row's threat, with every feature continuous, and with an attack's rounding."""
        if type(threat) not in (Linf, L2, L1):
            raise CannotBoundError(f"Bounds are for Linf, L2 and L1, and not for {threat.name}.")
        assert isinstance(threat, Linf | L2 | L1)
        off_grid = 4 * GRID_TOLERANCE * threat.level(x) if threat.is_discrete else jnp.zeros_like(x)
        if isinstance(threat, Linf):
            radius = jnp.zeros((), x.dtype)
            reach = fit(threat.eps, x).astype(x.dtype) + off_grid
        else:
            finite = jnp.minimum(threat.eps, 2 * threat.diameter(x)).astype(x.dtype)
            radius = finite * (1 + relative_error(_NORM_ROUNDINGS))
            reach = radius = radius + threat.norm(lax.stop_gradient(off_grid))
        reach = reach * (1 + 8 * ROUNDOFF) + 4 * ROUNDOFF * jnp.abs(x) + UNDERFLOW
        low, high = threat.box(x)
        box = Range(jnp.maximum(low, x - reach), jnp.minimum(high, x + reach), x)
        return Region(box, radius, threat.order)

    def rise(self, direction: Array) -> Array:
        """The most that `direction . (x - centre)` can be.

        Any part of the direction may be charged to the ball, by Hölder's inequality, and the rest
        to the box. The best split is found by bisection, and makes the bound exact.
        """
        box = self.box
        if self.order == math.inf:
            return box.rise(direction)
        gain = jnp.abs(direction)
        room = jnp.where(direction > 0, box.high - box.centre, box.centre - box.low)
        price = lax.stop_gradient(self._price(*lax.stop_gradient((gain, room, self.radius))))
        if self.order == 1:
            dual = jnp.max(jnp.where(gain <= price, gain, 0))
            to_ball = jnp.where(gain <= price, gain, dual)
        else:
            to_ball = jnp.minimum(gain, price * room)
            dual = jnp.sqrt(inner(to_ball, to_ball) + _LEAST_SQUARE)
        return self.radius * dual + inner(gain - to_ball, room)

    def _price(self, gain: Array, room: Array, radius: Array) -> Array:
        """The lowest price on the norm at which the best move within the box is within the ball."""
        if self.order == 1:
            return smallest_where(
                lambda price: jnp.sum(room, where=gain > price) <= radius, gain.max()
            )

        def fits(price: Array) -> Array:
            move = jnp.minimum(gain / price, room)
            return inner(move, move) <= radius**2

        return smallest_where(fits, jnp.sqrt(inner(gain, gain)) / jnp.maximum(radius, UNDERFLOW))
