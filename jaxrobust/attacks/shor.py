"""Shor's r-algorithm: subgradient steps in a space that is stretched across each kink."""

import math
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count, total, unit_l2
from jaxrobust.attacks.base import GradientAttack, Probe
from jaxrobust.errors import InputError
from jaxrobust.objectives.losses import Loss, read_loss
from jaxrobust.threats import L2, Linf
from jaxrobust.threats.base import Point, Threat

_MOST_FEATURES = 256
_FIRST_STEP = 0.3
"""As a share of the threat's width."""
_SHRINK = 0.4
_GROW = 1.1
_PULL_BACK = 0.3
"""How steeply the loss is made to fall outside the threat, as a share of its slope there."""


class ShorState(NamedTuple):
    """The point to score, and the iterate's offset from it if that is outside the threat.

    Attributes:
        x: The point.
        outside: The offset.
        slope: The gradient at which the search last turned.
        basis: Maps a step in the stretched space to one in shares of the threat's width.
    """

    x: Point
    outside: Point
    slope: Float[Array, " features"]
    basis: Float[Array, "features features"]


class Shor(GradientAttack):
    """Follows the ridges on which sign steps stall. It suits inputs of a few features.

    A ReLU network's loss, or the least of several margins, is highest where kinks meet. Each time
    a step overshoots, later ones are shortened along the change in the gradient, which is across
    the kink. Otherwise all are lengthened. It needs about 20 steps for each feature.

    Cost: `steps + 1` gradients for each restart, and memory for the square of the features.

    Method: N. Z. Shor's r-algorithm, here with no line search.

    Args:
        steps: The steps in each restart.
        restarts: Independent searches for each example. The worst case is kept.
        loss: A per-example loss. The default is the goal's own, or else cross-entropy.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> result = jrb.run(jrb.Shor(), model, jrb.Linf(0.2), x, [0], key=jax.random.key(0))
        >>> result.success.tolist()
        [True]
    """

    steps: AnyArray
    restarts: AnyArray
    loss: Loss | None = eqx.field(static=True)

    eot_samples: ClassVar[AnyArray] = count(1, "eot_samples")
    smoothing: ClassVar[None] = None
    norms: ClassVar[tuple[type[Threat], ...]] = (Linf, L2)

    def __init__(
        self, steps: ArrayLike = 120, restarts: ArrayLike = 1, *, loss: Loss | str | None = None
    ) -> None:
        self.steps = count(steps, "steps", low=0)
        self.restarts = count(restarts, "restarts")
        self.loss = read_loss(loss)

    def check(self, threat: Threat, shape: tuple[int, ...]) -> None:
        """Refuse many features too."""
        super().check(threat, shape)
        if math.prod(shape) > _MOST_FEATURES:
            raise InputError(
                f"Shor takes at most {_MOST_FEATURES} features, but each example has "
                f"{math.prod(shape)}. Use jrb.PGD or jrb.APGD."
            )

    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> ShorState:
        """Start anywhere in the threat."""
        low, high = _extent(threat, origin)
        x = threat.project(jax.random.uniform(key, origin.shape, origin.dtype, low, high), origin)
        zeros = jnp.zeros_like(x)
        return ShorState(x, zeros, zeros.ravel(), jnp.eye(x.size, dtype=x.dtype))

    def step(self, state: ShorState, probe: Probe, threat: Threat, origin: Point) -> ShorState:
        """Stretch the space if the gradient has turned back, and step along it there."""
        low, high = _extent(threat, origin)
        width = high - low
        iterate = state.x + state.outside
        _, through_projection = jax.vjp(lambda point: threat.project(point, origin), iterate)
        (gradient,) = through_projection(probe.gradient)
        steepness = jnp.sqrt(total((probe.gradient * width) ** 2))
        inwards = -unit_l2(state.outside * width)
        slope = (gradient * width + _PULL_BACK * steepness * inwards).ravel()

        basis = state.basis
        has_turned = (slope @ basis) @ (state.slope @ basis) <= 0
        across = unit_l2((slope - state.slope) @ basis)
        shrunk = basis - (1 - _SHRINK) * jnp.outer(basis @ across, across)
        grown = basis * jnp.where(jnp.abs(basis).max() < 1, _GROW, 1)
        basis = jnp.where(has_turned & (probe.index > 0), shrunk, grown)

        iterate += _FIRST_STEP * width * (basis @ unit_l2(slope @ basis)).reshape(origin.shape)
        x = threat.project(iterate, origin)
        return ShorState(x, iterate - x, jnp.where(has_turned, slope, state.slope), basis)


def _extent(threat: Threat, origin: Point) -> tuple[Point, Point]:
    """The least and the most that each feature can be."""
    low, high = threat.box(origin)
    radius = threat.radius(origin)
    return jnp.maximum(low, origin - radius), jnp.minimum(high, origin + radius)
