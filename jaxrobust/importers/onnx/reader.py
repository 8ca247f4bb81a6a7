"""From a proto to a graph and its weights. A file only ever names entries in our table."""

import graphlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.importers.onnx.dtypes import dtype_of, is_long
from jaxrobust.importers.onnx.graph import Constant, Graph, Node
from jaxrobust.importers.onnx.operators import look_up

if TYPE_CHECKING:
    import onnx

_OLDEST_OPSET = 7
"""onnxruntime's oldest too. Before it, broadcasting was not NumPy's."""
_STANDARD = ("", "ai.onnx")
_SHAPE_READERS = ("Shape", "Size")


class UnknownOperatorError(InputError):
    """The graph is sound, but our table lacks one of its operators."""


def true_inputs(proto: "onnx.ModelProto") -> list["onnx.ValueInfoProto"]:
    """The graph's inputs, without the weights that older files list among them."""
    weights = {tensor.name for tensor in proto.graph.initializer}
    return [value for value in proto.graph.input if value.name not in weights]


def read_graph(
    proto: "onnx.ModelProto", outputs: Sequence[str]
) -> tuple[Graph, dict[str, np.ndarray]]:
    """The program that computes `outputs`, and its weights by name."""
    opset, inputs = _opset(proto), {value.name for value in true_inputs(proto)}
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    needed = _needed(proto.graph.node, outputs, inputs | stored.keys())
    literals = {node.output[0]: _literal(node) for node in needed if _name(node) == "Constant"}
    needed = [node for node in needed if _name(node) != "Constant"]
    _refuse_unknown(needed, opset)

    used = {name for node in needed for name in node.input} | set(outputs)
    nodes = tuple(_node(node, opset, used) for node in needed)
    static = _static_values(nodes, [node.op_type for node in needed], inputs)
    tensors = {name: _array(stored[name]) for name in stored if name in used} | literals
    fixed = static | {name for name, value in literals.items() if value.size == 1}
    fixed |= {name for name, value in tensors.items() if is_long(value.dtype)}
    constants = tuple((name, Constant.of(tensors[name])) for name in tensors if name in fixed)
    weights = {name: value for name, value in tensors.items() if name not in fixed}
    return Graph(nodes, tuple(outputs), constants, frozenset(static)), weights


def _opset(proto: "onnx.ModelProto") -> int:
    versions = [entry.version for entry in proto.opset_import if entry.domain in _STANDARD]
    if (opset := max(versions, default=_OLDEST_OPSET)) < _OLDEST_OPSET:
        raise InputError(
            f"The model uses opset {opset}, and the oldest that is supported is {_OLDEST_OPSET}. "
            "Export it again, with a later one."
        )
    return opset


def _needed(
    nodes: Iterable["onnx.NodeProto"], outputs: Sequence[str], given: set[str]
) -> list["onnx.NodeProto"]:
    """The nodes that the outputs depend on, each after those that it reads."""
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in given or producers.setdefault(name, number) != number:
                raise InputError(f"The graph is damaged: {name!r} is defined twice.")
    sources: dict[int, list[int]] = {}
    wanted = list(outputs)
    for name in wanted:
        if name not in producers and name not in given:
            raise InputError(f"The graph is damaged: nothing defines {name!r}.")
        if name in producers and (number := producers[name]) not in sources:
            read = list(filter(None, nodes[number].input))
            sources[number] = [producers[source] for source in read if source in producers]
            wanted += read
    try:
        return [nodes[number] for number in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        cycle = _label(nodes[error.args[1][0]])
        raise InputError(f"The graph is damaged: {cycle} depends on itself.") from error


def _refuse_unknown(nodes: Sequence["onnx.NodeProto"], opset: int) -> None:
    if unknown := sorted({_name(node) for node in nodes if not look_up(_name(node), opset)}):
        raise UnknownOperatorError(
            f"The model uses operators that are not supported: {', '.join(unknown)}."
        )


def _node(node: "onnx.NodeProto", opset: int, used: set[str]) -> Node:
    attributes = {attribute.name: _attribute(attribute, node) for attribute in node.attribute}
    if node.op_type == "Split":  # Before opset 18, only the count of its outputs says so.
        attributes.setdefault("num_outputs", len(node.output))
    if node.op_type == "BatchNormalization" and any(node.output[1:]):  # Likewise before opset 14.
        attributes["training_mode"] = 1
    if node.op_type == "Cast":
        attributes["to"] = _target(attributes.get("to", 0), node)
    operator = look_up(_name(node), opset)
    assert operator is not None
    outputs = tuple(name if name and name in used else "" for name in node.output)
    return Node(_label(node), operator, tuple(node.input), outputs, tuple(attributes.items()))


def _target(code: int, node: "onnx.NodeProto") -> np.dtype:
    try:
        return dtype_of(code)
    except (TypeError, ValueError) as error:
        raise InputError(f"{_label(node)} cannot be translated: {error}.") from error


def _static_values(nodes: Sequence[Node], names: Sequence[str], inputs: set[str]) -> set[str]:
    """All that a shape is computed from, back to the constants and to other values' shapes."""
    needed_by: dict[str, str] = {}
    for node, name in zip(reversed(nodes), reversed(names), strict=True):
        user = next((needed_by[output] for output in node.outputs if output in needed_by), None)
        for position, source in enumerate(node.inputs):
            if source and position in node.operator.static:
                needed_by[source] = node.label
            elif source and user and name not in _SHAPE_READERS:
                needed_by[source] = user
    for name in inputs & needed_by.keys():
        raise InputError(
            f"{needed_by[name]} cannot be translated: the shape of its result depends on the "
            f"values of {name!r}, and JAX needs every shape to be fixed."
        )
    return set(needed_by)


def _attribute(attribute: "onnx.AttributeProto", node: "onnx.NodeProto") -> Any:
    """A value that can be hashed. Every NaN is one object, so that graphs with one are equal."""
    readers: Mapping[int, Any] = {
        attribute.FLOAT: lambda: math.nan if math.isnan(attribute.f) else attribute.f,
        attribute.INT: lambda: attribute.i,
        attribute.STRING: lambda: attribute.s.decode(errors="replace"),
        attribute.TENSOR: lambda: Constant.of(_array(attribute.t)),
        attribute.FLOATS: lambda: tuple(attribute.floats),
        attribute.INTS: lambda: tuple(attribute.ints),
        attribute.STRINGS: lambda: tuple(attribute.strings),
    }
    if attribute.type not in readers:
        kind = attribute.AttributeType.Name(attribute.type)
        raise InputError(
            f"{_label(node)} cannot be translated: its attribute {attribute.name!r} has the type "
            f"{kind}, which is not supported."
        )
    return readers[attribute.type]()


def _literal(node: "onnx.NodeProto") -> np.ndarray:
    """What a `Constant` node holds."""
    match [(attribute.name, _attribute(attribute, node)) for attribute in node.attribute]:
        case [("value", Constant() as constant)]:
            return constant.array()
        case [("value_float" | "value_floats", float() | tuple() as value)]:
            return np.array(value, np.float32)
        case [("value_int" | "value_ints", int() | tuple() as value)]:
            return np.array(value, np.int64)
    raise InputError(f"{_label(node)} cannot be translated: it must hold one tensor of numbers.")


def _array(tensor: "onnx.TensorProto") -> np.ndarray:
    from onnx import external_data_helper, numpy_helper

    if external_data_helper.uses_external_data(tensor):
        raise InputError(
            f"The tensor {tensor.name!r} is stored in another file. Give from_onnx the model's "
            "path, so that it can be found."
        )
    try:
        dtype = dtype_of(tensor.data_type)
        with np.errstate(over="ignore"):  # Exporters write "no limit" as the largest double.
            return np.asarray(numpy_helper.to_array(tensor), dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"The tensor {tensor.name!r} cannot be read: {error}.") from error


def _name(node: "onnx.NodeProto") -> str:
    return str(node.op_type) if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"


def _label(node: "onnx.NodeProto") -> str:
    return f"The {_name(node)} node {node.name or node.output[0]!r}"
