"""The fast adaptive boundary attack (Croce and Hein 2020, arXiv 1907.02044)."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count, largest_magnitude, smallest_where, total
from jaxrobust.attacks.base import GradientAttack, Probe
from jaxrobust.objectives.losses import Loss, margin, read_loss
from jaxrobust.threats import L1, L2, Linf
from jaxrobust.threats.base import Point, Scalar, Threat

_MOST_BIAS = 0.1
_OVERSHOOT = 1.05
_BACK = 0.9
_PROJECTION_ROUNDS = 6


class FABState(NamedTuple):
    """The point to score, the steps that led to it, and whether the last move was a step."""

    x: Point
    taken: Int[Array, ""]
    stepped: Bool[Array, ""]


class FAB(GradientAttack):
    """Find the nearest success by projecting on the linearised boundary, under Linf, L2 and L1.

    Update: project both `x` and the clean input on the plane where the margin would be zero, within
    the box. Move to a mix of the two, with at most 0.1 of the second and an overshoot of 1.05.
    After a success, go back to 0.9 of the way from the clean input. Only points within eps count.
    Without targets it takes the boundary of the class with the best logit, where the paper takes a
    gradient for every class to find the nearest.

    Cost: `steps + 1` gradients for each restart and target, and one more for each success.

    Paper: Croce and Hein 2020, arXiv 1907.02044.

    Args:
        steps: The steps in each restart.
        restarts: Independent searches for each example and target. A single one starts at the
            clean input, and several start at random, half of eps from it.
        targets: As in `APGD`.
        loss: A per-example loss that is zero on the boundary. The default is the margin.

    Examples:
        >>> import jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> result = jrb.run(jrb.FAB(), model, jrb.L2(1.0), x, [0], key=0)
        >>> round(float(result.distance[0]), 2)
        0.18
    """

    steps: AnyArray
    restarts: AnyArray
    targets: int = eqx.field(static=True)
    loss: Loss | None = eqx.field(static=True)

    eot_samples: ClassVar[AnyArray] = count(1, "eot_samples")
    smoothing: ClassVar[None] = None
    norms = (Linf, L2, L1)
    minimises = True

    def __init__(
        self,
        steps: ArrayLike = 100,
        restarts: ArrayLike = 1,
        *,
        targets: int = 0,
        loss: Loss | str | None = None,
    ) -> None:
        self.steps = count(steps, "steps")
        self.restarts = count(restarts, "restarts")
        self.targets = int(count(targets, "targets", low=0))
        self.loss = read_loss(loss)

    @property
    def default_loss(self) -> Loss:
        """The margin."""
        return margin

    @property
    def rivals(self) -> int:
        """`targets`."""
        return self.targets

    def leaves_ball(self, threat: Threat) -> bool:
        """It follows the boundary, however far away that is."""
        return True

    def is_last(self, state: FABState, index: Array) -> Bool[Array, "..."]:
        """Going back after a success is no step."""
        return state.taken >= self.steps

    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> FABState:
        """Start at the clean input, or with restarts at random."""
        noise = threat.noise(key, origin)
        length = threat.norm(noise)
        reach = jnp.where(self.restarts > 1, threat.radius(origin) / 2, 0)
        x = jnp.clip(origin + reach * noise / jnp.where(length > 0, length, 1), *threat.box(origin))
        return FABState(x, jnp.zeros((), jnp.int32), jnp.zeros((), bool))

    def step(self, state: FABState, probe: Probe, threat: Threat, origin: Point) -> FABState:
        """Step to the boundary, or go back from beyond it."""
        x = state.x
        gradient = threat.movable(probe.gradient)
        loss = jnp.where(jnp.isfinite(probe.loss), probe.loss, 0)
        from_here = _to_plane(x, gradient, loss, threat, origin)
        loss_at_origin = loss + total(gradient * (origin - x))
        from_origin = _to_plane(origin, gradient, loss_at_origin, threat, origin)
        near = threat.norm(from_here)
        both = near + threat.norm(from_origin)
        bias = jnp.minimum(near / jnp.where(both > 0, both, 1), _MOST_BIAS)
        moved = (1 - bias) * (x + _OVERSHOOT * from_here) + bias * (
            origin + _OVERSHOOT * from_origin
        )
        goes_back = state.stepped & probe.success
        moved = jnp.where(goes_back, origin + _BACK * (x - origin), moved)
        return FABState(jnp.clip(moved, *threat.box(origin)), state.taken + ~goes_back, ~goes_back)


def _to_plane(start: Point, gradient: Point, loss: Scalar, threat: Threat, origin: Point) -> Point:
    """The shortest move within the box that makes a linear loss zero, or brings it nearest."""
    low, high = threat.box(origin)
    direction = -jnp.sign(loss) * jnp.sign(gradient)
    room = jnp.where(direction > 0, high - start, jnp.where(direction < 0, start - low, 0))
    steepest = largest_magnitude(gradient)
    scale = jnp.where(steepest > 0, steepest, 1)
    slope = jnp.abs(gradient) / scale
    gap = jnp.abs(loss) / scale
    if isinstance(threat, L1):
        return direction * _steepest_first(slope, room, gap)
    pace = slope if isinstance(threat, L2) else jnp.sign(slope)
    return direction * _all_together(slope, pace, room, gap)


def _all_together(slope: Point, pace: Point, room: Point, gap: Scalar) -> Point:
    """Each round hands the part of the gap that the blocked features cannot close to the others."""
    time = jnp.zeros_like(gap)
    for _ in range(_PROJECTION_ROUNDS):
        blocked = time * pace >= room
        left = gap - total(jnp.where(blocked, slope * room, 0))
        rate = total(jnp.where(blocked, 0, slope * pace))
        time = jnp.maximum(time, left / jnp.where(rate > 0, rate, jnp.inf))
    return jnp.minimum(time * pace, room)


def _steepest_first(slope: Point, room: Point, gap: Scalar) -> Point:
    """Features move to their bounds in order of slope, and the last ones as far as is needed."""
    room = jnp.where(slope > 0, jnp.minimum(room, gap / slope), 0)

    def closed(chosen: Array) -> Scalar:
        return total(jnp.where(chosen, slope * room, 0))

    level = smallest_where(lambda level: closed(slope > level) <= gap, jnp.ones_like(gap))
    last = closed(slope == level)
    share = jnp.clip((gap - closed(slope > level)) / jnp.where(last > 0, last, 1), 0, 1)
    return room * jnp.where(slope > level, 1, jnp.where(slope == level, share, 0))
