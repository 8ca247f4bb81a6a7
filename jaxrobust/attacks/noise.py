"""Random noise: the baseline that every search must beat."""

from typing import ClassVar, NamedTuple

import jax
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count
from jaxrobust.attacks.query import Answer, QueryAttack
from jaxrobust.threats.base import Point, Threat


class NoiseState(NamedTuple):
    """The point to send, and the key of the next."""

    x: Point
    key: PRNGKeyArray


class RandomNoise(QueryAttack):
    """Independent points on the boundary of the threat. It consumes labels, and ignores them.

    Args:
        queries: The points to try.
    """

    queries: AnyArray

    loss: ClassVar[None] = None
    consumes = "labels"

    def __init__(self, queries: ArrayLike = 1000) -> None:
        self.queries = count(queries, "queries")

    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> NoiseState:
        """Draw a point."""
        key, draw = jax.random.split(key)
        move = threat.radius(origin) * threat.noise(draw, origin, on_boundary=True)
        return NoiseState(threat.project(origin + move, origin), key)

    def tell(self, state: NoiseState, answer: Answer, threat: Threat, origin: Point) -> NoiseState:
        """Draw another."""
        return self.init(threat, origin, state.key)
