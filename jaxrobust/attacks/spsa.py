"""Simultaneous perturbation stochastic approximation (Uesato et al. 2018, arXiv 1802.05666)."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count, setting, unit_l2
from jaxrobust.attacks.estimation import Estimator
from jaxrobust.objectives.losses import Loss, read_loss
from jaxrobust.threats.base import Point, Threat

_ADAM = optax.scale_by_adam()


class SPSA(Estimator):
    """Adam on a gradient that is estimated from scores alone.

    Update: `g` is the sum of `(loss(x + u) - loss(x - u)) * u` over probes `u` of random signs.
    Then `x = project(x + step_size * eps * adam(g))`.

    Cost: `2 * samples + 1` queries a step.

    Paper: Uesato et al. 2018, arXiv 1802.05666.

    Args:
        queries: The points to try.
        samples: The pairs behind each step.
        spread: How far probes lie from the current point, as a fraction of eps.
        step_size: Adam's first rate, as a fraction of eps.
        loss: A per-example loss. The default is the goal's own, or else the margin.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> attack, threat = jrb.SPSA(200), jrb.Linf(0.2)
        >>> result = jrb.run(attack, model, threat, x, [0], key=jax.random.key(0))
        >>> result.success.tolist()
        [True]
    """

    queries: AnyArray
    samples: AnyArray
    spread: AnyArray
    step_size: AnyArray
    loss: Loss | None = eqx.field(static=True)

    def __init__(
        self,
        queries: ArrayLike = 5000,
        *,
        samples: ArrayLike = 32,
        spread: ArrayLike = 0.5,
        step_size: ArrayLike = 1.0,
        loss: Loss | str | None = None,
    ) -> None:
        self.queries, self.samples = count(queries, "queries"), count(samples, "samples")
        self.spread, self.step_size = setting(spread, "spread"), setting(step_size, "step_size")
        self.loss = read_loss(loss)

    def pairs(self, threat: Threat, origin: Point) -> AnyArray:
        """`samples`."""
        return self.samples

    def direction(self, key: PRNGKeyArray, pair: Array, threat: Threat, origin: Point) -> Point:
        """Random signs."""
        signs = threat.movable(jax.random.rademacher(key, origin.shape, origin.dtype))
        return signs / jnp.maximum(threat.norm(signs), 1)

    def remember(self, origin: Point) -> optax.OptState:
        """Adam's first state."""
        return _ADAM.init(origin)

    def ascend(
        self, estimate: Point, memory: optax.OptState, threat: Threat
    ) -> tuple[Point, optax.OptState]:
        """Adam's update, whose entries are about one, scaled to a norm of about one."""
        update, memory = _ADAM.update(unit_l2(estimate), memory)
        return update / jnp.maximum(threat.norm(threat.movable(jnp.ones_like(update))), 1), memory
