"""sigma-zero (Cinà et al. 2025, arXiv 2402.01879)."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count, setting, unit_max
from jaxrobust.attacks.base import GradientAttack, Probe, cosine
from jaxrobust.objectives.losses import Loss, margin, read_loss
from jaxrobust.threats.base import Point, Scalar, Threat
from jaxrobust.threats.l0 import L0

_ADAM = optax.scale_by_adam()
_SIGMA, _THRESHOLD_STEP, _LAST_RATE = 1e-3, 0.01, 0.1


class SigmaZeroState(NamedTuple):
    """The point to score, the least change that is kept, and Adam's moments."""

    x: Point
    threshold: Scalar
    moments: optax.OptState


class SigmaZero(GradientAttack):
    """Find the success that changes the fewest features, within an L0 threat.

    Update: an Adam step on the hinged margin plus a smooth count of the changes, the mean of
    `d**2 / (d**2 + 0.001)`. Changes `d` are measured in each feature's range, and those below
    `threshold` are then undone.

    Cost: `steps + 1` gradients. It does not stop at a success.

    Paper: Cinà et al. 2025, arXiv 2402.01879.

    Args:
        steps: How many steps to take.
        step_size: Adam's first rate. It falls to a tenth along a cosine.
        threshold: Smaller changes are undone. It rises while the point is adversarial, and else
            falls.
        loss: A per-example loss. The default is the margin.
        smoothing: As in `PGD`.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> attack, threat = jrb.SigmaZero(100), jrb.L0(2)
        >>> result = jrb.run(attack, model, threat, x, [0], key=jax.random.key(0))
        >>> round(float(result.distance[0]), 2)
        1.0
    """

    steps: AnyArray
    step_size: AnyArray
    threshold: AnyArray
    smoothing: AnyArray | None
    loss: Loss | None = eqx.field(static=True)

    restarts: ClassVar[AnyArray] = count(1, "restarts")
    eot_samples: ClassVar[AnyArray] = count(1, "eot_samples")
    norms = (L0,)
    minimises = True

    def __init__(
        self,
        steps: ArrayLike = 1000,
        *,
        step_size: ArrayLike = 1.0,
        threshold: ArrayLike = 0.3,
        loss: Loss | str | None = None,
        smoothing: ArrayLike | None = None,
    ) -> None:
        self.steps, self.step_size = count(steps, "steps"), setting(step_size, "step_size")
        self.threshold, self.loss = setting(threshold, "threshold", high=1), read_loss(loss)
        self.smoothing = None if smoothing is None else setting(smoothing, "smoothing")

    @property
    def default_loss(self) -> Loss:
        """The margin."""
        return margin

    def leaves_ball(self, threat: Threat) -> bool:
        """It begins dense, whatever the cap."""
        return True

    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> SigmaZeroState:
        """Start at the clean input."""
        return SigmaZeroState(origin, jnp.asarray(self.threshold), _ADAM.init(origin))

    def step(
        self, state: SigmaZeroState, probe: Probe, threat: Threat, origin: Point
    ) -> SigmaZeroState:
        """Descend, clip, move the threshold, and undo the small changes."""
        span = threat.radius(origin)
        span = jnp.where(span > 0, span, 1)
        delta = (state.x - origin) / span
        sparsity = 2 * _SIGMA * delta / (delta**2 + _SIGMA) ** 2 / delta.size
        gradient = sparsity - jnp.where(probe.success, 0, threat.movable(probe.gradient) * span)
        update, moments = _ADAM.update(unit_max(gradient), state.moments)
        rate = self.step_size * (_LAST_RATE + (1 - _LAST_RATE) * cosine(probe.index, self.steps))
        x = jnp.clip(state.x - rate * span * update, *threat.box(origin))
        move = jnp.where(probe.success, _THRESHOLD_STEP, -_THRESHOLD_STEP) * rate
        threshold = jnp.clip(state.threshold + move, 0, 1)
        x = jnp.where(jnp.abs(x - origin) < threshold * span, origin, x)
        return SigmaZeroState(x, threshold, moments)
