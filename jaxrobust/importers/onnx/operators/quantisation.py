"""Quantised networks: QDQ pairs, and the operators that take integers.

Products of integers are taken in float32, which is exact for sums up to 2**24. A repair can then
give the rounding around them a derivative, as it does in a QDQ network.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.errors import InputError
from jaxrobust.importers.onnx.dtypes import dtype_of
from jaxrobust.importers.onnx.operators.layers import per_channel
from jaxrobust.importers.onnx.operators.spatial import conv
from jaxrobust.importers.onnx.operators.table import operator


@operator("QuantizeLinear")
def _quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    """`saturate` concerns only the 8-bit floats, which are refused."""
    if zero_point is None:
        zero_point = jnp.zeros((), dtype_of(output_dtype) if output_dtype else np.uint8)
    dtype = dtype_of(precision) if precision else scale.dtype
    levels = x.astype(dtype) / _spread(scale, x, axis, block_size).astype(dtype)
    return _quantised(levels, _spread(zero_point, x, axis, block_size))


@operator("DequantizeLinear")
def _dequantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    levels = _centred(x, None if zero_point is None else _spread(zero_point, x, axis, block_size))
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    return (levels * _spread(scale, x, axis, block_size)).astype(dtype)


@operator("DynamicQuantizeLinear")
def _dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    low, high = jnp.minimum(jnp.min(x), 0), jnp.maximum(jnp.max(x), 0)
    scale = jnp.where(high > low, (high - low) / 255, 1)
    zero_point = _quantised(-low / scale, jnp.uint8(0))
    return _quantised(x / scale, zero_point), scale, zero_point


@operator("MatMulInteger")
def _matmul_integer(
    a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None
) -> Array:
    return _product(a, a_zero_point, b, b_zero_point).astype(jnp.int32)


@operator("QLinearMatMul")
def _qlinear_matmul(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
) -> Array:
    factor = _per_row(a_scale) * b_scale / y_scale
    return _quantised(_product(a, a_zero_point, b, b_zero_point) * factor, y_zero_point)


@operator("ConvInteger")
def _conv_integer(
    x: Array,
    kernel: Array,
    x_zero_point: Array | None = None,
    kernel_zero_point: Array | None = None,
    **attributes: Any,
) -> Array:
    return _convolved(x, x_zero_point, kernel, kernel_zero_point, attributes).astype(jnp.int32)


@operator("QLinearConv")
def _qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    kernel: Array,
    kernel_scale: Array,
    kernel_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    bias: Array | None = None,
    **attributes: Any,
) -> Array:
    y = _convolved(x, x_zero_point, kernel, kernel_zero_point, attributes)
    y = y if bias is None else y + per_channel(bias, y)
    return _quantised(y * per_channel(x_scale * kernel_scale / y_scale, y), y_zero_point)


def _quantised(levels: Array, zero_point: Array) -> Array:
    """Clip, and then round. Exporters fold a ReLU into the clip, and so its kink stays in place."""
    if not jnp.issubdtype(zero_point.dtype, jnp.integer):
        raise InputError(f"quantising to {zero_point.dtype} is not supported")
    limits, zero = np.iinfo(zero_point.dtype), zero_point.astype(jnp.float32)
    clipped = jnp.clip(levels, limits.min - zero, limits.max - zero)
    return (jnp.rint(clipped) + zero).astype(zero_point.dtype)


def _centred(x: Array, zero_point: Array | None) -> Array:
    x = jnp.asarray(x, jnp.float32)
    return x if zero_point is None else x - zero_point.astype(jnp.float32)


def _spread(values: Array, like: Array, axis: int, block_size: int) -> Array:
    """Line up scales or zero points, be they for the tensor, for one axis, or for blocks on it."""
    if values.size == 1:
        return values.reshape(())
    if block_size:
        return jnp.take(values, np.arange(like.shape[axis]) // block_size, axis)
    return values.reshape(-1, *(1,) * (like.ndim - 1 - axis % like.ndim))


def _per_row(values: Array) -> Array:
    return values[:, None] if values.ndim == 1 and values.size > 1 else values


def _product(a: Array, a_zero_point: Array | None, b: Array, b_zero_point: Array | None) -> Array:
    a = _centred(a, None if a_zero_point is None else _per_row(a_zero_point))
    return jnp.matmul(a, _centred(b, b_zero_point), precision="highest")


def _convolved(
    x: Array,
    x_zero_point: Array | None,
    kernel: Array,
    kernel_zero_point: Array | None,
    attributes: dict[str, Any],
) -> Array:
    zero = None if kernel_zero_point is None else _spread(kernel_zero_point, kernel, 0, 0)
    with jax.default_matmul_precision("highest"):
        return conv(_centred(x, x_zero_point), _centred(kernel, zero), **attributes)
