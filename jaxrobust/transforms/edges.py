"""A derivative for rounding that knows where the edges between its levels are.

Where a step is much wider than the attack's moves, few values can cross an edge, and the identity
spends the budget on them all. This derivative is large only near an edge. It starts wide enough
to see every edge within reach, and sharpens as the search's temperature falls. Where the moves are
wider than a step, it is the identity.
"""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxrobust.transforms.bpda import held_constant
from jaxrobust.transforms.smoothing import current_temperature

_SHARPEST = 0.15
_WIDENING = 40.0
_AT_ZERO = 0.03
_TINY = 1e-12


def edge_width() -> Array:
    """The width of an edge now, as a multiple of how far a random step of the attack moves.

    No step is taken at a temperature of zero, so there it shows the staircase that it tends to.
    """
    temperature = current_temperature()
    return jnp.where(temperature > 0, _SHARPEST + _WIDENING * temperature, _AT_ZERO)


def ripple(position: Array, width: ArrayLike) -> Array:
    """What turns the line `position` into a smooth staircase, with edges at the whole numbers.

    Its slope falls as the square of the distance from an edge, so that far edges still count.
    """
    return _about(position - held_constant(jnp.round(position)), width)


def truncating_ripple(position: Array, width: ArrayLike) -> Array:
    """The same with no edge at zero, as for rounding towards zero."""
    sign = held_constant(jnp.where(position < 0, -1.0, 1.0))
    size = sign * position
    edge = held_constant(jnp.maximum(jnp.round(size), 1))
    return sign * (_about(size - edge, width) - _about(jnp.float32(-1), width))


def _about(distance: Array, width: ArrayLike) -> Array:
    """The staircase less the line, at some distance from an edge."""
    return distance * (0.5 - jnp.abs(distance)) / (width + jnp.abs(distance) + _TINY)
