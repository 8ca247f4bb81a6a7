"""How a point of highest loss moves with its clean input and its threat (Danskin 1967)."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrobust.arrays import total, widen
from jaxrobust.threats.base import Point, Threat, fit
from jaxrobust.threats.l0 import L0
from jaxrobust.threats.l1 import L1
from jaxrobust.threats.l2 import L2


def following(threat: Threat, point: Point, clean: Point) -> Point:
    """`point`, with the derivative of `clean + eps * u` for a fixed direction `u`.

    A feature that has reached a bound stays at that bound, and the others share what it leaves of
    the budget. So the point keeps to the constraints that are active, and the highest loss gets its
    true derivative.
    """
    origin = widen(clean)
    delta = lax.stop_gradient(widen(point) - origin)
    lower = fit(threat.lower, origin).astype(origin.dtype)
    upper = fit(threat.upper, origin).astype(origin.dtype)
    at_bound = (point <= lower) | (point >= upper)
    if threat.mask is not None:
        at_bound &= fit(threat.mask, origin)
    if isinstance(threat, L0 | L1):  # These would pay to hold a feature that they have not moved.
        at_bound &= delta != 0
    held = jnp.where(at_bound, jnp.where(point >= upper, upper, lower) - origin, 0)
    moved = origin + jnp.where(at_bound, held, delta * _growth(threat, held))
    return point + (moved - lax.stop_gradient(moved)).astype(point.dtype)


def _growth(threat: Threat, held: Point) -> Array:
    """One, with the relative derivative of the length that the free features may move."""
    if isinstance(threat, L0):
        return jnp.ones((), held.dtype)
    eps = jnp.asarray(threat.eps, held.dtype)
    if isinstance(threat, L2):
        eps = jnp.where(jnp.isfinite(eps), eps, 0)
        return jnp.sqrt(_relative(eps**2 - total(held**2)))
    if isinstance(threat, L1):
        return _relative(eps - total(jnp.abs(held)))
    return _relative(fit(eps, held))


def _relative(room: Array) -> Array:
    room = jnp.where(jnp.isfinite(room) & (room > 0), room, 1)
    return room / lax.stop_gradient(room)
