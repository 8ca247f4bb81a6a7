"""`from_onnx`: a translation that guides the search, and onnxruntime to check it against."""

import os
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxrobust.arrays import is_traced
from jaxrobust.errors import InputError
from jaxrobust.importers.onnx.files import load_proto, without_zip_maps
from jaxrobust.importers.onnx.inputs import Input, Shape, attackable
from jaxrobust.importers.onnx.network import OnnxNetwork, Tensors
from jaxrobust.importers.onnx.reader import UnknownOperatorError, read_graph, true_inputs
from jaxrobust.importers.onnx.runtime import Runtime, UnsupportedByRuntimeError
from jaxrobust.models.model import Model, Output, Translation

if TYPE_CHECKING:
    import onnx


def from_onnx(
    path_or_proto: "str | os.PathLike[str] | bytes | onnx.ModelProto", *, output: Output = "logits"
) -> Model:
    """Translate an ONNX model into a pure JAX one, which takes any number of rows.

    Inputs keep the file's own layout and scale. The weights become the model's leaves. The model's
    `original` runs the file in onnxruntime, which has the last word in an evaluation.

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
        >>> from_onnx(proto)(np.float32([[-1, 2], [3, -4]])).tolist()
        [[0.0, 2.0], [3.0, 0.0]]
    """
    loaded = load_proto(path_or_proto)
    proto = without_zip_maps(loaded)
    inputs = tuple(map(Input.of, true_inputs(proto)))
    attacked = true_inputs(proto)[inputs.index(attackable(inputs))]
    scores = _only_scores(proto)
    try:
        graph, weights = read_graph(proto, [scores])
    except UnknownOperatorError as error:
        advice = _through_queries(attacked, scores, zipped=proto is not loaded)
        raise InputError(f"{error} {advice}") from None
    network = OnnxNetwork(graph, inputs)
    specs = {
        each.name: jax.ShapeDtypeStruct((each.shape[0] or 1, *each.shape[1:]), each.narrow_dtype)
        for each in inputs
        if each.shape and None not in each.shape[1:]
    }
    if len(specs) == len(inputs):  # Refuse now what would fail when called.
        jax.eval_shape(network.run, weights, specs)
    with jax.ensure_compile_time_eval():
        weights = jax.device_put(weights)
    try:
        runtime = Runtime(proto, scores)
    except UnsupportedByRuntimeError as error:
        note = f"The ONNX model was translated into JAX, and onnxruntime cannot load it: {error}"
        return Model(replace(network, note=note), weights, output=output)
    original = Model(_InRuntime(network, runtime), weights, output=output, on_host=True)
    return Model(TranslatedFile(network, original), weights, output=output)


def declared_shape(model: Model) -> Shape | None:
    """The shape of the batch that a model from `from_onnx` takes, if its file says."""
    function = model.function.value
    network = function.network if isinstance(function, TranslatedFile) else function
    return attackable(network.inputs).shape


@dataclass(frozen=True)
class TranslatedFile(Translation):
    """The function of a translated file. Those of one architecture are equal."""

    network: OnnxNetwork
    in_runtime: Model = field(compare=False, repr=False)
    note = "The ONNX model was translated into JAX."

    def __call__(self, *arguments: Any) -> Array:
        """The scores of each row."""
        return self.network(*arguments)

    def current(self, model: Model, x: Any) -> Model:
        """With weights other than the file's, it is a JAX model, and the file has no say."""
        stored = self.in_runtime.weights
        if any(_differs(model.weights[name], stored[name]) for name in stored):
            return Model(self.network, model.weights, output=model.output)
        return model

    def original(self) -> Model:
        """The model that calls onnxruntime."""
        return self.in_runtime


@dataclass(frozen=True, eq=False)
class _InRuntime:
    """A function with onnxruntime's outputs, and the translation's derivative."""

    network: OnnxNetwork
    runtime: Runtime
    note = "The ONNX model is called on the host, in onnxruntime."

    def __call__(self, weights: Tensors, x: Array, context: PyTree = None) -> Array:
        @jax.custom_jvp
        def run(weights: Tensors, inputs: Tensors) -> Array:
            return self.runtime(inputs, jax.eval_shape(self.network.run, weights, inputs))

        @run.defjvp
        def derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
            return run(*primals), jax.jvp(self.network.run, primals, tangents)[1]

        return self.network.over_rows(run, weights, x, context)


def _differs(weight: Any, stored: Array) -> bool:
    """Whether a weight is known to be another. A tracer or a placeholder has no values to tell."""
    if weight is stored or is_traced(weight) or not eqx.is_array(weight):
        return False
    return not np.array_equal(weight, stored, equal_nan=True)


def _through_queries(x: "onnx.ValueInfoProto", scores: str, zipped: bool) -> str:
    """How to attack a file that only onnxruntime can run."""
    from onnx.helper import tensor_dtype_to_np_dtype

    dtype = tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type)
    call = f"session.run([{scores!r}], {{{x.name!r}: x.astype({dtype.name!r})}})[0]"
    if zipped:
        call = f"[list(row.values()) for row in {call}]"
    return (
        "Attack it through queries, in Python: make session = onnxruntime.InferenceSession(path), "
        f'and give jrb.evaluate_queries the oracle jrb.Oracle(lambda x: {call}, output="logits"). '
        'Write "probabilities" there if that is what it gives.'
    )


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
