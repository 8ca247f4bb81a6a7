"""Gradient steps on the slopes of the lines: alpha-CROWN (Xu et al. 2021, arXiv 2011.13824).

Each bound has slopes of its own. Of the hidden ranges, only the last activation's are optimised.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from jaxrobust.certificates.curves import Curve
from jaxrobust.certificates.propagation import Enclosure, at_once, both_ways
from jaxrobust.certificates.ranges import Slopes
from jaxrobust.certificates.unsafe import Margins, Unsafe, shaped_directions
from jaxrobust.program import Value

_STEPS = 40
_HIDDEN_STEPS = 10
_HIDDEN_UNITS = 32
_FIRST_STEP = 0.3
"""As a share of each slope's useful range."""
_DECAY = 0.95
_INSET = 1e-3
"""Slopes keep this share away from their limits, where the bound has a kink."""
_WITHIN_REACH = 2
"""Slopes are optimised only if each clause's bound is less than so many times too wide."""


def with_optimised_slopes(enclosure: Enclosure, unsafe: Unsafe, plain: Margins) -> Margins:
    """Better bounds for the conditions that are still open. The enclosure is narrowed too."""
    hoped = _WITHIN_REACH * plain.at_centre - plain.fall
    is_open = (unsafe.of_clause(plain.least) <= 0) & (hoped > 0) & (unsafe.margin(hoped) > 0)
    _narrow_last_activation(enclosure, jnp.where(is_open.any(), _HIDDEN_STEPS, 0))

    def optimised(condition: tuple[Array, ...]) -> Array:
        return _least_rise(enclosure, enclosure.network.output, *condition)

    conditions = shaped_directions(enclosure, unsafe), plain.at_centre, _STEPS * is_open
    return plain._replace(fall=jnp.fmin(plain.fall, lax.map(optimised, conditions)))


def _narrow_last_activation(enclosure: Enclosure, steps: Array) -> None:
    """Optimise the bounds of its widest unstable units, and relax it again."""
    curves = [layer for layer in enclosure.network.layers if isinstance(layer, Curve)]
    if not curves or curves[-1].root in enclosure.affine:
        return
    value = curves[-1].root
    given = enclosure.ranges[value]
    widths = jnp.where(curves[-1].unstable(given), given.width, 0).ravel()
    units = lax.top_k(widths, min(_HIDDEN_UNITS, widths.size))[1]
    found = lax.map(
        lambda direction: _least_rise(enclosure, value, direction, 0.0, steps),
        both_ways(value, units),
        batch_size=1 << max(at_once(enclosure.network) // 2, 1).bit_length() - 1,
    )
    rises = jnp.full((2, widths.size), jnp.inf, found.dtype).at[:, units].set(found.reshape(2, -1))
    enclosure.ranges[value] = given.narrowed(*rises.reshape(2, *value.aval.shape))
    enclosure.propagate(curves[-1], relaxed=True)


def _least_rise(
    enclosure: Enclosure, value: Value, direction: Array, enough: Any, steps: Array
) -> Array:
    """The best bound that Adam meets in so many steps. It stops at one that is under `enough`."""
    known = {output: each.slopes for output, each in enclosure.relaxations.items()}
    useful = {output: slopes for output, slopes in known.items() if slopes is not None}
    adam = optax.scale_by_adam()

    def rise(slopes: list[Array]) -> Array:
        return enclosure.rise(value, direction, dict(zip(useful, slopes, strict=True)))

    def goes_on(state: Any) -> Array:
        step, _, _, best = state
        return (step < steps) & (best >= enough)

    def descend(state: Any) -> Any:
        step, slopes, moments, best = state
        found, gradient = jax.value_and_grad(rise)(slopes)
        updates, moments = adam.update(gradient, moments)
        size = _FIRST_STEP * _DECAY**step
        each = zip(slopes, updates, useful.values(), strict=True)
        slopes = [_moved(old, size * update, limits) for old, update, limits in each]
        return step + 1, slopes, moments, jnp.fmin(best, found.astype(best.dtype))

    start = [_moved(limits.start, 0.0, limits) for limits in useful.values()]
    first = 0, start, adam.init(start), jnp.asarray(jnp.inf, direction.dtype)
    return lax.while_loop(goes_on, descend, first)[-1]


def _moved(slopes: Array, share: Any, useful: Slopes) -> Array:
    span = useful.most - useful.least
    inside = jnp.clip(
        slopes - share * span, useful.least + _INSET * span, useful.most - _INSET * span
    )
    return inside.astype(slopes.dtype)
