"""What a stage does at some points, beside what its surrogate says that it does.

Points have the axes (points, rows, *features), and the first are the clean rows.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxrobust.arrays import per_row, widen
from jaxrobust.models.model import Model
from jaxrobust.program import Program, Step, compat
from jaxrobust.transforms.bpda import claim_of, is_declared
from jaxrobust.transforms.repairs.probes import sampler
from jaxrobust.transforms.repairs.sites import path
from jaxrobust.transforms.smoothing import at_temperature

GRADIENTS = 6
"""At so many places on the way to a point, a backward pass that cannot be read is integrated."""
BISECTIONS = 10
_FEWEST_BOUNDARIES = 4


class Response(NamedTuple):
    """Real and predicted values at each point, of which only the changes matter."""

    name: str
    real: Float[Array, "points *values"]
    predicted: Float[Array, "points *values"]


def of_stages(program: Program, points: Array) -> list[Response]:
    """One for each surrogate, on its stage's real input, and at a temperature of zero."""
    claims = {claim: claim.inputs[1:] for step in path(program) if (claim := claim_of(step))}
    if not claims:
        return []
    sampled = lax.map(sampler(program, claims, partial(at_temperature, jnp.float32(0))), points)
    return [
        Response(f"the surrogate for the stage at {claim.source.line}", *pair)
        for claim, pair in zip(claims, sampled, strict=True)
    ]


def has_unread_backward(guide: Model, program: Program) -> bool:
    """Whether a user's derivative hides a surrogate on the host, or lies within an average.

    Elsewhere the gradient check has compared it with the model's own outputs.
    """

    def is_custom(step: Step) -> bool:
        return compat.has_users_derivative(step.eqn) and not is_declared(step.eqn)

    if not any(map(is_custom, path(program))):
        return False
    has_stages = any(is_declared(step.eqn) for step in program.steps)
    return guide.nearby_points > 0 or (guide.on_host and has_stages)


def of_backward(guide: Model, points: Array, key: PRNGKeyArray) -> Response:
    """A random mix of the outputs, beside the integral of its gradient."""
    x = widen(points[0])

    def mixed(point: Array) -> Array:
        outputs = widen(guide(point.astype(points.dtype), key)).reshape(len(x), -1)
        return jnp.sum(outputs * jax.random.normal(key, outputs.shape), axis=1)

    def integral(move: Array) -> Array:
        def slope(share: Array) -> Array:
            gradient = jax.grad(lambda point: mixed(point).sum())(x + share * move)
            return jnp.sum((gradient * move).reshape(len(x), -1), axis=1)

        return lax.map(slope, (jnp.arange(GRADIENTS) + 0.5) / GRADIENTS).mean(0)

    predicted = lax.map(integral, widen(points) - x)
    return Response("the model's custom backward pass", lax.map(mixed, points), predicted)


def of_search_model(
    model: Model, guide: Model, points: Array, key: PRNGKeyArray, *, classifies: bool
) -> Response:
    """The outputs of both."""

    def outputs(model: Model, point: Array) -> Array:
        found = jnp.nan_to_num(widen(model(point, key)), posinf=0, neginf=0)
        # A shift of all logits changes nothing.
        return found - found.mean(1, keepdims=True) if classifies else found

    real, predicted = (lax.map(partial(outputs, each), points) for each in (model, guide))
    return Response("the search model", real, predicted)


def has_same_decisions(model: Model, guide: Model, x: Array, key: PRNGKeyArray) -> Bool[Array, ""]:
    """Whether two classifiers change their class at the same points, on the lines between rows."""

    def decide(model: Model, share: Array) -> Array:
        point = widen(x) + per_row(share, x) * widen(jnp.roll(x, 1, axis=0) - x)
        return model(point.astype(x.dtype), key).argmax(1)

    ends = jnp.stack([jnp.zeros(len(x)), jnp.ones(len(x))])
    first, last = lax.map(partial(decide, guide), ends)

    def halve(_: Array, ends: Array) -> Array:
        middle = ends.mean(0)
        is_before = decide(guide, middle) == first
        return jnp.where(is_before, ends.at[0].set(middle), ends.at[1].set(middle))

    before, after = lax.map(partial(decide, model), lax.fori_loop(0, BISECTIONS, halve, ends))
    crosses = first != last
    differs = crosses & ((before != first) | (after == first))
    return (crosses.sum() >= min(_FEWEST_BOUNDARIES, len(x))) & (8 * differs.sum() <= crosses.sum())
