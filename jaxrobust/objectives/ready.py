"""What the ready goals share: a loss of their own, and plain settings that rebuild them."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxrobust.errors import InputError
from jaxrobust.objectives.losses import BUILT_IN, Loss, Losses, loss_name
from jaxrobust.objectives.rule import Aim, Rule


class ReadyGoal(Rule):
    """A goal whose fields are its arguments, all static, and which brings its own loss."""

    @property
    @abc.abstractmethod
    def loss(self) -> Callable[[Any, Array, Aim], Losses]:
        """A function of the goal, the outputs and the aim. Reports give its name."""

    def choose_loss(self, requested: Loss | None, default: Loss) -> Loss:
        """Its own loss, unless the attack has one of the user's."""
        if requested is not None and requested in BUILT_IN.values():
            raise InputError(
                f"The attack has loss={loss_name(requested)}, which is about a row's top class, "
                f"and does not suit {type(self).__name__}. Leave loss out, for the goal's own."
            )
        return requested or self.loss

    def trusts(self, loss: Loss) -> bool:
        """Whether it is the goal's own."""
        return loss is self.loss

    def objective(self, loss: Loss, outputs: Array, aim: Aim) -> Losses:
        """Its own loss, steered to the aim's target, or the user's as it is."""
        return loss(self, outputs, aim) if loss is self.loss else loss(outputs, aim.y)

    def settings(self) -> dict[str, Any]:
        """Its class and its arguments."""
        arguments = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {"kind": type(self).__name__, **arguments}


def flat(values: Any) -> Array:
    """One line for each row."""
    return jnp.reshape(values, (len(values), -1))


def matched(y: Any, outputs: Array) -> Array:
    """`y` with one line a row, if its shape is that of the outputs but for axes of length 1."""
    if long_axes(y.shape) != long_axes(outputs.shape):
        raise InputError(
            f"y must have one value for each output, but its rows have shape {y.shape[1:]} and "
            f"the model's outputs {outputs.shape[1:]}."
        )
    return flat(y)


def long_axes(shape: tuple[int, ...]) -> list[int]:
    """The lengths other than 1 of a row's axes. Those of length 1 leave no doubt about order."""
    return [length for length in shape[1:] if length != 1]
