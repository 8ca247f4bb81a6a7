"""Views, copies, joins and fills."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrobust.importers import operations
from jaxrobust.importers.pytorch.graph import Call, Rule
from jaxrobust.importers.pytorch.rules.elementwise import cast

_MOST_SLICES = 16
"""A longer window is gathered, so that the program stays short."""

_LONGEST_PERMUTED = 256


def _same(call: Call, x: Array) -> Array:
    return x


def _reshape(call: Call, x: Array, *_: Any) -> Array:
    return x.reshape(call.shape)


def _expand(call: Call, x: Any, *_: Any) -> Array:
    return jnp.broadcast_to(cast(x, call.dtype), call.shape)


def _filled(value: float) -> Rule:
    return lambda call, *_: jnp.full(call.shape, value, call.dtype)


def _transpose(call: Call, x: Array, first: int = 0, second: int = -1) -> Array:
    return jnp.swapaxes(x, first, second) if x.ndim else x


def _slice(
    call: Call, x: Array, axis: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    start, end, _ = slice(start, end).indices(x.shape[axis])
    return lax.slice_in_dim(x, start, max(start, end), step, axis % x.ndim)


def _select(call: Call, x: Array, axis: int, index: int) -> Array:
    return lax.index_in_dim(x, index, axis % x.ndim, keepdims=False)


def _split(call: Call, x: Array, _: Any, axis: int = 0) -> list[Array]:
    ends = np.cumsum([0, *(result.shape[axis] for result in call.results)]).tolist()
    return [_slice(call, x, axis, start, end) for start, end in itertools.pairwise(ends)]


def _unbind(call: Call, x: Array, axis: int = 0) -> list[Array]:
    return [_select(call, x, axis, index) for index in range(x.shape[axis])]


def _unfold(call: Call, x: Array, axis: int, size: int, step: int) -> Array:
    if not x.ndim:
        return jnp.broadcast_to(x, call.shape)
    axis %= x.ndim
    windows = call.shape[axis]
    if 0 < size <= _MOST_SLICES:
        taps = [
            _slice(call, x, axis, at, at + (windows - 1) * step + 1, step) for at in range(size)
        ]
        return jnp.stack(taps, axis=-1)
    places = np.arange(windows)[:, None] * step + np.arange(size)
    return jnp.moveaxis(jnp.take(x, places, axis, mode="clip"), axis + 1, -1)


def _as_strided(
    call: Call, x: Array, sizes: Sequence[int], strides: Sequence[int], start: int, own: Any
) -> Array:
    """`own` is the strides of `x`, and `start` counts from its first entry."""
    if x.shape == call.shape and not start and _spacing(x.shape, own) == _spacing(sizes, strides):
        return x
    order = sorted(range(x.ndim), key=lambda axis: -own[axis])
    stored = x.transpose(order)
    dense = [math.prod(stored.shape[axis + 1 :]) for axis in range(x.ndim)]
    places = sum(map(np.multiply, np.indices(sizes, sparse=True), strides), np.array(start))
    gaps = _spacing(stored.shape, dense) != _spacing(stored.shape, [own[axis] for axis in order])
    if gaps or np.any((places < 0) | (places >= x.size)):
        raise NotImplementedError("it reads memory outside its tensor")
    return stored.ravel()[places]


def _spacing(sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    return [stride for size, stride in zip(sizes, strides, strict=True) if size > 1]


def _concatenate(call: Call, parts: Sequence[Array], axis: int = 0) -> Array:
    kept = [cast(part, call.dtype) for part in parts if part.size]
    return jnp.concatenate(kept, axis) if kept else jnp.zeros(call.shape, call.dtype)


def _roll(call: Call, x: Array, shifts: Sequence[int], axes: Sequence[int] = ()) -> Array:
    if not axes:
        return jnp.roll(x, shifts[0])
    for shift, axis in zip(shifts, axes, strict=True):
        if x.dtype != jnp.float32 or x.shape[axis] > _LONGEST_PERMUTED:
            x = jnp.roll(x, shift, axis)
            continue
        # XLA fuses an unrolled loop of slices into copies of itself, and then compiles for many
        # minutes. It does not fuse through a product, which is exact for finite values.
        moves = jnp.roll(jnp.eye(x.shape[axis], dtype=x.dtype), shift, 1)
        x = jnp.moveaxis(jnp.tensordot(x, moves, (axis, 0), precision="highest"), -1, axis)
    return x


def _padded(mode: operations.PadMode) -> Rule:
    def rule(call: Call, x: Array, amounts: Sequence[int], value: float = 0) -> Array:
        pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
        return operations.pad(x, pairs[::-1], mode, value)

    return rule


def _view_as_dtype(call: Call, x: Array, _: Any) -> Array:
    return x.view(call.dtype)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh", "prims::view_of"), _same),
    **dict.fromkeys(("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(
        ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"), _split
    ),
    **dict.fromkeys(("zero", "zeros_like", "new_zeros", "empty_like", "new_empty"), _filled(0)),
    **dict.fromkeys(("ones_like", "new_ones"), _filled(1)),
    **dict.fromkeys(("copy", "fill", "full_like"), lambda call, _, x, *__: _expand(call, x)),
    **{f"reflection_pad{n}d": _padded("reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d": _padded("edge") for n in (1, 2, 3)},
    "as_strided": _as_strided,
    "cat": _concatenate,
    "constant_pad_nd": _padded("constant"),
    "diagonal": lambda call, x, offset=0, first=0, second=1: jnp.diagonal(x, offset, first, second),
    "expand": _expand,
    "flip": lambda call, x, axes: jnp.flip(x, tuple(axes)) if x.ndim else x,
    "new_empty_strided": _filled(0),
    "new_full": lambda call, x, sizes, value: _expand(call, value),
    "permute": lambda call, x, axes: x.transpose(axes),
    "prims::broadcast_in_dim": lambda call, x, shape, axes: lax.broadcast_in_dim(x, shape, axes),
    "repeat": lambda call, x, counts: jnp.tile(x, counts),
    "roll": _roll,
    "select": _select,
    "slice": _slice,
    "stack": lambda call, parts, axis=0: jnp.stack([cast(p, call.dtype) for p in parts], axis),
    "t": _transpose,
    "transpose": _transpose,
    "tril": lambda call, x, diagonal=0: jnp.tril(x, diagonal),
    "triu": lambda call, x, diagonal=0: jnp.triu(x, diagonal),
    "unbind": _unbind,
    "unfold": _unfold,
    "view.dtype": _view_as_dtype,
    "view_as_complex": lambda call, x: lax.complex(x[..., 0], x[..., 1]),
    "view_as_real": lambda call, x: jnp.stack([x.real, x.imag], axis=-1),
}
