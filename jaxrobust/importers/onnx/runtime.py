"""An ONNX model as onnxruntime runs it, called from within a JAX program."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Array

from jaxrobust.errors import InputError
from jaxrobust.importers.onnx.reader import true_inputs
from jaxrobust.models.callback import callback

if TYPE_CHECKING:
    import onnx

_FATAL_ONLY = 4


class UnsupportedByRuntimeError(Exception):
    """onnxruntime cannot load a model, as when it lacks an operator for the model's types."""


class Runtime:
    """A session on the CPU, with onnxruntime's default optimisations.

    It holds a copy of the model, so the file may be replaced afterwards.
    """

    def __init__(self, proto: "onnx.ModelProto", output: str) -> None:
        from onnx.helper import tensor_dtype_to_np_dtype

        try:
            import onnxruntime
        except ImportError as error:
            raise InputError("Running ONNX needs onnxruntime: install jaxrobust[onnx].") from error

        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # Between calls its threads would keep the cores from XLA.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = onnxruntime.InferenceSession(
                proto.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # onnxruntime's errors have no narrower class in common.
            raise UnsupportedByRuntimeError(str(error).strip()) from error
        self._output = output
        self._dtypes = {
            each.name: tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
            for each in true_inputs(proto)
        }

    def __call__(self, inputs: Mapping[str, Array], result: Any) -> Array:
        """The output, shaped like `result`, for inputs shaped as the file declares them."""
        ranks = tuple((name, array.ndim) for name, array in inputs.items())
        # Unlike a closure, this is the same from one trace to the next.
        on_host = functools.partial(self._on_host, ranks, result)
        return callback(on_host, [result], *inputs.values())[0]

    def _on_host(
        self, ranks: Sequence[tuple[str, int]], result: Any, *arrays: np.ndarray
    ) -> list[np.ndarray]:
        mapped = arrays[0].shape[: arrays[0].ndim - ranks[0][1]]  # The axes that `vmap` added.
        outputs = np.empty((*mapped, *result.shape), result.dtype)
        for at in np.ndindex(mapped):
            feed = {
                name: np.array(np.asarray(array)[at], self._dtypes[name])
                for (name, _), array in zip(ranks, arrays, strict=True)
            }
            outputs[at] = self._session.run([self._output], feed)[0]
        return [outputs]
