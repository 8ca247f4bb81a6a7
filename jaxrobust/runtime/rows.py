"""Working on some of the rows, a tile at a time, so that the others cost nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from jaxrobust.arrays import AnyArray, put_rows, take_rows
from jaxrobust.program.compat import under_transformation
from jaxrobust.runtime import hosts
from jaxrobust.runtime.loops import Count, count_turns
from jaxrobust.runtime.placement import Placement

T = TypeVar("T")

Passes = Int[AnyArray, " 2"]
"""Forward passes, and backward ones."""

OnTile = Callable[[Placement, Any, Any, Bool[Array, " rows"]], tuple[T, Passes]]
"""Takes what all rows share, a tile's rows, and flags for those that do not merely fill it. Gives
per-row arrays, and the passes that it made for each row of the tile."""


def no_passes() -> Passes:
    """What a count of passes begins at."""
    return np.zeros(2, np.int32)


def map_rows(
    placement: Placement,
    fn: OnTile[T],
    shared: PyTree,
    rows: PyTree,
    chosen: Bool[AnyArray, " rows"],
    results: T,
    tiles: int = 1,
) -> tuple[T, Int[Array, "rows 2"]]:
    """Apply `fn` to the chosen rows. Each device takes its own, so no row moves.

    Args:
        placement: Where the rows are.
        fn: See `OnTile`.
        shared: What all rows share.
        rows: Per-row arrays.
        chosen: Flags for the rows to work on.
        results: Those of the rows that are not chosen. Their memory is reused, so nothing else
            may hold these arrays.
        tiles: How many of the kernel's tiles `fn` takes at once.

    Returns:
        The results, and the passes that each row is charged, for those that filled a tile too.
    """
    return placement.on_each_shard(_Tiles(fn, tiles), shared, (rows, chosen, results))


@dataclass(frozen=True)
class _Tiles:
    """`map_rows` on each shard. It is a value, so that a trace can be reused."""

    fn: OnTile[Any]
    tiles: int

    def __call__(self, placement: Placement, shared: PyTree, batch: PyTree) -> tuple[Any, Array]:
        rows, chosen, results = placement.put_rows(batch)
        order, count = placement.launch(_order, (), chosen)
        if not under_transformation():
            count = hosts.gather(count)
        width = self.tiles * placement.width

        def one_tile(turn: Count, carry: tuple[Any, Passes]) -> tuple[Any, Passes]:
            results, passes = carry
            tile, real, index = placement.launch(_Gather(self.tiles), turn, (rows, order))
            found, each = self.fn(placement, shared, tile, real)
            results = placement.update(_scatter, results, (index, found))
            return results, passes + each * np.int32(width * placement.shards)

        start = results, no_passes()
        (results, passes), _ = count_turns(one_tile, start, -(-count.max() // width))
        return results, placement.compute(share_out, passes, chosen)


def _order(placement: Placement, shared: tuple[()], chosen: Array) -> tuple[Array, Array]:
    return positions(chosen, len(chosen)), jnp.sum(chosen, dtype=jnp.int32, keepdims=True)


@dataclass(frozen=True)
class _Gather:
    tiles: int

    def __call__(self, placement: Placement, turn: Array, batch: Any) -> tuple[Any, Array, Array]:
        rows, order = batch
        width = self.tiles * placement.width
        places = turn * width + jnp.arange(width, dtype=jnp.int32)
        index = order.at[places].get(mode="fill", fill_value=len(order))
        return take_rows(rows, jnp.minimum(index, len(order) - 1)), index < len(order), index


def _scatter(placement: Placement, shared: tuple[()], batch: Any) -> Any:
    results, (index, found) = batch
    return put_rows(results, index, found)


def cut(placement: Placement, rows: T, size: int) -> list[T]:
    """Cut a few rows into tiles of `size`. The last is filled with the first rows again."""
    return placement.compute(_Cut(size), rows)


def join(placement: Placement, tiles: list[T], count: int) -> T:
    """Undo `cut`, and give every device all the rows."""
    return placement.compute_whole(_Join(count), tiles)


@dataclass(frozen=True)
class _Cut:
    size: int

    def __call__(self, rows: PyTree) -> list[PyTree]:
        count = len(jax.tree.leaves(rows)[0])
        starts = range(0, count, self.size)
        return [take_rows(rows, np.arange(start, start + self.size) % count) for start in starts]


@dataclass(frozen=True)
class _Join:
    count: int

    def __call__(self, tiles: list[PyTree]) -> PyTree:
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[: self.count], *tiles)


def positions(flags: Bool[Array, " n"], size: int) -> Int[Array, " size"]:
    """The indices of the first `size` true flags, padded with `len(flags)`."""
    seen = jnp.cumsum(flags, dtype=jnp.int32)
    method = "compare_all" if size * len(flags) <= 1 << 20 else "scan"
    wanted = jnp.arange(1, size + 1, dtype=jnp.int32)
    return jnp.searchsorted(seen, wanted, method=method).astype(jnp.int32)


def share_out(totals: Int[ArrayLike, " k"], rows: Bool[Array, " rows"]) -> Int[Array, "rows k"]:
    """Divide counts among some rows, so that no sum over a data set overflows."""
    each, left = jnp.divmod(jnp.asarray(totals, jnp.int32), jnp.maximum(rows.sum(), 1))
    # The first takes the remainder. Over sharded rows, XLA's cumsum takes quadratic time.
    is_first = jnp.arange(len(rows)) == rows.argmax()
    return (rows[:, None] * (each + is_first[:, None] * left)).astype(jnp.int32)
