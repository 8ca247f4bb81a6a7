"""A gradient-guided search over the valid rows of a table."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count, setting
from jaxrobust.attacks.base import GradientAttack, Probe
from jaxrobust.objectives.losses import Loss, margin, read_loss
from jaxrobust.threats import L0, L1, L2, Linf
from jaxrobust.threats.base import Point, Scalar, Threat
from jaxrobust.threats.lp import LpThreat


class TableState(NamedTuple):
    """The row to score, the best loss so far with its gradient, the mean gradient, and the key."""

    x: Point
    best_loss: Scalar
    best_gradient: Point
    mean: Point
    key: PRNGKeyArray


class TableSearch(GradientAttack):
    """Jump from one valid row to the next."""

    steps: AnyArray
    restarts: AnyArray
    noise: AnyArray
    smoothing: AnyArray | None
    eot_samples: AnyArray
    targets: int = eqx.field(static=True)
    loss: Loss | None = eqx.field(static=True)

    norms: ClassVar[tuple[type[Threat], ...]] = (Linf, L2, L1, L0)

    def __init__(
        self,
        steps: ArrayLike = 100,
        restarts: ArrayLike = 1,
        *,
        targets: int = 0,
        noise: ArrayLike = 1.0,
        loss: Loss | str | None = None,
        smoothing: ArrayLike | None = None,
        eot_samples: ArrayLike = 1,
    ) -> None:
        self.steps, self.restarts = count(steps, "steps"), count(restarts, "restarts")
        self.noise, self.eot_samples = setting(noise, "noise"), count(eot_samples, "eot_samples")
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

    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> TableState:
        """Start at the clean input."""
        zero = jnp.zeros_like(origin)
        return TableState(origin, jnp.asarray(-jnp.inf, origin.dtype), zero, zero, key)

    def step(self, state: TableState, probe: Probe, threat: Threat, origin: Point) -> TableState:
        """Choose a direction, and go to the row that is best along it."""
        assert isinstance(threat, LpThreat)
        gradient = threat.movable(probe.gradient)
        improved = probe.loss > state.best_loss
        best = jnp.where(improved, gradient, state.best_gradient)
        mean = (state.mean + gradient) / 2
        key, draw = jax.random.split(state.key)
        normal = jax.random.normal(draw, (2 * origin.size + 1,), origin.dtype)
        scale, shift = normal[1:].reshape(2, *origin.shape)
        size = jnp.where(improved, 0, self.noise * jnp.abs(normal[0]))
        direction = jnp.where(improved, gradient, (best + mean) / 2)
        typical = jnp.mean(jnp.abs(direction))
        direction = direction + size * (jnp.abs(direction) * scale + typical * shift) / 2
        x = threat.best_row(direction, origin)
        return TableState(x, jnp.maximum(probe.loss, state.best_loss), best, mean, key)
