"""An attack as ask and tell, for a tile of jobs. Nothing here sees the model.

A job is one restart of one row, towards one target. Each slot works on a job, at its own step.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxrobust.arrays import AnyArray, cast_floats, where_rows, widen
from jaxrobust.attacks.base import Attack, Probe
from jaxrobust.core.best import Rank
from jaxrobust.core.kernel import Query
from jaxrobust.core.rows import Rows, row_keys
from jaxrobust.core.scorer import Scores, Tile
from jaxrobust.objectives.rule import Decision
from jaxrobust.threats.base import Point, Threat
from jaxrobust.threats.per_row import Limits

_STREAK = 128
"""A job on a stochastic model ends only after so many draws in a row have met the goal."""


class Best(NamedTuple):
    """The best point of a job or a row.

    Attributes:
        x: The point.
        rank: How good it is.
        job: The number of the job that found it: its restart times the columns, plus its column.
        tally: How many points were scored, had a zero gradient, and were not finite.
        closest: For an attack that starts outside the ball, the least distance that met the goal.
    """

    x: Float[Array, "n *features"]
    rank: Rank
    job: Int[Array, " n"]
    tally: Int[Array, "n 3"]
    closest: Float[Array, " n"] | None


class Slots(NamedTuple):
    """The jobs under way.

    Attributes:
        running: Whether the slot has a job that has not ended.
        step: How many points the job has tried.
        streak: How many draws in a row have met the goal.
        keys: What a stochastic model's draws for the job come from.
        rows: The job's row, with its target.
        stop_margin: By how much a class must win for the job to end.
        state: The attack's own.
        best: The job's best point.
    """

    running: Bool[Array, " slots"]
    step: Int[Array, " slots"]
    streak: Int[Array, " slots"]
    keys: PRNGKeyArray
    rows: Rows
    stop_margin: Float[Array, " slots"]
    state: Any
    best: Best


class SearchTerms(eqx.Module):
    """An attack, and the terms on which it runs.

    Attributes:
        attack: The attack.
        threat: It holds every row's own.
        key: Decides the draws, together with each row's id and each job's number.
        until_success: Whether a clear success ends its row's search.
        warm: The share of a start's features that are those of a given point.
        stochastic: Whether the model is random.
    """

    attack: Attack
    threat: Threat
    key: PRNGKeyArray
    until_success: Bool[ArrayLike, ""]
    warm: Float[AnyArray, ""]
    stochastic: bool = eqx.field(static=True)

    def start(
        self, rows: Rows, job: Array, running: Array, stop_margin: Array, points: Array | None
    ) -> Slots:
        """Begin a job for each of some rows, at `points` if the search is warm."""
        state, keys = first_state(
            self.attack, self.threat, self.key, rows.x, rows.limits, rows.ids, job
        )
        if points is not None:
            mixed = self.threat.map(self._mixed, rows.limits, rows.x, points, state.x, keys)
            warm = self.attack.start_from(state, mixed)
            state = where_rows(running & (self.warm > 0), warm, state)
        zero = jnp.zeros_like(job)
        state = cast_floats(state, widen(rows.x).dtype)
        return Slots(running, zero, zero, keys, rows, stop_margin, state, self.nothing(rows.x, job))

    def ask(self, slots: Slots) -> Tile:
        """The points that the model is to score."""
        rows = slots.rows
        points = submitted(self.attack, self.threat, slots.state.x, rows.x, rows.limits)
        temperature = self.attack.temperature(slots.state, slots.step)
        query = Query(points, rows.context, slots.keys, rows.aim, temperature)
        return Tile(query, slots.step, slots.stop_margin)

    def tell(self, slots: Slots, points: Array, scores: Scores) -> Slots:
        """Keep each point if it is its job's best, and take the attack's next step."""
        origin = widen(slots.rows.x)
        scores = scores._replace(loss=scores.loss.astype(origin.dtype))
        streak = slots.streak
        if self.stochastic and not self.attack.minimises:
            draws = jnp.asarray(self.attack.gradient_draws, jnp.int32)
            streak = jnp.where(scores.failure == 1, streak + draws, 0)
        best = self._kept(slots._replace(streak=streak), points, scores)
        success = scores.decision.clear | scores.decision.tied
        probe = Probe(slots.step, scores.loss, scores.gradient, success)
        has_ended = self.is_settled(best) | self.attack.is_last(slots.state, slots.step)
        return slots._replace(
            running=slots.running & ~has_ended,
            step=slots.step + 1,
            streak=streak,
            state=next_state(
                self.attack, self.threat, slots.state, probe, origin, slots.rows.limits
            ),
            best=best,
        )

    def is_settled(self, best: Best) -> Bool[Array, " n"]:
        """Whether a success has ended the search."""
        return (best.rank.level == 1) & (not self.attack.minimises)

    def nothing(self, x: Array, job: Array) -> Best:
        """The best point before any has been scored."""
        loss = jnp.full(len(x), -jnp.inf, widen(x).dtype)
        rank = Rank(jnp.zeros(len(x), jnp.float32), loss)
        tally = jnp.zeros((len(x), 3), jnp.int32)
        return Best(x, rank, job, tally, -loss if self.attack.starts_outside else None)

    def _mixed(
        self, threat: Threat, clean: Point, given: Point, drawn: Point, key: PRNGKeyArray
    ) -> Point:
        """A warm start, which takes the features that it does not keep from the attack's own."""
        given = widen(given)
        if not self.attack.uses_gradient:
            return given
        kept = jax.random.bernoulli(key, self.warm, given.shape)
        mixed = threat.project(jnp.where(kept, given, drawn), widen(clean))
        return jnp.where(self.warm < 1, mixed, given)

    def _kept(self, slots: Slots, points: Array, scores: Scores) -> Best:
        attack = self.attack
        threat = self.threat
        best = slots.best
        limits = slots.rows.limits
        origin = widen(slots.rows.x)
        distance = threat.map(type(threat).norm, limits, widen(points) - origin)
        rank = self._rank(scores, distance, slots.streak)
        counts = rank.value > -jnp.inf
        if self.stochastic and attack.uses_gradient and not attack.minimises:
            # Among noisy losses, an early point would win by luck.
            counts &= slots.step >= attack.steps * 3 // 4
        # A later point wins a tie, so the search still moves where the loss has saturated.
        better = (counts | (rank.level > 0)) & ~best.rank.beats(rank)
        if attack.leaves_ball(threat):
            better &= threat.map(type(threat).contains, limits, widen(points), origin)
        x, rank = where_rows(better, (points, rank), (best.x, best.rank))
        events = jnp.stack([jnp.ones_like(better), scores.zero, scores.non_finite], axis=1)
        closest = best.closest
        if closest is not None:
            closest = jnp.where(scores.decision.met, jnp.minimum(closest, distance), closest)
        return Best(x, rank, best.job, best.tally + events.astype(jnp.int32), closest)

    def _rank(self, scores: Scores, distance: Array, streak: Array) -> Rank:
        """A success counts only where it would end the job, and not by the luck of a few draws."""
        met, clear, tied = scores.decision
        if self.attack.minimises:
            return Rank.of(scores.decision, scores.loss, distance=distance)
        if scores.harm is not None:
            decision = scores.decision._replace(met=met & (not self.stochastic))
            return Rank.of(decision, scores.loss, harm=scores.harm.astype(scores.loss.dtype))
        met &= self.until_success
        if self.stochastic:
            met &= streak >= _STREAK
        if not self.attack.uses_gradient:
            clear |= tied  # Level scores give queries nothing to go on from a tie with.
        return Rank.of(Decision(met, met & clear, tied), scores.loss)


def first_state(
    attack: Attack,
    threat: Threat,
    key: PRNGKeyArray,
    x: Array,
    limits: Limits,
    ids: Array,
    job: Any,
) -> tuple[Any, PRNGKeyArray]:
    """An attack's first state for each row, and the keys of a stochastic model's draws."""
    for_start, for_model = jax.vmap(jax.random.split, out_axes=1)(row_keys(key, ids, 0, job))
    state = threat.map(attack.init, limits, widen(x), for_start)
    return cast_floats(state, widen(x).dtype), for_model


def next_state(
    attack: Attack, threat: Threat, state: Any, probe: Probe, origin: Array, limits: Limits
) -> Any:
    """An attack's next state for each row."""

    def step(own: Threat, state: Any, probe: Probe, origin: Point) -> Any:
        return attack.step(state, probe, own, origin)

    return cast_floats(threat.map(step, limits, state, probe, origin), origin.dtype)


def submitted(attack: Attack, threat: Threat, points: Array, clean: Array, limits: Limits) -> Array:
    """An attack's points as the model gets them: valid rows, in the input's dtype."""

    def one(own: Threat, point: Point, clean: Point) -> Point:
        if attack.minimises and own.is_discrete:
            return own.no_wider_than(own.norm(point - widen(clean))).realise(point, clean)
        realised = own.realise(point, clean)
        if not (attack.leaves_ball(own) and own.is_discrete):
            return realised
        beyond = own.with_eps(np.inf).realise(point, clean)
        return jnp.where(own.relaxed().contains(point, widen(clean)), realised, beyond)

    return threat.map(one, limits, points, clean)
