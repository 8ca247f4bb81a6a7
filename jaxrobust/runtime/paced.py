"""A driver that keeps the host in control, so that a run can be watched, timed and stopped."""

import contextlib
import time
from collections.abc import Callable, Hashable
from concurrent import futures
from typing import Any, TypeVar

import jax
import numpy as np

from jaxrobust.arrays import where_rows
from jaxrobust.models import callback
from jaxrobust.program.interpreter import equations
from jaxrobust.runtime.driver import Driver, Launch
from jaxrobust.runtime.pacing import Pausable, Rowwise, numbered, rebuilt
from jaxrobust.runtime.placement import Placement, briefly_on_each_shard
from jaxrobust.runtime.watch import STOPS, OutOfTimeError, Watch
from jaxrobust.storage.tensors import Arrays, digest

T = TypeVar("T")

_TILES_PER_UNIT = 4
"""Every `Rowwise` program's tile divides so many, so launches of whole units waste no pass."""
_LAST_CALL_SECONDS = 1.0


class PacedDriver(Driver):
    """Runs long programs in slices, and all on another thread.

    A stop that comes when a search has found something waits until that has reached the state.
    Hosts would not agree on times, so across several each program runs whole.

    Attributes:
        watch: Holds the deadline.
        observer: Is told what `reached` is.
    """

    def __init__(self, placement: Placement, watch: Watch) -> None:
        super().__init__(placement)
        self.watch = watch
        self.observer: Callable[[Any, Any, Any], None] = lambda problem, state, attack: None
        self._compiled: dict[Any, Any] = {}
        self._stop: BaseException | None = None
        self._part: contextlib.ExitStack | None = None
        self._carry: Any = None
        self._paused: Arrays = {}
        self._later = self._seconds = 0.0

    def announce(self, stage: str) -> None:
        """Say what is about to be done."""
        self.raise_stop()
        super().announce(stage)
        self.watch.tick()

    def reached(self, problem: Any, state: Any, attack: Any) -> None:
        """Tell the observer, and then stop if that is due."""
        if not isinstance(state.points, jax.core.Tracer):
            self.observer(problem, state, attack)
            self.raise_stop()

    def raise_stop(self) -> None:
        """Raise the stop that was put off, if any."""
        stop, self._stop = self._stop, None
        if stop is not None:
            raise stop

    def _next_part(
        self,
        call: Callable[[Any], T],
        left: np.ndarray,
        real: np.ndarray,
        nothing: Callable[[], T],
        first: bool,
    ) -> tuple[np.ndarray, T] | None:
        def noted(jobs: np.ndarray) -> T:
            self._later = left.sum() / jobs.sum() - 1
            return call(jobs)

        try:
            self.raise_stop()
            return super()._next_part(noted, left, real, nothing, first)
        except STOPS as stop:
            if first:
                raise
            self._stop = stop
            return None

    def _work(
        self, call: Callable[[], T], keep: Callable[[T], None], label: str, rows: np.ndarray
    ) -> T:
        """A part that is stopped leaves its loop in the journal, for the next run to go on with."""
        label = f"{label} paused {digest([rows, self.placement.tile, self.placement.shards])}"
        if (entry := self.journal.peek()) is not None and entry.label == label:
            self._paused = entry.arrays
        self.journal.forget()
        try:
            with contextlib.ExitStack() as self._part:
                result = call()
            if self._stop is None:
                keep(result)
                self._carry = None
            return result
        finally:
            carry, self._carry, self._part, self._paused = self._carry, None, None, {}
            self.watch.ahead = 0
            if carry is not None and self.journal.is_kept:
                self.journal.append(label, numbered(carry))

    def _run(self, launch: Launch) -> Any:
        if self._part is None:
            self.raise_stop()
        if self.placement.spans_hosts:
            return super()._run(launch)
        if isinstance(launch.program, Pausable):
            return self._loop(launch)
        if isinstance(launch.program, Rowwise):
            return self._rowwise(launch)
        # What comes before the first stage differs with the kind of device.
        if self.journal.is_kept and self.stage and self._part is None:
            return self._remembered(launch)
        return self._execute(launch)

    def _loop(self, launch: Launch) -> Any:
        watch, kind, behind = self.watch, _kind(launch), None
        carry = self._first_carry(launch)
        carry = self.put(rebuilt(carry, self._paused) or carry)
        while True:
            # Where a resumed loop stands is known only from a slice of no passes.
            amount = 0 if self._paused and behind is None else watch.amount(kind)
            carry, passes, result = self._slice(launch, carry, amount)
            self._carry = carry if self._part is not None else None
            made = passes[:, 0] - (0 if behind is None else behind)
            if amount:
                watch.timed(kind, made.max(), self._seconds)
                watch.passes += made.sum()
                watch.searching += self._seconds
            behind, watch.ahead = passes[:, 0], passes[:, 1].sum() + self._later * passes.sum()
            if not passes[:, 1].any():
                break
            if self._part is not None and watch.left <= 0:
                self._stop, watch.ran_out = OutOfTimeError(), True
                break
        if self._part is not None:  # What was found is still to be judged.
            self._part.enter_context(watch.excused())
        return result

    def _first_carry(self, launch: Launch) -> Any:
        start = launch._replace(jitted=briefly_on_each_shard, program=launch.program.start)
        return self._execute(start)

    def _slice(self, launch: Launch, carry: Any, passes: float) -> tuple[Any, np.ndarray, Any]:
        shared = *launch.shared, self.placement.put(np.float32(passes), by_rows=False)
        rows, program = (*launch.rows, self.put(carry)), launch.program.advance
        carry, made, result = self._execute(
            launch._replace(program=program, shared=shared, rows=rows)
        )
        return carry, np.asarray(made, float), result

    def _rowwise(self, launch: Launch) -> Any:
        kind, unit = _kind(launch), _TILES_PER_UNIT * launch.placement.tile

        def call(jobs: np.ndarray) -> Any:
            left, result = jobs.reshape(self.placement.shards, -1).copy(), None
            while result is None or left.any():
                rows = left & (left.cumsum(1) <= unit * max(self.watch.amount(kind) // unit, 1))
                part = self._execute(self._on_rows(launch, rows.ravel()))
                self.watch.timed(kind, rows.sum(1).max(), self._seconds)
                left &= ~rows
                result = (
                    part if result is None else self.compute(where_rows, rows.ravel(), part, result)
                )
            return result

        chosen, real = self.placement.fetch((launch.rows[-1], launch.rows[0].real))
        if launch.program.kept and self.journal.is_kept:
            return self.in_parts(call, chosen[:, None], real, lambda: call(chosen & False))
        return call(chosen)

    def _on_rows(self, launch: Launch, flags: np.ndarray) -> Launch:
        return launch._replace(rows=(*launch.rows[:-1], self.put(flags)))

    def _remembered(self, launch: Launch) -> Any:
        """A result that was made for other devices or settings is worked out again."""
        placement, like = launch.placement, self._trace(launch).out_info
        made_for = np.array([placement.shards, placement.fast_gradient, placement.on_cpu])
        if (entry := self.journal.peek()) is None or entry.label != self.stage:
            result = self._execute(launch)
            self.journal.append(self.stage, numbered(result) | {"made for": made_for})
            return result
        self.journal.take()
        same = np.array_equal(entry.arrays["made for"], made_for)
        stored = rebuilt(like, entry.arrays) if same else None
        return self._execute(launch) if stored is None else self.put(stored)

    def _trace(self, launch: Launch) -> Any:
        """The user's code is traced on the caller's thread, under the caller's settings."""
        return launch.jitted.outermost.trace(*launch[1:])

    def _execute(self, launch: Launch) -> Any:
        watch = self.watch
        with watch.excused(self.journal.is_replaying):
            watch.check()
            begun, traced = time.monotonic(), self._trace(launch)
            if traced.jaxpr not in self._compiled:
                compiled = watch.wait(traced.lower().compile)
                self._require_room(launch)
                self._compiled[traced.jaxpr] = compiled
                watch.compiling += time.monotonic() - begun
            begun, compiled = time.monotonic(), self._compiled[traced.jaxpr]
            result = watch.wait(
                lambda: jax.block_until_ready(compiled(launch.shared, launch.rows)),
                lambda future: _cancel(traced.jaxpr, future),
            )
        self._seconds = time.monotonic() - begun
        watch.running += self._seconds
        return result


def _kind(launch: Launch) -> Hashable:
    """Launches of one kind take about as long for a pass or a row."""
    return launch.program, jax.tree.structure(launch.shared)


def _cancel(jaxpr: Any, future: futures.Future[Any]) -> None:
    """End a program at its next call of a model on the host, if it has one."""
    calls = (eqn for eqn in equations(jaxpr) if eqn.primitive.name == "pure_callback")
    if functions := {eqn.params["callback"] for eqn in calls}:
        callback.CANCELLED.update(functions)
        future.add_done_callback(lambda _: callback.CANCELLED.difference_update(functions))
        futures.wait([future], _LAST_CALL_SECONDS)
