"""RayS (Chen and Gu 2020, arXiv 2006.12792)."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count, where_rows
from jaxrobust.attacks.query import Answer, QueryAttack, channel_axis
from jaxrobust.threats.base import Point, Scalar, Threat, fit
from jaxrobust.threats.linf import Linf

_TOLERANCE = 2e-3
_FARTHEST = 1000.0
"""Where rays end if there are no bounds, in units of eps."""


class RaySState(NamedTuple):
    """The best ray, and the test in progress. Radii are in units of eps.

    Attributes:
        x: The point to send.
        signs: The best ray's direction.
        high: The smallest radius at which it is known to meet the goal, or the farthest.
        low: The largest at which it is known not to.
        bisecting: Whether `x` is on the best ray, rather than on one with a block flipped.
        level: The input is cut into 2 ** level blocks. It is -1 for the very first ray.
        block: The block that was flipped last.
    """

    x: Point
    signs: Point
    high: Scalar
    low: Scalar
    bisecting: Bool[Array, ""]
    level: Int[Array, ""]
    block: Int[Array, ""]


class RayS(QueryAttack):
    """Search for the sign pattern that crosses the boundary soonest. For Linf, with labels alone.

    Update: flip the signs of one block of features. If that direction succeeds at the best radius
    so far, keep it and bisect for its own radius. Blocks halve after each pass. It needs no tuning.
    It queries points outside the ball on its way in, and those never count as successes.

    Cost: 1 query a block, and a bisection for each that is kept.

    Paper: Chen and Gu 2020, arXiv 2006.12792.

    Args:
        queries: The points to try.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> attack, threat = jrb.RayS(100), jrb.Linf(0.2)
        >>> result = jrb.run(attack, model, threat, x, [0], key=jax.random.key(0))
        >>> result.success.tolist()
        [True]
    """

    queries: AnyArray

    loss: ClassVar[None] = None
    consumes = "labels"
    norms: ClassVar[tuple[type[Threat], ...]] = (Linf,)
    starts_outside: ClassVar[bool] = True

    def __init__(self, queries: ArrayLike = 5000) -> None:
        self.queries = count(queries, "queries")

    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> RaySState:
        """Try the far end of the all-plus ray."""
        radius, span = threat.radius(origin), fit(threat.upper - threat.lower, origin)
        across = jnp.where(radius > 0, span / jnp.where(radius > 0, radius, 1), 1)
        far = jnp.max(jnp.where(jnp.isfinite(across), across, _FARTHEST)).astype(origin.dtype)
        signs, zero = jnp.ones_like(origin), jnp.zeros((), jnp.int32)
        x = _on_ray(signs, far, threat, origin)
        return RaySState(x, signs, far, 0 * far, zero != 0, zero - 1, zero)

    def tell(self, state: RaySState, answer: Answer, threat: Threat, origin: Point) -> RaySState:
        """Bisect a ray that succeeds at the best radius so far. Otherwise flip the next block."""
        tested, (ranks, size) = _midpoint(state.low, state.high), _ranks(threat, origin)
        accepted = answer.success & ~state.bisecting
        signs = jnp.where(
            accepted, _flipped(state.signs, state.level, state.block, ranks, size), state.signs
        )
        high = jnp.where(state.bisecting & answer.success, tested, state.high)
        low = jnp.where(state.bisecting, jnp.where(answer.success, state.low, tested), 0)
        bisecting = (state.bisecting | accepted) & (high - low > _TOLERANCE * high)

        level, block = _next_block(state.level, state.block, size)
        level, block = where_rows(bisecting, (state.level, state.block), (level, block))
        ray = jnp.where(bisecting, signs, _flipped(signs, level, block, ranks, size))
        x = _on_ray(ray, jnp.where(bisecting, _midpoint(low, high), high), threat, origin)
        return RaySState(x, signs, high, low, bisecting, level, block)


def _on_ray(signs: Point, radius: Scalar, threat: Threat, origin: Point) -> Point:
    return jnp.clip(origin + radius * threat.radius(origin) * signs, *threat.box(origin))


def _midpoint(low: Scalar, high: Scalar) -> Scalar:
    """Eps itself is tried first, since a success there ends the search."""
    return jnp.where((low < 1) & (high > 1), 1, (low + high) / 2)


def _block_size(level: Array, size: Array) -> Array:
    return ((size - 1) >> jnp.maximum(level, 0)) + 1


def _next_block(level: Array, block: Array, size: Array) -> tuple[Array, Array]:
    length = _block_size(level, size)
    ended = (block + 1) * length >= size
    finer = jnp.where((length == 1) & (level >= 0), 0, level + 1)
    return jnp.where(ended, finer, level), jnp.where(ended, 0, block + 1)


def _ranks(threat: Threat, origin: Point) -> tuple[Array, Array]:
    """Number the free features, channels first so that a run stays in one, and count them."""
    axis = channel_axis(origin.shape) or 0
    # Without a mask this is all NumPy, and so a constant.
    free = np.ones(origin.shape, bool) if threat.mask is None else fit(threat.mask, origin)
    free = free.transpose(axis, *(other for other in range(free.ndim) if other != axis))
    ranks = free.cumsum(dtype=np.int32).reshape(free.shape) - 1
    return jnp.moveaxis(ranks, 0, axis), jnp.maximum(free.sum(dtype=np.int32), 1)


def _flipped(signs: Point, level: Array, block: Array, ranks: Array, size: Array) -> Point:
    length = _block_size(level, size)
    chosen = (level >= 0) & (ranks >= block * length) & (ranks < (block + 1) * length)
    return jnp.where(chosen, -signs, signs)
