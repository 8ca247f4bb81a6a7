"""Auto-PGD (Croce and Hein 2020, arXiv 2003.01690; for L1, 2021, arXiv 2103.01208)."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from jaxrobust.arrays import (
    AnyArray,
    count,
    largest_magnitude,
    setting,
    smallest_where,
    total,
    where_rows,
)
from jaxrobust.attacks.base import GradientAttack, Probe
from jaxrobust.objectives.losses import Loss, cross_entropy, dlr_or_margin, read_loss
from jaxrobust.threats import L1, L2, Linf
from jaxrobust.threats.base import Point, Scalar, Threat


class Incumbent(NamedTuple):
    """A point, with its loss and its gradient."""

    x: Point
    loss: Scalar
    gradient: Point


class APGDState(NamedTuple):
    """The search under Linf and L2.

    Attributes:
        x: The point to score.
        previous: The point before it.
        best: The highest loss so far.
        size: The step, in units of eps.
        last_loss: The loss of `previous`.
        rises: How many steps since the last checkpoint raised the loss.
        checkpoint: The index of the next checkpoint.
        gap: Its distance from the last.
        checked_loss: The best loss at the last checkpoint.
        halved: Whether the step was halved there.
    """

    x: Point
    previous: Point
    best: Incumbent
    size: Scalar
    last_loss: Scalar
    rises: Int[Array, ""]
    checkpoint: Int[Array, ""]
    gap: Int[Array, ""]
    checked_loss: Scalar
    halved: Bool[Array, ""]


class SparseState(NamedTuple):
    """The search under L1.

    Attributes:
        x: The point to score.
        best: The highest loss at the current radius.
        size: The step, in units of that radius.
        k: How many features a step moves.
        support: How many the best point had changed at the last checkpoint.
    """

    x: Point
    best: Incumbent
    size: Scalar
    k: Scalar
    support: Scalar


class APGD(GradientAttack):
    """PGD that chooses its own step size, under Linf, L2 and L1.

    Update: `z = project(x + size * steepest(gradient))`, then
    `x = project(x + 0.75 * (z - x) + 0.25 * (x - previous))`. The size starts at twice eps. At
    checkpoints where the loss has stalled it halves, and the search goes back to its best point.
    Under L1 a step moves only the features with the largest gradients, and the radius shrinks from
    three times eps to eps.

    Cost: `steps + 1` gradients for each restart and target.

    Paper: Croce and Hein 2020, arXiv 2003.01690. For L1, Croce and Hein 2021, arXiv 2103.01208.

    Args:
        steps: The steps in each restart.
        restarts: Independent searches for each example and target.
        targets: Steer towards each of this many classes in turn, the likeliest first, or with 0
            towards none. Any misclassification counts. AutoAttack uses 9.
        loss: A per-example loss. The default is the goal's own, or cross-entropy, or with targets
            DLR, for which the margin stands in below 4 classes.
        smoothing: As in `PGD`.
        eot_samples: The draws that each gradient is averaged over, if the model is stochastic.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> attack, threat = jrb.APGD(20), jrb.Linf(0.2)
        >>> result = jrb.run(attack, model, threat, x, [0], key=jax.random.key(0))
        >>> result.success.tolist()
        [True]
    """

    steps: AnyArray
    restarts: AnyArray
    smoothing: AnyArray | None
    eot_samples: AnyArray
    targets: int = eqx.field(static=True)
    loss: Loss | None = eqx.field(static=True)

    norms = (Linf, L2, L1)

    def __init__(
        self,
        steps: ArrayLike = 100,
        restarts: ArrayLike = 1,
        *,
        targets: int = 0,
        loss: Loss | str | None = None,
        smoothing: ArrayLike | None = None,
        eot_samples: ArrayLike = 1,
    ) -> None:
        self.steps, self.restarts = count(steps, "steps"), count(restarts, "restarts")
        self.smoothing = None if smoothing is None else setting(smoothing, "smoothing")
        self.eot_samples = count(eot_samples, "eot_samples")
        self.targets, self.loss = int(count(targets, "targets", low=0)), read_loss(loss)

    @property
    def default_loss(self) -> Loss:
        """As in AutoAttack."""
        return dlr_or_margin if self.targets else cross_entropy

    @property
    def rivals(self) -> int:
        """`targets`."""
        return self.targets

    def leaves_ball(self, threat: Threat) -> bool:
        """Under L1 it begins at three times the radius."""
        return isinstance(threat, L1)

    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> APGDState | SparseState:
        """Start from noise of norm eps. Under L1, a projection makes that sparse."""
        if isinstance(threat, L1):
            wide, span = threat.with_eps(3 * threat.eps), threat.feature_range(origin)
            spread = jnp.where(jnp.isfinite(span), span, wide.radius(origin) / 16)
            noise = spread * jax.random.normal(key, origin.shape, origin.dtype)
            return _new_phase(wide.project(origin + noise, origin), origin)
        zero, lowest = jnp.zeros((), jnp.int32), jnp.asarray(-jnp.inf, origin.dtype)
        one, noise = jnp.ones_like(lowest), threat.noise(key, origin)
        length = threat.norm(noise)
        move = threat.radius(origin) * noise / jnp.where(length > 0, length, 1)
        x = threat.project(origin + move, origin)
        best = Incumbent(x, lowest, jnp.zeros_like(x))
        gap = self._share(22)
        return APGDState(x, x, best, 2 * one, -lowest, zero, gap, gap, lowest, zero == 0)

    def step(
        self, state: APGDState | SparseState, probe: Probe, threat: Threat, origin: Point
    ) -> APGDState | SparseState:
        """Update the best point, adapt at a checkpoint, and move."""
        here = Incumbent(state.x, probe.loss, threat.movable(probe.gradient))
        best = where_rows(here.loss > state.best.loss, here, state.best)
        if isinstance(state, SparseState):
            return self._sparse_step(state._replace(best=best), here, probe.index, threat, origin)
        return self._dense_step(state._replace(best=best), here, probe.index, threat, origin)

    def _share(self, percent: int, steps: Array | None = None) -> Array:
        return jnp.maximum((self.steps if steps is None else steps) * percent // 100, 1)

    def _dense_step(
        self, state: APGDState, here: Incumbent, index: Array, threat: Threat, origin: Point
    ) -> APGDState:
        rises, checking = state.rises + (here.loss > state.last_loss), index == state.checkpoint
        stalled = ~state.halved & (state.best.loss <= state.checked_loss)
        halve = checking & ((rises <= 0.75 * state.gap) | stalled)
        gap = jnp.maximum(state.gap - self._share(3), self._share(6))
        checked = state._replace(
            rises=0 * rises,
            checkpoint=index + gap,
            gap=gap,
            checked_loss=state.best.loss,
            halved=halve,
        )
        state = where_rows(checking, checked, state._replace(rises=rises))
        size = jnp.where(halve, state.size / 2, state.size)
        x, _, gradient = where_rows(halve, state.best, here)

        z = threat.project(x + size * threat.radius(origin) * threat.steepest(gradient), origin)
        pull = jnp.where(index == 0, 1, 0.75).astype(x.dtype)
        moved = threat.project(x + pull * (z - x) + (1 - pull) * (x - state.previous), origin)
        return state._replace(x=moved, previous=x, size=size, last_loss=here.loss)

    def _sparse_step(
        self, state: SparseState, here: Incumbent, index: Array, threat: Threat, origin: Point
    ) -> SparseState:
        """The radius is 3, 2 and then 1 times eps, for 30, 30 and 40% of the steps."""
        third = self.steps * 3 // 10
        phase = jnp.where(third > 0, jnp.minimum((index + 1) // jnp.maximum(third, 1), 2), 2)
        within, length = (
            index + 1 - phase * third,
            jnp.where(phase < 2, third, self.steps - 2 * third),
        )
        threat, shrinking = threat.with_eps((3 - phase) * threat.eps), within == 0

        checking = (within > 1) & ((within - 1) % self._share(4, length) == 0)
        support = total(state.best.x != origin).astype(origin.dtype)
        sparser = checking & (support < 0.95 * state.support)
        size = jnp.where(sparser, 1, jnp.maximum(state.size / 1.5, 0.1))
        size, k, support = where_rows(checking, (size, support / 1.5, support), state[2:])
        x, _, gradient = where_rows(sparser, state.best, here)

        gradient = threat.unblocked(gradient, x, origin)  # The paper's steepest step heeds the box.
        magnitude = jnp.abs(gradient)
        below = smallest_where(
            lambda t: total(magnitude > t) < jnp.maximum(k, 1), largest_magnitude(magnitude)
        )
        signs = jnp.where(magnitude >= below, jnp.sign(gradient), 0)
        move = size * threat.radius(origin) * signs / jnp.maximum(threat.norm(signs), 1)
        moved = threat.project(jnp.where(shrinking, state.best.x, x + move), origin)

        going_on = SparseState(moved, state.best, size, k, support)
        return where_rows(shrinking, _new_phase(moved, origin), going_on)


def _new_phase(x: Point, origin: Point) -> SparseState:
    changed = total(x != origin).astype(origin.dtype)
    nothing = Incumbent(x, jnp.full_like(changed, -jnp.inf), jnp.zeros_like(x))
    return SparseState(x, nothing, jnp.ones_like(changed), changed / 1.5, changed)
