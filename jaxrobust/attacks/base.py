"""What the core needs of an attack."""

import abc
import copy
import dataclasses
import inspect
import warnings
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxrobust.arrays import AnyArray, is_traced
from jaxrobust.errors import InputError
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

    index: Int[Array, ""]  # type: ignore[assignment]  # It hides tuple.index.
    loss: Scalar
    gradient: Point
    success: Bool[Array, ""]


class Attack(eqx.Module):
    """A search for one example, as a frozen pytree whose numbers are leaves.

    The core owns the model, the batch, restarts and the best point so far. It scores the point of
    `init`, then that of each of `steps` calls of `step`.

    Attributes:
        norms: The threats that it works under.
        starts_outside: Whether it works inwards from a far point that meets the goal.
        minimises: Whether it seeks the nearest success, and so goes on after the first.
    """

    steps: eqx.AbstractVar[AnyArray]
    restarts: eqx.AbstractVar[AnyArray]
    loss: eqx.AbstractVar[Loss | None]

    norms: ClassVar[tuple[type[Threat], ...]] = (Threat,)
    starts_outside: ClassVar[bool] = False
    minimises: ClassVar[bool] = False

    @abc.abstractmethod
    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> Any:
        """The first state of a restart: a pytree whose field `x` is the point to score."""

    @abc.abstractmethod
    def step(self, state: Any, probe: Probe, threat: Threat, origin: Point) -> Any:
        """The next state, given what the model said about `state.x`."""

    def is_last(self, state: Any, index: Array) -> Bool[Array, "..."]:
        """Whether each of a batch of points, after so many others, is the last of its restart."""
        return index >= self.steps

    def start_from(self, state: Any, x: Point) -> Any:
        """A first state that begins at `x` instead."""
        return state._replace(x=x)

    def check(self, threat: Threat, shape: tuple[int, ...]) -> None:
        """Refuse a threat, or examples of a shape, that the attack cannot handle."""
        if not isinstance(threat, self.norms):
            norms = " or ".join(norm.__name__ for norm in self.norms)
            raise InputError(f"{self.name} works under {norms}, but the threat is {threat.name}.")

    @property
    def name(self) -> str:
        """What reports call the attack."""
        return type(self).__name__

    @property
    def uses_gradient(self) -> bool:
        """Whether it is told the gradient at each point."""
        return False

    @property
    def gradient_steps(self) -> AnyArray:
        """Those of all its restarts towards one target, or 0 if it takes no gradient."""
        return self.steps * self.restarts * self.uses_gradient

    @property
    def gradient_draws(self) -> AnyArray | int:
        """The draws of a stochastic model that each gradient is averaged over."""
        return 1

    def temperature(self, state: Any, index: Array) -> AnyArray | None:
        """How soft the model's derivatives are at each of a batch of points, if at all."""
        return None

    @property
    def default_loss(self) -> Loss:
        """What it climbs if neither it nor the goal was given a loss."""
        return cross_entropy

    @property
    def rivals(self) -> int:
        """How many of the likeliest wrong classes each restart is steered towards in turn."""
        return 0

    def leaves_ball(self, threat: Threat) -> bool:
        """Whether it tries points beyond the ball. Those never count as successes."""
        return self.starts_outside

    @property
    def history_shape(self) -> tuple[int, int] | None:
        """The (restarts, points) of the loss history, if one is kept."""
        return None

    def settings(self) -> dict[str, Any]:
        """The fields that are set, as plain values."""
        names = (field.name for field in dataclasses.fields(self))
        values = ((name, getattr(self, name)) for name in names if not name.startswith("_"))
        return {name: _plain(value) for name, value in values if value is not None}

    def replace(self, **changes: Any) -> Self:
        """The same attack with some settings changed, as if it had been built with them."""
        parameters = inspect.signature(type(self)).parameters
        if unknown := [name for name in changes if name not in parameters]:
            raise InputError(
                f"{self.name} has no setting {unknown[0]!r}: it has {list(parameters)}."
            )
        with warnings.catch_warnings(action="ignore"):
            if self._can_be_rebuilt():
                return type(self)(**(self._arguments() | changes))
            needed = {n: getattr(self, n) for n, p in parameters.items() if p.default is p.empty}
            read, changed = type(self)(**(needed | changes)), copy.copy(self)
        for name in changes:
            object.__setattr__(changed, name, getattr(read, name))
        return changed

    def _arguments(self) -> dict[str, Any]:
        """What the constructor was given, as far as the fields tell."""
        names = inspect.signature(type(self)).parameters
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def _can_be_rebuilt(self) -> bool:
        """Not if it is traced, or if its constructor stores an argument in another form."""
        if is_traced(self):
            return False
        try:
            rebuilt = type(self)(**self._arguments())
            return all(jax.tree.leaves(jax.tree.map(np.array_equal, rebuilt, self)))
        except (TypeError, ValueError, LookupError):  # Refused, or of another structure.
            return False

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r}' for k, v in self.settings().items())})"


class GradientAttack(Attack):
    """An attack that is told the gradient at each point.

    Each point costs one forward and one backward pass, for each of `eot_samples` draws if the
    model is stochastic.
    """

    eot_samples: eqx.AbstractVar[AnyArray]
    smoothing: eqx.AbstractVar[AnyArray | None]

    @property
    def uses_gradient(self) -> bool:
        """Always."""
        return True

    @property
    def gradient_draws(self) -> AnyArray:
        """`eot_samples`."""
        return self.eot_samples

    def temperature(self, state: Any, index: Array) -> AnyArray | None:
        """It falls quadratically from `smoothing` to zero."""
        if self.smoothing is None:
            return None
        return self.smoothing * (1 - index / jnp.maximum(self.steps, 1)) ** 2


def require_attack(attack: Any) -> Attack:
    """Refuse anything but an attack, and say so if it only lacks its parentheses."""
    if not isinstance(attack, Attack):
        hint = f"{attack.__name__}()" if isinstance(attack, type) else "jrb.PGD()"
        raise InputError(f"An attack must be an instance, such as {hint}: got {attack!r}.")
    return attack


def cosine(index: Array, steps: AnyArray) -> Scalar:
    """Half a cosine wave: 1 at index 0, and 0 at index `steps`."""
    return (1 + jnp.cos(jnp.pi * index / jnp.maximum(steps, 1))) / 2


def step_unit(threat: Threat, origin: Point, known: Scalar, estimate: Scalar) -> Scalar:
    """What a minimum-norm attack's steps scale with, which the papers take to be 1.

    It is the features' range. Without bounds it is the first usable estimate of the L2 distance.
    """
    usable = jnp.where((estimate > 0) & jnp.isfinite(estimate), estimate, 1)
    span = threat.feature_range(origin)
    return jnp.where(known > 0, known, jnp.where(jnp.isfinite(span) & (span > 0), span, usable))


def _plain(value: Any) -> Any:
    if isinstance(value, Attack):
        return repr(value)
    if eqx.is_array(value) and not is_traced(value):
        return float(f"{value:.6g}") if value.dtype.kind == "f" else np.asarray(value).item()
    if callable(value):
        return loss_name(value)
    return value if isinstance(value, str | int | float) else type(value).__name__
