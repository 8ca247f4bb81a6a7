"""Reductions, and choices of the largest entries."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrobust.arrays import widen
from jaxrobust.importers.onnx.dtypes import in_float32
from jaxrobust.importers.onnx.operators.table import operator


def _extremes(dtype: np.dtype) -> tuple[Any, Any]:
    """The least and the greatest value, which a reduction over nothing gives."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == np.bool_ else (-np.inf, np.inf)


def _max(x: Array, **options: Any) -> Array:
    return jnp.max(x, **options, initial=None if x.size else _extremes(x.dtype)[0])


def _min(x: Array, **options: Any) -> Array:
    return jnp.min(x, **options, initial=None if x.size else _extremes(x.dtype)[1])


def l2_norm(x: Array, **options: Any) -> Array:
    """Its derivative at zero is zero, where that of a square root would make it NaN."""
    squares = jnp.sum(x * x, **options)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "ReduceL1": lambda x, **options: jnp.sum(jnp.abs(x), **options),
    "ReduceL2": l2_norm,
    "ReduceLogSumExp": lambda x, **options: jax.nn.logsumexp(widen(x), **options),
    "ReduceMax": _max,
    "ReduceMean": jnp.mean,
    "ReduceMin": _min,
    "ReduceProd": jnp.prod,
    "ReduceSum": jnp.sum,
    "ReduceSumSquare": lambda x, **options: jnp.sum(x * x, **options),
}


def _reduce(
    function: Callable[..., Array],
    x: Array,
    /,
    axes: Sequence[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Array:
    axis = tuple(axes or (() if noop_with_empty_axes else range(x.ndim)))
    return function(x, axis=axis, keepdims=bool(keepdims))


def _position(
    function: Callable[..., Array],
    x: Array,
    /,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Array:
    if select_last_index:
        return x.shape[axis] - 1 - function(jnp.flip(x, axis), axis, keepdims=bool(keepdims))
    return function(x, axis, keepdims=bool(keepdims))


for _name, _function in _REDUCTIONS.items():
    operator(_name, static=("axes",))(in_float32(functools.partial(_reduce, _function)))
operator("ArgMax")(functools.partial(_position, jnp.argmax))
operator("ArgMin")(functools.partial(_position, jnp.argmin))


@operator("TopK", static=("k",))
def _top_k(
    x: Array, k: int | list[int], *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    """The order is free where `sorted` is 0, so it is sorted then too."""
    reverse = jnp.invert if jnp.issubdtype(x.dtype, jnp.integer) else jnp.negative
    scores = jnp.moveaxis(x if largest else reverse(x), axis, -1)
    best, indices = lax.top_k(scores, np.asarray(k).item())
    values, indices = best if largest else reverse(best), indices.astype(int)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis)


@operator("CumSum", static=("axis",))
@in_float32
def _cumsum(x: Array, axis: int | list[int], *, exclusive: int = 0, reverse: int = 0) -> Array:
    axis = np.asarray(axis).item() % x.ndim
    if exclusive:
        shift = (-1, 1, 0) if reverse else (1, -1, 0)
        x = lax.pad(x, x.dtype.type(0), [shift if a == axis else (0, 0, 0) for a in range(x.ndim)])
    return lax.cumsum(x, axis, reverse=bool(reverse))
