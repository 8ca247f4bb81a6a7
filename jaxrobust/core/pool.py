"""The search loop: a fixed pool of slots on each device, refilled from a queue of jobs.

    slots = tell(slots, score(ask(slots)))

A slot takes the next job when its own ends. So shapes stay static, and yet a row that is broken
stops costing passes.
"""

import contextlib
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrobust.arrays import AnyArray, put_rows, take_rows, where_rows
from jaxrobust.core.queue import NO_JOB, Queue
from jaxrobust.core.rows import Rows
from jaxrobust.core.scorer import Scorer, Scores, Tile
from jaxrobust.core.slots import Best, SearchTerms, Slots
from jaxrobust.program.compat import under_transformation
from jaxrobust.runtime.loops import anywhere, repeat
from jaxrobust.runtime.monitor import OutOfTimeError, current_monitor
from jaxrobust.runtime.placement import Placement
from jaxrobust.runtime.rows import Passes, map_rows, no_passes, positions, share_out

_NO_LIMIT = 2**30
_TILES_IN_A_PART = 32
"""More rows than this are searched in parts, since each launch copies a pool's queue."""


class Jobs(NamedTuple):
    """A table with a column for each of a row's targets.

    Attributes:
        wanted: Which entries to attack, or how many times to attack each.
        targets: The class that each is steered towards, or -1 for none. Any flip counts.
        stop_margin: By how much a class must win for a job to end.
        start: The points that a warm search begins at.
    """

    wanted: Shaped[Array, "rows columns"]
    targets: Int[Array, "rows columns"] | None
    stop_margin: Float[Array, " rows"]
    start: Float[Array, "rows *features"] | None = None


class Unjudged(NamedTuple):
    """What a search found for each row.

    Attributes:
        best: The best point.
        searched: Whether any of its jobs has ended.
        settled: Whether a success ended its search.
        scores: The best loss in each column, which is 0 if it settled the row, and above 0 only for
            a success. An attack that seeks the nearest success scores one by its inverse distance,
            and a goal with a metric scores every point by its harm.
        history: If the attack keeps it, the loss at every point.
        passes: The forward and backward passes that the row is charged, idle slots included.
    """

    best: Best
    searched: Bool[Array, " rows"]
    settled: Bool[Array, " rows"]
    scores: Float[Array, "rows columns"]
    history: Float[Array, "rows restarts points"] | None
    passes: Int[Array, "rows 2"]


class _Pool(NamedTuple):
    """All that a step changes.

    Attributes:
        slots: The jobs under way.
        row: Each one's row, or one past the last if the slot is empty.
        history: As in `Unjudged`.
        steps: How many steps the pool has taken.
        allowed: How many more it may take before the host has control again.
        busy: Whether it can take one with no slot to refill first.
        unfinished: Whether any job is under way or waiting.
    """

    slots: Slots
    row: Int[Array, " slots"]
    history: Float[Array, "rows restarts points"] | None
    steps: Int[Array, " 1"]
    allowed: Int[AnyArray, " 1"]
    busy: Bool[Array, " 1"]
    unfinished: Bool[Array, " 1"]


_Work = tuple[Rows, Jobs]
_Carry = tuple[_Pool, Queue]


def run_pool(
    placement: Placement, scorer: Scorer, terms: SearchTerms, rows: Rows, jobs: Jobs
) -> Unjudged:
    """Run the wanted jobs. No row leaves its device."""
    return placement.on_each_shard(_in_parts, (scorer, terms), (rows, jobs))


def _in_parts(placement: Placement, shared: tuple[Scorer, SearchTerms], work: _Work) -> Unjudged:
    work = placement.put_rows(work)
    if len(work[0].x) <= _TILES_IN_A_PART * placement.width * placement.shards:
        return _run(placement, shared, work)
    nothing, chosen = placement.launch(_nothing_found, shared[1], work)
    return map_rows(placement, _run_part, shared, work, chosen, nothing, _TILES_IN_A_PART)[0]


def _run_part(
    placement: Placement, shared: tuple[Scorer, SearchTerms], work: _Work, real: Array
) -> tuple[Unjudged, Passes]:
    rows, jobs = work
    jobs = jobs._replace(wanted=jobs.wanted * real[:, None])
    return _run(placement, shared, (rows, jobs)), no_passes()  # `Unjudged` has the passes.


def _run(placement: Placement, shared: tuple[Scorer, SearchTerms], work: _Work) -> Unjudged:
    scorer, terms = shared
    carry = placement.launch(_begin, terms, work)
    if under_transformation():
        carry = _advance(placement, shared, (work, carry))
    else:
        carry = _advance_on_host(placement, shared, work, carry)
    return placement.launch(_found, (terms, scorer.passes), (work[1].wanted, carry))


def _advance_on_host(
    placement: Placement, shared: tuple[Scorer, SearchTerms], work: _Work, carry: _Carry
) -> _Carry:
    """Advance half a second at a time.

    A model on the host is called from Python at each step. A JAX model's steps are compiled into
    one launch, since on a CPU a launch for each would take half as long again, or more.
    """
    scorer = shared[0]
    monitor = current_monitor()
    kind = jax.tree.structure(scorer)
    each_step = int(scorer.passes.sum()) * len(carry[0].row) // placement.shards

    def advance(carry: _Carry) -> _Carry:
        pool, queue = carry
        steps = _NO_LIMIT if placement.spans_hosts else monitor.allowance(kind) // each_step
        allowed = np.full(placement.shards, min(max(steps, 1), _NO_LIMIT), np.int32)
        batch = work, (pool._replace(allowed=placement.put_rows(allowed)), queue)
        begun = time.monotonic() - monitor.compiling
        with contextlib.suppress(OutOfTimeError):  # The jobs that had ended are still results.
            if any(kernel.survey.has_callback for kernel in scorer.kernels):
                carry = _advance(placement, shared, batch)
            else:
                carry = placement.launch_large(_advance, shared, batch)
        seconds = time.monotonic() - monitor.compiling - begun
        before, after = placement.fetch((pool.steps, carry[0].steps))
        monitor.count(kind, np.subtract(after, before, dtype=np.int64) * each_step, seconds)
        return carry

    return repeat(lambda carry: anywhere(carry[0].unfinished), advance, carry)


def _advance(
    placement: Placement, shared: tuple[Scorer, SearchTerms], batch: tuple[_Work, _Carry]
) -> _Carry:
    """Take the steps that are allowed. The queue stays out of the inner loop, which is hot."""
    scorer, terms = shared
    work, carry = batch
    score = scorer.prepared(placement, lambda: terms.ask(carry[0].slots))

    def refill_and_step(carry: _Carry) -> _Carry:
        pool, queue = placement.launch(_refill, terms, (work, carry), hot=True)

        def step(pool: _Pool) -> _Pool:
            tile = placement.launch(_ask, terms, pool.slots, hot=True)
            told = pool, queue, tile.query.points, score(tile)
            return placement.launch(_tell, terms, told, hot=True)

        return repeat(lambda pool: anywhere(pool.busy), step, pool), queue

    def goes_on(carry: _Carry) -> Array:
        return anywhere(carry[0].unfinished) & anywhere(carry[0].allowed)

    return repeat(goes_on, refill_and_step, carry)


def _begin(placement: Placement, terms: SearchTerms, work: _Work) -> _Carry:
    """Empty slots, and a full queue."""
    rows, jobs = work
    queue = Queue.of(terms, rows.x, jobs.wanted)
    row = jnp.full(min(placement.tile, jobs.wanted.size), len(rows.x), jnp.int32)
    slots = jax.tree.map(jnp.zeros_like, jax.eval_shape(_start, terms, work, row, row))
    history = None
    if (shape := terms.attack.history_shape) is not None:
        history = jnp.full((len(rows.x), *shape), jnp.nan, queue.best.rank.value.dtype)
    zero = jnp.zeros(1, jnp.int32)
    pool = _Pool(slots, row, history, zero, zero + _NO_LIMIT, zero > 0, queue.has_jobs)
    return pool, queue


@jax.jit
def _start(terms: SearchTerms, work: _Work, row: Array, job: Array) -> Slots:
    """New slots. An empty one holds a blank input, since the model still runs on it."""
    count, columns = work[1].wanted.shape
    rows, jobs = take_rows(work, jnp.minimum(row, count - 1))
    filled = row < count
    rows = rows._replace(x=where_rows(filled, rows.x, jnp.zeros_like(rows.x)))
    if jobs.targets is not None:
        target = jobs.targets[jnp.arange(len(row)), job % columns]
        rows = rows._replace(aim=rows.aim._replace(target=target))
    return terms.start(rows, job, filled, jobs.stop_margin, jobs.start)


def _refill(placement: Placement, terms: SearchTerms, batch: tuple[_Work, _Carry]) -> _Carry:
    """Record the results of the slots that are free, and give them the next jobs."""
    work, carry = batch
    width = len(carry[0].row)
    # On a CPU, drawing a start costs as much as a small model's pass, so none is drawn in vain.
    at_once = 1 if placement.on_cpu else width

    def exchange(carry: _Carry) -> _Carry:
        pool, queue = carry
        free = positions(_is_free(terms, pool, queue), at_once)
        row, ended = take_rows((pool.row, pool.slots.best), jnp.minimum(free, width - 1))
        queue = queue.record(terms, jnp.where(free < width, row, len(queue.tally)), ended)
        queue, row, job = queue.take(terms, free < width)
        slots, rows = put_rows((pool.slots, pool.row), free, (_start(terms, work, row, job), row))
        return pool._replace(slots=slots, row=rows), queue

    pool, queue = lax.while_loop(lambda carry: _is_free(terms, *carry).any(), exchange, carry)
    unfinished = jnp.any(pool.row < len(queue.tally)) | queue.has_jobs
    return pool._replace(busy=jnp.any(pool.slots.running)[None], unfinished=unfinished), queue


def _ask(placement: Placement, terms: SearchTerms, slots: Slots) -> Tile:
    return terms.ask(slots)


def _tell(
    placement: Placement, terms: SearchTerms, batch: tuple[_Pool, Queue, Array, Scores]
) -> _Pool:
    pool, queue, points, scores = batch
    history = pool.history
    if history is not None:
        at = pool.row, pool.slots.best.job // queue.scores.shape[1], pool.slots.step
        history = history.at[at].set(scores.loss.astype(history.dtype), mode="drop")
    pool = pool._replace(
        slots=terms.tell(pool.slots, points, scores),
        history=history,
        steps=pool.steps + 1,
        allowed=pool.allowed - 1,
    )
    all_running = jnp.any(pool.slots.running) & ~jnp.any(_is_free(terms, pool, queue))
    return pool._replace(busy=all_running & (pool.allowed > 0))


def _is_free(terms: SearchTerms, pool: _Pool, queue: Queue) -> Bool[Array, " slots"]:
    """Whether each slot has a result to hand in, or is empty and could take a job."""
    count = len(queue.tally)
    row = jnp.minimum(pool.row, count - 1)
    overtaken = terms.is_settled(queue.best)[row] & (queue.best.job[row] < pool.slots.best.job)
    return jnp.where(pool.row < count, ~pool.slots.running | overtaken, queue.has_jobs)


def _found(
    placement: Placement, shared: tuple[SearchTerms, Passes], batch: tuple[Array, _Carry]
) -> Unjudged:
    terms, each_point = shared
    wanted, (pool, queue) = batch
    columns = wanted.shape[1]
    settled = terms.is_settled(queue.best)
    restart, column = jnp.divmod(queue.best.job[:, None], columns)
    # How far the other jobs of a settled row had come depends on the width, so they are left out.
    best = queue.best._replace(tally=where_rows(settled, queue.best.tally, queue.tally))
    scores = jnp.where(settled[:, None] & (jnp.arange(columns) != column), -jnp.inf, queue.scores)
    history = pool.history
    if history is not None:
        later = settled[:, None] & (jnp.arange(history.shape[1]) > restart)
        history = where_rows(later, jnp.full_like(history, jnp.nan), history)
    passes = share_out(pool.steps * len(pool.row) * each_point, wanted.any(1))
    return Unjudged(best, best.job != NO_JOB, settled, scores, history, passes)


def _nothing_found(placement: Placement, terms: SearchTerms, work: _Work) -> tuple[Unjudged, Array]:
    """The result of no step, and flags for the rows that have a job."""
    wanted = work[1].wanted
    carry = _begin(placement, terms, work)
    return _found(placement, (terms, no_passes()), (wanted, carry)), wanted.any(1)
