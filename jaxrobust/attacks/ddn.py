"""Decoupled direction and norm (Rony et al. 2019, arXiv 1811.09600)."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count, setting, total, unit_l2
from jaxrobust.attacks.base import GradientAttack, Probe, cosine, step_unit
from jaxrobust.objectives.losses import Loss, log_odds, read_loss
from jaxrobust.threats.base import Point, Scalar, Threat
from jaxrobust.threats.l2 import L2

_LAST_STEP = 0.01


class DDNState(NamedTuple):
    """The point to score, its sphere's radius in units, that unit, and a random direction."""

    x: Point
    radius: Scalar
    unit: Scalar
    fallback: Point


class DDN(GradientAttack):
    """Find the nearest success under L2. The threat's eps caps the distance.

    Update: multiply a radius by `1 - growth` if `x` is adversarial, and else by `1 + growth`. Then
    step along the gradient at length one, and rescale the perturbation to that radius. The radius
    and the step start at the features' range.

    Cost: `steps + 1` gradients. It does not stop at a success.

    Paper: Rony et al. 2019, arXiv 1811.09600.

    Args:
        steps: How many steps to take.
        growth: The share by which the radius moves at each step.
        loss: A per-example loss. The default, `log_odds`, points as cross-entropy does.
        smoothing: As in `PGD`.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> attack, threat = jrb.DDN(200), jrb.L2(1.0)
        >>> result = jrb.run(attack, model, threat, x, [0], key=jax.random.key(0))
        >>> round(float(result.distance[0]), 2)
        0.18
    """

    steps: AnyArray
    growth: AnyArray
    smoothing: AnyArray | None
    loss: Loss | None = eqx.field(static=True)

    restarts: ClassVar[AnyArray] = count(1, "restarts")
    eot_samples: ClassVar[AnyArray] = count(1, "eot_samples")
    norms = (L2,)
    minimises = True

    def __init__(
        self,
        steps: ArrayLike = 1000,
        *,
        growth: ArrayLike = 0.05,
        loss: Loss | str | None = None,
        smoothing: ArrayLike | None = None,
    ) -> None:
        self.steps, self.growth = count(steps, "steps"), setting(growth, "growth", high=1)
        self.smoothing = None if smoothing is None else setting(smoothing, "smoothing")
        self.loss = read_loss(loss)

    @property
    def default_loss(self) -> Loss:
        """`log_odds`."""
        return log_odds

    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> DDNState:
        """Start at the clean input."""
        zero = jnp.zeros((), origin.dtype)
        return DDNState(origin, zero + 1, zero, threat.noise(key, origin, on_boundary=True))

    def step(self, state: DDNState, probe: Probe, threat: Threat, origin: Point) -> DDNState:
        """Step, move the radius, and rescale."""
        direction = threat.steepest(probe.gradient)
        slope = total(probe.gradient * direction)
        direction = jnp.where(slope > 0, direction, state.fallback)
        unit = step_unit(threat, origin, state.unit, jnp.abs(probe.loss) / slope)
        size = unit * (_LAST_STEP + (1 - _LAST_STEP) * cosine(probe.index, self.steps))
        radius = state.radius * jnp.where(probe.success, 1 - self.growth, 1 + self.growth)
        radius = jnp.minimum(radius, threat.diameter(origin) / unit)
        delta = radius * unit * unit_l2(state.x - origin + size * direction)
        x = threat.project(origin + delta.astype(origin.dtype), origin)
        return DDNState(x, radius, unit, state.fallback)
