"""Baseline JPEG as libjpeg computes it, with a derivative (after Shin and Song 2017)."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxrobust.arrays import as_array, is_traced, setting, widen
from jaxrobust.errors import InputError
from jaxrobust.transforms.bpda import with_derivative
from jaxrobust.transforms.edges import edge_width, ripple

Subsampling = Literal["4:2:0", "4:2:2", "4:4:4"]
SUBSAMPLINGS: dict[Subsampling, tuple[int, int]] = {
    "4:2:0": (2, 2),
    "4:2:2": (1, 2),
    "4:4:4": (1, 1),
}
"""How many rows and columns of pixels share one sample of colour."""

_SIDE = 8
# Tables K.1 and K.2 of ITU-T T.81.
_LUMA_STEPS = np.array(
    [
        [16, 11, 10, 16, 24, 40, 51, 61],
        [12, 12, 14, 19, 26, 58, 60, 55],
        [14, 13, 16, 24, 40, 57, 69, 56],
        [14, 17, 22, 29, 51, 87, 80, 62],
        [18, 22, 37, 56, 68, 109, 103, 77],
        [24, 35, 55, 64, 81, 104, 113, 92],
        [49, 64, 78, 87, 103, 121, 120, 101],
        [72, 92, 95, 98, 112, 100, 103, 99],
    ]
)
_CHROMA_STEPS = np.pad(
    [[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]],
    (0, 4),
    constant_values=99,
)
_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]], np.float32
)
_TO_RGB = np.linalg.inv(_TO_YCBCR)
_DCT = np.cos(np.outer(np.arange(_SIDE), np.arange(_SIDE) + 0.5) * np.pi / _SIDE)
_DCT = (_DCT / np.linalg.norm(_DCT, axis=1, keepdims=True)).astype(np.float32)


def differentiable_jpeg(
    x: Float[ArrayLike, "*rows height width channels"],
    quality: ArrayLike = 75,
    *,
    subsampling: Subsampling = "4:2:0",
    channel_axis: int = -1,
    reach: ArrayLike = 4 / 255,
) -> Float[Array, "*rows height width channels"]:
    """Compress and decompress images, as Pillow, torchvision and OpenCV do, but differentiably.

    Its outputs are theirs to within rounding. Each coefficient's derivative is large only near the
    edge between two of its levels, and sharpens during an attack that has `smoothing`. Use it as
    the surrogate in `bpda`. `evaluate` does so by itself for a stage that behaves as JPEG.

    Args:
        x: Grey or RGB images, with values from 0 to 1.
        quality: From 1 to 100.
        subsampling: Of the colours. The default is that of all three libraries.
        channel_axis: -1, or -3 for channels first.
        reach: About how far the attack moves a pixel, such as the eps of `Linf`.

    Examples:
        >>> import jaxrobust as jrb
        >>> grey = jnp.full((1, 8, 8, 3), 128 / 255)
        >>> bool(jnp.allclose(jrb.differentiable_jpeg(grey, quality=10), grey))
        True
    """
    x = jnp.asarray(as_array(x, "x"))
    _require_images(x, subsampling, channel_axis)
    quality = jnp.asarray(setting(quality, "quality", low=1, high=100))
    move = 255 * jnp.asarray(setting(reach, "reach"))
    pixels = _to_bytes(255 * jnp.moveaxis(widen(x), channel_axis, -3))
    if pixels.shape[-3] == 1:
        decoded = _coded(pixels - 128, _steps(_LUMA_STEPS, quality), move) + 128
    else:
        decoded = _coded_in_colour(pixels, quality, SUBSAMPLINGS[subsampling], move)
    return jnp.moveaxis(_to_bytes(decoded) / 255, -3, channel_axis).astype(x.dtype)


def _require_images(x: Array, subsampling: str, channel_axis: int) -> None:
    if subsampling not in SUBSAMPLINGS:
        raise InputError(f"subsampling must be one of {list(SUBSAMPLINGS)}: got {subsampling!r}.")
    has_axis = x.ndim >= 3 and channel_axis in (-1, -3, x.ndim - 1, x.ndim - 3)
    if not has_axis or x.shape[channel_axis] not in (1, 3):
        raise InputError(
            f"JPEG needs images with 1 or 3 channels, but x has shape {x.shape} and channel_axis "
            f"is {channel_axis}. Pass channel_axis=-3 for channels first, and -1 for last."
        )
    if not jnp.issubdtype(x.dtype, jnp.floating) or (not is_traced(x) and np.max(x) > 2):
        raise InputError("JPEG needs floats from 0 to 1. Divide pixels of 0 to 255 by 255.")


def _coded_in_colour(rgb: Array, quality: Array, shared: tuple[int, int], move: Array) -> Array:
    *rows, _, height, width = rgb.shape
    planes = _rounded(_mixed(_TO_YCBCR, rgb))
    gains = np.linalg.norm(_TO_YCBCR, axis=1)
    luma = _coded(planes[..., :1, :, :] - 128, _steps(_LUMA_STEPS, quality), move * gains[0]) + 128

    chroma = _tiles(planes[..., 1:, :, :], *shared).mean((-3, -1))
    # In every other column, libjpeg rounds a half down.
    chroma = _rounded(chroma - np.float32(0.125) * (np.arange(chroma.shape[-1]) % 2 == 0))
    chroma_move = move * gains[1] / np.sqrt(np.prod(shared), dtype=np.float32)
    chroma = _coded(chroma, _steps(_CHROMA_STEPS, quality), chroma_move)
    full = (*rows, 2, chroma.shape[-2] * shared[0], chroma.shape[-1] * shared[1])
    chroma = jax.image.resize(chroma, full, "linear")[..., :height, :width]
    return _mixed(_TO_RGB, jnp.concatenate([luma, chroma], axis=-3))


def _coded(planes: Array, steps: Array, move: Array) -> Array:
    """Round the cosine transform of each block. The planes' values lie from -128 to 127."""
    height, width = planes.shape[-2:]
    steps = steps[:, None, :]
    with jax.default_matmul_precision("highest"):
        blocks = _tiles(planes, _SIDE, _SIDE)
        coefficients = jnp.einsum("ui,...aibj,vj->...aubv", _DCT, blocks, _DCT)
        levels = coefficients / steps
        soft = levels + ripple(levels + 0.5, edge_width() * move / steps)
        # libjpeg has coefficients in eighths, and rounds a half away from zero.
        exact = lax.round(jnp.round(8 * coefficients) / (8 * steps) * (1 + 1e-6))
        levels = with_derivative(exact, soft)
        blocks = jnp.einsum("ui,...aubv,vj->...aibj", _DCT, levels * steps, _DCT)
    whole = blocks.reshape(*planes.shape[:-2], blocks.shape[-4] * _SIDE, -1)
    return _to_bytes(whole[..., :height, :width] + 128) - 128


def _tiles(planes: Array, height: int, width: int) -> Array:
    """With axes (..., row of tiles, row in it, column of tiles, column in it). Edges repeat."""
    extra = [(0, -planes.shape[-2] % height), (0, -planes.shape[-1] % width)]
    planes = jnp.pad(planes, [(0, 0)] * (planes.ndim - 2) + extra, mode="edge")
    return planes.reshape(*planes.shape[:-2], -1, height, planes.shape[-1] // width, width)


def _steps(table: np.ndarray, quality: Array) -> Array:
    """The table at a quality, as libjpeg scales it."""
    quality = jnp.round(quality).astype(jnp.int32)
    percent = jnp.where(quality < 50, 5000 // quality, 200 - 2 * quality)
    return jnp.clip((table * percent + 50) // 100, 1, 255).astype(jnp.float32)


def _mixed(matrix: np.ndarray, planes: Array) -> Array:
    return jnp.einsum("dc,...chw->...dhw", matrix, planes, precision="highest")


def _rounded(x: Array) -> Array:
    return with_derivative(jnp.floor(x + 0.5), x)


def _to_bytes(x: Array) -> Array:
    """Black and white keep their whole derivative, which a plain clip would halve."""
    rounded = jnp.floor(x + 0.5)
    clipped = jnp.clip(rounded, 0, 255)
    return with_derivative(clipped, jnp.clip(x, -0.5, 255.5))
