"""What the engine needs of an attack."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxrobust.arrays import is_traced
from jaxrobust.objectives.losses import Loss, cross_entropy, loss_name
from jaxrobust.threats.base import Point, Scalar, Threat


class Probe(NamedTuple):
    """What the model said about the point that an attack last chose.

    Attributes:
        index: How many points this restart tried before this one.
        loss: The objective there, or -inf if it was NaN.
        gradient: Its gradient, made finite. Zero-sized for an attack that takes none.
        success: Whether the point meets the goal.
    """

    index: Int[Array, ""]
    loss: Scalar
    gradient: Point
    success: Bool[Array, ""]


class Attack(eqx.Module):
    """A search for one example, as a frozen pytree whose numbers are leaves.

    The engine owns the model, the batch, restarts and the best point so far. It scores the point of
    `init`, then that of each of `steps` calls of `step`.
    """

    steps: eqx.AbstractVar[Array]
    restarts: eqx.AbstractVar[Array]
    loss: eqx.AbstractVar[Loss | None]

    default_loss: ClassVar[Loss] = staticmethod(cross_entropy)

    @abc.abstractmethod
    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> Any:
        """The first state of a restart: a pytree whose field `x` is the point to score."""

    @abc.abstractmethod
    def step(self, state: Any, probe: Probe, threat: Threat, origin: Point) -> Any:
        """The next state, given what the model said about `state.x`."""

    @property
    def name(self) -> str:
        """What reports call the attack."""
        return type(self).__name__

    @property
    def history_shape(self) -> tuple[int, int] | None:
        """The (restarts, points) of the loss history, if one is kept."""
        return None

    def settings(self) -> dict[str, Any]:
        """The fields that are set, as plain values."""
        values = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {name: _plain(value) for name, value in values if value is not None}

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r}' for k, v in self.settings().items())})"


class GradientAttack(Attack):
    """An attack that is told the gradient at each point.

    Each point costs one forward and one backward pass, for each of `eot_samples` draws if the
    model is stochastic.
    """

    eot_samples: eqx.AbstractVar[Array]


def cosine(index: Array, steps: Array) -> Scalar:
    """Half a cosine wave: 1 at index 0, and 0 at index `steps`."""
    return (1 + jnp.cos(jnp.pi * index / jnp.maximum(steps, 1))) / 2


def _plain(value: Any) -> Any:
    if eqx.is_array(value) and not is_traced(value):
        return float(f"{value:.6g}") if value.dtype.kind == "f" else np.asarray(value).item()
    if callable(value):
        return loss_name(value)
    return value if isinstance(value, str | int | float) else type(value).__name__
