"""The momentum iterative method (Dong et al. 2018, arXiv 1710.06081)."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count, setting, unit_l2
from jaxrobust.attacks.base import GradientAttack, Probe
from jaxrobust.objectives.losses import Loss, read_loss
from jaxrobust.threats.base import Point, Threat


class MIMState(NamedTuple):
    """The point to score, and the sum of the gradients so far."""

    x: Point
    velocity: Point


class MIM(GradientAttack):
    """Steps from the clean input along a running sum of gradients. Its examples transfer well.

    Update: `v = momentum * v + gradient / mean(abs(gradient))`, then
    `x = project(x + step_size * eps * steepest(v))`.

    Cost: `steps + 1` gradients.

    Paper: Dong et al. 2018, arXiv 1710.06081.

    Args:
        steps: How many steps to take.
        step_size: The step, as a fraction of eps.
        momentum: The share of the sum that is kept at each step.
        loss: A per-example loss. The default is the goal's own, or else cross-entropy.
        eot_samples: The draws that each gradient is averaged over, if the model is stochastic.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> attack, threat = jrb.MIM(10), jrb.Linf(0.2)
        >>> result = jrb.run(attack, model, threat, x, [0], key=jax.random.key(0))
        >>> result.success.tolist()
        [True]
    """

    steps: AnyArray
    step_size: AnyArray
    momentum: AnyArray
    eot_samples: AnyArray
    loss: Loss | None = eqx.field(static=True)

    restarts: ClassVar[AnyArray] = count(1, "restarts")
    smoothing: ClassVar[None] = None

    def __init__(
        self,
        steps: ArrayLike = 40,
        *,
        step_size: ArrayLike = 0.125,
        momentum: ArrayLike = 1.0,
        loss: Loss | str | None = None,
        eot_samples: ArrayLike = 1,
    ) -> None:
        self.steps, self.step_size = count(steps, "steps"), setting(step_size, "step_size")
        self.momentum, self.loss = setting(momentum, "momentum", high=1), read_loss(loss)
        self.eot_samples = count(eot_samples, "eot_samples")

    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> MIMState:
        """Start at the clean input."""
        return MIMState(origin, jnp.zeros_like(origin))

    def step(self, state: MIMState, probe: Probe, threat: Threat, origin: Point) -> MIMState:
        """Add the gradient, divided by its mean magnitude, and step along the sum."""
        gradient = unit_l2(threat.movable(probe.gradient))
        size = jnp.mean(jnp.abs(gradient))
        velocity = self.momentum * state.velocity + gradient / jnp.where(size > 0, size, 1)
        move = self.step_size * threat.radius(origin) * threat.steepest(velocity)
        return MIMState(
            threat.project(state.x + move.astype(origin.dtype), origin),
            velocity.astype(origin.dtype),
        )
