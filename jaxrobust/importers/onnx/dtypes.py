"""ONNX's element types, as the dtypes that JAX computes in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.errors import InputError

_SUPPORTED = {
    "FLOAT": np.float32,
    "DOUBLE": np.float64,
    "FLOAT16": np.float16,
    "BFLOAT16": jnp.bfloat16,
    "BOOL": np.bool_,
} | {
    f"{kind}{bits}": f"{kind.lower()}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)
}


def dtype_of(code: int) -> np.dtype:
    """The dtype for one of `onnx.TensorProto.DataType`, narrowed unless JAX is in 64-bit mode."""
    from onnx import TensorProto

    name = TensorProto.DataType.Name(code)
    if name not in _SUPPORTED:
        raise InputError(f"the element type {name} is not supported")
    return jax.dtypes.canonicalize_dtype(_SUPPORTED[name])


def narrowed(values: Any, dtype: np.dtype) -> np.ndarray:
    """Cast on the host. Integers saturate, since exporters write "to the end" as 2**63 - 1."""
    values = np.asarray(values)
    if values.dtype.kind in "iu" and dtype.itemsize < values.dtype.itemsize:
        values = np.clip(values, np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        return np.asarray(values, dtype)
