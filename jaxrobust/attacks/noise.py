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
    """Random points of the threat: the baseline that every search must beat. It needs only labels.

    Update: `x = project(clean + eps * u)`, with a new `u` from the unit ball's boundary each time.

    Cost: 1 query a point.

    Paper: none. Carlini et al. 2019, arXiv 1902.06705, advise it as a sanity check.

    Args:
        queries: The points to try.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> attack, threat = jrb.RandomNoise(100), jrb.Linf(0.2)
        >>> result = jrb.run(attack, model, threat, x, [0], key=jax.random.key(0))
        >>> result.success.tolist()
        [True]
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
