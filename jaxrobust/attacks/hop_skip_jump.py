"""HopSkipJump (Chen, Jordan and Wainwright 2020, arXiv 1904.02144)."""

import enum
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count, unit_l2, where_rows
from jaxrobust.attacks.query import Answer, QueryAttack
from jaxrobust.threats.base import Point, Scalar, Threat
from jaxrobust.threats.l2 import L2

_MOST_HALVINGS = 20


class Phase(enum.IntEnum):
    """What the next query is for."""

    START = 0
    BISECT = 1
    PROBE = 2
    STEP = 3


class HopSkipJumpState(NamedTuple):
    """One round's progress.

    Attributes:
        x: The point to send.
        phase: What it is for.
        anchor: A point that meets the goal: the far end while bisecting, and then the boundary.
        low: While bisecting, the largest share of the way to `anchor` that is known to fail.
        high: The smallest share that is known to succeed.
        done: The probes, or the halvings of the step, so far.
        votes: The sum of the probes' votes, each 1 or -1.
        voted: The sum of each probe's direction times its vote.
        summed: The sum of the directions.
        round: Counts from 1.
        key: Gives the starts and the probes.
    """

    x: Point
    phase: Int[Array, ""]
    anchor: Point
    low: Scalar
    high: Scalar
    done: Int[Array, ""]
    votes: Scalar
    voted: Point
    summed: Point
    round: Int[Array, ""]
    key: PRNGKeyArray


class HopSkipJump(QueryAttack):
    """Walk along the decision boundary towards the input. For L2, with labels alone.

    Update: bisect to the boundary, and estimate its normal from the labels of random probes. Step
    along that by `distance / sqrt(round)`, halved until the point is adversarial. It starts from
    noise that meets the goal, and a row for which it finds none ends as `Status.NO_START`. Points
    outside the ball never count as successes.

    Cost: `probes * sqrt(round)` queries a round, with the halvings and the bisection.

    Paper: Chen, Jordan and Wainwright 2020, arXiv 1904.02144.

    Args:
        queries: The points to try.
        probes: Round t estimates the normal from `probes * sqrt(t)` queries. The paper uses 100.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> attack, threat = jrb.HopSkipJump(500), jrb.L2(0.2)
        >>> result = jrb.run(attack, model, threat, x, [0], key=jax.random.key(0))
        >>> result.success.tolist()
        [True]
    """

    queries: AnyArray
    probes: AnyArray

    loss: ClassVar[None] = None
    consumes = "labels"
    norms: ClassVar[tuple[type[Threat], ...]] = (L2,)
    starts_outside: ClassVar[bool] = True

    def __init__(self, queries: ArrayLike = 5000, *, probes: ArrayLike = 25) -> None:
        self.queries, self.probes = count(queries, "queries"), count(probes, "probes")

    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> HopSkipJumpState:
        """Draw the first candidate for a start."""
        zero, none, blank = jnp.zeros((), jnp.int32), jnp.zeros((), origin.dtype), 0 * origin
        x = _start(_normal(key, zero, origin), zero, threat, origin)
        return HopSkipJumpState(
            x, zero, origin, none, none + 1, zero, none, blank, blank, zero, key
        )

    def tell(
        self, state: HopSkipJumpState, answer: Answer, threat: Threat, origin: Point
    ) -> HopSkipJumpState:
        """Update the phase that asked, move on if it has ended, and choose the next point."""
        updates = {
            Phase.BISECT: _after_bisecting(state, answer.success, origin),
            Phase.PROBE: self._after_probing(state, answer.success),
            Phase.STEP: _after_stepping(state, answer.success),
        }
        new = where_rows(answer.success, _bisect_towards(state, state.x), state)
        for phase, updated in updates.items():
            new = where_rows(state.phase == phase, updated, new)
        return new._replace(x=_next_point(new, answer.index + 1, threat, origin))

    def _after_probing(self, state: HopSkipJumpState, success: Array) -> HopSkipJumpState:
        vote, direction = jnp.where(success, 1, -1), state.x - state.anchor
        state = state._replace(
            done=state.done + 1,
            votes=state.votes + vote,
            voted=state.voted + vote * direction,
            summed=state.summed + direction,
        )
        # Subtracting the mean vote lowers the variance, but would cancel a unanimous one.
        mean = state.votes / state.done
        normal = unit_l2(state.voted - jnp.where(jnp.abs(mean) < 1, mean, 0) * state.summed)
        stepping = state._replace(phase=jnp.int32(Phase.STEP), done=0 * state.done, voted=normal)
        return where_rows(state.done >= self.probes * jnp.sqrt(state.round), stepping, state)


def _bisect_towards(state: HopSkipJumpState, far: Point) -> HopSkipJumpState:
    zero = jnp.zeros_like(state.low)
    return state._replace(phase=jnp.int32(Phase.BISECT), anchor=far, low=zero, high=zero + 1)


def _tolerance(origin: Point) -> float:
    """The paper's d ** -1.5, where the dtype can resolve it. Probes reach sqrt(d) times as far."""
    return min(max(origin.size**-1.5, 8 * float(jnp.finfo(origin.dtype).eps)), 1e-3)


def _after_bisecting(state: HopSkipJumpState, success: Array, origin: Point) -> HopSkipJumpState:
    middle = (state.low + state.high) / 2
    low, high = jnp.where(success, state.low, middle), jnp.where(success, middle, state.high)
    probing = state._replace(
        phase=jnp.int32(Phase.PROBE),
        anchor=origin + high * (state.anchor - origin),
        done=0 * state.done,
        votes=0 * state.votes,
        voted=0 * state.voted,
        summed=0 * state.summed,
        round=state.round + 1,
    )
    return where_rows(high - low <= _tolerance(origin), probing, state._replace(low=low, high=high))


def _after_stepping(state: HopSkipJumpState, success: Array) -> HopSkipJumpState:
    onwards = _bisect_towards(state, jnp.where(success, state.x, state.anchor))
    halved = state._replace(done=state.done + 1)
    return where_rows(success | (state.done >= _MOST_HALVINGS), onwards, halved)


def _next_point(state: HopSkipJumpState, index: Array, threat: Threat, origin: Point) -> Point:
    normal, offset = _normal(state.key, index, origin), state.anchor - origin
    distance = threat.norm(offset)
    reach = distance * origin.size**0.5 * max(_tolerance(origin), max(origin.size, 10) ** -1.5)
    if threat.is_discrete:  # A smaller probe would round away.
        reach = jnp.maximum(reach, threat.norm(threat.level(origin)) / 2)
    step = distance / jnp.sqrt(jnp.maximum(state.round, 1)) * 0.5**state.done
    points = (
        _start(normal, index, threat, origin),
        origin + (state.low + state.high) / 2 * offset,
        state.anchor + reach * threat.steepest(normal),
        state.anchor + step.astype(origin.dtype) * state.voted,
    )
    return jnp.clip(jax.lax.select_n(state.phase, *points), *threat.box(origin))


def _normal(key: PRNGKeyArray, index: Array, origin: Point) -> Point:
    return jax.random.normal(jax.random.fold_in(key, index), origin.shape, origin.dtype)


def _start(normal: Point, index: Array, threat: Threat, origin: Point) -> Point:
    """Noise over the box, in turn plain, dark and bright. Without bounds, ever wider noise."""
    low, high = threat.box(origin)
    brightness = jnp.array([0, -1, 0, 1, 0, -2.5, 0, 2.5], origin.dtype)[index % 8]
    within = low + (high - low) * jax.nn.sigmoid(1.7 * (normal + brightness))
    widening = origin + threat.radius(origin) * 2 ** (index % 16).astype(origin.dtype) * normal
    return jnp.clip(jnp.where(jnp.isfinite(high - low), within, widening), low, high)
