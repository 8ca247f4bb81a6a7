"""Coordinate-wise finite differences (Bhagoji et al. 2018, arXiv 1712.09491)."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count, is_traced, setting
from jaxrobust.attacks.estimation import Estimator
from jaxrobust.objectives.losses import Loss, read_loss
from jaxrobust.threats.base import Point, Threat


class CoordinateDifferences(Estimator):
    """PGD on a gradient that is measured from scores, one feature at a time.

    Update: `g[i] = loss(x + u) - loss(x - u)`, where `u` moves feature `i` alone. Then
    `x = project(x + step_size * eps * steepest(g))`.

    Cost: a step takes 2 queries for each feature that may change, and 1 more. A budget that cannot
    pay for one step is refused.

    Paper: Bhagoji et al. 2018, arXiv 1712.09491.

    Args:
        queries: The points to try.
        spread: How far probes lie from the current point, as a fraction of eps.
        step_size: The first step, as a fraction of eps.
        loss: A per-example loss. The default is the goal's own, or else the margin.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> attack, threat = jrb.CoordinateDifferences(20), jrb.Linf(0.2)
        >>> result = jrb.run(attack, model, threat, x, [0], key=jax.random.key(0))
        >>> result.success.tolist()
        [True]
    """

    queries: AnyArray
    spread: AnyArray
    step_size: AnyArray
    loss: Loss | None = eqx.field(static=True)

    def __init__(
        self,
        queries: ArrayLike = 5000,
        *,
        spread: ArrayLike = 0.25,
        step_size: ArrayLike = 1.0,
        loss: Loss | str | None = None,
    ) -> None:
        self.queries, self.loss = count(queries, "queries"), read_loss(loss)
        self.spread, self.step_size = setting(spread, "spread"), setting(step_size, "step_size")

    def pairs(self, threat: Threat, origin: Point) -> Array:
        """One for each feature that may change."""
        return jnp.sum(threat.movable(jnp.ones(origin.shape, jnp.int32)), dtype=jnp.int32)

    def direction(self, key: PRNGKeyArray, pair: Array, threat: Threat, origin: Point) -> Point:
        """The next feature that may change."""
        free = threat.movable(jnp.ones(origin.shape, jnp.int32))
        return (free * (jnp.cumsum(free).reshape(free.shape) == pair + 1)).astype(origin.dtype)

    def fewest_queries(self, threat: Threat, shape: tuple[int, ...]) -> int:
        """One step's worth."""
        if is_traced(threat.mask):
            return 0
        free = (
            math.prod(shape)
            if threat.mask is None
            else np.broadcast_to(threat.mask, (1, *shape)).sum()
        )
        return 2 * int(free) + 1
