"""A 3x3 convolution with 4 multiplications for each output in place of 9.

This is Winograd's F(2x2, 3x3), from Lavin and Gray 2016 (arXiv 1509.09308). Larger tiles would save
more of them, and lose digits. This one rounds about as much as a direct sum.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrobust.transforms.windows import Pads, interleaved, pad

_INPUT = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], np.float32)
_KERNEL = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
_OUTPUT = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], np.float32)


def winograd(x: Array, kernel: Array, padding: Pads) -> Array:
    """Convolve NHWC images with a 3x3 HWIO kernel, at a stride of 1."""
    (rows, height, width, inputs), ((top, bottom), (left, right)) = x.shape, padding
    height, width = height + top + bottom - 2, width + left + right - 2
    down, across = -(-height // 2), -(-width // 2)
    x = pad(x, [(0, 0), (top, bottom + height % 2), (left, right + width % 2), (0, 0)])
    for axis, tiles in ((1, down), (3, across)):
        taps = [lax.slice_in_dim(x, i, i + 2 * tiles - 1, 2, axis) for i in range(4)]
        x = _mixed(_INPUT, taps, axis=0)

    kernel = jnp.einsum("ah,bw->bahw", _KERNEL, _KERNEL).reshape(16, 9) @ kernel.reshape(9, -1)
    y = x.reshape(16, -1, inputs) @ kernel.reshape(16, inputs, -1)

    a, b, c, d = _mixed(_OUTPUT, list(y.reshape(4, 4, rows, down, across, -1)), axis=4)
    y = interleaved([lax.collapse(phase, 2, 4) for phase in (a + b + c, b - c - d)], axis=1)
    return y[:, :height, :width]


def _mixed(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """`matrix @ parts`, along a new axis, as one elementwise loop."""
    columns = matrix.T.reshape(len(parts), -1, *[1] * (parts[0].ndim - axis))
    first, *others = (c * jnp.expand_dims(p, axis) for c, p in zip(columns, parts, strict=True))
    return sum(others, first)
