"""The host's hold on a run: its deadline, its progress, and waiting in a way that Ctrl-C can end.

Loops on the host report to the current monitor between their turns. A trace has none.
"""

import contextlib
import contextvars
import math
import os
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from concurrent import futures
from typing import Any, TypeVar

import numpy as np

from jaxrobust.runtime.position import Position

T = TypeVar("T")

_LAUNCH_SECONDS = 0.5
"""About how long a launch of several steps runs before the host has control again."""
_GROWTH = 16
"""A launch makes at most so many times the passes of the last, whose time was partly overhead."""
_GRACE_SECONDS = 1.0
"""How long after a stop a program that is running is still waited for."""
_TICK_SECONDS = 0.1
_CHORE_SECONDS = 10
_CHORE_SHARE = 0.02
"""A chore is done at most so often, and takes at most that share of the time."""

_CURRENT: contextvars.ContextVar["Monitor"] = contextvars.ContextVar("monitor")
_FIRST_PROGRAMS: weakref.WeakSet[Any] = weakref.WeakSet()
"""The jaxpr of each dry run's first large program, for as long as JAX keeps it."""


class _CompiledBeforeError(Exception):
    """Ends a dry run."""


class OutOfTimeError(Exception):
    """The time limit has run out."""


class Monitor:
    """Times a run, stops it, and passes on what it has found so far.

    Args:
        limit: The seconds that the run may take from now.

    Attributes:
        stage: The name of the work under way.
        position: How far each loop has come.
        reserve: The seconds to keep back for the report.
        ran_out: Whether the run was stopped for want of time.
        is_dry: Whether this is a dry run. See `dry_run`.
        zeros: The arrays that its programs answer with, by shape.
        on_tick: Is called between turns, and several times a second while the host waits.
        on_attack: Is called with the arguments of `publish_or_stop`.
        passes: Those that the attacks have made.
        searching: The seconds that they took.
        compiling: The seconds spent on compiling programs that hold a model.
    """

    def __init__(self, limit: float = math.inf) -> None:
        self.limit = limit
        self.stage = ""
        self.position = Position()
        self.reserve = 0.0
        self.ran_out = False
        self.is_dry = False
        self.zeros: dict[Hashable, Any] = {}
        self.on_tick: Callable[[], object] = lambda: None
        self.on_attack: Callable[..., object] = lambda *arguments: None
        self.passes = 0.0
        self.searching = 0.0
        self.compiling = 0.0
        self._start = time.monotonic()
        self._allowances: dict[Hashable, float] = {}
        self._is_excused = False
        self._ends_early = False
        self._is_first = False
        self._compilers = futures.ThreadPoolExecutor(os.cpu_count(), "jaxrobust")
        self._runner = futures.ThreadPoolExecutor(1, "jaxrobust")
        self._programs: dict[Hashable, futures.Future[Any]] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator["Monitor"]:
        """Be the current monitor. Afterwards, drop what has not begun to compile."""
        if _CURRENT.get(None) is self:
            yield self
            return
        token = _CURRENT.set(self)
        try:
            yield self
        finally:
            _CURRENT.reset(token)
            for program in self._programs.values():
                program.cancel()
            self._programs.clear()

    @property
    def elapsed(self) -> float:
        """The seconds since the run began."""
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        """The seconds until it must stop."""
        return math.inf if self._is_excused else self.limit - self.reserve - self.elapsed

    @contextlib.contextmanager
    def without_deadline(self, whether: bool = True) -> Iterator[None]:
        """Let some work end, however late it is."""
        before = self._is_excused
        self._is_excused = before or whether
        try:
            yield
        finally:
            self._is_excused = before

    @contextlib.contextmanager
    def ending_early(self) -> Iterator[None]:
        """When time runs out, let loops end with what they have. The caller must then stop."""
        self._ends_early = True
        try:
            yield
        finally:
            self._ends_early = False

    def allows_a_turn(self) -> bool:
        """Whether a loop may go on. Out of time, it raises unless loops are `ending_early`."""
        self.on_tick()
        if self.left > 0:
            return True
        self._run_out()
        if not self._ends_early:
            raise OutOfTimeError
        return False

    def announce(self, stage: str) -> None:
        """Say what is about to be done."""
        if not self.is_dry:
            self.stage = stage

    def publish_or_stop(self, *arguments: object) -> None:
        """Pass on the result of an attack, and stop if that attack ended early."""
        if not self.is_dry:
            self.on_attack(*arguments)
        if self.ran_out and not self._is_excused:
            raise OutOfTimeError

    def allowance(self, kind: Hashable) -> int:
        """The passes that each device should make in the next launch of a kind of search."""
        return int(self._allowances.get(kind, 1))

    def count(self, kind: Hashable, passes: np.ndarray, seconds: float) -> None:
        """Learn the pace from a launch, in which each device made so many passes."""
        self.passes += passes.sum()
        self.searching += seconds
        affordable = passes.max() * min(_LAUNCH_SECONDS / max(seconds, 1e-6), _GROWTH)
        least = self.allowance(kind) if seconds < _LAUNCH_SECONDS else 1
        self._allowances[kind] = max(affordable, least)

    @contextlib.contextmanager
    def dry_run(self) -> Iterator[None]:
        """Have programs compiled in the background, by going through the code that uses them.

        Each loop takes one turn, and each program answers with zeros. It ends at the first large
        program if an earlier run began with the same, since the rest are then compiled too.
        """
        self.is_dry = self._is_first = True
        try:
            with contextlib.suppress(_CompiledBeforeError):
                yield
        finally:
            self.is_dry = False
            self.zeros.clear()

    def compile(self, traced: Any) -> futures.Future[Any]:
        """Have a traced function compiled on another thread, once."""
        if traced.jaxpr not in self._programs:
            self._programs[traced.jaxpr] = self._compilers.submit(traced.lower().compile)
        return self._programs[traced.jaxpr]

    def skip_if_compiled(self, traced: Any) -> None:
        """End a dry run whose first large program is this, if an earlier one's was too."""
        if self._is_first:
            self._is_first = False
            if traced.jaxpr in _FIRST_PROGRAMS:
                raise _CompiledBeforeError
            _FIRST_PROGRAMS.add(traced.jaxpr)

    def finish_compiling(self) -> None:
        """Wait for all that is being compiled."""
        futures.wait(self._programs.values())

    def run(self, work: Callable[[], T]) -> T:
        """Have another thread do what Python cannot interrupt."""
        future = self._runner.submit(work)
        try:
            return self.wait(future)
        except KeyboardInterrupt:  # A model on the host should not be called after the run.
            futures.wait([future], _GRACE_SECONDS)
            raise

    def wait(self, future: futures.Future[T]) -> T:
        """Its result. After a stop, the work is left to end in the background."""
        while not futures.wait([future], _TICK_SECONDS).done:
            self.on_tick()
            if self.left + _GRACE_SECONDS <= 0:
                self._run_out()
                raise OutOfTimeError
        return future.result()

    def _run_out(self) -> None:
        self.ran_out = True
        self.position.freeze()


class Timer:
    """Paces a chore, such as saving, so that it takes a small share of a run's time.

    Args:
        monitor: The run's.
        at_once: Whether the chore is due from the start.
    """

    def __init__(self, monitor: Monitor, *, at_once: bool) -> None:
        self._monitor = monitor
        self._due = 0.0 if at_once else monitor.elapsed + _CHORE_SECONDS

    def run_if_due(self, chore: Callable[[], object]) -> None:
        """Do the chore, unless it was done lately."""
        begun = self._monitor.elapsed
        if begun >= self._due:
            chore()
            ended = self._monitor.elapsed
            self._due = ended + max((ended - begun) / _CHORE_SHARE, _CHORE_SECONDS)


def current_monitor() -> Monitor:
    """That of the run under way, or else one with no limit."""
    return _CURRENT.get(None) or Monitor()


def announce(stage: str) -> None:
    """Tell the current monitor what is about to be done."""
    current_monitor().announce(stage)
