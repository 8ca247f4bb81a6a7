"""Sending work from the host to the devices, in batches whose size does not grow with the data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.attacks.base import Attack
from jaxrobust.core.devices import Launcher
from jaxrobust.core.judge import Judgement, judge
from jaxrobust.core.pool import Best, Found, search
from jaxrobust.core.records import Cost
from jaxrobust.core.task import Rows, Task
from jaxrobust.core.tiles import Backend
from jaxrobust.errors import InputError
from jaxrobust.models.captured import Captured
from jaxrobust.threats.base import Threat

T = TypeVar("T")

_SHARD_BYTES = 32 << 20
_TILES_PER_CALL = 32


class Dispatcher:
    """Batches have one shape, so a kind of attack compiles once. They shrink if memory runs out.

    Args:
        launch: Where to run.
        x: The data set.
        most_jobs: The most jobs that one stage is expected to have.
        tile: A limit on the rows in a search's tile.

    Attributes:
        chunk: The rows in a plain forward pass.
        cost: All passes so far.
    """

    def __init__(self, launch: Launcher, x: Any, most_jobs: int, tile: int | None = None) -> None:
        if launch.traced:
            raise InputError("This runs on the host. Under jit or vmap, use jrb.run.")
        self.chunk, self.cost = launch.chunk(len(x)), Cost()
        self.launch = launch if tile is None else launch.narrowed(tile)
        self._row_bytes, self._most_jobs, self._widest = x[0].nbytes, most_jobs, launch.tile

    @property
    def capacity(self) -> int:
        """The jobs in one call: enough to keep the pools full, within a bound on memory."""
        tile, shards = self.launch.tile, self.launch.shards
        tiles = int(np.clip(_SHARD_BYTES // (tile * self._row_bytes), 2, _TILES_PER_CALL))
        return shards * min(tile * tiles, -(-self._most_jobs // shards))

    def room_for_copies(self) -> int:
        """How many searches of one batch fit in an accelerator's memory together."""
        shard = min(self.capacity // self.launch.shards, self.launch.tile)
        return 1 if self.launch.on_cpu else max(self._widest // shard, 1)

    def judge(self, task: Task, rows: Rows, points: Any, draws: int) -> Judgement:
        """Score a point for each row."""
        judged, passes = self._backing_off(
            task, lambda launch: judge(launch, task, rows, points, draws, self.chunk)
        )
        self.cost += Cost(passes)
        return judged

    def search(self, task: Task, attack: Attack, jobs: Rows, retire: bool) -> Best:
        """The best point of each job."""
        return self._in_batches(search, task, (attack, np.asarray(retire)), jobs)

    def search_together(
        self, task: Task, attacks: Sequence[Attack], threats: Sequence[Threat], jobs: Rows
    ) -> list[Best]:
        """Vmap attacks and threats that differ only in their numbers, over the same jobs."""
        settings = list(zip(attacks, threats, strict=True))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *settings)
        best = self._in_batches(_search_each, task, stacked, jobs)
        return [take_rows(best, (slice(None), number)) for number in range(len(settings))]

    def _in_batches(
        self, program: Callable[..., Found], task: Task, orders: Any, jobs: Rows
    ) -> Best:
        def next_batch(launch: Launcher) -> Best:
            # Jobs are dealt out to the devices in turn, so that each gets as many.
            size, left = self.capacity, len(jobs.x) - done
            dealt = np.arange(size).reshape(-1, launch.shards).T.ravel()
            batch = take_rows(jobs, done + np.minimum(dealt, left - 1))
            batch = batch._replace(active=batch.active & (dealt < left))
            found = launch.fetch(launch(program, task, orders, batch))
            self.cost += Cost(*map(int, found.passes.sum(0, dtype=np.int64)))
            return take_rows(found.best, np.argsort(dealt)[:left])

        parts: list[Best] = []
        while (done := sum(len(part.x) for part in parts)) < len(jobs.x):
            parts.append(self._backing_off(task, next_batch))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    def _backing_off(self, task: Task, call: Callable[[Launcher], T]) -> T:
        while True:
            try:
                return call(replace(self.launch, captured=Captured(task.functions())))
            except jax.errors.JaxRuntimeError as error:
                self.launch = self.launch.halved(error)
                self.chunk = self.launch.chunk(self.chunk)


def _search_each(backend: Backend, task: Task, settings: Any, rows: Rows) -> Found:
    def one(attack: Attack, threat: Threat) -> Found:
        return search(backend, replace(task, threat=threat), (attack, jnp.asarray(True)), rows)

    found = jax.vmap(one, out_axes=1)(*settings)
    # Under vmap, every setting's loop runs for as long as the longest.
    return found._replace(passes=found.passes.max(1) * found.passes.shape[1])
