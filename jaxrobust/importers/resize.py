"""Resizing, one axis at a time, as PyTorch and ONNX define it.

The frameworks differ mainly in where each output pixel falls in the input. So the caller works out
those positions with NumPy, in input pixels, and the functions here read the array at them.
"""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array


def nearest(x: Array, axis: int, indices: np.ndarray) -> Array:
    """Read `x` along an axis at whole positions, which are clipped to its ends."""
    length = x.shape[axis]
    indices = np.clip(indices, 0, length - 1).astype(np.int32)
    repeats = len(indices) // length
    if np.array_equal(indices, np.repeat(np.arange(length), repeats)):
        return jnp.repeat(x, repeats, axis)  # Its gradient is a sum, where a gather's scatters.
    return jnp.take(x, indices, axis, mode="clip")


def interpolate(
    x: Array,
    axis: int,
    positions: np.ndarray,
    kernel: Literal["linear", "cubic"],
    *,
    cubic_coefficient: float = -0.75,
    stretch: float = 1.0,
    exclude_outside: bool = False,
) -> Array:
    """Read `x` along an axis at fractional positions.

    Args:
        x: A floating-point array.
        axis: The axis to resize.
        positions: Where each output pixel lies, with input pixel `i` centred on `i`.
        kernel: A triangle, or Keys' cubic.
        cubic_coefficient: The `a` of Keys' cubic.
        stretch: Widens the kernel. To antialias, give the factor by which the axis shrinks.
        exclude_outside: Whether taps beyond the ends are dropped, or else read the last pixel.

    Examples:
        >>> interpolate(jnp.array([0.0, 4.0]), 0, np.array([-1, 0.25]), "linear").tolist()
        [0.0, 1.0]
    """
    length, positions = x.shape[axis], np.asarray(positions, np.float64)[:, None]
    reach = int(np.ceil(stretch * (1 if kernel == "linear" else 2)))
    taps = np.floor(positions).astype(int) + np.arange(1 - reach, reach + 1)
    distance = np.abs(taps - positions) / stretch
    weights = (
        np.maximum(1 - distance, 0) if kernel == "linear" else _keys(distance, cubic_coefficient)
    )
    if exclude_outside:
        weights = weights * ((taps >= 0) & (taps < length))
    totals = weights.sum(axis=1, keepdims=True)
    matrix = np.zeros((len(positions), length))
    cells = np.arange(len(positions))[:, None], np.clip(taps, 0, length - 1)
    np.add.at(matrix, cells, weights / np.where(totals == 0, 1, totals))
    return mix(x, axis, matrix)


def mix(x: Array, axis: int, matrix: np.ndarray) -> Array:
    """Replace an axis with weighted sums along it, one for each row of `matrix`."""
    if np.array_equal(matrix, np.eye(x.shape[axis])):
        return x
    axis %= x.ndim
    # An accelerator's default precision would round the pixels by more than an attack moves them.
    y = jnp.tensordot(x, jnp.asarray(matrix, x.dtype), (axis, 1), precision=lax.Precision.HIGHEST)
    return jnp.moveaxis(y, -1, axis)


def _keys(distance: np.ndarray, a: float) -> np.ndarray:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))
