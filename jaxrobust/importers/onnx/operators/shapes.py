"""Operators that read, make or rearrange shapes."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrobust.importers.onnx.operators.table import choose, operator


@operator("Shape")
def _shape(x: Array, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def _size(x: Array) -> np.ndarray:
    return np.array(x.size, np.int64)


@operator("ConstantOfShape", static=("shape",))
def _constant_of_shape(shape: Sequence[int], *, value: Array | None = None) -> Array:
    return jnp.full(shape, np.float32(0) if value is None else value.reshape(()))


@operator("Range", static=("start", "limit", "delta"))
def _range(
    start: np.ndarray, limit: np.ndarray, delta: np.ndarray, *, stash_type: int = 1
) -> np.ndarray:
    return np.arange(start.item(), limit.item(), delta.item()).astype(start.dtype)


@operator("Reshape", static=("shape",))
def _reshape(x: Array, shape: Sequence[int], *, allowzero: int = 0) -> Array:
    kept = [
        x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)
    ]
    return jnp.reshape(x, kept)


@operator("Flatten")
def _flatten(x: Array, *, axis: int = 1) -> Array:
    return jnp.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", static=("axes",))
def _squeeze(x: Array, axes: Sequence[int] | None = None) -> Array:
    return jnp.squeeze(x, axes)


@operator("Unsqueeze", static=("axes",))
def _unsqueeze(x: Array, axes: Sequence[int]) -> Array:
    return jnp.expand_dims(x, axes)


@operator("Transpose")
def _transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    return jnp.transpose(x, perm)


@operator("Expand", static=("shape",))
def _expand(x: Array, shape: Sequence[int]) -> Array:
    return jnp.broadcast_to(x, np.broadcast_shapes(x.shape, shape))


@operator("Tile", static=("repeats",))
def _tile(x: Array, repeats: Sequence[int]) -> Array:
    return jnp.tile(x, repeats)


@operator("Concat")
def _concat(*parts: Array, axis: int) -> Array:
    return jnp.concatenate(parts, axis)


@operator("Split", static=("split",))
def _split(
    x: Array, split: Sequence[int] | None = None, *, axis: int = 0, num_outputs: int
) -> tuple[Array, ...]:
    if split is None:
        each = math.ceil(x.shape[axis] / num_outputs)
        split = [*[each] * (num_outputs - 1), x.shape[axis] - each * (num_outputs - 1)]
    ends = np.cumsum(split).tolist()
    return tuple(
        lax.slice_in_dim(x, end - size, end, axis=axis)
        for size, end in zip(split, ends, strict=True)
    )


@operator("DepthToSpace")
def _depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (rows, _, height, width), b = x.shape, blocksize
    depth, order = choose(
        {"DCR": ((b, b, -1), (0, 3, 4, 1, 5, 2)), "CRD": ((-1, b, b), (0, 1, 4, 2, 5, 3))},
        mode,
        "mode",
    )
    blocks = x.reshape(rows, *depth, height, width).transpose(order)
    return blocks.reshape(rows, -1, height * b, width * b)


@operator("SpaceToDepth")
def _space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (rows, channels, height, width), b = x.shape, blocksize
    order = choose({"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}, mode, "mode")
    blocks = x.reshape(rows, channels, height // b, b, width // b, b).transpose(order)
    return blocks.reshape(rows, -1, height // b, width // b)
