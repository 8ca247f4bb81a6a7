"""A graph as a function of any number of rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxrobust.errors import InputError
from jaxrobust.importers.onnx.graph import Graph
from jaxrobust.importers.onnx.inputs import Input, assigned
from jaxrobust.models.context import read_context

Tensors = Mapping[str, Array]


@dataclass(frozen=True)
class OnnxNetwork:
    """A graph, vmapped over batches of the size that it was exported with.

    Exporters write that size into reshapes and masks, even when they declare it free, and dynamic
    quantisation takes its range over a batch. So a graph whose batch is free gets one row at a time
    too, and XLA joins the rows again.

    Attributes:
        note: For `Model.note`.
    """

    graph: Graph
    inputs: tuple[Input, ...]
    note: str = field(default="", compare=False)

    def __call__(self, weights: Tensors, x: Array, context: PyTree = None) -> Array:
        """The scores of each row."""
        return self.over_rows(self.run, weights, x, context)

    def over_rows(
        self, run: Callable[[Tensors, Tensors], Array], weights: Tensors, x: Array, context: PyTree
    ) -> Array:
        """The scores of each row, from a function that is called as the method `run` is."""
        given = assigned(self.inputs, x, read_context(context, len(x))).items()
        (attacked, _), *others = given
        shapes = {attacked: attacked.batch_shape(x.shape[1:], "x")}
        shapes |= {e: e.batch_shape(a.shape[1:], f"context[{e.name!r}]") for e, a in others}
        sizes = {e.name: shapes[e][0] if len(shapes[e]) == a.ndim else 1 for e, a in given}
        if len(set(sizes.values())) > 1:
            raise InputError(f"The ONNX model's inputs take batches of different sizes: {sizes}.")
        size = sizes[attacked.name]
        batches = {e.name: e.converted(_in_batches(a, size, shapes[e])) for e, a in given}
        y = jax.vmap(run, (None, 0))(weights, batches)
        return y.reshape(len(y) * size, *_score_shape(y.shape[1:], size))[: len(x)]

    def run(self, weights: Tensors, inputs: Tensors) -> Array:
        """The graph's output, for inputs shaped as the file declares them."""
        declared = {each.name: each.widened(inputs[each.name]) for each in self.inputs}
        return self.graph.run({**weights, **declared})[0]


def _in_batches(array: Array, size: int, shape: tuple[int, ...]) -> Array:
    """Batches of `size` rows, the last of them filled with copies of the last row."""
    if len(array) % size:
        array = jnp.pad(array, [(0, -len(array) % size)] + [(0, 0)] * (array.ndim - 1), "edge")
    return jnp.reshape(array, (len(array) // size, *shape))


def _score_shape(shape: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """One row's part of an output, without the 1 x 1 image that a last convolution leaves."""
    if shape[:1] == (rows,):
        shape = shape[1:]
    elif rows > 1:
        raise InputError(f"The ONNX model gives shape {shape} for its batch of {rows}.")
    return shape[:1] if set(shape[1:]) == {1} else shape
