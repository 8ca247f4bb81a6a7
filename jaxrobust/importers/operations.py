"""Convolution, pooling and padding as PyTorch and ONNX define them, with channels first.

A window slides over the last axes of an array, one for each of its sizes. Padding is a (low, high)
pair for each of those axes. Everything is a plain `lax` operation that the transforms recognise.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxrobust.arrays import widen

Sizes = Sequence[int]
Pads = Sequence[tuple[int, int]]
PadMode = Literal["constant", "reflect", "edge", "wrap"]


def convolution(
    x: Float[Array, "rows inputs *space"],
    kernel: Float[Array, "outputs inputs_per_group *taps"],
    bias: Float[Array, " outputs"] | None = None,
    *,
    strides: Sizes,
    padding: Pads,
    dilation: Sizes,
    groups: int = 1,
) -> Float[Array, "rows outputs *new_space"]:
    """A cross-correlation over any number of spatial axes."""
    y = lax.conv_general_dilated(
        x, kernel, strides, padding, rhs_dilation=dilation, feature_group_count=groups
    )
    return _add_bias(y, bias)


def transposed_convolution(
    x: Float[Array, "rows inputs *space"],
    kernel: Float[Array, "inputs outputs_per_group *taps"],
    bias: Float[Array, " outputs"] | None = None,
    *,
    strides: Sizes,
    padding: Pads,
    output_padding: Sizes,
    dilation: Sizes,
    groups: int = 1,
) -> Float[Array, "rows outputs *new_space"]:
    """The transpose of `convolution`. `padding` crops the result, and `output_padding` adds."""
    inputs, outputs, *taps = kernel.shape
    kernel = kernel.reshape(groups, inputs // groups, outputs, *taps).swapaxes(1, 2)
    kernel = jnp.flip(kernel.reshape(-1, inputs // groups, *taps), tuple(range(2, x.ndim)))
    margins = [
        (span - 1 - low, span - 1 - high + extra)
        for span, (low, high), extra in zip(
            _spans(taps, dilation), padding, output_padding, strict=True
        )
    ]
    y = lax.conv_general_dilated(
        x, kernel, (1,) * len(taps), margins, strides, dilation, feature_group_count=groups
    )
    return _add_bias(y, bias)


def max_pool(
    x: Array,
    sizes: Sizes,
    *,
    strides: Sizes,
    padding: Pads,
    dilation: Sizes,
    ceil_mode: bool = False,
) -> Array:
    """The greatest value in each window. `ceil_mode` keeps a last window that overhangs."""
    if ceil_mode:
        padding = _with_overhang(x.shape, sizes, strides, padding, dilation)
    lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    if any(step != 1 for step in dilation):  # JAX has no gradient for a dilated reduce_window.
        taps = window_taps(pad(x, padding, value=lowest), sizes, strides, dilation)
        return functools.reduce(lambda best, tap: jnp.where(tap > best, tap, best), taps)
    return _reduce_window(x, lowest, lax.max, sizes, strides, padding)


def average_pool(
    x: Array,
    sizes: Sizes,
    *,
    strides: Sizes,
    padding: Pads,
    dilation: Sizes,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Array:
    """The mean of each window. What overhangs the padding in `ceil_mode` is never counted."""
    extended = _with_overhang(x.shape, sizes, strides, padding, dilation) if ceil_mode else padding
    wide = widen(x)  # A sum overflows in half precision where its mean does not.
    if any(step != 1 for step in dilation):
        taps = window_taps(pad(wide, extended), sizes, strides, dilation)
        total = functools.reduce(jnp.add, taps)
    else:
        total = _reduce_window(wide, 0, lax.add, sizes, strides, extended)
    if divisor is not None:
        return (total / divisor).astype(x.dtype)
    counts = np.ones(())
    for axis, (low, high) in enumerate(padding):
        length, windows = x.shape[axis - len(sizes)], total.shape[axis - len(sizes)]
        at = np.arange(windows)[:, None] * strides[axis] + np.arange(sizes[axis]) * dilation[axis]
        first, end = (0, low + length + high) if count_padding else (low, low + length)
        counts = counts[..., None] * ((first <= at) & (at < end)).sum(axis=1)
    mean = total / lax.broadcast_to_rank(jnp.asarray(counts, total.dtype), total.ndim)
    return mean.astype(x.dtype)


def pad(x: Array, padding: Pads, mode: PadMode = "constant", value: Any = 0) -> Array:
    """Pad the last axes. A negative amount crops.

    Examples:
        >>> pad(jnp.arange(4), [(2, -1)], "reflect").tolist()
        [2, 1, 0, 1, 2]
    """
    padding = [(0, 0)] * (x.ndim - len(padding)) + [(int(low), int(high)) for low, high in padding]
    if mode != "constant":
        x = jnp.pad(x, np.maximum(padding, 0), mode)
        padding = [(min(low, 0), min(high, 0)) for low, high in padding]
    if not np.any(padding):
        return x
    return lax.pad(x, jnp.asarray(value, x.dtype), [(low, high, 0) for low, high in padding])


def window_taps(x: Array, sizes: Sizes, strides: Sizes, dilation: Sizes) -> list[Array]:
    """For each offset in a window, in row-major order, the value that every window sees there."""
    lengths = x.shape[x.ndim - len(sizes) :]
    cuts = [
        [slice(at, at + length - span + 1, stride) for at in range(0, span, step)]
        for length, span, stride, step in zip(
            lengths, _spans(sizes, dilation), strides, dilation, strict=True
        )
    ]
    return [x[(..., *cut)] for cut in itertools.product(*cuts)]


def _spans(sizes: Sizes, dilation: Sizes) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(sizes, dilation, strict=True)]


def _with_overhang(
    shape: Sizes, sizes: Sizes, strides: Sizes, padding: Pads, dilation: Sizes
) -> Pads:
    """Padding that makes room for a last, partial window, unless that would start past the data."""
    extended = []
    for length, span, stride, (low, high) in zip(
        shape[-len(sizes) :], _spans(sizes, dilation), strides, padding, strict=True
    ):
        last_start = -(-(low + length + high - span) // stride) * stride
        if last_start >= low + length:
            last_start -= stride
        extended.append((low, max(high, last_start + span - low - length)))
    return extended


def _reduce_window(
    x: Array, identity: Any, operation: Any, sizes: Sizes, strides: Sizes, padding: Pads
) -> Array:
    ones = (1,) * (x.ndim - len(sizes))
    margins = [(0, 0)] * len(ones) + list(padding)
    start = np.array(identity, x.dtype)
    return lax.reduce_window(x, start, operation, (*ones, *sizes), (*ones, *strides), margins)


def _add_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + bias.reshape(1, -1, *(1,) * (y.ndim - 2))
