"""Convolutions in the forms that XLA runs fastest on a CPU.

XLA's library kernels take only NHWC inputs with HWIO kernels and no input dilation. They also do
badly with few channels. Each form here gives the same result, up to the order of summation.
"""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxrobust.program import Step, Values
from jaxrobust.transforms.windows import Pads, Window, pad
from jaxrobust.transforms.winograd import winograd

Images = Float[Array, "rows height width channels"]
Kernel = Float[Array, "height width inputs outputs"]
Pair = Sequence[int]

_LAYOUT = ("NHWC", "HWIO", "NHWC")
_FEW_INPUTS = 4
_FEW_OUTPUTS = 4
_MANY_CHANNELS = 64
"""From here on, multiplying costs more than moving values about."""
_MOST_TAPS = 25
_BAND_WASTE = 48
"""How many multiply-adds of a matmul cost as much as gathering one value into a patch."""


def convolution(step: Step, values: Values) -> list[Array] | None:
    """Rewrite a float32 `conv_general_dilated` over one or two spatial axes."""
    params, arrays = step.params, [value.aval for value in (*step.inputs, *step.outputs)]
    if (
        step.name != "conv_general_dilated"
        or params["batch_group_count"] != 1
        or any(a.ndim not in (3, 4) or a.dtype != np.float32 or not a.size for a in arrays)
    ):
        return None
    x, kernel, back = _to_channels_last(step, values)
    names = ("window_strides", "lhs_dilation", "rhs_dilation")
    strides, spread, dilation = ((1,) * (4 - x.ndim) + tuple(params[name]) for name in names)
    padding = ((0, 0),) * (4 - x.ndim) + tuple(params["padding"])
    if x.ndim == 3:
        x, kernel = x[:, None], kernel[None]

    groups = params["feature_group_count"]
    if groups > 1 or dilation != (1, 1) or (spread != (1, 1) and strides != (1, 1)):
        y = lax.conv_general_dilated(x, kernel, strides, padding, spread, dilation, _LAYOUT, groups)
    elif spread != (1, 1):
        y = _by_phases(x, kernel, spread, padding)
    else:
        y = _undilated(x, kernel, strides, padding)

    return [(y[:, 0] if len(back) == 3 else y).transpose(back)]


def without_winograd(step: Step, values: Values) -> list[Array] | None:
    """The fastest form that only reorders each sum, and so keeps its bound on rounding."""
    if step.name != "conv_general_dilated":
        return None
    inputs = step.inputs[1].aval.shape[step.params["dimension_numbers"].rhs_spec[1]]
    return (convolution if inputs < _MANY_CHANNELS else channels_last)(step, values)


def channels_last(step: Step, values: Values) -> list[Array] | None:
    """Transpose any convolution to channels last, and leave its arithmetic as it is."""
    if step.name != "conv_general_dilated":
        return None
    x, kernel, back = _to_channels_last(step, values)
    last = x.ndim - 1
    images = (0, last, *range(1, last))
    layout = lax.ConvDimensionNumbers(images, (last, last - 1, *range(last - 1)), images)
    # Without the barriers, XLA folds these transposes, or the model's own, into the convolution.
    (y,) = step.bind(list(map(lax.optimization_barrier, (x, kernel))), dimension_numbers=layout)
    return [lax.optimization_barrier(y).transpose(back)]


def _to_channels_last(step: Step, values: Values) -> tuple[Array, Array, list[int]]:
    """The operands, and the permutation that takes the result back."""
    (n, c, *space), (o, i, *taps), (out_n, out_c, *out_space) = step.params["dimension_numbers"]
    (x, kernel), back = values.read(step.inputs), np.argsort([out_n, *out_space, out_c]).tolist()
    return lax.transpose(x, (n, *space, c)), lax.transpose(kernel, (*taps, i, o)), back


def _undilated(x: Images, kernel: Kernel, strides: Pair, padding: Pads) -> Images:
    height, width, inputs, outputs = kernel.shape
    if (height, width, *strides) == (3, 3, 1, 1) and min(inputs, outputs) >= _MANY_CHANNELS:
        return winograd(x, kernel, padding)
    if height * width <= _MOST_TAPS:
        if x.shape[2] * outputs <= _BAND_WASTE * width and inputs <= 2 * _FEW_INPUTS:
            return _by_bands(x, kernel, strides, padding)
        if inputs <= _FEW_INPUTS or height * width == 1:
            return _by_patches(x, kernel, strides, padding)
        if outputs <= _FEW_OUTPUTS and tuple(strides) == (1, 1):
            return _by_taps(x, kernel, padding)
    x = pad(x, [(0, 0), *((min(low, 0), min(high, 0)) for low, high in padding), (0, 0)])
    padding = [(max(low, 0), max(high, 0)) for low, high in padding]
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=_LAYOUT)


def _by_phases(x: Images, kernel: Kernel, spread: Pair, padding: Pads) -> Images:
    """A dilated input, as in a stride's backward pass, without multiplying by its zeros.

    Outputs at the same position modulo the dilation use the same few taps. Each such phase becomes
    a group of output channels of one stride-1 convolution, and the phases are then interleaved.
    """
    kernel_pads, input_pads, crops = [], [], []
    for axis, (s, (low, high)) in enumerate(zip(spread, padding, strict=True)):
        size, length = kernel.shape[axis], x.shape[axis + 1]
        taps = -(-size // s)
        wanted = (length - 1) * s + 1 + low + high - size + 1
        before, skip = divmod(low - size + taps * s - s + 1 + s - 1, s)
        skip = s - 1 - skip
        blocks = -(-(wanted + skip) // s)
        kernel_pads.append((taps * s - size, 0))
        input_pads.append((before, blocks + taps - 1 - length - before))
        crops.append((-skip, wanted + skip - blocks * s))
    (sh, sw), (*_, inputs, outputs) = spread, kernel.shape
    kernel = pad(kernel, [*kernel_pads, (0, 0), (0, 0)])
    th, tw = kernel.shape[0] // sh, kernel.shape[1] // sw
    kernel = kernel.reshape(th, sh, tw, sw, inputs, outputs)[:, ::-1, :, ::-1]
    if outputs < _MANY_CHANNELS:
        kernel = kernel.transpose(0, 2, 4, 1, 3, 5).reshape(th, tw, inputs, sh * sw * outputs)
        y = _undilated(x, kernel, (1, 1), input_pads)
    else:
        y = _phase_by_phase(x, kernel, input_pads, [added for added, _ in kernel_pads])
    rows, height, width, _ = y.shape
    y = y.reshape(rows, height, width, sh, sw * outputs).transpose(0, 1, 3, 2, 4)
    return pad(y.reshape(rows, height * sh, width * sw, outputs), [(0, 0), *crops, (0, 0)])


def _phase_by_phase(x: Images, kernel: Array, padding: Pads, added: Pair) -> Images:
    """Give each phase its own convolution, without the taps that padding `added` to the kernel."""
    (th, sh, tw, sw, _, _), ((top, bottom), (left, right)) = kernel.shape, padding
    phases = []
    for i, j in np.ndindex(sh, sw):
        down, across = int(i >= sh - added[0]), int(j >= sw - added[1])
        if down < th and across < tw:
            own = [(top - down, bottom), (left - across, right)]
            phases.append(_undilated(x, kernel[down:, i, across:, j], (1, 1), own))
        else:
            phases.append(jnp.zeros_like(phases[0]))
    return jnp.concatenate(phases, axis=-1)


def _by_patches(x: Images, kernel: Kernel, strides: Pair, padding: Pads) -> Images:
    """Few input channels: gather each window, and multiply once."""
    window = Window((1, *kernel.shape[:2], 1), (1, *strides, 1), [(0, 0), *padding, (0, 0)])
    return _matmul(jnp.concatenate(window.taps(x), axis=-1), kernel.reshape(-1, kernel.shape[3]))


def _by_taps(x: Images, kernel: Kernel, padding: Pads) -> Images:
    """Few output channels: multiply by all taps at once, and add up the shifted products."""
    height, width, inputs, outputs = kernel.shape
    matrix = kernel.transpose(0, 1, 3, 2).reshape(-1, inputs)
    products = lax.dot_general(matrix, x.reshape(-1, inputs), (((1,), (1,)), ((), ())))
    products = products.reshape(height, width, outputs, *x.shape[:3])
    (top, bottom), (left, right) = padding
    shifted = (
        pad(
            products[i, j],
            [(0, 0), (0, 0), (top - i, bottom + i + 1 - height), (left - j, right + j + 1 - width)],
        )
        for i, j in np.ndindex(height, width)
    )
    return jnp.transpose(functools.reduce(jnp.add, shifted), (1, 2, 3, 0))


def _by_bands(x: Images, kernel: Kernel, strides: Pair, padding: Pads) -> Images:
    """Narrow images with few channels: treat a line as one vector, and the kernel as a band."""
    rows, _, length, inputs = x.shape
    height, width, _, outputs = kernel.shape
    left, right = padding[1]
    starts = np.arange(-left, length + right - width + 1, strides[1])
    # under[t, p, w] is 1 where pixel p lies under tap t of window w.
    under = np.arange(length)[None, :, None] == starts + np.arange(width)[:, None, None]
    band = jnp.einsum("tpw,htio->hpiwo", under.astype(np.float32), kernel)
    window = Window((1, height, 1), (1, strides[0], 1), [(0, 0), padding[0], (0, 0)])
    lines = jnp.concatenate(window.taps(x.reshape(rows, -1, length * inputs)), axis=-1)
    y = _matmul(lines, band.reshape(math.prod(band.shape[:3]), -1))
    return y.reshape(rows, -1, len(starts), outputs)


def _matmul(x: Array, matrix: Array) -> Array:
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], -1)
