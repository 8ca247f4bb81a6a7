"""What the host adds around compiled programs: a journal, and a retry in less memory.

Under a trace it adds nothing, so the same stages are one pure program.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxrobust.arrays import take_rows, where_rows
from jaxrobust.program.compat import Jitted, under_transformation
from jaxrobust.runtime.pacing import numbered
from jaxrobust.runtime.placement import (
    Placement,
    Program,
    briefly_on_each_shard,
    on_each_shard,
    over_all_rows,
)
from jaxrobust.runtime.tiles import free_memory
from jaxrobust.storage.journal import Journal
from jaxrobust.storage.tensors import Arrays, digest

T = TypeVar("T")

Progress = Callable[[str, int, int], None]
"""Told a stage's name, how many of its jobs are done, and how many it has."""

_TILES_PER_CALL, _CALLS_PER_PASS = 32, 8
_OUT_OF_MEMORY = ("RESOURCE_EXHAUSTED", "Out of memory", "ALLOC_FAILED")


class Launch(NamedTuple):
    """A program for each shard, and its arguments on the devices.

    Attributes:
        jitted: Compiles it.
        placement: Where it runs, and in what tiles.
        goal_id: Tells the user's loss and success rule, as they are now, from any others.
        program: The program.
        shared: What all rows share.
        rows: Per-row arrays.
    """

    jitted: Jitted[Any]
    placement: Placement
    goal_id: Hashable
    program: Any
    shared: Any
    rows: Any


class _TooWideError(Exception):
    """The compiler says that a program needs so many times the memory that is free."""


class Driver:
    """Launches programs.

    Attributes:
        placement: Where. Its tile shrinks if memory runs out.
        journal: Keeps the result of each call of `in_parts`.
        stage: The name of the work under way.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement, self.journal, self.stage = placement, Journal(), ""
        self._sent: dict[int, tuple[Any, jax.Array]] = {}

    def announce(self, stage: str) -> None:
        """Say what is about to be done."""
        self.stage = stage

    def reached(self, problem: Any, state: Any, attack: Any) -> None:
        """Say what is known after an attack, in case the run goes no further."""

    def put(self, rows: T) -> T:
        """Give each device its rows. Those that are there already stay."""
        return rows if under_transformation() else self.placement.put(rows, by_rows=True)

    def compute(self, fn: Callable[..., T], *args: Any) -> T:
        """Compile and run a function of arrays whose results all have a row axis first."""
        return over_all_rows(self.placement.mesh, self.placement.axes, fn, *args)

    def launch(
        self, program: Program[T], goal_id: Hashable, shared: Any, rows: Any, most: int, brief: bool
    ) -> T:
        """Run `program` on each shard, unoptimised if `brief`, in tiles no wider than `most`."""
        jitted = briefly_on_each_shard if brief else on_each_shard
        if under_transformation():
            return jitted(self.placement.capped(most), goal_id, program, shared, rows)
        shared, rows = jax.tree.map(self._send_once, shared), self.put(rows)
        while True:
            placement = self.placement.capped(most)
            try:
                return self._run(Launch(jitted, placement, goal_id, program, shared, rows))
            except _TooWideError as error:
                (excess,) = error.args
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if not (_can_narrow(placement) and any(s in str(error) for s in _OUT_OF_MEMORY)):
                    raise
                excess = 2
            self.placement = self.placement.narrowed(int(placement.tile / excess))

    def in_parts(
        self, call: Callable[[Any], T], jobs: Any, real: Any, nothing: Callable[[], T]
    ) -> T:
        """`call(jobs)`, in parts that are each saved as they end.

        Args:
            call: Gives per-row arrays for a table of jobs.
            jobs: Flags, of shape (rows, columns).
            real: Flags for the rows that are not padding. A journal knows only those.
            nothing: Gives the result for rows that have no job.
        """
        if under_transformation():
            return call(jobs)
        jobs, real = self.placement.fetch((jobs, real))
        left, result = jobs & real[:, None], None
        while left.any() and (done := self._next_part(call, left, real, nothing, result is None)):
            rows, part = done
            left[rows] = False
            result = part if result is None else self.compute(where_rows, rows, part, result)
        return nothing() if result is None else result

    def _next_part(
        self,
        call: Callable[[Any], T],
        left: np.ndarray,
        real: np.ndarray,
        nothing: Callable[[], T],
        first: bool,
    ) -> tuple[np.ndarray, T] | None:
        """Some rows and their result, or `None` to go no further with a call that has some."""
        label = f"{self.stage} {digest(np.argwhere(left[real]))}"
        if (entry := self.journal.peek()) is not None and entry.label == label:
            self.journal.take()
            rows = np.isin(np.arange(len(left)), np.flatnonzero(real)[entry.arrays["rows"]])
            return rows, self.put(_restored(self.placement.fetch(nothing()), rows, entry.arrays))
        by_shard = left.sum(1).reshape(self.placement.shards, -1)
        most = max(_TILES_PER_CALL * self.placement.tile, by_shard.shape[1] // _CALLS_PER_PASS)
        rows = left.any(1) & (by_shard.cumsum(1) - by_shard < most).ravel()

        def keep(result: T) -> None:
            if self.journal.is_kept:
                part = numbered(take_rows(self.placement.fetch(result), rows))
                self.journal.append(label, part | {"rows": np.flatnonzero(rows[real])})

        return rows, self._work(functools.partial(call, left & rows[:, None]), keep, label, rows)

    def _work(
        self, call: Callable[[], T], keep: Callable[[T], None], label: str, rows: np.ndarray
    ) -> T:
        """Work out a part that the journal does not have."""
        keep(result := call())
        return result

    def _run(self, launch: Launch) -> Any:
        self._require_room(launch)
        return jax.block_until_ready(launch.jitted(*launch[1:]))

    def _require_room(self, launch: Launch) -> None:
        if _can_narrow(launch.placement) and (excess := _memory_share(*launch)) > 1:
            raise _TooWideError(excess)

    def _send_once(self, leaf: Any) -> jax.Array:
        """Weights are sent on their first launch. Holding each keeps its id from being reused."""
        if id(leaf) not in self._sent:
            self._sent[id(leaf)] = leaf, self.placement.put(leaf, by_rows=False)
        return self._sent[id(leaf)][1]


def _can_narrow(placement: Placement) -> bool:
    """One host that backed off alone would leave the others waiting for it."""
    return placement.tile > 1 and not placement.spans_hosts


def _memory_share(jitted: Jitted[Any], placement: Placement, *arguments: Any) -> float:
    """What the compiler says a program needs, over what is free. The call reuses its compiling."""
    if not (free := free_memory(placement.mesh.local_devices[0])):
        return 0
    needs = jitted.outermost.lower(placement, *arguments).compile().memory_analysis()
    return (needs.temp_size_in_bytes + needs.output_size_in_bytes) / free if needs else 0


def _restored(blank: T, rows: np.ndarray, arrays: Arrays) -> T:
    leaves, structure = jax.tree.flatten(jax.tree.map(np.array, blank))
    for number, leaf in enumerate(leaves):
        leaf[rows] = arrays[str(number)]
    return jax.tree.unflatten(structure, leaves)
