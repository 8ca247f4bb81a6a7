"""The only way to an oracle: it records and charges first, and then sends."""

import time
import zlib
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from jaxrobust.arrays import take_rows
from jaxrobust.errors import InputError
from jaxrobust.queries.ledger import PURPOSES, Ledger, Purpose, QueryPolicy
from jaxrobust.queries.oracle import Oracle
from jaxrobust.storage.journal import Journal
from jaxrobust.storage.tensors import Arrays
from jaxrobust.threats.base import Threat

NO_ROW = -1
"""The row of a query that belongs to no example."""

_Queries = tuple[np.ndarray, PyTree]
"""Points, and the context of each."""


def largest_call(policy: QueryPolicy) -> int:
    """The most rows in one call, which is no more than a second's worth."""
    rate = policy.rate_limit if policy.unit == "rows" else None
    return int(min(policy.batch_size, max(rate or np.inf, 1)))


class Meter:
    """Sends batches within the budgets, and keeps the ledger.

    Attributes:
        journal: Has every call before it is made, and then its answers. Those of an earlier run are
            charged again as they are read, and not sent again.
        replayed: Whether the last call was one of those.
        stopped: Why nothing more will be sent, or an empty string.
        reserved: The part of the total that only queries of no example may use.
    """

    def __init__(
        self,
        oracle: Oracle,
        threat: Threat,
        policy: QueryPolicy,
        budget: int,
        rows: int,
        key: PRNGKeyArray,
        journal: Journal,
        context: PyTree = None,
    ) -> None:
        self.journal, self.replayed = journal, False
        self.oracle, self.threat, self.policy, self.budget = oracle, threat, policy, budget
        self.stopped, self.reserved = "", 0
        self._spent: dict[str, np.ndarray] = {
            purpose: np.zeros(rows, np.int64) for purpose in PURPOSES
        }
        self._total, self._overhead, self._calls, self._units = np.zeros(rows, np.int64), 0, 0, 0
        self._key, self._context = key, context
        self._shape: tuple[int, ...] | None = None
        self._started = self._ready_at = time.monotonic()
        self._unreachable = False

    @property
    def left(self) -> np.ndarray:
        """What remains of each example's budget."""
        return self.budget - self._total

    def ledger(self) -> Ledger:
        """What has been spent."""
        return Ledger(self.budget, dict(self._spent), self._overhead, self._calls)

    def units(self, rows: int) -> int:
        """What sending so many rows takes from the total."""
        return rows if self.policy.unit == "rows" else -(-rows // self.policy.batch_size)

    def can_spare_reserve(self, times: int = 2) -> bool:
        """Whether the total can pay for what is reserved: by default now, and again at the end."""
        return self._room(overhead=True) >= times * self.reserved

    def reject(self, rows: np.ndarray) -> None:
        """Book the last search query of these rows as a rejected candidate."""
        self._spent["search"][rows] -= 1
        self._spent["rejected"][rows] += 1

    def observe(
        self, points: np.ndarray, rows: np.ndarray, purpose: Purpose | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Ask about one point for each of `rows`, as often as the oracle's interface says.

        Each point goes with its row's context. Without a `purpose`, that is all it has of the row:
        it is charged as overhead.

        Returns:
            The positions in `rows` that got all their answers, and the answers, of shape
            (repeats, positions, ...).
        """
        repeats, queries = self.oracle.interface.repeats, (points, take_rows(self._context, rows))
        rows, purpose = (rows, purpose) if purpose else (np.full(len(rows), NO_ROW), "search")
        payable = np.flatnonzero((rows == NO_ROW) | (self.left[rows] >= repeats))
        done, parts = [np.zeros(0, int)], []
        for batch in self._batches(payable, repeats, overhead=bool((rows == NO_ROW).all())):
            answers = np.zeros((0, len(batch)))
            for repeat in range(repeats):
                asked = take_rows(queries, batch)
                kept, new = self._send(asked, rows[batch], "repeat" if repeat else purpose)
                if not (batch := batch[kept]).size:
                    break
                answers = np.concatenate([answers[:, kept], new[None]]) if repeat else new[None]
            else:
                done.append(batch)
                parts.append(answers)
        return np.concatenate(done), np.concatenate(parts, axis=1) if parts else np.zeros((1, 0))

    def _room(self, overhead: bool) -> float:
        if self.policy.total is None:
            return np.inf
        return self.policy.total - self._units - (0 if overhead else self.reserved)

    def _batches(self, positions: np.ndarray, repeats: int, overhead: bool) -> Iterator[np.ndarray]:
        """Cut into batches, each of which the total can pay for with all its repeats."""
        while positions.size:
            size, room = largest_call(self.policy), self._room(overhead)
            if room < repeats:
                self.stopped = self.stopped or "The total budget ran out."
                return
            if self.policy.unit == "rows":
                size = int(min(size, room / repeats))
            yield positions[:size]
            positions = positions[size:]

    def _send(
        self, queries: _Queries, rows: np.ndarray, purpose: Purpose
    ) -> tuple[np.ndarray, np.ndarray]:
        """One call, with its retries. A row drops out when it cannot pay for another."""
        overhead, failures, first = bool((rows == NO_ROW).all()), 0, True
        while (kept := np.flatnonzero((rows == NO_ROW) | (self.left[rows] > 0))).size:
            points, context = take_rows(queries, kept)
            sent = {"rows": rows[kept], "points": np.array(zlib.crc32(points.tobytes()))}
            self.replayed = earlier = self._sent_earlier(sent)
            if earlier:
                outcome = self._earlier_outcome()
            elif self._wait_for_turn(len(kept), self.policy.backoff * (2**failures // 2), overhead):
                self.journal.append("sent", sent)
            else:
                break
            self._charge(rows[kept], purpose if first else "retry")
            first, outcome = False, outcome if earlier else self._try(points, context)
            if isinstance(outcome, np.ndarray):
                self._shape = outcome.shape[1:]
                return kept, outcome
            # The failures of an earlier run are paid for, but say nothing of the endpoint now.
            if (failures := failures + (not earlier)) > self.policy.retries:
                self._unreachable = True
                self.stopped = f"The endpoint kept failing, last with {outcome!r}."
                break
        return np.zeros(0, int), np.zeros(0)

    def _sent_earlier(self, sent: Arrays) -> bool:
        """Whether the journal has this call next. An earlier run's last canaries are charged."""
        while (entry := self.journal.peek()) is not None:
            if all(np.array_equal(entry.arrays[name], sent[name]) for name in sent):
                return bool(self.journal.take())
            if not (entry.arrays["rows"] == NO_ROW).all():
                raise InputError(
                    "The queries in the folder are not the ones that this run would send, as can "
                    "happen on another kind of machine. Nothing was sent. Go on where it began."
                )
            self.journal.take()
            self._charge(entry.arrays["rows"], "search")
            self._earlier_outcome()
        return False

    def _earlier_outcome(self) -> np.ndarray | Exception | None:
        """The answers in the journal. A call that failed, or was cut off, has none."""
        if (entry := self.journal.peek()) is None or entry.label != "answered":
            return None
        self.journal.take()
        return entry.arrays["answers"]

    def _try(self, points: np.ndarray, context: PyTree) -> np.ndarray | Exception:
        try:
            answers = self._call(points, context)
        except Exception as error:
            if isinstance(error, InputError) and self._shape is None:
                raise
            return error
        self.journal.append("answered", {"answers": answers})
        return answers

    def _call(self, points: np.ndarray, context: PyTree) -> np.ndarray:
        answers = self.oracle.send(
            points, self.threat, lambda: jax.random.fold_in(self._key, self._calls), context
        )
        if self._shape not in (None, answers.shape[1:]):
            raise InputError(
                f"The answers changed shape, from {self._shape} to {answers.shape[1:]}."
            )
        return answers

    def _wait_for_turn(self, rows: int, pause: float, overhead: bool) -> bool:
        """Sleep as the back-off and the rate limit ask. False if the call may not be made."""
        policy, now = self.policy, time.monotonic()
        start = max(now + pause, self._ready_at)
        # The last look at the canaries is still taken after a limit has stopped the search.
        if self._unreachable or (self.stopped and not overhead):
            return False
        if self._room(overhead) < self.units(rows):
            self.stopped = self.stopped or "The total budget ran out."
            return False
        if (
            not overhead
            and policy.time_limit is not None
            and start - self._started >= policy.time_limit
        ):
            self.stopped = "The time limit was reached."
            return False
        if start > now:
            time.sleep(start - now)
        if policy.rate_limit is not None:
            self._ready_at = start + self.units(rows) / policy.rate_limit
        return True

    def _charge(self, rows: np.ndarray, purpose: Purpose) -> None:
        owned = rows[rows != NO_ROW]
        self._spent[purpose][owned] += 1
        self._total[owned] += 1
        self._overhead += len(rows) - len(owned)
        self._units += self.units(len(rows))
        self._calls += 1
