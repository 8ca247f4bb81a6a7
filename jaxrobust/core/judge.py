"""Verdicts, from the model as the user gave it: on clean inputs, and on what a search returns."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrobust.arrays import AnyArray, widen
from jaxrobust.core.kernel import Kernel, Query
from jaxrobust.core.problem import Problem
from jaxrobust.core.rows import Rows, row_keys
from jaxrobust.objectives.losses import margin
from jaxrobust.objectives.objective import Objective
from jaxrobust.objectives.rule import Aim, Decision, Rule, row_losses
from jaxrobust.runtime.loops import Count, count_turns
from jaxrobust.runtime.placement import Placement
from jaxrobust.runtime.rows import Passes, map_rows
from jaxrobust.statistics import convincing_counts
from jaxrobust.threats.base import Threat
from jaxrobust.threats.inputs import is_valid_input

_VERDICTS = 2**31 - 1
"""Where a row's keys for verdicts branch off from those for searches, which begin with 0."""

Points = tuple[Rows, Float[Array, "rows *features"], Float[AnyArray, " rows"]]
"""Some rows, a point for each, and by how much a class must win there for a clear success."""


class Draws(enum.IntEnum):
    """A stochastic model's last verdict has draws that played no part in choosing the point."""

    DURING_SEARCH = 0
    FINAL = 1


class Judgement(NamedTuple):
    """The verdict on one point for each row. A stochastic model's is a mean over draws.

    Attributes:
        outputs: The model's outputs.
        accuracy: How often the model is right.
        failure: How often the goal is met. A stochastic model's draws are judged by `Rule.fails`.
        loss: The task's objective.
        fooled: Whether the goal is shown to be met on most draws, as `argmax` decides.
        clear: Whether it is met by more than the tie margin.
        tied: Whether it is met on an exact tie.
        valid: Whether the clean input and its labels are valid, and can be attacked.
        at_target: Whether they could be, but that the label is the target.
        feasible: Whether the point is within the threat.
        distance: Its distance from the clean input.
        passes: The forward and backward passes that this row is charged.
        harm: The goal's metric if it has one, signed so that higher is worse.
    """

    outputs: Float[Array, "rows *outputs"]
    accuracy: Float[Array, " rows"]
    failure: Float[Array, " rows"]
    loss: Float[Array, " rows"]
    fooled: Bool[Array, " rows"]
    clear: Bool[Array, " rows"]
    tied: Bool[Array, " rows"]
    valid: Bool[Array, " rows"]
    at_target: Bool[Array, " rows"]
    feasible: Bool[Array, " rows"]
    distance: Float[Array, " rows"]
    passes: Int[Array, "rows 2"]
    harm: Float[Array, " rows"] | None = None

    @property
    def correct(self) -> Bool[Array, " rows"]:
        """Whether the model is right, on most draws, on a row that can be attacked."""
        return self.valid & (self.accuracy > 0.5)

    @property
    def already_target(self) -> Bool[Array, " rows"]:
        """Whether it is right on a row whose label is its target."""
        return self.at_target & (self.accuracy > 0.5)

    @property
    def met(self) -> Bool[Array, " rows"]:
        """Whether the point is allowed, and fools the model."""
        return self.feasible & self.fooled


def height(goal: Rule, judged: Judgement, aim: Aim) -> Float[Array, " rows"]:
    """A classifier's margin, which is zero on its boundary at any scale, or else the loss."""
    found = row_losses(goal, margin, judged.outputs, aim) if goal.classifies else judged.loss
    return found.astype(jnp.float32)


class _Terms(eqx.Module):
    """What a verdict goes by, beside the model's outputs.

    Attributes:
        objective: The goal and the loss.
        threat: What a point must lie within.
        key: With `stream`, decides a stochastic model's draws.
        stream: One of `Draws`.
        draws: How many there are.
        majority: How many of them must meet the goal.
        stochastic: Whether the model is random.
    """

    objective: Objective
    threat: Threat
    key: PRNGKeyArray
    stream: Count
    draws: Count
    majority: Count
    stochastic: bool = eqx.field(static=True)


class _Totals(NamedTuple):
    """Sums over the draws, with flags as floats."""

    outputs: Array
    correct: Array
    fails: Array
    decision: Decision
    loss: Array
    harm: Array | None


class Judge(eqx.Module):
    """Gives a problem's verdicts.

    Attributes:
        kernel: The model's forward kernel.
        logits: That of a model whose outputs and losses are given in place of its own, if any.
        terms: The rest.
    """

    kernel: Kernel
    logits: Kernel | None
    terms: _Terms

    @classmethod
    def of(
        cls,
        problem: Problem,
        threat: Threat | None = None,
        draws: Draws = Draws.DURING_SEARCH,
        *,
        with_logits: bool = False,
    ) -> Self:
        """The judge of a problem. The arguments are as in `judge`."""
        stochastic = problem.model.stochastic
        count = problem.draws if stochastic else 1
        terms = _Terms(
            objective=problem.objective(),
            threat=problem.threat if threat is None else threat,
            key=problem.key,
            stream=np.int32(draws),
            draws=np.int32(count),
            majority=np.int32(convincing_counts(count, 0.5) if count > 1 else 1),
            stochastic=stochastic,
        )
        kernel = problem.forward().with_any_draw()
        if with_logits and problem.logit_model is not None:
            return cls(kernel, problem.forward(problem.logit_model), terms)
        return cls(kernel, None, terms)

    def blank(self, placement: Placement, points: Points) -> Judgement:
        """Verdicts of zeros."""
        return placement.compute(_Blank(self.kernel.survey.outputs), self.terms, points)


def judge(
    problem: Problem,
    points: AnyArray,
    tie_margin: AnyArray,
    chosen: AnyArray | None = None,
    *,
    threat: Threat | None = None,
    draws: Draws = Draws.DURING_SEARCH,
    with_logits: bool = False,
) -> Judgement:
    """Score a point for each of some rows. The others' verdicts are zeros.

    Args:
        problem: The problem.
        points: A point for each row.
        tie_margin: By how much a class must win for a success to be `clear`, for each row.
        chosen: Flags for the rows to score, by default all.
        threat: What the points must lie within, by default the problem's.
        draws: Which draws judge a stochastic model.
        with_logits: Whether outputs and losses are those of the problem's logit model, if it has
            one. A state's must be, so that they compare.
    """
    placement = problem.placement
    chosen = problem.rows.real if chosen is None else chosen
    batch: Any = placement.put_rows((problem.rows, points, tie_margin))
    referee = Judge.of(problem, threat, draws, with_logits=with_logits)
    blank = referee.blank(placement, batch)
    judged, passes = map_rows(placement, judge_tile, referee, batch, chosen, blank)
    return judged._replace(passes=passes)


def judge_tile(
    placement: Placement, judge: Judge, tile: Points, real: Array
) -> tuple[Judgement, Passes]:
    """The verdicts on one tile, and the passes that each of its rows took."""
    judged = _by_kernel(placement, judge.kernel, judge.terms, tile, real)
    passes = judge.kernel.passes * judge.terms.draws
    if judge.logits is None:
        return judged, passes
    seen = _by_kernel(placement, judge.logits, judge.terms, tile, real)
    return judged._replace(outputs=seen.outputs, loss=seen.loss), 2 * passes


def _by_kernel(
    placement: Placement, kernel: Kernel, terms: _Terms, tile: Points, real: Array
) -> Judgement:
    rows, points, _ = tile
    if not terms.stochastic:
        outputs = kernel(placement, Query(points, rows.context)).outputs
        return placement.compute(_verdict_of_one, terms, tile, real, outputs)
    if kernel.survey.is_small:  # A launch for each draw would take longer than the model does.
        totals = placement.launch(_sum_over_draws, (kernel, terms), tile, hot=True)
    else:
        totals = _sum_over_draws(placement, (kernel, terms), tile)
    return placement.compute(_verdict, terms, tile, real, totals)


def _sum_over_draws(placement: Placement, shared: tuple[Kernel, _Terms], tile: Points) -> _Totals:
    kernel, terms = shared
    rows, points, _ = tile

    def add(draw: Count, totals: _Totals) -> _Totals:
        keys = placement.compute(_keys, terms, rows.ids, draw)
        outputs = kernel(placement, Query(points, rows.context, keys)).outputs
        return placement.compute(_add, terms, tile, outputs, totals)

    zeros = placement.compute(_NoTotals(kernel.survey.outputs), terms, tile)
    return count_turns(add, zeros, terms.draws)[0]


def _keys(terms: _Terms, ids: Array, draw: Array) -> PRNGKeyArray:
    return row_keys(terms.key, ids, _VERDICTS, terms.stream, draw)


@jax.jit
def _read(terms: _Terms, tile: Points, outputs: Array) -> _Totals:
    objective = terms.objective
    goal = objective.goal
    rows, _, tie_margin = tile
    goal.check_outputs(outputs)
    decision = goal.decide(outputs, rows.aim, tie_margin)
    fails = goal.fails(outputs, rows.aim) if terms.stochastic else decision.met
    return _Totals(
        outputs=outputs,
        correct=jnp.float32(goal.correct(outputs, rows.aim)),
        fails=jnp.float32(fails),
        decision=jax.tree.map(jnp.float32, decision),
        loss=objective.losses(outputs, rows.aim),
        harm=objective.harm(outputs, rows.aim),
    )


def _add(terms: _Terms, tile: Points, outputs: Array, totals: _Totals) -> _Totals:
    return jax.tree.map(jnp.add, totals, _read(terms, tile, outputs))


def _verdict_of_one(terms: _Terms, tile: Points, real: Array, outputs: Array) -> Judgement:
    return _verdict(terms, tile, real, _read(terms, tile, outputs))


def _verdict(terms: _Terms, tile: Points, real: Array, totals: _Totals) -> Judgement:
    rows, points, _ = tile
    threat = terms.threat
    origin = widen(rows.x)
    means = totals
    if terms.stochastic:
        means = jax.tree.map(lambda total: total / jnp.asarray(terms.draws, total.dtype), totals)
    valid = real & threat.map(is_valid_input, rows.limits, origin)
    valid &= terms.objective.goal.valid(means.outputs, rows.aim)
    return Judgement(
        outputs=means.outputs,
        accuracy=means.correct,
        failure=means.fails,
        loss=means.loss,
        fooled=totals.decision.met >= terms.majority,
        clear=totals.decision.clear >= terms.majority,
        tied=totals.decision.tied >= terms.majority,
        valid=valid & ~rows.aim.at_target,
        at_target=valid & rows.aim.at_target,
        feasible=real & threat.map(type(threat).contains, rows.limits, widen(points), origin),
        distance=threat.map(type(threat).norm, rows.limits, widen(points) - origin),
        passes=jnp.zeros((len(real), 2), jnp.int32),
        harm=means.harm,
    )


@dataclass(frozen=True)
class _NoTotals:
    """Gives zeros, for a model whose outputs are like these."""

    outputs: jax.ShapeDtypeStruct

    def __call__(self, terms: _Terms, tile: Points) -> _Totals:
        outputs = widen(jnp.zeros((len(tile[1]), *self.outputs.shape[1:]), self.outputs.dtype))
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(_read, terms, tile, outputs))


@dataclass(frozen=True)
class _Blank:
    """Gives a verdict of zeros, for a model whose outputs are like these."""

    outputs: jax.ShapeDtypeStruct

    def __call__(self, terms: _Terms, points: Points) -> Judgement:
        totals = _NoTotals(self.outputs)(terms, points)
        like = jax.eval_shape(_verdict, terms, points, points[0].real, totals)
        return jax.tree.map(jnp.zeros_like, like)
