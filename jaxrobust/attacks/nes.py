"""Natural evolution strategies (Ilyas et al. 2018, arXiv 1804.08598)."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count, setting, unit_l2
from jaxrobust.attacks.estimation import Estimator
from jaxrobust.objectives.losses import Loss, read_loss
from jaxrobust.threats.base import Point, Threat


class NES(Estimator):
    """PGD with momentum, on a gradient that is estimated from scores alone.

    Update: `g` is the sum of `(loss(x + u) - loss(x - u)) * u` over Gaussian probes `u`. Then
    `m = momentum * m + g / norm(g)`, and `x = project(x + step_size * eps * steepest(m))`.

    Cost: `2 * samples + 1` queries a step.

    Paper: Ilyas et al. 2018, arXiv 1804.08598.

    Args:
        queries: The points to try.
        samples: The pairs behind each step.
        spread: How far probes lie from the current point, as a fraction of eps.
        step_size: The first step, as a fraction of eps.
        momentum: The share of the last estimate that is kept.
        loss: A per-example loss. The default is the goal's own, or else the margin.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> attack, threat = jrb.NES(200), jrb.Linf(0.2)
        >>> result = jrb.run(attack, model, threat, x, [0], key=jax.random.key(0))
        >>> result.success.tolist()
        [True]
    """

    queries: AnyArray
    samples: AnyArray
    spread: AnyArray
    step_size: AnyArray
    momentum: AnyArray
    loss: Loss | None = eqx.field(static=True)

    def __init__(
        self,
        queries: ArrayLike = 5000,
        *,
        samples: ArrayLike = 25,
        spread: ArrayLike = 0.5,
        step_size: ArrayLike = 0.5,
        momentum: ArrayLike = 0.9,
        loss: Loss | str | None = None,
    ) -> None:
        self.queries, self.samples = count(queries, "queries"), count(samples, "samples")
        self.spread, self.step_size = setting(spread, "spread"), setting(step_size, "step_size")
        self.momentum, self.loss = setting(momentum, "momentum", high=1), read_loss(loss)

    def pairs(self, threat: Threat, origin: Point) -> AnyArray:
        """`samples`."""
        return self.samples

    def direction(self, key: PRNGKeyArray, pair: Array, threat: Threat, origin: Point) -> Point:
        """A Gaussian direction."""
        normal = threat.movable(jax.random.normal(key, origin.shape, origin.dtype))
        length = threat.norm(threat.movable(jnp.ones_like(origin)))
        return normal / jnp.maximum(length, 1)

    def remember(self, origin: Point) -> Point:
        """No momentum yet."""
        return jnp.zeros_like(origin)

    def ascend(self, estimate: Point, memory: Point, threat: Threat) -> tuple[Point, Point]:
        """The steepest direction of the running average."""
        memory = self.momentum.astype(memory.dtype) * memory + unit_l2(estimate)
        return threat.steepest(memory), memory
