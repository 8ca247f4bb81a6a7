"""Operators that pick entries out, or put them in."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.importers.onnx.dtypes import in_float32
from jaxrobust.importers.onnx.operators.table import choose, operator

_UPDATES = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


@operator("Slice", static=("starts", "ends", "axes", "steps"))
def _slice(
    x: Array,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Array:
    index = [slice(None)] * x.ndim
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards from before the first entry, ONNX takes that entry, and Python does not.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


@operator("Gather")
def _gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return jnp.take(x, indices, axis)


@operator("GatherElements")
def _gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return jnp.asarray(x)[_elements(indices, axis)]


@operator("GatherND")
def _gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    if batch_dims:
        return jax.vmap(lambda x, i: _gather_nd(x, i, batch_dims=batch_dims - 1))(x, indices)
    return jnp.asarray(x)[jnp.unstack(indices, axis=-1)]


@operator("ScatterElements")
@in_float32
def _scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    return _updated(x, _elements(indices, axis), updates, reduction)


@operator("ScatterND")
@in_float32
def _scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return _updated(x, jnp.unstack(indices, axis=-1), updates, reduction)


@operator("OneHot", static=("depth",))
def _one_hot(indices: Array, depth: float | list[float], values: Array, *, axis: int = -1) -> Array:
    classes = int(np.reshape(depth, ()))
    indices = indices.astype(int)
    indices = jnp.where(indices < 0, indices + classes, indices)
    return jnp.where(jax.nn.one_hot(indices, classes, dtype=bool, axis=axis), values[1], values[0])


@operator("Trilu")
def _trilu(x: Array, k: Array | int = 0, *, upper: int = 1) -> Array:
    diagonal = jnp.arange(x.shape[-1]) - jnp.arange(x.shape[-2])[:, None]
    return jnp.where(diagonal >= k if upper else diagonal <= k, x, jnp.zeros_like(x))


def _elements(indices: Array, axis: int) -> tuple[Array, ...]:
    """An index that is `indices` along one axis, and each entry's own place along the others."""
    places = list(jnp.indices(indices.shape, sparse=True))
    places[axis] = indices
    return tuple(places)


def _updated(x: Array, index: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    if reduction == "mean":
        totals = _updated(x, index, updates, "add")
        counts = jnp.ones(x.shape, x.dtype).at[index].add(1)
        return totals // counts if jnp.issubdtype(x.dtype, jnp.integer) else totals / counts
    return getattr(jnp.asarray(x).at[index], choose(_UPDATES, reduction, "reduction"))(updates)
