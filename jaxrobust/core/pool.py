"""The one search loop: a fixed pool of slots, refilled from a queue of jobs.

A job is one restart of one row. Each slot works on a job at its own step, and takes the next when
that ends. Shapes stay static, and yet a row that is broken stops costing passes.

The result does not depend on the pool's width. Jobs draw from their own keys, and where several
restarts of a row succeed the lowest-numbered wins, whichever finished first.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrobust.arrays import cast_floats, put_rows, take_rows, where_rows, widen
from jaxrobust.attacks.base import Attack, Probe
from jaxrobust.core.scorer import Scores, Tile, make_scorer, passes_per_point, submitted
from jaxrobust.core.task import Rows, Task, row_keys
from jaxrobust.core.tiles import Backend

_NO_RESTART = 2**31 - 1
_STREAK = 128
"""A job on a stochastic model ends only after so many draws in a row have met the goal."""
_CPU_GROUP = 2
"""How many slots a CPU refills at once. Drawing a start costs as much as a small model's pass."""


class Best(NamedTuple):
    """The best point of a job or a row.

    Attributes:
        x: The point.
        loss: What points are ranked by: the loss, or the result of `_nearness`.
        hit: Whether it met the goal and so ended the search.
        restart: The restart that found it.
        tally: How many points were scored, had a zero gradient, and were not finite.
        closest: For an attack that starts outside the ball, the least distance that met the goal.
    """

    x: Float[Array, "n *features"]
    loss: Float[Array, " n"]
    hit: Bool[Array, " n"]
    restart: Int[Array, " n"]
    tally: Int[Array, "n 3"]
    closest: Float[Array, " n"] | None = None


class Found(NamedTuple):
    """A search's result for each row, and the forward and backward passes of each shard."""

    best: Best
    history: Float[Array, "rows restarts points"] | None
    passes: Int[Array, "shards 2"]


class _Slots(NamedTuple):
    row: Int[Array, " slots"]  # One past the last row if the slot is empty.
    running: Bool[Array, " slots"]
    index: Int[Array, " slots"]
    streak: Int[Array, " slots"]
    keys: PRNGKeyArray
    data: Rows
    state: Any
    best: Best


class _Books(NamedTuple):
    cursor: Int[Array, ""]
    best: Best
    tally: Int[Array, "rows 3"]


def search(backend: Backend, task: Task, orders: tuple[Attack, Array], rows: Rows) -> Found:
    """Attack the active rows. `orders` is the attack, and whether a success retires its row."""
    attack, retire = orders
    n = len(rows.x)
    width = min(backend.tile, n)
    pool = _Pool(task, attack, rows, retire & (not attack.minimises))
    group = min(_CPU_GROUP, width) if backend.on_cpu else width
    slots = pool.empty_slots(width)
    scorer = make_scorer(backend, task, attack, pool.tile(slots))

    def refill(slots: _Slots, books: _Books) -> tuple[_Slots, _Books]:
        return lax.while_loop(
            lambda carry: pool.needs_exchange(*carry),
            lambda carry: pool.exchange(*carry, group),
            (slots, books),
        )

    def advance(carry: tuple[_Slots, _Books, Array | None, Array]) -> Any:
        slots, books, history, rounds = carry
        slots, books = refill(slots, books)
        slots, history, passes = pool.advance_until_free(scorer, slots, books, history)
        return slots, books, history, rounds + passes

    def unfinished(carry: tuple[_Slots, _Books, Array | None, Array]) -> Array:
        return jnp.any(carry[0].row < n) | (carry[1].cursor < pool.jobs)

    zero = jnp.zeros((), jnp.int32)
    nothing = _nothing_found(attack, rows.x, jnp.full(n, _NO_RESTART, jnp.int32))
    shape = attack.history_shape
    history = None if shape is None else jnp.full((n, *shape), jnp.nan, nothing.loss.dtype)
    carry = slots, _Books(zero, nothing, nothing.tally), history, zero
    _, (_, best, tally), history, rounds = lax.while_loop(unfinished, advance, carry)

    # How far a restart after the winning one had come depends on the width, so it is left out.
    best = best._replace(tally=where_rows(best.hit, best.tally, tally))
    if history is not None:
        later = best.hit[:, None] & (jnp.arange(history.shape[1])[None] > best.restart[:, None])
        history = where_rows(later, jnp.full_like(history, jnp.nan), history)
    return Found(best, history, rounds * width * jnp.array([passes_per_point(task, attack)]))


class _Pool:
    """The steps of the loop. Job j is restart j // active of the (j % active)th active row."""

    def __init__(self, task: Task, attack: Attack, rows: Rows, retire: Array) -> None:
        self.task, self.attack, self.rows, self.retire = task, attack, rows, retire
        self.n = len(rows.x)
        self.active = jnp.sum(rows.active, dtype=jnp.int32)
        self.order = _positions(rows.active, self.n)
        self.jobs = (
            self.active * attack.restarts * (1 if rows.rivals is None else rows.rivals.shape[1])
        )

    def empty_slots(self, width: int) -> _Slots:
        """Slots with no job."""
        zero = jnp.zeros(width, jnp.int32)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(self._start, zero, zero))
        return blank._replace(row=zero + self.n)

    def tile(self, slots: _Slots) -> Tile:
        """The points that the model is to score."""
        points = submitted(self.attack, self.task.threat, slots.state.x, slots.data.x)
        temperature = self.attack.temperature(slots.state, slots.index)
        return Tile(points, slots.data, slots.index, slots.keys, temperature)

    def needs_exchange(self, slots: _Slots, books: _Books) -> Array:
        """Whether some slot has a result to hand in, or could take a job."""
        return jnp.any(self._is_free(slots, books))

    def exchange(self, slots: _Slots, books: _Books, group: int) -> tuple[_Slots, _Books]:
        """Record the results of up to `group` free slots, and give them the next jobs."""
        width = len(slots.row)
        chosen = _positions(self._is_free(slots, books), group)
        real = chosen < width
        ended = take_rows((slots.row, slots.best), jnp.minimum(chosen, width - 1))
        books = self._record(books, jnp.where(real, ended[0], self.n), ended[1])

        # Look a short way down the queue, skipping the jobs of rows that are already broken.
        ahead = books.cursor + jnp.arange(8 * group, dtype=jnp.int32)
        wanted = (ahead < self.jobs) & ~books.best.hit[self._row_of(ahead)]
        taken = jnp.where(real, _positions(wanted, group), len(ahead))
        filled, job = taken < len(ahead), books.cursor + taken
        last = jnp.max(jnp.where(filled, job, -1))
        cursor = jnp.where(jnp.all(filled == real), last, ahead[-1]) + 1

        row = jnp.where(filled, self._row_of(job), self.n)
        fresh = self._start(row, job // jnp.maximum(self.active, 1))
        return put_rows(slots, chosen, fresh), books._replace(cursor=cursor)

    def advance_until_free(
        self, scorer: Callable[[Tile], Scores], slots: _Slots, books: _Books, history: Array | None
    ) -> tuple[_Slots, Array | None, Array]:
        """Step all slots until a job ends. Also give the number of steps."""

        def step(carry: tuple[_Slots, Array | None, Array]) -> tuple[_Slots, Array | None, Array]:
            slots, history, steps = carry
            tile = self.tile(slots)
            scores = scorer(tile)
            if history is not None:
                at = slots.row, slots.best.restart, slots.index
                history = history.at[at].set(scores.loss.astype(history.dtype), mode="drop")
            return self._step(slots, tile.points, scores), history, steps + 1

        def all_busy(carry: tuple[_Slots, Array | None, Array]) -> Array:
            return jnp.any(carry[0].running) & ~self.needs_exchange(carry[0], books)

        return lax.while_loop(all_busy, step, (slots, history, jnp.zeros((), jnp.int32)))

    def _is_free(self, slots: _Slots, books: _Books) -> Array:
        row = jnp.minimum(slots.row, self.n - 1)
        overtaken = books.best.hit[row] & (books.best.restart[row] < slots.best.restart)
        return jnp.where(slots.row < self.n, ~slots.running | overtaken, books.cursor < self.jobs)

    def _row_of(self, job: Array) -> Array:
        return jnp.minimum(self.order[job % jnp.maximum(self.active, 1)], self.n - 1)

    def _start(self, row: Array, restart: Array) -> _Slots:
        """New slots. An empty one holds a blank input, since the model still runs on it."""
        data, zero = take_rows(self.rows, jnp.minimum(row, self.n - 1)), jnp.zeros_like(row)
        data = data._replace(x=where_rows(row < self.n, data.x, jnp.zeros_like(data.x)))
        if data.rivals is not None:
            target = data.rivals[jnp.arange(len(row)), restart % data.rivals.shape[1]]
            data = data._replace(aim=data.aim._replace(target=target))
        keys = jax.vmap(jax.random.split)(row_keys(self.task.key, data.ids, data.stream, restart))
        state = jax.vmap(self.attack.init, (None, 0, 0))(
            self.task.threat, widen(data.x), keys[:, 0]
        )
        if data.start is not None:
            state = jax.tree.map(
                _unless_nan, self.attack.start_from(state, widen(data.start)), state
            )
        state = cast_floats(state, widen(data.x).dtype)
        return _Slots(
            row,
            row < self.n,
            zero,
            zero,
            keys[:, 1],
            data,
            state,
            _nothing_found(self.attack, data.x, restart),
        )

    def _step(self, slots: _Slots, points: Array, scores: Scores) -> _Slots:
        best, loss = slots.best, scores.loss.astype(slots.best.loss.dtype)
        met, streak = scores.failure > 0.5, slots.streak
        threat, allowed, closest = self.task.threat, True, best.closest
        point, origin = widen(points), widen(slots.data.x)
        if self.attack.leaves_ball(threat):
            allowed = jax.vmap(threat.contains)(point, origin)
        if closest is not None:
            distance = jax.vmap(threat.norm)(point - origin)
            closest = jnp.where(met, jnp.minimum(closest, distance), closest)
        hit, rank = met & allowed & self.retire, loss
        if self.attack.minimises:
            rank = _nearness(loss, met, jax.vmap(threat.norm)(point - origin))
        elif self.task.model.stochastic:
            draws = jnp.asarray(self.attack.gradient_draws, jnp.int32)
            streak = jnp.where(scores.failure == 1, streak + draws, 0)
            hit &= streak >= _STREAK
            if self.attack.uses_gradient:  # Among noisy losses, an early point would win by luck.
                allowed &= slots.index >= self.attack.steps * 3 // 4
        # A later point wins a tie, so the search still moves where the loss has saturated.
        better = hit | ((rank >= best.loss) & (loss > -jnp.inf) & allowed)
        x, best_loss = where_rows(better, (points, rank), (best.x, best.loss))
        events = jnp.stack([jnp.ones_like(hit), scores.zero, scores.non_finite], axis=1)
        probe = Probe(slots.index, loss, scores.gradient, met)
        step = jax.vmap(self.attack.step, (0, 0, None, 0))
        return slots._replace(
            running=slots.running & ~hit & (slots.index < self.attack.steps),
            index=slots.index + 1,
            streak=streak,
            state=cast_floats(step(slots.state, probe, threat, origin), origin.dtype),
            best=Best(
                x, best_loss, hit, best.restart, best.tally + events.astype(jnp.int32), closest
            ),
        )

    def _record(self, books: _Books, row: Array, new: Best) -> _Books:
        """Keep each ended job that beats its row's record, and the others that ended with it."""
        rank = new._replace(x=None, tally=None)
        beaten = _beats(take_rows(rank, (None, slice(None))), take_rows(rank, (slice(None), None)))
        rivalled = jnp.any(beaten & (row[:, None] == row[None, :]), axis=1)
        record = take_rows(books.best._replace(x=None, tally=None), jnp.minimum(row, self.n - 1))
        winners = jnp.where(_beats(rank, record) & ~rivalled, row, self.n)
        tally = books.tally.at[row].add(new.tally, mode="drop")
        return books._replace(best=put_rows(books.best, winners, new), tally=tally)


def _nearness(loss: Array, met: Array, distance: Array) -> Array:
    """Above zero for a success, and the higher the nearer. Below, it follows the loss."""
    return jnp.where(met, 1 / distance, -jax.nn.softplus(-loss))


def _unless_nan(new: Array, old: Array) -> Array:
    return old if new is old else jnp.where(jnp.isnan(new), old, new)


def _beats(a: Best, b: Best) -> Array:
    """A hit beats a miss. Misses go by loss. Hits, and misses that tie, go by restart number."""
    by_restart = a.hit | (a.loss == b.loss)
    return jnp.where(
        a.hit == b.hit, jnp.where(by_restart, a.restart < b.restart, a.loss > b.loss), a.hit
    )


def _nothing_found(attack: Attack, x: Array, restart: Array) -> Best:
    n = len(x)
    loss = jnp.full(n, -jnp.inf, widen(x).dtype)
    closest = -loss if attack.starts_outside else None
    return Best(x, loss, jnp.zeros(n, bool), restart, jnp.zeros((n, 3), jnp.int32), closest)


def _positions(flags: Array, size: int) -> Array:
    """The indices of the first `size` true flags, padded with `len(flags)`."""
    seen = jnp.cumsum(flags, dtype=jnp.int32)
    method = "compare_all" if size * len(flags) <= 1 << 20 else "scan"
    wanted = jnp.arange(1, size + 1, dtype=jnp.int32)
    return jnp.searchsorted(seen, wanted, method=method).astype(jnp.int32)
