"""What attacks share that estimate the gradient from pairs of queries, and then step."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from jaxrobust.arrays import AnyArray, where_rows
from jaxrobust.attacks.base import cosine
from jaxrobust.attacks.query import Answer, QueryAttack
from jaxrobust.threats.base import Point, Scalar, Threat


class EstimationState(NamedTuple):
    """One round's progress.

    Attributes:
        x: The point to send.
        centre: The point whose gradient is being estimated.
        direction: The direction of the current pair.
        ahead: The loss on the first side of that pair.
        estimate: The sum of the finished pairs' terms.
        memory: What the step rule keeps between rounds.
        key: Gives the directions.
    """

    x: Point
    centre: Point
    direction: Point
    ahead: Scalar
    estimate: Point
    memory: Any
    key: PRNGKeyArray


class Estimator(QueryAttack):
    """Each round queries both sides of some directions, steps, and queries the new point.

    Probes are projected on the threat, so any of them may count as a success. The step decays from
    `step_size` along a cosine, over the whole budget.
    """

    spread: eqx.AbstractVar[AnyArray]
    step_size: eqx.AbstractVar[AnyArray]

    consumes = "scores"

    @abc.abstractmethod
    def pairs(self, threat: Threat, origin: Point) -> Int[AnyArray, ""]:
        """The directions in a round."""

    @abc.abstractmethod
    def direction(self, key: PRNGKeyArray, pair: Array, threat: Threat, origin: Point) -> Point:
        """The direction of a round's pair number `pair`, with a norm of about one."""

    def remember(self, origin: Point) -> Any:
        """The first memory of the step rule."""
        return None

    def ascend(self, estimate: Point, memory: Any, threat: Threat) -> tuple[Point, Any]:
        """The step's direction, in units of eps, and the new memory."""
        return threat.steepest(estimate), memory

    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> EstimationState:
        """Begin the first round at the clean input."""
        zero, first = jnp.zeros_like(origin), jnp.zeros((), jnp.int32)
        direction = self.direction(jax.random.fold_in(key, first), first, threat, origin)
        x = threat.project(origin + self.spread * threat.radius(origin) * direction, origin)
        return EstimationState(x, origin, direction, zero.sum(), zero, self.remember(origin), key)

    def start_from(self, state: EstimationState, x: Point) -> EstimationState:
        """Estimate the first gradient at `x`, which stands in for the first probe."""
        return state._replace(x=x, centre=x)

    def tell(
        self, state: EstimationState, answer: Answer, threat: Threat, origin: Point
    ) -> EstimationState:
        """Add a finished pair to the estimate, step after the last, and choose the next point."""
        radius, probes = threat.radius(origin), 2 * self.pairs(threat, origin)
        place, following = answer.index % (probes + 1), (answer.index + 1) % (probes + 1)
        rise = state.ahead - answer.loss
        rise = jnp.where((place % 2 == 1) & jnp.isfinite(rise), rise, 0)
        estimate = state.estimate + rise * state.direction

        ascent, memory = self.ascend(estimate, state.memory, threat)
        size = self.step_size * cosine(answer.index - place, self.queries)
        stepping = following == probes
        key = jax.random.fold_in(state.key, answer.index + 1)
        fresh = self.direction(key, following // 2, threat, origin)
        direction = jnp.where(following % 2 == 0, fresh, state.direction)
        probe = jnp.where(following % 2 == 0, self.spread, -self.spread) * direction
        move = jnp.where(stepping, size * ascent, probe).astype(origin.dtype)
        x = threat.project(state.centre + radius * move, origin)
        centre, estimate, memory = where_rows(
            stepping, (x, jnp.zeros_like(x), memory), (state.centre, estimate, state.memory)
        )
        return EstimationState(x, centre, direction, answer.loss, estimate, memory, state.key)
