"""`from_onnx`: a graph as a model of any number of rows."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxrobust.errors import InputError
from jaxrobust.importers.onnx.files import load_proto
from jaxrobust.importers.onnx.graph import Graph
from jaxrobust.importers.onnx.inputs import Input, Shape, assigned, attackable
from jaxrobust.importers.onnx.reader import read_graph, true_inputs
from jaxrobust.models.model import Model, Output

if TYPE_CHECKING:
    import onnx


def from_onnx(
    path_or_proto: "str | os.PathLike[str] | bytes | onnx.ModelProto", *, output: Output = "logits"
) -> Model:
    """Translate an ONNX model into a pure JAX one, which takes any number of rows.

    Inputs keep the file's own layout and scale. The weights become the model's leaves. The file is
    only read: nothing in it is executed.

    If the graph has several inputs, a dict in `context=` gives all but one by name, and `x` is the
    one that is left.

    Args:
        path_or_proto: The path of an `.onnx` file, whose external data lies beside it, or its
            bytes, or an `onnx.ModelProto`. The graph must have one output of floats.
        output: As in `from_function`. A graph that ends in a softmax gives `"probabilities"`.

    Raises:
        InputError: If the file is damaged, or uses an operator that is not supported.

    Examples:
        >>> import onnx.parser
        >>> proto = onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["": 13]>
        ...     example (float[1, 2] x) => (float[1, 2] y) { y = Relu(x) }
        ... ''')
        >>> from_onnx(proto)(jnp.array([[-1.0, 2.0], [3.0, -4.0]])).tolist()
        [[0.0, 2.0], [3.0, 0.0]]
    """
    proto = load_proto(path_or_proto)
    inputs = tuple(map(Input.of, true_inputs(proto)))
    attackable(inputs)
    graph, weights = read_graph(proto, [_only_scores(proto)])
    network = OnnxNetwork(graph, inputs)
    specs = {
        each.name: jax.ShapeDtypeStruct((each.shape[0] or 1, *each.shape[1:]), each.dtype)
        for each in inputs
        if each.shape and None not in each.shape[1:]
    }
    if len(specs) == len(inputs):  # Refuse now what would fail when called.
        jax.eval_shape(network.run, weights, specs)
    with jax.ensure_compile_time_eval():
        return Model(network, jax.device_put(weights), output=output)


@dataclass(frozen=True)
class OnnxNetwork:
    """A graph, vmapped over batches of the size that it was exported with.

    Exporters write that size into reshapes and masks, even when they declare it free, and dynamic
    quantisation takes its range over a batch. So a graph whose batch is free gets one row at a time
    too, and XLA joins the rows again.
    """

    graph: Graph
    inputs: tuple[Input, ...]

    @property
    def shape(self) -> Shape | None:
        """The declared shape of the first input that can be attacked."""
        return attackable(self.inputs).shape

    def __call__(self, weights: Mapping[str, Array], x: Array, context: PyTree = None) -> Array:
        """The scores of each row."""
        (attacked, _), *others = given = assigned(self.inputs, x, context).items()
        shapes = {attacked: attacked.batch_shape(x.shape[1:], "x")}
        shapes |= {e: e.batch_shape(a.shape[1:], f"context[{e.name!r}]") for e, a in others}
        sizes = {e.name: shapes[e][0] if len(shapes[e]) == a.ndim else 1 for e, a in given}
        if len(set(sizes.values())) > 1:
            raise InputError(f"The ONNX model's inputs take batches of different sizes: {sizes}.")
        size = sizes[attacked.name]
        batches = {e.name: e.converted(_in_batches(a, size, shapes[e])) for e, a in given}
        y = jax.vmap(self.run, (None, 0))(weights, batches)
        return y.reshape(len(y) * size, *_score_shape(y.shape[1:], size))[: len(x)]

    def run(self, weights: Mapping[str, Array], inputs: Mapping[str, Array]) -> Array:
        """The graph's output, for inputs just as the file declares them."""
        return self.graph.run({**weights, **inputs})[0]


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


def _only_scores(proto: "onnx.ModelProto") -> str:
    """The name of the only output, or of the only one with floats, as beside predicted labels."""
    from onnx import TensorProto

    floats = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
    outputs = proto.graph.output
    scores = [v for v in outputs if len(outputs) == 1 or v.type.tensor_type.elem_type in floats]
    if len(scores) != 1:
        raise InputError(
            f"The model must have one output of floats, but has {[v.name for v in outputs]}. "
            "Pick out the scores with onnx.utils.extract_model."
        )
    return scores[0].name
