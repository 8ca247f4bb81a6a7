"""A data set and its state, of which the devices hold one block at a time."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.core.problem import Problem, Rows
from jaxrobust.core.search import begin
from jaxrobust.core.state import State
from jaxrobust.stages.round import COHORT
from jaxrobust.storage import files

T = TypeVar("T")

BLOCK_BYTES = 64 << 20
"""About the most of `x` that one device holds. A search keeps several arrays of that size."""


class Blocks:
    """A block stays on the devices until another is needed, so one that is alone never leaves.

    Attributes:
        indices: The rows of each block. A cohort is never parted.
        size: The rows that each is padded to, so that all share their compiled programs.
    """

    def __init__(self, problem: Problem, folder: str | Path | None) -> None:
        rows, shards = problem.rows, problem.driver.placement.shards
        self.indices = _split(np.asarray(rows.ids), shards * BLOCK_BYTES // rows.x[0].nbytes)
        self.size = -(-max(map(len, self.indices)) // shards) * shards
        self._placement, self._n = problem.driver.placement, len(rows.x)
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
            self._held = self._load(problem, index)
        state, result = fn(replace(problem, rows=self._held[1]), self._held[2])
        self._held, self._current = (index, self._held[1], state), False
        return result

    def state(self, *, points: bool = False) -> Any:
        """The state of all rows, as NumPy arrays. Points and race are current only if asked for."""
        self._store(points)
        return self._stored

    def padded(self, tree: T, index: np.ndarray) -> T:
        """Some rows of per-row arrays, followed by zeros."""

        def pad(leaf: np.ndarray) -> np.ndarray:
            return np.pad(leaf[index], [(0, self.size - len(index))] + [(0, 0)] * (leaf.ndim - 1))

        return jax.tree.map(pad, tree)

    def spread(self, part: T, index: np.ndarray, into: T | None = None) -> T:
        """Undo `padded`, into arrays for all rows, which are zeros by default."""
        if into is None:
            into = jax.tree.map(lambda a: np.zeros((self._n, *a.shape[1:]), a.dtype), part)
        for whole, leaf in zip(jax.tree.leaves(into), jax.tree.leaves(part), strict=True):
            whole[index] = leaf[: len(index)]
        return into

    def _load(self, problem: Problem, index: np.ndarray) -> tuple[np.ndarray, Rows, State]:
        rows = problem.driver.put(take_rows(problem.rows, index).padded(self.size))
        if self._begun[index].all():
            return index, rows, problem.driver.put(self.padded(self._stored, index))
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
        self.spread(self._placement.fetch(part), index, whole)
        self._current = True


def _blank(leaf: jax.Array) -> np.ndarray:
    return np.zeros((0, *leaf.shape[1:]), leaf.dtype)


def _split(ids: np.ndarray, most: int) -> list[np.ndarray]:
    cohorts, sizes = np.unique(ids // COHORT, return_inverse=True, return_counts=True)[1:]
    block = (np.cumsum(sizes) - sizes)[cohorts] // max(most, 1)
    return [np.flatnonzero(block == number) for number in np.unique(block)]
