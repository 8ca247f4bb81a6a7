"""The model and loss that are checked, called in one way throughout."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import widen
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import Aim, Rule, row_losses
from jaxrobust.objectives.identity import identify_goal
from jaxrobust.objectives.losses import Loss
from jaxrobust.program import RuleSet, rewritten
from jaxrobust.program.compat import explained_differentiation
from jaxrobust.transforms.bpda import through_surrogates
from jaxrobust.transforms.checkpointing import checkpointed
from jaxrobust.transforms.smoothing import at_temperature
from jaxrobust.transforms.survey import survey

_HOT = 1.0
"""A surrogate that sharpens is differenced where it is wide, and so not rough itself."""


class Subject(eqx.Module):
    """A model whose draws are fixed by `key`, and its loss. `goal_id` keys the compile cache."""

    model: Model
    goal: Rule
    loss: Loss = eqx.field(static=True)
    key: PRNGKeyArray
    goal_id: Hashable = eqx.field(static=True)
    bpda_stages: int = eqx.field(static=True)

    @classmethod
    def of(
        cls, model: Model, goal: Rule, loss: Loss, key: PRNGKeyArray, x: Any, aim: Aim, context: Any
    ) -> Self:
        """The subject, for rows like these. It is not yet bound to their context."""
        model = model.given(context).traced(x)
        seen = survey(model, x)
        goal_id = identify_goal(goal, loss, seen.outputs, aim)
        return cls(model.given(None), goal, loss, key, goal_id, seen.bpda_stages)

    def given(self, context: Any) -> Self:
        """The subject for a batch that has this context."""
        return replace(self, model=self.model.given(context))

    @eqx.filter_jit
    def predict(self, x: Array) -> Array:
        """The outputs. Every batch has one shape, so the model is traced once."""
        with jax.default_matmul_precision("highest"):
            outputs = self.model.predict_rows(x, jnp.broadcast_to(self.key, len(x)))
        self.goal.check_outputs(outputs)
        return replicated(widen(outputs))

    def predict_smoothly(self, x: Array) -> Array:
        """The outputs that the gradient should belong to: those of any BPDA stage's surrogate."""
        if not self.bpda_stages:
            return self.predict(x)
        widen_edges = RuleSet(partial(at_temperature, jnp.float32(_HOT)))
        return rewritten(through_surrogates(self.predict), widen_edges)(x)

    @eqx.filter_jit
    def losses(self, outputs: Array, aim: Aim) -> Array:
        """The loss of each row. That of a gradient from outside JAX may be written in NumPy."""

        def on_host(*both: Any) -> Array:
            return self.goal.objective(self.loss, *jax.device_get(both)).astype(both[0].dtype)

        try:
            return row_losses(self.goal, self.loss, outputs, aim)
        except jax.errors.JAXTypeError:
            result = jax.ShapeDtypeStruct((len(outputs),), outputs.dtype)
            return jax.pure_callback(on_host, result, outputs, aim)

    @eqx.filter_jit
    def gradient(self, x: Array, aim: Aim, *, smooth: bool = True) -> tuple[Array, Array]:
        """The gradient of each row's loss, and the outputs."""
        with explained_differentiation():
            predict = self.predict_smoothly if smooth else self.predict
            outputs, pull = jax.vjp(predict if self.model.on_host else checkpointed(predict), x)
            return pull(jax.grad(lambda z: self.losses(z, aim).sum())(outputs))[0], outputs


def whole(array: Array) -> NamedSharding | None:
    """For an array that an Explicit mesh splits, the sharding that gives every device all of it."""
    sharding = jax.typeof(array).sharding
    return NamedSharding(sharding.mesh, PartitionSpec()) if any(sharding.spec) else None


def replicated(array: Array) -> Array:
    """The array, whole on every device. The check has too few rows to shard."""
    return jax.reshard(array, whole(array)) if whole(array) else array
