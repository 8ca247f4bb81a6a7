"""Reading and writing at indices, and sorting."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrobust.importers.pytorch.graph import Call, Rule
from jaxrobust.importers.pytorch.rules.elementwise import cast

Indices = Sequence[Array | None]


def _subscript(indices: Indices) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(call: Call, x: Array, indices: Indices, values: Any, add: bool = False) -> Array:
    values, (*before, last) = cast(values, x.dtype), indices
    if not any(index is not None and index.dtype == bool for index in indices):
        places = x.at[_subscript(indices)]
        return places.add(values) if add else places.set(values)
    if last is None or values.size != 1 or any(index is not None for index in before):
        raise NotImplementedError("a boolean mask can be assigned only one value")
    mask = last.reshape(last.shape + (1,) * (x.ndim - len(before) - last.ndim))
    return jnp.where(mask, x + values.reshape(()) if add else values.reshape(()), x)


def _gather(call: Call, x: Array, axis: int, index: Array, *, sparse_grad: bool = False) -> Array:
    x, index = jnp.atleast_1d(x, index)
    crop = [slice(size) for size in index.shape]
    crop[axis] = slice(None)
    return jnp.take_along_axis(x[tuple(crop)], index, axis, mode="clip").reshape(call.shape)


def _scatter(
    call: Call, x: Array, axis: int, index: Array, source: Any, *, reduce: str = "set"
) -> Array:
    x, index = jnp.atleast_1d(x, index)
    source = cast(source, x.dtype)
    source = source[tuple(map(slice, index.shape))] if source.ndim else source
    places = list(jnp.indices(index.shape, sparse=True))
    places[axis] = index
    return getattr(x.at[tuple(places)], reduce)(source).reshape(call.shape)


def _index_select(call: Call, x: Array, axis: int, index: Array) -> Array:
    return jnp.take(jnp.atleast_1d(x), index.ravel(), axis, mode="clip").reshape(call.shape)


def _sort(
    call: Call, x: Array, dim: int = -1, descending: bool = False, *, stable: Any = None
) -> Any:
    if not x.ndim:
        return x, jnp.zeros((), int)
    return (
        lambda: jnp.sort(x, dim, descending=descending),
        lambda: jnp.argsort(x, dim, descending=descending),
    )


def _top_k(call: Call, x: Array, k: int, axis: int = -1, largest: bool = True, *_: Any) -> Any:
    last = jnp.moveaxis(jnp.atleast_1d(x), axis, -1)
    flip = jnp.negative if jnp.issubdtype(x.dtype, jnp.floating) else jnp.invert
    values, indices = lax.top_k(last if largest else flip(last), k)
    results = values if largest else flip(values), indices
    return [jnp.moveaxis(result, -1, axis).reshape(call.shape) for result in results]


def _kth_value(call: Call, x: Array, k: int, axis: int = -1, keepdim: bool = False) -> Any:
    def kth(ordered: Array) -> Array:
        return lax.index_in_dim(ordered, k - 1, axis % ordered.ndim).reshape(call.shape)

    x = jnp.atleast_1d(x)
    return lambda: kth(jnp.sort(x, axis)), lambda: kth(jnp.argsort(x, axis))


def _median(call: Call, x: Array, axis: int, keepdim: bool = False) -> Any:
    """The lower of the two middle values."""
    return _kth_value(call, x, (jnp.atleast_1d(x).shape[axis] + 1) // 2, axis)


def _search(
    call: Call,
    edges: Array,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
) -> Array:
    def search(edges: Array, x: Array) -> Array:
        return jnp.searchsorted(edges, x, side or ("right" if right else "left"))

    if edges.ndim == 1:
        return search(edges, x)
    return jnp.vectorize(search, signature="(n),(m)->(m)")(edges, x)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("index", "_unsafe_index"), lambda call, x, at: x[_subscript(at)]),
    **dict.fromkeys(("index_put", "_unsafe_index_put"), _index_put),
    "bucketize": lambda call, x, edges, **options: _search(call, edges, x, **options),
    "embedding": lambda call, table, index, *_: jnp.take(table, index, 0, mode="clip"),
    "gather": _gather,
    "index_select": _index_select,
    "kthvalue": _kth_value,
    "median.default": lambda call, x: _median(call, x.ravel(), 0)[0],
    "median.dim": _median,
    "scatter": _scatter,
    "scatter_add": lambda call, *args: _scatter(call, *args, reduce="add"),
    "searchsorted": _search,
    "sort": _sort,
    "topk": _top_k,
}
