"""The one search loop: a fixed pool of slots, refilled from a queue of jobs.

A job is one restart of one row, towards one target. Each slot works on a job at its own step, and
takes the next when that ends. Shapes stay static, and yet a row that is broken stops costing.

The result does not depend on the pool's width. Jobs draw from their own keys, and where several
jobs of a row succeed the lowest-numbered wins, whichever finished first.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrobust.arrays import cast_floats, put_rows, take_rows, where_rows, widen
from jaxrobust.attacks.base import Attack, Probe
from jaxrobust.core.best import Rank
from jaxrobust.core.problem import Rows, Task, row_keys
from jaxrobust.core.scorer import Scores, Tile, make_scorer, passes_per_point, submitted
from jaxrobust.runtime.loops import positions, share_out
from jaxrobust.runtime.pacing import Loop, Pausable
from jaxrobust.runtime.tiles import Backend
from jaxrobust.threats.base import Threat

_NO_JOB, _MOST_STEPS = 2**31 - 1, 2**30
_STREAK = 128
"""A job on a stochastic model ends only after so many draws in a row have met the goal."""


class Orders(NamedTuple):
    """The attack, whether a success ends its row's search, and whether to use `Jobs.start`."""

    attack: Attack
    retire: Any
    warm: Any = False


class Jobs(NamedTuple):
    """A table with a column for each of a row's targets.

    Attributes:
        wanted: Which entries to attack.
        targets: The class that each is steered towards, or -1 for none. Any flip counts.
        tie_margin: By how much a class must win for a job to end.
        start: The points that a warm search begins at.
    """

    wanted: Bool[Array, "rows columns"]
    targets: Int[Array, "rows columns"] | None
    tie_margin: Float[Array, " rows"]
    start: Float[Array, "rows *features"] | None = None


class Best(NamedTuple):
    """The best point of a job or a row.

    Attributes:
        x: The point.
        rank: How good it is. A failure of 1 is a final success, and `NARROW` any other.
        job: The number of the job that found it: its restart times the columns, plus its column.
        tally: How many points were scored, had a zero gradient, and were not finite.
        closest: For an attack that starts outside the ball, the least distance that met the goal.
    """

    x: Float[Array, "n *features"]
    rank: Rank
    job: Int[Array, " n"]
    tally: Int[Array, "n 3"]
    closest: Float[Array, " n"] | None


class Found(NamedTuple):
    """What a search found for each row.

    Attributes:
        best: The best point.
        hit: Whether it met the goal, and so ended the row's search.
        scores: The best loss in each column, which is 0 for a hit and above 0 only for a success.
            An attack that seeks the nearest success scores one by its inverse distance, and a
            goal with a metric scores every point by its harm.
        history: If the attack keeps it, the loss at every point.
        passes: The forward and backward passes that the row is charged, idle slots included.
    """

    best: Best
    hit: Bool[Array, " rows"]
    scores: Float[Array, "rows columns"]
    history: Float[Array, "rows restarts points"] | None
    passes: Int[Array, "rows 2"]


class _Slots(NamedTuple):
    row: Int[Array, " slots"]  # One past the last row if the slot is empty.
    running: Bool[Array, " slots"]
    step: Int[Array, " slots"]
    streak: Int[Array, " slots"]
    keys: PRNGKeyArray
    data: Rows
    tie_margin: Float[Array, " slots"]
    state: Any
    best: Best


class _Queue(NamedTuple):
    cursor: Int[Array, ""]
    best: Best
    tally: Int[Array, "rows 3"]
    scores: Float[Array, "rows columns"]


class _Carry(NamedTuple):
    slots: _Slots
    queue: _Queue
    history: Float[Array, "rows restarts points"] | None
    steps: Int[Array, ""]


@Pausable
def run_pool(backend: Backend, shared: tuple[Task, Orders], batch: tuple[Rows, Jobs]) -> Loop:
    """Run the wanted jobs of one shard, and give what was `Found`."""
    (task, orders), (rows, jobs) = shared, batch
    attack, (n, columns) = orders.attack, jobs.wanted.shape
    pool, width = _Pool(task, orders, rows, jobs), min(backend.tile, n * columns)
    # On a CPU, drawing a start costs as much as a small model's pass, so none is drawn in vain.
    group = 1 if backend.on_cpu else width
    empty, each_step = pool.empty_slots(width), width * jnp.array(passes_per_point(task, attack))

    def unfinished(carry: _Carry) -> Array:
        return jnp.any(carry.slots.row < n) | (carry.queue.cursor < pool.size)

    def advance(carry: _Carry, passes: Array | None) -> _Carry:
        scorer = make_scorer(backend, task, attack, pool.tile(empty))
        more = _MOST_STEPS if passes is None else jnp.ceil(passes / each_step.sum())
        last = carry.steps + jnp.minimum(more, _MOST_STEPS).astype(jnp.int32)

        def refill_and_step(carry: _Carry) -> _Carry:
            slots, queue = lax.while_loop(
                lambda both: pool.needs_exchange(*both),
                lambda both: pool.exchange(*both, group),
                (carry.slots, carry.queue),
            )
            return pool.advance_until_free(scorer, carry._replace(slots=slots, queue=queue), last)

        return lax.while_loop(lambda c: unfinished(c) & (c.steps < last), refill_and_step, carry)

    def passes(carry: _Carry) -> Array:
        slots, length = carry.slots, jnp.float32(attack.steps + 1)
        waves = jnp.ceil(jnp.maximum(pool.size - carry.queue.cursor, 0) / width)
        ahead = waves * length + jnp.max(slots.running * (length - slots.step))
        steps = jnp.stack([carry.steps, jnp.maximum(ahead, unfinished(carry))])
        return steps.astype(jnp.float32) * each_step.sum()

    zero = jnp.zeros((), jnp.int32)
    nothing = _nothing_found(attack, rows.x, jnp.full(n, _NO_JOB, jnp.int32))
    dtype, shape = nothing.rank.value.dtype, attack.history_shape
    history = None if shape is None else jnp.full((n, *shape), jnp.nan, dtype)
    queue = _Queue(zero, nothing, nothing.tally, jnp.full((n, columns), -jnp.inf, jnp.float32))
    start = _Carry(empty, queue, history, zero)
    return Loop(start, advance, partial(_found, pool, each_step), passes)


def _found(pool: "_Pool", each_step: Array, carry: _Carry) -> Found:
    queue, history, columns = carry.queue, carry.history, pool.columns
    # How far the other jobs of a broken row had come depends on the width, so they are left out.
    hit, job = pool.is_hit(queue.best), queue.best.job[:, None]
    best = queue.best._replace(tally=where_rows(hit, queue.best.tally, queue.tally))
    scores = jnp.where(
        hit[:, None] & (jnp.arange(columns) != job % columns), -jnp.inf, queue.scores
    )
    if history is not None:
        later = hit[:, None] & (jnp.arange(history.shape[1]) > job // columns)
        history = where_rows(later, jnp.full_like(history, jnp.nan), history)
    passes = share_out(carry.steps * each_step, pool.jobs.wanted.any(1))
    return Found(best, hit, scores, history, passes)


class _Pool:
    """The steps of the loop. The queue goes through the rows, then the columns, then restarts."""

    def __init__(self, task: Task, orders: Orders, rows: Rows, jobs: Jobs) -> None:
        self.task, self.orders, self.attack = task, orders, orders.attack
        self.rows, self.jobs, (self.n, self.columns) = rows, jobs, jobs.wanted.shape
        self.entries = positions(jobs.wanted.T.ravel(), jobs.wanted.size)
        self.count = jnp.sum(jobs.wanted, dtype=jnp.int32)
        self.size = self.count * self.attack.restarts

    def is_hit(self, best: Best) -> Array:
        """Whether a success has ended the search."""
        return (best.rank.failure == 1) & (not self.attack.minimises)

    def empty_slots(self, width: int) -> _Slots:
        """Slots with no job."""
        zero = jnp.zeros(width, jnp.int32)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(self._start, zero, zero))
        return blank._replace(row=zero + self.n)

    def tile(self, slots: _Slots) -> Tile:
        """The points that the model is to score."""
        clean, limits = slots.data.x, slots.data.limits
        points = submitted(self.attack, self.task.threat, slots.state.x, clean, limits)
        temperature = self.attack.temperature(slots.state, slots.step)
        return Tile(points, slots.data, slots.tie_margin, slots.step, slots.keys, temperature)

    def needs_exchange(self, slots: _Slots, queue: _Queue) -> Array:
        """Whether some slot has a result to hand in, or could take a job."""
        return jnp.any(self._is_free(slots, queue))

    def exchange(self, slots: _Slots, queue: _Queue, group: int) -> tuple[_Slots, _Queue]:
        """Record the results of up to `group` free slots, and give them the next jobs."""
        width = len(slots.row)
        chosen = positions(self._is_free(slots, queue), group)
        real = chosen < width
        ended = take_rows((slots.row, slots.best), jnp.minimum(chosen, width - 1))
        queue = self._record(queue, jnp.where(real, ended[0], self.n), ended[1])

        # Look a short way down the queue, skipping the jobs of rows that are already broken.
        ahead = queue.cursor + jnp.arange(8 * group, dtype=jnp.int32)
        wanted = (ahead < self.size) & ~self.is_hit(queue.best)[self._job_at(ahead)[0]]
        taken = jnp.where(real, positions(wanted, group), len(ahead))
        filled, place = taken < len(ahead), queue.cursor + taken
        last = jnp.max(jnp.where(filled, place, -1))
        cursor = jnp.where(jnp.all(filled == real), last, ahead[-1]) + 1

        row, job = self._job_at(place)
        fresh = self._start(jnp.where(filled, row, self.n), job)
        return put_rows(slots, chosen, fresh), queue._replace(cursor=cursor)

    def advance_until_free(
        self, scorer: Callable[[Tile], Scores], carry: _Carry, last: Array
    ) -> _Carry:
        """Step all slots until a job ends, or the count of steps reaches `last`."""
        queue = carry.queue

        def step(now: tuple[_Slots, Array | None, Array]) -> tuple[_Slots, Array | None, Array]:
            slots, history, steps = now
            tile = self.tile(slots)
            scores = scorer(tile)
            if history is not None:
                at = slots.row, slots.best.job // self.columns, slots.step
                history = history.at[at].set(scores.loss.astype(history.dtype), mode="drop")
            return self._step(slots, tile.points, scores), history, steps + 1

        def all_busy(now: tuple[_Slots, Array | None, Array]) -> Array:
            return jnp.any(now[0].running) & ~self.needs_exchange(now[0], queue) & (now[2] < last)

        first = carry.slots, carry.history, carry.steps
        slots, history, steps = lax.while_loop(all_busy, step, first)
        return _Carry(slots, queue, history, steps)

    def _is_free(self, slots: _Slots, queue: _Queue) -> Array:
        row = jnp.minimum(slots.row, self.n - 1)
        overtaken = self.is_hit(queue.best)[row] & (queue.best.job[row] < slots.best.job)
        return jnp.where(slots.row < self.n, ~slots.running | overtaken, queue.cursor < self.size)

    def _job_at(self, place: Array) -> tuple[Array, Array]:
        """The row and the job's number, at a place in the queue."""
        restart, entry = jnp.divmod(place, jnp.maximum(self.count, 1))
        column, row = jnp.divmod(self.entries[entry], self.n)
        return row, restart * self.columns + column

    def _start(self, row: Array, job: Array) -> _Slots:
        """New slots. An empty one holds a blank input, since the model still runs on it."""
        data, jobs = take_rows((self.rows, self.jobs), jnp.minimum(row, self.n - 1))
        data = data._replace(x=where_rows(row < self.n, data.x, jnp.zeros_like(data.x)))
        if jobs.targets is not None:
            target = jobs.targets[jnp.arange(len(row)), job % self.columns]
            data = data._replace(aim=data.aim._replace(target=target))
        origin, keys = widen(data.x), row_keys(self.task.key, data.ids, 0, job)
        for_start, for_model = jax.vmap(jax.random.split, out_axes=1)(keys)
        state = self.task.threat.map(self.attack.init, data.limits, origin, for_start)
        if jobs.start is not None:
            warm = self.attack.start_from(state, widen(jobs.start))
            state = where_rows(self.orders.warm & (row < self.n), warm, state)
        return _Slots(
            row=row,
            running=row < self.n,
            step=0 * row,
            streak=0 * row,
            keys=for_model,
            data=data,
            tie_margin=jobs.tie_margin,
            state=cast_floats(state, origin.dtype),
            best=_nothing_found(self.attack, data.x, job),
        )

    def _step(self, slots: _Slots, points: Array, scores: Scores) -> _Slots:
        attack, threat, best = self.attack, self.task.threat, slots.best
        point, origin = widen(points), widen(slots.data.x)
        loss = scores.loss.astype(origin.dtype)
        limits, closest = slots.data.limits, best.closest
        distance = threat.map(type(threat).norm, limits, point - origin)
        if closest is not None:
            closest = jnp.where(scores.decision.met, jnp.minimum(closest, distance), closest)
        allowed: Any = True
        if attack.leaves_ball(threat):
            allowed = threat.map(type(threat).contains, limits, point, origin)
        streak = slots.streak
        if self.task.model.stochastic and not attack.minimises:
            draws = jnp.asarray(attack.gradient_draws, jnp.int32)
            streak = jnp.where(scores.failure == 1, streak + draws, 0)
        rank = self._rank(scores._replace(loss=loss), distance, streak)
        counts = rank.value > -jnp.inf
        if self.task.model.stochastic and attack.uses_gradient and not attack.minimises:
            # Among noisy losses, an early point would win by luck.
            counts &= slots.step >= attack.steps * 3 // 4
        # A later point wins a tie, so the search still moves where the loss has saturated.
        better = ~best.rank.beats(rank) & allowed & (counts | (rank.failure > 0))
        x, rank = where_rows(better, (points, rank), (best.x, best.rank))
        events = jnp.stack([jnp.ones_like(better), scores.zero, scores.non_finite], axis=1)
        best = Best(x, rank, best.job, best.tally + events.astype(jnp.int32), closest)
        probe = Probe(
            slots.step, loss, scores.gradient, scores.decision.clear | scores.decision.tied
        )
        state = threat.map(self._advance, limits, slots.state, probe, origin)
        return slots._replace(
            running=slots.running & ~self.is_hit(best) & (slots.step < attack.steps),
            step=slots.step + 1,
            streak=streak,
            state=cast_floats(state, origin.dtype),
            best=best,
        )

    def _rank(self, scores: Scores, distance: Array, streak: Array) -> Rank:
        """How good each slot's point is, if it is within the threat."""
        decision, loss = scores.decision, scores.loss
        if self.attack.minimises:
            return Rank.by_distance(decision, loss, distance)
        if scores.harm is not None:  # A metric can always be made worse, so no success is final.
            met = decision.met & (not self.task.model.stochastic)
            return Rank.of(met, jnp.zeros_like(met), scores.harm.astype(loss.dtype))
        met = decision.met & self.orders.retire
        if self.task.model.stochastic:
            met &= streak >= _STREAK
        # Queries are counted, and level scores give them nothing to go on from a tie with.
        final = decision.clear | (decision.tied & (not self.attack.uses_gradient))
        return Rank.of(met, met & final, loss)

    def _advance(self, threat: Threat, state: Any, probe: Probe, origin: Array) -> Any:
        return self.attack.step(state, probe, threat, origin)

    def _record(self, queue: _Queue, row: Array, new: Best) -> _Queue:
        """Keep each ended job that beats its row's record, and the others that ended with it."""
        entry, score = (new.rank, new.job), new.rank.value
        beaten = _beats(take_rows(entry, jnp.s_[None, :]), take_rows(entry, jnp.s_[:, None]))
        outdone = jnp.any(beaten & (row[:, None] == row[None, :]), axis=1)
        record = take_rows((queue.best.rank, queue.best.job), jnp.minimum(row, self.n - 1))
        winners = jnp.where(_beats(entry, record) & ~outdone, row, self.n)
        if self.attack.minimises:
            score = jnp.where(new.rank.failure > 0, 1 / jnp.abs(score), jnp.minimum(score, 0))
        entries = queue.scores.at[row, new.job % self.columns]
        return queue._replace(
            best=put_rows(queue.best, winners, new),
            tally=queue.tally.at[row].add(new.tally, mode="drop"),
            scores=entries.max(score.astype(jnp.float32), mode="drop"),
        )


def _beats(a: tuple[Rank, Array], b: tuple[Rank, Array]) -> Array:
    """Of two jobs whose points tie, the lower-numbered wins."""
    return a[0].beats(b[0]) | (~b[0].beats(a[0]) & (a[1] < b[1]))


def _nothing_found(attack: Attack, x: Array, job: Array) -> Best:
    loss = jnp.full(len(x), -jnp.inf, widen(x).dtype)
    rank, tally = Rank(jnp.zeros(len(x), jnp.float32), loss), jnp.zeros((len(x), 3), jnp.int32)
    return Best(x, rank, job, tally, -loss if attack.starts_outside else None)
