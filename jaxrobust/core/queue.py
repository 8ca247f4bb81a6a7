"""The jobs that wait for a slot, and the best that each row's finished jobs have found.

The result does not depend on the number of slots. Jobs draw from their own keys, and where several
jobs of a row succeed the lowest-numbered wins, whichever finished first.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrobust.arrays import put_rows, take_rows
from jaxrobust.core.best import Rank
from jaxrobust.core.slots import Best, SearchTerms
from jaxrobust.runtime.rows import positions

NO_JOB = 2**31 - 1
_LOOK_AHEAD = 8
"""For each free slot, so many jobs are looked at for one whose row still stands."""


class Queue(NamedTuple):
    """It goes through the rows, then the columns, then the restarts.

    Attributes:
        entries: The wanted entries of the table of jobs, as `column * rows + row`.
        size: How many there are.
        restarts: How many jobs each entry has.
        end: The size, times the most that any has.
        cursor: How many jobs have been handed out, or skipped.
        best: Each row's best point.
        tally: As in `Best`, over all of each row's jobs.
        scores: The best value in each of its columns.
    """

    entries: Int[Array, " entries"]
    size: Int[Array, " 1"]
    restarts: Int[Array, "rows columns"]
    end: Int[Array, " 1"]
    cursor: Int[Array, " 1"]
    best: Best
    tally: Int[Array, "rows 3"]
    scores: Float[Array, "rows columns"]

    @classmethod
    def of(cls, terms: SearchTerms, x: Array, wanted: Shaped[Array, "rows columns"]) -> Self:
        """A queue of the wanted jobs."""
        best = terms.nothing(x, jnp.full(len(x), NO_JOB, jnp.int32))
        restarts = wanted.astype(jnp.int32) * terms.attack.restarts
        size = jnp.sum(restarts > 0, dtype=jnp.int32)[None]
        return cls(
            entries=positions(restarts.T.ravel() > 0, wanted.size),
            size=size,
            restarts=restarts,
            end=size * restarts.max(),
            cursor=jnp.zeros(1, jnp.int32),
            best=best,
            tally=best.tally,
            scores=jnp.full(wanted.shape, -jnp.inf, jnp.float32),
        )

    @property
    def has_jobs(self) -> Bool[Array, " 1"]:
        """Whether any job is still waiting."""
        return self.cursor < self.end

    def take(self, terms: SearchTerms, asking: Bool[Array, " k"]) -> tuple[Self, Array, Array]:
        """Hand out the next jobs, and skip those of rows that are settled.

        Returns:
            The queue, the row of each job or one past the last if there was none, and its number.
        """
        ahead = self.cursor + jnp.arange(_LOOK_AHEAD * len(asking), dtype=jnp.int32)
        row, job = self._job_at(ahead)
        restart, column = jnp.divmod(job, self.restarts.shape[1])
        wanted = (restart < self.restarts[row, column]) & ~terms.is_settled(self.best)[row]
        taken = jnp.where(asking, positions(wanted, len(asking)), len(ahead))
        filled = taken < len(ahead)
        place = self.cursor + taken
        last = jnp.max(jnp.where(filled, place, -1))
        cursor = jnp.where(jnp.all(filled == asking), last, ahead[-1]) + 1
        row, job = self._job_at(place)
        return self._replace(cursor=cursor[None]), jnp.where(filled, row, len(self.tally)), job

    def record(self, terms: SearchTerms, row: Array, ended: Best) -> Self:
        """Keep each ended job that beats its row's record, and the others that ended with it."""
        rows, columns = self.scores.shape
        entry = ended.rank, ended.job
        beaten = _beats(take_rows(entry, jnp.s_[None, :]), take_rows(entry, jnp.s_[:, None]))
        outdone = jnp.any(beaten & (row[:, None] == row[None, :]), axis=1)
        record = take_rows((self.best.rank, self.best.job), jnp.minimum(row, rows - 1))
        winners = jnp.where(_beats(entry, record) & ~outdone, row, rows)
        score = ended.rank.value
        if terms.attack.minimises:
            score = jnp.where(ended.rank.level > 0, 1 / jnp.abs(score), jnp.minimum(score, 0))
        scores = self.scores.at[row, ended.job % columns]
        return self._replace(
            best=put_rows(self.best, winners, ended),
            tally=self.tally.at[row].add(ended.tally, mode="drop"),
            scores=scores.max(score.astype(jnp.float32), mode="drop"),
        )

    def _job_at(self, place: Array) -> tuple[Array, Array]:
        rows, columns = self.scores.shape
        restart, entry = jnp.divmod(place, jnp.maximum(self.size, 1))
        column, row = jnp.divmod(self.entries[entry], rows)
        return row, restart * columns + column


def _beats(a: tuple[Rank, Array], b: tuple[Rank, Array]) -> Array:
    """Of two jobs whose points tie, the lower-numbered wins."""
    return a[0].beats(b[0]) | (~b[0].beats(a[0]) & (a[1] < b[1]))
