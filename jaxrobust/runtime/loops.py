"""Loops that are Python's on the host, and part of the one program under a trace."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxrobust.arrays import put_rows, take_rows
from jaxrobust.program.compat import under_transformation

C = TypeVar("C")
T = TypeVar("T")


def for_each(
    body: Callable[[C, Any], tuple[C, T]],
    carry: C,
    items: Sequence[Any],
    announce: Callable[[int], None] = lambda index: None,
) -> tuple[C, list[T]]:
    """Fold `body` over pytrees. Under a trace, neighbours that are alike are compiled once."""
    outputs: list[T] = []
    for _, alike in itertools.groupby(items, _likeness):
        group = list(alike)
        if len(group) > 1:
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *group)
            carry, each = lax.scan(body, carry, stacked)
            outputs += [take_rows(each, index) for index in range(len(group))]
        else:
            announce(len(outputs))
            carry, output = body(carry, group[0])
            outputs.append(output)
    return carry, outputs


def _likeness(item: Any) -> Any:
    leaves, structure = jax.tree.flatten(item)
    if under_transformation() and all(map(eqx.is_array_like, leaves)):
        return structure, [jnp.shape(leaf) for leaf in leaves]
    return object()


def repeat(condition: Callable[[C], Any], body: Callable[[C], C], carry: C) -> C:
    """`lax.while_loop`, which leaves the host in control where there is one."""
    if under_transformation():
        return lax.while_loop(condition, body, carry)
    while condition(carry):
        carry = body(carry)
    return carry


def map_rows(fn: Callable[[Any], T], rows: Any, chosen: Array, width: int) -> tuple[T, Array]:
    """Apply `fn` to the chosen rows, a tile at a time. The others get zeros, and cost nothing.

    Returns:
        The results, and how many rows `fn` was given, with those that filled the last tile.
    """
    n, fn = len(chosen), jax.jit(fn)
    width = min(width, n)
    order, tiles = positions(chosen, n + width), -(-jnp.sum(chosen, dtype=jnp.int32) // width)

    def tile(number: Array, results: T) -> T:
        index = lax.dynamic_slice_in_dim(order, number * width, width)
        return put_rows(results, index, fn(take_rows(rows, jnp.minimum(index, n - 1))))

    shapes = jax.eval_shape(fn, take_rows(rows, order[:width]))
    blank = jax.tree.map(lambda like: jnp.zeros((n, *like.shape[1:]), like.dtype), shapes)
    return lax.fori_loop(jnp.int32(0), tiles, tile, blank), tiles * width


def positions(flags: Bool[Array, " n"], size: int) -> Int[Array, " size"]:
    """The indices of the first `size` true flags, padded with `len(flags)`."""
    seen = jnp.cumsum(flags, dtype=jnp.int32)
    method = "compare_all" if size * len(flags) <= 1 << 20 else "scan"
    wanted = jnp.arange(1, size + 1, dtype=jnp.int32)
    return jnp.searchsorted(seen, wanted, method=method).astype(jnp.int32)


def share_out(totals: Int[Array, " k"], rows: Bool[Array, " rows"]) -> Int[Array, "rows k"]:
    """Divide counts evenly among some rows, so that no sum over a data set overflows."""
    place = jnp.cumsum(rows, dtype=jnp.int32)
    each, left = jnp.divmod(totals.astype(jnp.int32), jnp.maximum(place[-1], 1))
    return rows[:, None] * (each + (place[:, None] <= left))
