"""ONNX's element types, as the dtypes that JAX computes in."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.arrays import widen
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
    """The dtype for one of `onnx.TensorProto.DataType`.

    Integers keep their 64 bits. Doubles do only if JAX is in 64-bit mode, which their derivatives
    need.
    """
    from onnx import TensorProto

    name = TensorProto.DataType.Name(code)
    if name not in _SUPPORTED:
        raise InputError(f"the element type {name} is not supported")
    dtype = np.dtype(_SUPPORTED[name])
    return dtype if is_long(dtype) else jax.dtypes.canonicalize_dtype(dtype)


def is_long(dtype: np.dtype) -> bool:
    """Whether it is an integer of 64 bits."""
    return dtype in (np.int64, np.uint64)


def keeping(dtypes: Iterable[np.dtype]) -> contextlib.AbstractContextManager[Any]:
    """A scope in which JAX computes in these dtypes, and narrows none of them."""
    return jax.enable_x64() if any(map(is_long, dtypes)) else contextlib.nullcontext()


def in_float32(function: Callable[..., Array]) -> Callable[..., Array]:
    """Compute in float32 what is given in half precision, where sums and squares overflow.

    The result has the dtype of the first input.
    """

    @functools.wraps(function)
    def widened(*inputs: Any, **attributes: Any) -> Array:
        wide = [widen(each) if _is_half(each) else each for each in inputs]
        return function(*wide, **attributes).astype(inputs[0].dtype)

    return widened


def _is_half(value: Any) -> bool:
    return hasattr(value, "dtype") and value.dtype in (jnp.float16, jnp.bfloat16)
