"""The fast minimum-norm attack (Pintor et al. 2021, arXiv 2102.12827)."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count, largest_magnitude, setting, total, unit_l2
from jaxrobust.attacks.base import GradientAttack, Probe, cosine, step_unit
from jaxrobust.objectives.losses import Loss, margin, read_loss
from jaxrobust.threats import L0, L1, L2, Linf
from jaxrobust.threats.base import Point, Scalar, Threat

_LAST_GROWTH, _LAST_STEP = 0.001, 0.01
_LINF_STEP = 10


class FMNState(NamedTuple):
    """The point to score, the radius that it lies within, the nearest success, the step's unit."""

    x: Point
    radius: Scalar
    nearest: Scalar
    unit: Scalar


class FMN(GradientAttack):
    """Find the nearest success under any norm. The threat's eps caps the distance.

    Update: multiply a radius by `1 - growth` if `x` is adversarial, and else by `1 + growth`. Then
    step along the gradient at length one, and project on that radius. Two things differ from the
    paper, so that rows near the box still fall: features that the box blocks are left out of the
    gradient, and before the first success the radius grows by at least `growth`.

    Cost: `steps + 1` gradients for each target. It does not stop at a success.

    Paper: Pintor et al. 2021, arXiv 2102.12827.

    Args:
        steps: How many steps to take.
        targets: As in `APGD`.
        step_size: The first step's L2 length, as a fraction of the features' range. It is ten
            times that under Linf, and falls to a hundredth along a cosine.
        growth: The share by which the radius moves at first. It falls to 0.001.
        loss: A per-example loss that is zero on the boundary. The default is the margin.
        smoothing: As in `PGD`.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> attack, threat = jrb.FMN(100), jrb.L2(1.0)
        >>> result = jrb.run(attack, model, threat, x, [0], key=jax.random.key(0))
        >>> round(float(result.distance[0]), 2)
        0.18
    """

    steps: AnyArray
    step_size: AnyArray
    growth: AnyArray
    smoothing: AnyArray | None
    targets: int = eqx.field(static=True)
    loss: Loss | None = eqx.field(static=True)

    restarts: ClassVar[AnyArray] = count(1, "restarts")
    eot_samples: ClassVar[AnyArray] = count(1, "eot_samples")
    norms = (Linf, L2, L1, L0)
    minimises = True

    def __init__(
        self,
        steps: ArrayLike = 1000,
        *,
        targets: int = 0,
        step_size: ArrayLike = 1.0,
        growth: ArrayLike = 0.05,
        loss: Loss | str | None = None,
        smoothing: ArrayLike | None = None,
    ) -> None:
        self.steps, self.step_size = count(steps, "steps"), setting(step_size, "step_size")
        self.growth = setting(growth, "growth", high=1)
        self.smoothing = None if smoothing is None else setting(smoothing, "smoothing")
        self.targets, self.loss = int(count(targets, "targets", low=0)), read_loss(loss)

    @property
    def default_loss(self) -> Loss:
        """The margin."""
        return margin

    @property
    def rivals(self) -> int:
        """`targets`."""
        return self.targets

    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> FMNState:
        """Start at the clean input."""
        zero = jnp.zeros((), origin.dtype)
        return FMNState(origin, zero, zero + jnp.inf, zero)

    def step(self, state: FMNState, probe: Probe, threat: Threat, origin: Point) -> FMNState:
        """Move the radius, step along the gradient, and project."""
        gradient = threat.unblocked(probe.gradient, state.x, origin)
        direction, distance = unit_l2(gradient), threat.norm(state.x - origin)
        slope = total(gradient * direction)
        gap = jnp.where(slope > 0, jnp.abs(probe.loss) / slope, 0)  # To the boundary, in L2.
        gap = jnp.where(jnp.isfinite(gap), gap, 0)

        left = cosine(probe.index, self.steps)
        growth = _LAST_GROWTH + (self.growth - _LAST_GROWTH) * left
        radius = jnp.where(probe.index == 0, distance, state.radius)
        nearest = jnp.where(probe.success, jnp.minimum(state.nearest, distance), state.nearest)
        smaller, larger = jnp.minimum((1 - growth) * radius, nearest), (1 + growth) * radius
        if isinstance(threat, L0):
            smaller = jnp.floor(jnp.maximum(jnp.minimum(smaller, radius - 1), 0))
            larger = jnp.floor(jnp.maximum(larger, radius + 1))
        else:
            estimate = distance + gap / jnp.maximum(_dual_norm(threat, direction), 1e-9)
            larger = jnp.where(jnp.isinf(nearest), jnp.maximum(larger, estimate), larger)
        radius = jnp.minimum(jnp.where(probe.success, smaller, larger), threat.diameter(origin))

        unit = step_unit(threat, origin, state.unit, gap + jnp.sqrt(total((state.x - origin) ** 2)))
        size = self.step_size * (_LAST_STEP + (1 - _LAST_STEP) * left) * unit
        size *= _LINF_STEP if isinstance(threat, Linf) else 1
        x = threat.no_wider_than(radius).project(
            state.x + size.astype(origin.dtype) * direction, origin
        )
        return FMNState(x, radius, nearest, unit)


def _dual_norm(threat: Threat, direction: Point) -> Scalar | float:
    """That of a direction whose L2 length is one."""
    if isinstance(threat, Linf):
        return total(jnp.abs(direction))
    return 1.0 if isinstance(threat, L2) else largest_magnitude(direction)
