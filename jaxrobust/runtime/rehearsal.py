"""Compiling ahead: a run is gone through once with no model, while other threads compile."""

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

from jaxrobust.program.compat import Jitted
from jaxrobust.runtime.driver import Driver

T = TypeVar("T")

_OPENINGS: weakref.WeakSet[Any] = weakref.WeakSet()
"""The first program of each rehearsal, for as long as JAX keeps it."""


class _RehearsedError(Exception):
    """An earlier run began with the same program, so the rest are most likely compiled too."""


class Rehearsal(Driver):
    """A driver that traces each program, has it compiled in the background, and answers with zeros.

    JAX's own cache gives the executable to the real launch, which waits for it if need be. Only
    compiling leaves the caller's thread, so the user's code is never run on another.
    """

    def __init__(self, real: Driver) -> None:
        super().__init__(real.placement)
        self._sent, self._answers = real._sent, dict[Any, Any]()
        self._compilers = ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1))

    def go_through(self, run: Callable[[], object]) -> None:
        """Call a pure function that launches its programs with this driver."""
        if not self.placement.spans_hosts:  # A host that skipped it would leave others waiting.
            with contextlib.suppress(_RehearsedError):
                run()
        self._answers.clear()

    def close(self) -> None:
        """Drop what has not begun to compile."""
        self._compilers.shutdown(cancel_futures=True)

    def in_parts(
        self, call: Callable[[Any], T], jobs: Any, real: Any, nothing: Callable[[], T]
    ) -> T:
        """One part is like another."""
        jobs = np.asarray(jobs)
        return call(jobs) if jobs.any() else nothing()

    def _execute(self, jitted: Jitted[T], most: int, arguments: tuple[Any, ...]) -> T:
        traced = jitted.outermost.trace(self.placement.capped(most), *arguments)
        if not self._answers:
            if traced.jaxpr in _OPENINGS:
                raise _RehearsedError
            _OPENINGS.add(traced.jaxpr)
        if traced.jaxpr not in self._answers:
            self._compilers.submit(traced.lower().compile)
            self._answers[traced.jaxpr] = self.compute(partial(_zeros, traced.out_info))
        return self._answers[traced.jaxpr]


def _zeros(shapes: T) -> T:
    return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
