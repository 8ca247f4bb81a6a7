"""What query attacks share: ask for one point, and be told one answer."""

import abc
from typing import Any, ClassVar, Literal, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxrobust.arrays import AnyArray, count, is_traced
from jaxrobust.attacks.base import Attack, Probe
from jaxrobust.errors import InputError
from jaxrobust.objectives.losses import Loss, margin
from jaxrobust.threats.base import Point, Scalar, Threat


class Answer(NamedTuple):
    """What one query told the attacker.

    Attributes:
        index: How many queries the search made before this one.
        loss: The objective, or -inf if the input was refused. Zero for a label-only attack.
        success: Whether the answer meets the goal, wherever the point lies.
    """

    index: Int[Array, ""]  # type: ignore[assignment]  # It hides tuple.index.
    loss: Scalar
    success: Bool[Array, ""]


class QueryAttack(Attack):
    """A search that never holds the model, so that no query can go uncounted.

    The same `init`, `ask` and `tell` run compiled in `run`, and from Python in `evaluate_queries`,
    which sets `queries` from its budget.

    Attributes:
        consumes: `"scores"`, or `"labels"` if the predicted class is enough.
    """

    queries: eqx.AbstractVar[AnyArray]

    consumes: ClassVar[Literal["scores", "labels"]]
    restarts: ClassVar[AnyArray] = count(1, "restarts")

    @property
    def default_loss(self) -> Loss:
        """The margin."""
        return margin

    @property
    def steps(self) -> AnyArray:
        """The queries after the first."""
        return self.queries - 1

    def ask(self, state: Any) -> Point:
        """The point to send next."""
        return state.x

    @abc.abstractmethod
    def tell(self, state: Any, answer: Answer, threat: Threat, origin: Point) -> Any:
        """The next state, given the answer for `ask(state)`."""

    def step(self, state: Any, probe: Probe, threat: Threat, origin: Point) -> Any:
        """Pass on only what the attack says that it consumes."""
        loss = probe.loss if self.consumes == "scores" else jnp.zeros_like(probe.loss)
        return self.tell(state, Answer(probe.index, loss, probe.success), threat, origin)

    def check(self, threat: Threat, shape: tuple[int, ...], queries: int | None = None) -> None:
        """Also refuse a budget, by default the attack's own, that cannot pay for one step."""
        super().check(threat, shape)
        if queries is None and not is_traced(self.queries):
            queries = int(self.queries)
        if queries is not None and queries < (fewest := self.fewest_queries(threat, shape)):
            raise InputError(
                f"{self.name} needs {fewest} queries for one step on inputs of shape {shape}, but "
                f"the budget leaves it {queries}. Raise the budget, or use jrb.Square()."
            )

    def fewest_queries(self, threat: Threat, shape: tuple[int, ...]) -> int:
        """The budget below which the attack is refused, because it could not take one step."""
        return 0

    def with_queries(self, queries: ArrayLike) -> Self:
        """The same attack, with its schedule fitted to another budget."""
        return eqx.tree_at(lambda attack: attack.queries, self, count(queries, "queries"))


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """The first or last axis of an example, if it is short enough to hold colours."""
    if len(shape) < 3:
        return None
    axis = 0 if shape[0] < shape[-1] else len(shape) - 1
    return axis if shape[axis] <= 4 else None
