"""A data set and its state, of which the devices hold one block at a time."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.arrays import batch_shapes, take_rows
from jaxrobust.core.problem import Problem, within_memory
from jaxrobust.core.rows import Rows
from jaxrobust.core.search import begin
from jaxrobust.core.state import State
from jaxrobust.protocol.run import Step
from jaxrobust.runtime.tiles import bucket
from jaxrobust.stages.cohorts import COHORT
from jaxrobust.storage import files
from jaxrobust.storage.tensors import Arrays

T = TypeVar("T")

BLOCK_BYTES = 64 << 20
"""About the most of `x` that one device holds. A search keeps several arrays of that size."""


class Blocks:
    """Splits the rows into blocks of about `BLOCK_BYTES` a device, and keeps one on the devices.

    A block stays there until another is needed, so one that is alone never leaves.

    Attributes:
        indices: The rows of each block. A cohort, the rows that share a stage's budget, is never
            parted.
        size: The rows that each is padded to, so that all share their compiled programs. One that
            is alone is padded on the devices to a bucket, and so shares them with other data sets.
    """

    def __init__(self, problem: Problem, folder: str | Path | None) -> None:
        rows = problem.rows
        placement = self._placement = problem.placement
        shards = placement.shards
        most = len(rows.x) if placement.whole else shards * BLOCK_BYTES // rows.x[0].nbytes
        self.indices = _split(np.asarray(rows.ids), most)
        self._each = -(-max(map(len, self.indices)) // shards)
        is_bucketed = len(self.indices) == 1 and not placement.whole
        self.size = shards * (bucket(self._each) if is_bucketed else self._each)
        self._count = len(rows.x)
        self._folder = folder if len(self.indices) > 1 else None
        self._held: tuple[np.ndarray, Rows, State] | None = None
        self._stored: Any = None
        self._is_stored = True
        self._begun = np.zeros(self._count, bool)
        self._weights: dict[int, tuple[Any, jax.Array]] = {}

    def visit(self, problem: Problem, index: np.ndarray, step: Step[T]) -> T:
        """Update the state of some rows on the devices, and give what else `step` returns."""
        problem = problem.with_weights(self._send_once)
        if self._held is None or self._held[0] is not index:
            self._put_away()
            self._held = self._load(problem, index)
            self._is_stored = False
        _, rows, before = self._held
        state, result = step(replace(problem, rows=rows), before)
        self.hold(state)
        return result

    def trace(self, problem: Problem, step: Step[T]) -> T:
        """The shapes of what `visit` would give."""

        def result(rows: Rows, state: State) -> T:
            return step(replace(problem, rows=rows), state)[1]

        return jax.eval_shape(result, *batch_shapes((problem.rows, self.state()), self.size))

    def hold(self, state: State) -> None:
        """Take a later state of the block that is on the devices."""
        assert self._held is not None
        index, rows, before = self._held
        self._held = index, rows, state
        self._is_stored &= state is before

    def state(self, *, points: bool = False) -> Any:
        """The state of all rows, as NumPy arrays. Points and race are current only if asked for."""
        self._store(points)
        return self._stored

    def changes(self, before: State, after: State, index: np.ndarray) -> Arrays:
        """The rows of each array that differ between two states of a block, to save."""
        changes: Arrays = {}
        for number, pair in enumerate(zip(*map(jax.tree.leaves, (before, after)), strict=True)):
            if pair[0] is not pair[1]:
                old, new = self.unpadded(self._placement.fetch(pair), index)
                differs = (_bytes(old) != _bytes(new)).any(1)
                changes |= {f"changed {number}": differs, f"state {number}": new[differs]}
        return changes

    def apply_changes(self, index: np.ndarray, changes: Arrays) -> None:
        """Make the changes that `changes` gave."""
        self._put_away()
        for number, leaf in enumerate(jax.tree.leaves(self._stored)):
            if (differs := changes.get(f"changed {number}")) is not None:
                leaf[index[differs]] = changes[f"state {number}"]

    def places(self, index: np.ndarray, size: int | None = None) -> np.ndarray:
        """Where each of a block's rows lies among the padded ones."""
        shard, place = np.divmod(np.arange(len(index)), self._each)
        return shard * ((size or self.size) // self._placement.shards) + place

    def padded(self, tree: T, index: np.ndarray) -> T:
        """Some rows of arrays for all rows, with zeros after each device's share."""

        def pad(leaf: np.ndarray) -> np.ndarray:
            wide = np.zeros((self.size, *leaf.shape[1:]), leaf.dtype)
            wide[self.places(index)] = leaf[index]
            return wide

        return jax.tree.map(pad, tree)

    def unpadded(self, tree: T, index: np.ndarray) -> T:
        """A block's own rows."""
        return jax.tree.map(lambda leaf: leaf[self.places(index, len(leaf))], tree)

    def spread(self, part: T, index: np.ndarray, into: T | None = None) -> T:
        """Put a block's own rows in arrays for all rows, which are zeros by default."""
        if into is None:
            into = jax.tree.map(lambda a: np.zeros((self._count, *a.shape[1:]), a.dtype), part)
        for whole, leaf in zip(jax.tree.leaves(into), jax.tree.leaves(part), strict=True):
            whole[index] = leaf
        return into

    def _send_once(self, weight: Any) -> jax.Array:
        """Holding each weight keeps its id from being used again."""
        if id(weight) not in self._weights:
            self._weights[id(weight)] = weight, self._placement.put_whole(weight)
        return self._weights[id(weight)][1]

    def _resized(self, tree: T, each: int) -> T:
        shards = self._placement.shards
        if self.size == shards * self._each:
            return tree
        return self._placement.compute(_Resize(shards, each), tree)

    def _load(self, problem: Problem, index: np.ndarray) -> tuple[np.ndarray, Rows, State]:
        put = self._placement.put_rows
        shards = self._placement.shards
        rows = put(take_rows(problem.rows, index).padded(shards * self._each))
        real = put(self.padded(problem.rows.real, index))
        rows = self._resized(rows, self.size // shards)._replace(real=real)
        if self._begun[index].all():
            return index, rows, put(self.padded(self._stored, index))
        self._begun[index] = True
        return index, rows, within_memory(replace(problem, rows=rows), begin)[0]

    def _put_away(self) -> None:
        self._store(points=True)
        self._held = None

    def _store(self, points: bool) -> None:
        if self._held is None or (self._is_stored and not points):
            return
        index, _, state = self._held
        if self._stored is None:
            self._stored = self.spread(jax.tree.map(_blank, state), index[:0])
            if self._folder is not None:
                like = self._stored.points
                with files.scratch(self._folder) as file:
                    mapped = np.memmap(file, like.dtype, "w+", shape=like.shape)
                self._stored = replace(self._stored, points=np.asarray(mapped))
        part, whole = (replace(each, points=None, race=None) for each in (state, self._stored))
        if points:
            part = replace(state, points=self._resized(state.points, self._each))
            whole = self._stored
        self.spread(self.unpadded(self._placement.fetch(part), index), index, whole)
        self._is_stored = True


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


def _bytes(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)


def _blank(leaf: jax.Array) -> np.ndarray:
    return np.zeros((0, *leaf.shape[1:]), leaf.dtype)


def _split(ids: np.ndarray, most: int) -> list[np.ndarray]:
    cohorts, sizes = np.unique(ids // COHORT, return_inverse=True, return_counts=True)[1:]
    block = (np.cumsum(sizes) - sizes)[cohorts] // max(most, 1)
    return [np.flatnonzero(block == number) for number in np.unique(block)]
