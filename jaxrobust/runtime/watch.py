"""The host's hold on a run: its deadline, its pace, and waiting in a way that Ctrl-C can end."""

import contextlib
import math
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")

SLICE_SECONDS = 1.5
"""About how long a paced program runs before the host has control again."""
_GRACE_SECONDS = 2.0
"""How long after the deadline a program that cannot be paused is still waited for."""
_TICK_SECONDS, _TELLING_SECONDS = 0.2, 0.25


class OutOfTimeError(Exception):
    """The time limit has run out."""


STOPS = KeyboardInterrupt, OutOfTimeError


class Watch:
    """Times a run, and sizes its launches.

    Args:
        limit: The seconds that the run may take from now.

    Attributes:
        reserve: The seconds to keep back for the report.
        ran_out: Whether the run was stopped for want of time.
        tick: Is called several times a second while the host waits.
        passes: Those that the searches have made.
        searching: The seconds that they took.
        running: The seconds that all programs with a model have taken.
        compiling: The seconds spent on tracing, and on waiting for the compiler.
        ahead: The most passes that the search under way has left.
    """

    def __init__(self, limit: float = math.inf) -> None:
        self.limit, self._start, self._excused = limit, time.monotonic(), False
        self.reserve = self.passes = self.ahead = 0.0
        self.searching = self.running = self.compiling = 0.0
        self.ran_out = False
        self.tick: Callable[[], object] = lambda: None
        self._rates: dict[Hashable, float] = {}

    @property
    def elapsed(self) -> float:
        """The seconds since the run began."""
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        """The seconds until it must stop."""
        return math.inf if self._excused else self.limit - self.reserve - self.elapsed

    @contextlib.contextmanager
    def excused(self, whether: bool = True) -> Iterator[None]:
        """Let some work end, however late it is."""
        before, self._excused = self._excused, self._excused or whether
        try:
            yield
        finally:
            self._excused = before

    def check(self, grace: float = 0.0) -> None:
        """Raise `OutOfTimeError` if that is so."""
        self.tick()
        if self.left + grace <= 0:
            self.ran_out = True
            raise OutOfTimeError

    def require(self, passes: int) -> None:
        """Stop before work that cannot be paused, if at the pace so far it would end too late."""
        self.check(-passes * self.searching / max(self.passes, 1))

    def amount(self, kind: Hashable) -> float:
        """How much of a kind of work the next launch should do. The first does the least it can."""
        return max(self._rates.get(kind, 0) * min(SLICE_SECONDS, self.left), 1)

    def timed(self, kind: Hashable, amount: float, seconds: float) -> None:
        """Learn from a launch. A short one is mostly overhead, and shows only a least rate."""
        least = self._rates.get(kind, 0) if seconds < _TELLING_SECONDS else 0
        self._rates[kind] = max(amount / max(seconds, 1e-6), least)

    def wait(
        self,
        work: Callable[[], T],
        abandon: Callable[[futures.Future[T]], None] = lambda future: None,
    ) -> T:
        """Have another thread do what Python cannot interrupt, and leave it to end on a stop."""
        worker = futures.ThreadPoolExecutor(1, "jaxrobust")
        future = worker.submit(work)
        try:
            while not futures.wait([future], _TICK_SECONDS).done:
                self.check(_GRACE_SECONDS)
        except STOPS:
            abandon(future)
            raise
        finally:
            worker.shutdown(wait=future.done())
        return future.result()
