"""Sharing an L1 or L2 budget among columns, some of which move only in whole steps.

This is a knapsack problem. A beam search fixes one discrete column at a time, coarsest first, and
ranks partial choices by a Lagrangian bound on what the other columns can add. The continuous
columns then share what is left, which has a closed form.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxrobust.arrays import smallest_where, total, unit_max

_BEAM = 32
_WINDOW = np.arange(-2, 4)
"""The step counts that are tried around the best fractional one, besides none and the most."""
_PRICES = np.array([0, *2 ** np.linspace(-3, 3, 37), 32, 1024], np.float32)
"""The prices of the budget at which the bound is taken, relative to the one that just spends it."""

Vector = Float[Array, " columns"]


class _Beam(NamedTuple):
    sizes: Float[Array, "beam columns"]
    gain: Float[Array, " beam"]
    left: Float[Array, " beam"]


def allowance(radius: Array, order: int) -> Array:
    """The most that `size ** order` may add up to, so that rounding never forbids a whole step."""
    return radius**order * (1 + 16 * jnp.finfo(radius.dtype).eps)


def best_sizes(
    slope: Vector, room: Vector, step: Vector, radius: Array, order: int, discrete: int
) -> Vector:
    """The moves that maximise `slope @ sizes`, with their norm of that order within `radius`.

    Args:
        slope: The gain of each column for a unit of distance. None is negative.
        room: How far each can move. It is a multiple of the step.
        step: The size of its steps, or 0 if it is continuous.
        radius: The finite radius.
        order: 1 or 2.
        discrete: At most so many columns have steps.
    """
    slope = unit_max(slope)
    room = jnp.where(slope > 0, room, 0)
    room = jnp.where(step > 0, room, jnp.minimum(room, radius))
    # In this order the columns reach the end of their room as the budget grows.
    filling = jnp.argsort(-slope if order == 1 else jnp.where(room > 0, room / slope, 0))
    slope, room, step = slope[filling], room[filling], step[filling]
    budget, unit = allowance(radius, order), jnp.where(step > 0, step, 1)

    def bought(price: Array) -> Vector:
        wanted = jnp.where(slope > price, room, 0) if order == 1 else slope / (2 * price)
        wanted = jnp.where(step > 0, jnp.round(wanted / unit) * unit, wanted)
        return jnp.where(room > 0, jnp.minimum(wanted, room), 0)

    dearest = jnp.asarray(1e30, slope.dtype)
    prices = smallest_where(lambda p: total(bought(p) ** order) <= budget, dearest) * _PRICES
    sizes = jax.vmap(bought)(prices)
    profits = slope * sizes - prices[:, None] * sizes**order
    fill = jax.vmap(lambda room, left: _fill(slope, room, left, order), (None, 0))

    def fix(carry: tuple[_Beam, Vector], column: Array) -> tuple[tuple[_Beam, Vector], None]:
        beam, open_room = carry
        stride, stepped = unit[column], step[column] > 0
        affordable = jnp.floor(jnp.maximum(beam.left, 0) ** (1 / order) / stride)
        most = jnp.minimum(affordable, jnp.round(room[column] / stride))[:, None] * stepped
        near = jnp.floor(fill(open_room, beam.left)[:, column] / stride)[:, None] + _WINDOW
        size = stride * jnp.hstack([0 * most, most, near])
        distinct = jnp.hstack([most >= 0, most > 0, (near > 0) & (near < most)])
        gain = jnp.where(distinct, beam.gain[:, None] + slope[column] * size, -jnp.inf).ravel()
        left = jnp.maximum(beam.left[:, None] - size**order, 0).ravel()

        open_room = open_room.at[column].multiply(~stepped)
        to_come = jnp.sum(jnp.where(open_room > 0, profits, 0), axis=1)
        _, kept = lax.top_k(gain + jnp.min(to_come + prices * left[:, None], axis=1), _BEAM)
        chosen = beam.sizes[kept // size.shape[1]].at[:, column].set(size.ravel()[kept])
        return (_Beam(chosen, gain[kept], left[kept]), open_room), None

    zeros = jnp.zeros(_BEAM, slope.dtype)
    start = _Beam(zeros[:, None] * slope, zeros.at[1:].set(-jnp.inf), zeros + budget)
    turns = jnp.lexsort((-slope, -step * (room > 0)))[:discrete]
    (beam, open_room), _ = lax.scan(fix, (start, room), turns)
    rest = fill(open_room, jnp.maximum(beam.left - (budget - radius**order), 0))
    best = jnp.argmax(beam.gain + jnp.sum(slope * rest, axis=1))
    return jnp.zeros_like(slope).at[filling].set(beam.sizes[best] + rest[best])


def _fill(slope: Vector, room: Vector, budget: Array, order: int) -> Vector:
    """The best moves if all columns were continuous. They come in the order in which they fill."""
    full = jnp.cumsum(jnp.concatenate([jnp.zeros_like(room[:1]), room[:-1] ** order]))
    if order == 1:
        return jnp.clip(budget - full, 0, room)
    others = lax.cumsum(jnp.where(room > 0, slope**2, 0), reverse=True)
    squared = jnp.max(jnp.where(others > 0, (budget - full) / others, 0), initial=0)
    return jnp.where(room > 0, jnp.minimum(slope * jnp.sqrt(squared), room), 0)
