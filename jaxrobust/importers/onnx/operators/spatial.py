"""Convolution, pooling and padding: ONNX's attributes, read for the shared operations."""

from collections.abc import Sequence
from typing import Any, get_args

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.importers import operations
from jaxrobust.importers.onnx.operators.table import choose, operator
from jaxrobust.importers.operations import PadMode, Pads, Sizes

_PAD_MODES: dict[str, PadMode] = {mode: mode for mode in get_args(PadMode)}


@operator("Conv")
def conv(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    **window: Any,
) -> Array:
    """`kernel_shape` only repeats what the kernel shows."""
    window = _window(x, kernel.shape[2:], **window)
    return operations.convolution(x, kernel, bias, groups=group, **window)


@operator("ConvTranspose")
def _conv_transpose(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    output_padding: Sizes | None = None,
    output_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    window = _window(x, kernel.shape[2:], dilations=dilations, pads=pads, strides=strides)
    output_padding = output_padding or [0] * (x.ndim - 2)
    if output_shape is None and _is_same(auto_pad):
        output_shape = [
            n * stride for n, stride in zip(x.shape[2:], window["strides"], strict=True)
        ]
    if output_shape is not None:
        axes = x.shape[2:], kernel.shape[2:], window["strides"], window["dilation"], output_padding
        excess = [
            (length - 1) * stride + (size - 1) * step + 1 + extra - wanted
            for length, size, stride, step, extra, wanted in zip(*axes, output_shape, strict=True)
        ]
        window["padding"] = _halved(excess, more_at_end=auto_pad == "SAME_UPPER")
    return operations.transposed_convolution(
        x, kernel, bias, output_padding=output_padding, groups=group, **window
    )


@operator("MaxPool")
def _max_pool(
    x: Array, *, kernel_shape: Sizes, ceil_mode: int = 0, storage_order: int = 0, **window: Any
) -> Array:
    """`storage_order` concerns only the second output, the indices, which is refused."""
    window = _window(x, kernel_shape, **window)
    return operations.max_pool(x, kernel_shape, ceil_mode=bool(ceil_mode), **window)


@operator("AveragePool")
def _average_pool(
    x: Array, *, kernel_shape: Sizes, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Array:
    window = _window(x, kernel_shape, **window)
    return operations.average_pool(
        x, kernel_shape, ceil_mode=bool(ceil_mode), count_padding=bool(count_include_pad), **window
    )


@operator("GlobalAveragePool")
def _global_average_pool(x: Array) -> Array:
    return jnp.mean(x, tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool")
def _global_max_pool(x: Array) -> Array:
    return jnp.max(x, tuple(range(2, x.ndim)), keepdims=True)


@operator("Pad", static=("pads", "axes"))
def _pad(
    x: Array,
    pads: Sizes,
    value: Array | float | None = None,
    axes: Sequence[int] | None = None,
    *,
    mode: str = "constant",
) -> Array:
    padding = [(0, 0)] * x.ndim
    for axis, pair in zip(axes or range(x.ndim), _pairs(pads), strict=True):
        padding[axis] = pair
    if mode == "constant":
        return operations.pad(x, padding, value=0 if value is None else jnp.reshape(value, ()))
    # What is cropped away must not be wrapped round or reflected.
    x = operations.pad(x, np.minimum(padding, 0).tolist())
    return operations.pad(x, np.maximum(padding, 0).tolist(), choose(_PAD_MODES, mode, "mode"))


def _window(
    x: Array,
    sizes: Sizes,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> dict[str, Any]:
    """The strides, padding and dilation of a sliding window."""
    strides, dilations = strides or [1] * len(sizes), dilations or [1] * len(sizes)
    padding = _pairs(pads or [0, 0] * len(sizes))
    if _is_same(auto_pad):
        missing = [
            max((length - 1) // stride * stride + (size - 1) * step + 1 - length, 0)
            for length, size, stride, step in zip(
                x.shape[2:], sizes, strides, dilations, strict=True
            )
        ]
        padding = _halved(missing, more_at_end=auto_pad == "SAME_UPPER")
    return {"strides": strides, "padding": padding, "dilation": dilations}


def _is_same(auto_pad: str) -> bool:
    kinds = {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}
    return choose(kinds, auto_pad, "auto_pad")


def _pairs(pads: Sizes) -> Pads:
    """ONNX lists every axis's start, and then every axis's end."""
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def _halved(totals: Sizes, more_at_end: bool) -> Pads:
    """Share out each axis's padding. A negative amount, which lengthens a result, goes last."""
    starts = [max(total, 0) // 2 if more_at_end else (max(total, 0) + 1) // 2 for total in totals]
    return [(start, total - start) for start, total in zip(starts, totals, strict=True)]
