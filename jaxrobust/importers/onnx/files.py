"""Getting a model's proto, with its external data, from whatever the user has."""

import copy
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrobust.errors import InputError

if TYPE_CHECKING:
    import onnx

_LFS_POINTER = b"version https://git-lfs"


def load_proto(source: Any) -> "onnx.ModelProto":
    """Read a path or bytes, or take a proto, and inline the functions that it defines."""
    try:
        import onnx
    except ImportError as error:
        raise InputError("Reading ONNX needs the onnx package: install jaxrobust[onnx].") from error

    if isinstance(source, str | os.PathLike):
        proto = _read_file(Path(source))
    elif isinstance(source, bytes):
        proto = _parse(source, "The data")
    elif isinstance(source, onnx.ModelProto):
        proto = source
    else:
        raise InputError(
            f"from_onnx needs a path, bytes or an onnx.ModelProto: got a {type(source).__name__}."
        )
    return _inlined(proto) if proto.functions else proto


def without_zip_maps(proto: "onnx.ModelProto") -> "onnx.ModelProto":
    """With a tensor of scores where skl2onnx gives a dict of them for each row."""
    import onnx

    if all(node.op_type != "ZipMap" for node in proto.graph.node):
        return proto
    proto = copy.deepcopy(proto)
    for node in proto.graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
    for value in proto.graph.output:
        if dtype := value.type.sequence_type.elem_type.map_type.value_type.tensor_type.elem_type:
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, None))
    return proto


def _inlined(proto: "onnx.ModelProto") -> "onnx.ModelProto":
    import onnx.inliner

    try:
        return onnx.inliner.inline_local_functions(proto)
    except (onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise InputError(f"The model's own functions cannot be inlined: {error}") from error


def _read_file(path: Path) -> "onnx.ModelProto":
    import onnx

    try:
        proto = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    try:  # This refuses links, and any location outside the folder.
        onnx.load_external_data_for_model(proto, str(path.parent))
    except (onnx.checker.ValidationError, OSError, TypeError, ValueError) as error:
        raise InputError(
            f"The external data of {path} cannot be read. It must be whole, in the model's folder, "
            f"and not a link: {error}"
        ) from error
    return proto


def _parse(data: bytes, name: str) -> "onnx.ModelProto":
    import onnx
    from google.protobuf.message import DecodeError

    if data.startswith(_LFS_POINTER):
        raise InputError(f"{name} is a Git LFS pointer. Fetch the model with `git lfs pull`.")
    problem = (
        f"{name} is not an ONNX model, or is damaged or cut short ({len(data):,} bytes). "
        "If it is compressed, unpack it."
    )
    try:
        proto = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise InputError(problem) from error
    if not (proto.HasField("graph") and proto.opset_import):
        raise InputError(problem)
    return proto
