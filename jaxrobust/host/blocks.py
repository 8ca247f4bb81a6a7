"""A data set and its state, of which the devices hold one block at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.core.problem import Problem, Rows
from jaxrobust.core.search import begin
from jaxrobust.core.state import State
from jaxrobust.runtime.tiles import bucket
from jaxrobust.stages.round import COHORT
from jaxrobust.storage import files

T = TypeVar("T")

BLOCK_BYTES = 64 << 20
"""About the most of `x` that one device holds. A search keeps several arrays of that size."""


class Blocks:
    """A block stays on the devices until another is needed, so one that is alone never leaves.

    Attributes:
        indices: The rows of each block. A cohort is never parted.
        size: The rows that each is padded to, so that all share their compiled programs. One that
            is alone is padded on the devices to a bucket, and so shares them with other data sets.
    """

    def __init__(self, problem: Problem, folder: str | Path | None) -> None:
        rows, shards = problem.rows, problem.driver.placement.shards
        whole = problem.driver.placement.whole
        most = len(rows.x) if whole else shards * BLOCK_BYTES // rows.x[0].nbytes
        self.indices = _split(np.asarray(rows.ids), most)
        self._each = -(-max(map(len, self.indices)) // shards)
        self.size = shards * (self._each if whole or len(self.indices) > 1 else bucket(self._each))
        self._driver, self._shards, self._n = problem.driver, shards, len(rows.x)
        self._held: tuple[np.ndarray, Rows, State] | None = None
        self._stored: Any = None
        self._folder = folder if len(self.indices) > 1 else None
        self._begun, self._current = np.zeros(self._n, bool), True

    def visit(
        self, problem: Problem, index: np.ndarray, fn: Callable[[Problem, State], tuple[State, T]]
    ) -> T:
        """Update the state of some rows on the devices, and give what else `fn` returns."""
        if self._held is None or self._held[0] is not index:
            self._store(points=True)
            self._held, self._current = self._load(problem, index), False
        _, rows, before = self._held
        state, result = fn(replace(problem, rows=rows), before)
        self.hold(state)
        return result

    def hold(self, state: State) -> None:
        """Take a later state of the block that is on the devices."""
        assert self._held is not None
        index, rows, before = self._held
        self._held, self._current = (index, rows, state), self._current and state is before

    def state(self, *, points: bool = False) -> Any:
        """The state of all rows, as NumPy arrays. Points and race are current only if asked for."""
        self._store(points)
        return self._stored

    def padded(self, tree: T, index: np.ndarray) -> T:
        """Some rows of per-row arrays, with zeros after each device's share."""

        def pad(leaf: np.ndarray) -> np.ndarray:
            wide = np.zeros((self.size, *leaf.shape[1:]), leaf.dtype)
            wide[self._places(index, self.size)] = leaf[index]
            return wide

        return jax.tree.map(pad, tree)

    def spread(self, part: T, index: np.ndarray, into: T | None = None) -> T:
        """Undo `padded`, into arrays for all rows, which are zeros by default."""
        if into is None:
            into = jax.tree.map(lambda a: np.zeros((self._n, *a.shape[1:]), a.dtype), part)
        for whole, leaf in zip(jax.tree.leaves(into), jax.tree.leaves(part), strict=True):
            whole[index] = leaf[self._places(index, len(leaf))]
        return into

    def _places(self, index: np.ndarray, size: int) -> np.ndarray:
        shard, place = np.divmod(np.arange(len(index)), self._each)
        return shard * (size // self._shards) + place

    def _resized(self, tree: T, each: int) -> T:
        if self.size == self._shards * self._each:
            return tree
        return self._driver.compute(_Resize(self._shards, each), tree)

    def _load(self, problem: Problem, index: np.ndarray) -> tuple[np.ndarray, Rows, State]:
        put = problem.driver.put
        rows = put(take_rows(problem.rows, index).padded(self._shards * self._each))
        real = put(self.padded(problem.rows.real, index))
        rows = self._resized(rows, self.size // self._shards)._replace(real=real)
        if self._begun[index].all():
            return index, rows, put(self.padded(self._stored, index))
        self._begun[index] = True
        return index, rows, begin(replace(problem, rows=rows))

    def _store(self, points: bool) -> None:
        if self._held is None or (self._current and not points):
            return
        index, _, state = self._held
        if self._stored is None:
            self._stored = self.spread(jax.tree.map(_blank, state), index[:0])
            if self._folder is not None:
                like = self._stored.points
                with files.scratch(self._folder) as file:
                    mapped = np.memmap(file, like.dtype, "w+", shape=like.shape)
                self._stored = replace(self._stored, points=np.asarray(mapped))
        parts = (state, self._stored)
        part, whole = parts if points else (replace(each, points=None, race=None) for each in parts)
        part = self._resized(part, self._each)
        self.spread(self._driver.placement.fetch(part), index, whole)
        self._current = True


@dataclass(frozen=True)
class _Resize:
    """Cuts each device's rows to so many, or repeats its last. No row changes device."""

    shards: int
    each: int

    def __call__(self, tree: T) -> T:
        def resize(leaf: jax.Array) -> jax.Array:
            shares = leaf.reshape(self.shards, len(leaf) // self.shards, *leaf.shape[1:])
            extra = [(0, 0), (0, max(self.each - shares.shape[1], 0))] + [(0, 0)] * (leaf.ndim - 1)
            return jax.lax.collapse(jnp.pad(shares, extra, mode="edge")[:, : self.each], 0, 2)

        return jax.tree.map(resize, tree)


def _blank(leaf: jax.Array) -> np.ndarray:
    return np.zeros((0, *leaf.shape[1:]), leaf.dtype)


def _split(ids: np.ndarray, most: int) -> list[np.ndarray]:
    cohorts, sizes = np.unique(ids // COHORT, return_inverse=True, return_counts=True)[1:]
    block = (np.cumsum(sizes) - sizes)[cohorts] // max(most, 1)
    return [np.flatnonzero(block == number) for number in np.unique(block)]
