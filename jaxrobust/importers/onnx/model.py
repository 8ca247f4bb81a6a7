"""`from_onnx`: a graph with one input, as a model of any number of rows."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.errors import InputError
from jaxrobust.importers.onnx.dtypes import dtype_of
from jaxrobust.importers.onnx.files import load_proto
from jaxrobust.importers.onnx.graph import Graph
from jaxrobust.importers.onnx.reader import read_graph, true_inputs
from jaxrobust.models.model import Model, Output

if TYPE_CHECKING:
    import onnx

Shape = tuple[int | None, ...]
"""A declared shape, with `None` for an axis of any length."""


def from_onnx(
    path_or_proto: "str | os.PathLike[str] | bytes | onnx.ModelProto", *, output: Output = "logits"
) -> Model:
    """Translate an ONNX model into a pure JAX one, which takes any number of rows.

    Inputs keep the file's own layout and scale. The weights become the model's leaves. The file is
    only read: nothing in it is executed.

    Args:
        path_or_proto: The path of an `.onnx` file, whose external data lies beside it, or its
            bytes, or an `onnx.ModelProto`. The graph must have one input, and one output of floats.
        output: As in `from_function`. A graph that ends in a softmax gives `"probabilities"`.

    Raises:
        InputError: If the file is damaged, or uses an operator that is not supported.

    Example:
        >>> import onnx.parser
        >>> proto = onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["": 13]>
        ...     example (float[1, 2] x) => (float[1, 2] y) { y = Relu(x) }
        ... ''')
        >>> from_onnx(proto)(jnp.array([[-1.0, 2.0], [3.0, -4.0]])).tolist()
        [[0.0, 2.0], [3.0, 0.0]]
    """
    proto = load_proto(path_or_proto)
    source = _only_input(proto)
    graph, weights = read_graph(proto, [_only_scores(proto)])
    network = OnnxNetwork(graph, source.name, _input_dtype(source), _declared_shape(source))
    if network.shape and None not in network.shape[1:]:  # Refuse now what would fail when called.
        batch = jax.ShapeDtypeStruct((network.shape[0] or 1, *network.shape[1:]), network.dtype)
        jax.eval_shape(network.run, weights, batch)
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
    input: str
    dtype: np.dtype
    shape: Shape | None

    def __call__(self, weights: Mapping[str, Array], x: Array) -> Array:
        """The scores of each row."""
        rows, shape = len(x), self._input_shape(x.shape[1:])
        size = shape[0] if len(shape) == x.ndim else 1
        if rows % size:
            x = jnp.pad(x, [(0, -rows % size)] + [(0, 0)] * (x.ndim - 1), "edge")
        batches = jnp.reshape(x, (len(x) // size, *shape))
        y = jax.vmap(self.run, (None, 0))(weights, self._converted(batches))
        return y.reshape(len(x), *_score_shape(y.shape[1:], size))[:rows]

    def run(self, weights: Mapping[str, Array], x: Array) -> Array:
        """The graph's output, for an input just as the file declares it."""
        return self.graph.run({**weights, self.input: x})[0]

    def _input_shape(self, row: tuple[int, ...]) -> tuple[int, ...]:
        """What the graph takes: a batch of rows, or one row if the file has no batch axis."""
        if self.shape is None:
            return (1, *row)
        if self.shape and fits(row, self.shape[1:]):
            return (self.shape[0] or 1, *row)
        if fits(row, self.shape):
            return row
        advice = "Reshape x to match."
        if fits((*row[-1:], *row[:-1]), self.shape[1:]):
            advice = "It takes channels first: use np.moveaxis(x, -1, 1)."
        elif fits((*row[1:], *row[:1]), self.shape[1:]):
            advice = "It takes channels last: use np.moveaxis(x, 1, -1)."
        raise InputError(
            f"Each row of x has shape {row}, but the ONNX model's input {self.input!r} has shape "
            f"{self.shape}. {advice}"
        )

    def _converted(self, x: Array) -> Array:
        """Attacks move floats, so a graph that takes bytes gets the nearest ones."""
        if jnp.issubdtype(self.dtype, jnp.integer) and jnp.issubdtype(x.dtype, jnp.floating):
            x = jnp.rint(jnp.clip(x, np.iinfo(self.dtype).min, np.iinfo(self.dtype).max))
        return x.astype(self.dtype)


def fits(shape: tuple[int, ...], declared: Shape) -> bool:
    """Whether a shape is one of those that a declaration allows."""
    return len(shape) == len(declared) and all(
        wanted in (None, size) for size, wanted in zip(shape, declared, strict=True)
    )


def _score_shape(shape: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """One row's part of an output, without the 1 x 1 image that a last convolution leaves."""
    if shape[:1] == (rows,):
        shape = shape[1:]
    elif rows > 1:
        raise InputError(f"The ONNX model gives shape {shape} for its batch of {rows}.")
    return shape[:1] if set(shape[1:]) == {1} else shape


def _only_input(proto: "onnx.ModelProto") -> "onnx.ValueInfoProto":
    if len(inputs := true_inputs(proto)) != 1:
        raise InputError(
            f"The model must have one input, but has {[value.name for value in inputs]}. Export it "
            "with its weights, and with any other inputs as constants."
        )
    return inputs[0]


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


def _input_dtype(source: "onnx.ValueInfoProto") -> np.dtype:
    try:
        dtype = dtype_of(source.type.tensor_type.elem_type)
    except ValueError as error:
        raise InputError(f"The model's input {source.name!r} cannot be used: {error}.") from error
    if not (jnp.issubdtype(dtype, jnp.floating) or dtype in (np.uint8, np.int8)):
        raise InputError(
            f"The model's input {source.name!r} must hold floats or bytes, but holds {dtype}. If "
            "those are tokens, cut the graph after the embedding, with onnx.utils.extract_model."
        )
    return dtype


def _declared_shape(source: "onnx.ValueInfoProto") -> Shape | None:
    if not (declared := source.type.tensor_type).HasField("shape"):
        return None
    return tuple(axis.dim_value if axis.dim_value > 0 else None for axis in declared.shape.dim)
