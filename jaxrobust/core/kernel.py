"""The kernels, which are all that holds a model: its outputs, and the gradient of a loss.

Attacks, the judge and the checks put a `Query` to a kernel, and are told an `Answer`.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxrobust.arrays import AnyArray, widen
from jaxrobust.models.direct import draws_in_batches, is_direct
from jaxrobust.models.host import has_gradient
from jaxrobust.models.model import Model, Output, to_logits
from jaxrobust.objectives.objective import Objective
from jaxrobust.objectives.rule import Aim
from jaxrobust.program.compat import explained_differentiation, under_transformation
from jaxrobust.runtime.loops import map_each
from jaxrobust.runtime.placement import Placement
from jaxrobust.runtime.rows import Passes, cut, join
from jaxrobust.transforms.checkpointing import checkpointed
from jaxrobust.transforms.fast import fast_on_cpu, plain_layout
from jaxrobust.transforms.smoothing import smoothed
from jaxrobust.transforms.survey import Survey


class Query(NamedTuple):
    """A tile of points.

    Attributes:
        points: The model's inputs.
        context: What it takes beside them.
        keys: Each point's draw, if the model is stochastic.
        aim: Each point's label and target, for a gradient.
        temperature: How far to soften that gradient at each point, if at all.
    """

    points: Float[Array, "rows *features"]
    context: PyTree = None
    keys: PRNGKeyArray | None = None
    aim: Aim | None = None
    temperature: Float[AnyArray, " rows"] | None = None


class Answer(NamedTuple):
    """The model's outputs, and if the kernel has an objective, the gradient of each row's loss."""

    outputs: Float[Array, "rows *outputs"]
    gradient: Float[Array, "rows *features"] | None = None


class Kernel(eqx.Module):
    """A model, compiled for one width of tile.

    Attributes:
        model: The model, bound to no context.
        survey: What its trace shows.
        objective: What to give the gradient of. Without one, this is the forward kernel.
        fast: Whether a CPU's convolutions are rewritten. That changes the rounding, so such a
            kernel only guides a search.
        any_draw: Whether a row needs just some fresh draw, and not that of its own key. A PyTorch
            module then draws for the whole tile in one call.
    """

    model: Model
    survey: Survey = eqx.field(static=True)
    objective: Objective | None = None
    fast: bool = eqx.field(static=True, default=False)
    any_draw: bool = eqx.field(static=True, default=False)

    @property
    def passes(self) -> Passes:
        """What a point costs."""
        if self.objective is None:
            return np.array([1, 0], np.int32)
        nearby = self.model.nearby_points
        return np.array([1 + nearby, max(nearby, 1)], np.int32)

    def with_any_draw(self) -> "Kernel":
        """The same for a caller that never asks for one draw twice."""
        return replace(self, any_draw=draws_in_batches(self.model))

    def __call__(self, placement: Placement, query: Query, *, hot: bool = True) -> Answer:
        """Answer a tile for each device. Only a `hot` kernel repays optimising a small model."""
        if is_direct(self.model) and not under_transformation():
            return placement.call(self._on_host, self._needed(query))
        if self.survey.is_small:
            return placement.launch(_answer, self, self._needed(query), hot=hot)
        return placement.launch_large(_answer, self, self._needed(query))

    def on_few(
        self, placement: Placement, query: Query, *, hot: bool = True
    ) -> tuple[Answer, Passes]:
        """Answer a few points that every device holds, in any number, and give the passes."""
        count = len(query.points)
        # A model on the host is compiled for no width, so nothing is gained by filling a tile.
        width = min(placement.width, count) if self.model.on_host else placement.width
        size = width * placement.shards
        tiles = cut(placement, self._needed(query), size)
        answers = map_each(lambda tile: self(placement, tile, hot=hot), tiles)
        return join(placement, answers, count), self.passes * np.int32(size * len(tiles))

    def inlined(self, placement: Placement, example: Query) -> Callable[[Query], Answer]:
        """The kernel as part of a larger program. Call this outside its loop, and the result in."""
        evaluate: Callable[[Query], Answer] = self._evaluate
        if placement.on_cpu and self.fast:
            evaluate = fast_on_cpu(evaluate, self._needed(example))
        elif placement.on_cpu:
            evaluate = plain_layout(evaluate)
        return lambda query: evaluate(self._needed(query))

    def _needed(self, query: Query) -> Query:
        """Without what this kernel ignores, which would make it compile again."""
        if not self.model.stochastic:
            query = query._replace(keys=None)
        if self.objective is None:
            return query._replace(aim=None, temperature=None)
        return query._replace(temperature=None) if self.model.on_host else query

    def _on_host(self, query: Query) -> Answer:
        """`_evaluate`, by a shorter way if the model is one function that takes the tile whole."""
        model = self.model
        is_whole = not model.wraps and (self.any_draw or not model.stochastic)
        if under_transformation() or not (is_whole and has_gradient(model)):
            return self._evaluate(query)
        key = None if query.keys is None else _first(query.keys)
        keep = self.objective is not None
        raw, pull = model.function.value.vjp_on_host(query.points, query.context, key, keep)
        outputs, cotangent = _read(model.output, self.objective, raw, query.aim)
        return Answer(outputs, _widened(pull(cotangent)) if keep else None)

    def _evaluate(self, query: Query) -> Answer:
        model = self.model.given(query.context)

        def predict(points: Array) -> Array:
            if self.any_draw and query.keys is not None:
                return widen(model(points, query.keys[0]))
            return widen(_predict(model, points, query.keys, query.temperature))

        if self.objective is None:
            return Answer(predict(query.points))
        assert query.aim is not None
        with explained_differentiation():
            outputs, pull = jax.vjp(
                predict if model.on_host else checkpointed(predict), query.points
            )
            (gradient,) = pull(_cotangent(self.objective, outputs, query.aim))
        return Answer(outputs, widen(gradient))


_cotangent = jax.jit(Objective.cotangent, inline=True)
_first = jax.jit(lambda keys: keys[0])
_widened = jax.jit(widen)


@functools.partial(jax.jit, static_argnums=0)
def _read(kind: Output, objective: Objective | None, raw: Array, aim: Aim) -> tuple[Array, Any]:
    """The logits, and the gradient of each row's loss with respect to what the function gave."""
    outputs, pull = jax.vjp(lambda raw: widen(to_logits(raw, kind, len(raw))), raw)
    return outputs, objective and pull(objective.cotangent(outputs, aim))[0]


def _answer(placement: Placement, kernel: Kernel, query: Query) -> Answer:
    return kernel.inlined(placement, query)(query)


def _predict(
    model: Model, points: Array, keys: Array | None, temperature: AnyArray | None
) -> Array:
    if temperature is None:
        return model.predict_rows(points, keys)

    def one(point: Array, context: PyTree, key: Array | None, temperature: Array) -> Array:
        return smoothed(lambda x: model.given_row(context)(x, key), temperature)(point[None])[0]

    return jax.vmap(one)(points, model.context, keys, jnp.asarray(temperature))
