"""Going through a run with no model: to compile its programs ahead, or to count its passes."""

import contextlib
import os
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.runtime.driver import Launch
from jaxrobust.runtime.paced import PacedDriver

T = TypeVar("T")

_OPENINGS: weakref.WeakSet[Any] = weakref.WeakSet()
"""The first program of each rehearsal, for as long as JAX keeps it."""


class _RehearsedError(Exception):
    """An earlier run began with the same program, so the rest are most likely compiled too."""


class _StandIn(PacedDriver):
    """Takes the place of a run's driver, keeps no journal, and takes all jobs as one part."""

    def __init__(self, real: PacedDriver) -> None:
        super().__init__(real.placement, real.watch)
        self._sent, self._compiled = real._sent, real._compiled

    def in_parts(
        self, call: Callable[[Any], T], jobs: Any, real: Any, nothing: Callable[[], T]
    ) -> T:
        jobs = np.asarray(jobs)
        return call(jobs) if jobs.any() else nothing()


class Rehearsal(_StandIn):
    """A driver that traces each program, has it compiled in the background, and answers with zeros.

    JAX's own cache gives the executable to the real launch, which waits for it if need be. Only
    compiling leaves the caller's thread, so the user's code is never traced on another.
    """

    def __init__(self, real: PacedDriver) -> None:
        super().__init__(real)
        self._answers, self._replaying = dict[Any, Any](), lambda: real.journal.is_replaying
        self._compilers = ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1))

    def go_through(self, run: Callable[[], object]) -> None:
        """Call a pure function that launches its programs with this driver."""
        # A host that skipped it would leave others waiting. A journal may have every answer.
        if not (self.placement.spans_hosts or self._replaying()):
            begun = self.watch.elapsed
            with contextlib.suppress(_RehearsedError):
                run()
            self.watch.compiling += self.watch.elapsed - begun
        self._answers.clear()

    def close(self) -> None:
        """Drop what has not begun to compile."""
        self._compilers.shutdown(wait=False, cancel_futures=True)

    def _loop(self, launch: Launch) -> Any:
        return self._slice(launch, self._first_carry(launch), 0)[2]

    def _rowwise(self, launch: Launch) -> Any:
        return self._execute(launch)

    def _execute(self, launch: Launch) -> Any:
        self.watch.check()
        traced = self._trace(launch)
        if not self._answers:
            if traced.jaxpr in _OPENINGS:
                raise _RehearsedError
            _OPENINGS.add(traced.jaxpr)
        if traced.jaxpr not in self._answers:
            self._compilers.submit(traced.lower().compile)
            self._answers[traced.jaxpr] = self.compute(partial(_zeros, traced.out_info))
        return self._answers[traced.jaxpr]


class Census(_StandIn):
    """A driver that counts the passes that each search would make if it found nothing.

    Every program is compiled, but loops and rowwise programs are launched with no work to do.
    """

    passes = 0.0

    def _loop(self, launch: Launch) -> Any:
        _, passes, result = self._slice(launch, self._first_carry(launch), 0)
        self.passes += passes[:, 1].sum()
        return result

    def _rowwise(self, launch: Launch) -> Any:
        chosen = np.asarray(launch.rows[-1])
        self.passes += chosen.sum() * float(launch.program.passes(launch.shared))
        return self._execute(self._on_rows(launch, chosen & False))


def _zeros(shapes: T) -> T:
    return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
