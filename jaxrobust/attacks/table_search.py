"""A gradient-guided search over the valid rows of a table."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count, setting, total
from jaxrobust.attacks.base import GradientAttack, Probe
from jaxrobust.objectives.losses import Loss, margin, read_loss
from jaxrobust.threats import L0, L1, L2, Linf
from jaxrobust.threats.base import Point, Threat
from jaxrobust.threats.lp import LpThreat


class TableState(NamedTuple):
    """The row to score, the running mean of the gradients, and the key."""

    x: Point
    mean: Point
    key: PRNGKeyArray


class TableSearch(GradientAttack):
    """Jump to the valid row that the gradient likes best, again and again. For tables.

    Update: `m = (m + gradient) / 2`, then `x = argmax((m + noise) @ row)` over the valid rows of
    the threat. Whole steps and changes of category compete for the budget, so nothing is rounded.
    The first step uses the clean gradient alone, which is the worst case for a linear loss.

    Cost: `steps + 1` gradients for each restart and target. Under L1 and L2 each step also solves
    a knapsack problem, which takes longer than a small model's gradient.

    Paper: none of its own. It is the Frank-Wolfe attack with momentum (Chen et al. 2020, arXiv
    1811.10828), with whole steps to the maximiser and with noise.

    Args:
        steps: The steps in each restart.
        restarts: Independent searches for each example and target.
        targets: As in `APGD`.
        noise: The most noise in a step, relative to what an average feature can add to the loss.
        loss: A per-example loss. The default is the goal's own, or else the margin.
        smoothing: As in `PGD`.
        eot_samples: The draws that each gradient is averaged over, if the model is stochastic.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: x @ jnp.array([[2.0, 0], [1, 0], [0, 3]]))
        >>> threat, x = jrb.L0(1, one_hot=[[0, 1, 2]]), jnp.array([[1.0, 0, 0]])
        >>> jrb.run(TableSearch(5), model, threat, x, [0], key=jax.random.key(0)).x_adv.tolist()
        [[0.0, 0.0, 1.0]]
    """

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
        return TableState(origin, jnp.zeros_like(origin), key)

    def step(self, state: TableState, probe: Probe, threat: Threat, origin: Point) -> TableState:
        """Update the mean, add noise of a random size, and go to the best row for that."""
        assert isinstance(threat, LpThreat)
        first = probe.index == 0
        mean = jnp.where(first, probe.gradient, (state.mean + probe.gradient) / 2)
        # Columns have units of their own, so noise is sized by what each can add to the loss.
        low, high = threat.box(origin)
        reach = jnp.minimum(threat.radius(origin), high - low)
        average = total(jnp.abs(mean) * reach) / jnp.maximum(total(reach > 0), 1)
        draws = jax.random.normal(
            jax.random.fold_in(state.key, probe.index), (origin.size + 1,), origin.dtype
        )
        size = jnp.where(first, 0, self.noise * jax.scipy.special.ndtr(draws[0]))
        size *= jnp.where(average > 0, average, 1)  # With no gradient, it is a random search.
        noise = jnp.where(reach > 0, size * draws[1:].reshape(origin.shape) / reach, 0)
        direction = (mean + noise).astype(origin.dtype)
        return TableState(threat.best_row(direction, origin), mean, state.key)
