"""The model and loss that are checked, asked in one way throughout."""

from dataclasses import replace
from functools import partial
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrobust.core.kernel import Kernel, Query
from jaxrobust.core.problem import Problem
from jaxrobust.models.model import Model
from jaxrobust.objectives.losses import Loss
from jaxrobust.objectives.objective import Objective
from jaxrobust.objectives.rule import Aim
from jaxrobust.program import RuleSet, rewritten
from jaxrobust.transforms.bpda import through_surrogates
from jaxrobust.transforms.smoothing import at_temperature

_HOT = 1.0
"""A surrogate that sharpens is differenced where it is wide, and so not rough itself."""


class Subject(eqx.Module):
    """A model's kernels at the highest precision, with its draws fixed by one key.

    Attributes:
        gradient: The gradient that attacks get, and the model's own outputs.
        smooth_gradient: The gradient and the outputs with each BPDA stage's surrogate in its place.
            They should belong to each other.
        objective: The goal and the loss.
        key: That of every row's draw.
    """

    gradient: Kernel
    smooth_gradient: Kernel
    objective: Objective
    key: PRNGKeyArray

    @classmethod
    def of(cls, problem: Problem, model: Model, loss: Loss, key: PRNGKeyArray) -> Self:
        """The subject, for a model of the problem's rows."""
        model = problem.traced(model)
        seen = problem.survey(model)
        if not model.on_host and (seen.rounds or not problem.placement.on_cpu):
            model = model.wrapped(_precise, nearby_points=model.nearby_points)
        gradient = smooth = problem.gradient(model, loss)
        if seen.bpda_stages:
            smooth = problem.gradient(
                model.wrapped(_smooth, nearby_points=model.nearby_points), loss
            )
        return cls(gradient, smooth, problem.objective(loss), key)

    @property
    def bpda_stages(self) -> int:
        """How many stages have a surrogate."""
        return self.gradient.survey.bpda_stages

    @property
    def forward(self) -> Kernel:
        """The kernel of the model's own outputs."""
        return replace(self.gradient, objective=None)

    @property
    def smooth_forward(self) -> Kernel:
        """That of the outputs through the surrogates."""
        return replace(self.smooth_gradient, objective=None)

    def query(self, points: Array, context: PyTree, aim: Aim | None = None) -> Query:
        """Every point gets the same draw."""
        keys = jnp.broadcast_to(self.key, len(points)) if self.gradient.model.stochastic else None
        return Query(points, context, keys, aim)


def losses(objective: Objective, outputs: Array, aim: Aim) -> Array:
    """The loss of each row. That of a gradient from outside JAX may be written in NumPy."""

    def on_host(outputs: Array, aim: Aim) -> Array:
        found = objective.goal.objective(objective.loss, *jax.device_get((outputs, aim)))
        return found.astype(outputs.dtype)

    try:
        return objective.losses(outputs, aim)
    except jax.errors.JAXTypeError:
        result = jax.ShapeDtypeStruct((len(outputs),), outputs.dtype)
        return jax.pure_callback(on_host, result, outputs, aim)


def _precise(params: tuple[Model], x: Array, key: PRNGKeyArray | None = None) -> Array:
    with jax.default_matmul_precision("highest"):
        return params[0](x, key)


def _smooth(params: tuple[Model], x: Array, key: PRNGKeyArray | None = None) -> Array:
    widen_edges = RuleSet(partial(at_temperature, jnp.float32(_HOT)))
    return rewritten(through_surrogates(lambda x: params[0](x, key)), widen_edges)(x)
