"""The three steps of every run: `begin`, any number of attacks, and `finish`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxrobust.arrays import AnyArray, take_rows, where_rows
from jaxrobust.attacks.base import Attack
from jaxrobust.core.judge import Draws, Judgement, judge
from jaxrobust.core.kernel import Kernel
from jaxrobust.core.pool import Jobs, Unjudged, run_pool
from jaxrobust.core.problem import Problem
from jaxrobust.core.result import AttackResult
from jaxrobust.core.rounding import rounding_margins
from jaxrobust.core.scorer import Scorer
from jaxrobust.core.slots import SearchTerms
from jaxrobust.core.state import Effort, Findings, Race, State, without_points
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model
from jaxrobust.objectives.losses import log_odds, margin
from jaxrobust.objectives.rule import TIE_MARGIN, Aim, Rule, magnitude
from jaxrobust.program.compat import under_transformation
from jaxrobust.runtime.monitor import OutOfTimeError, current_monitor
from jaxrobust.runtime.placement import Placement
from jaxrobust.threats.base import Threat
from jaxrobust.transforms.precision import in_bfloat16

MOST_TARGETS = 19
"""The most classes that a stage can steer one row towards."""
SEARCH_FACTOR = 4
"""A search asks for a wider margin than the verdict does, since its arithmetic differs a little."""
_MISSES_AFTER_A_STOP = 16
"""When time has run out, only the successes and so many other points are still judged."""


def begin(problem: Problem) -> State:
    """Score the clean rows. Each is its own best point so far."""
    x = problem.rows.x
    clean = judge(problem, x, np.zeros(len(x), np.float32))
    state = problem.compute(_first_state, problem.goal, clean, *rounding_margins(problem, clean))
    return replace(state, points=x, stochastic=problem.model.stochastic, nearest=problem.nearest)


def _first_state(goal: Rule, clean: Judgement, rounding: Array, passes: Array) -> State:
    """Without its points, which a program would only copy."""
    zeros = jnp.zeros(len(clean.loss), jnp.int32)
    least = TIE_MARGIN * magnitude(goal.logits(clean.outputs)).astype(jnp.float32)
    return State(
        clean=clean,
        tie_margin=jnp.maximum(least, rounding[:, 0].max()),
        search_margin=jnp.maximum(SEARCH_FACTOR * least, 2 * rounding.max()),
        points=zeros,
        best=clean,
        gradient_distance=jnp.full_like(clean.distance, jnp.inf),
        gradient_harm=clean.harm,
        queries=zeros,
        before_checks=zeros > 0,
        claimed=zeros > 0,
        tally=jnp.zeros((len(zeros), 3), jnp.int32),
        effort=Effort(zeros, zeros, zeros, clean.passes + passes),
        race=Race.before_any(len(zeros), min(goal.count_targets(clean.outputs), MOST_TARGETS)),
    )


def attack_rows(
    problem: Problem,
    state: State,
    attack: Attack,
    key: PRNGKeyArray,
    rows: AnyArray,
    **options: Any,
) -> tuple[State, Findings]:
    """`search`, and the state with its findings added."""
    found = search(problem, state, attack, key, rows, **options)
    return add_findings(problem, state, found, attack), found


def add_findings(problem: Problem, state: State, found: Findings, attack: Attack | None) -> State:
    """`State.add`. On the host, the monitor is told, and stops the run if time has run out."""
    # Only the choice of points is work enough to repay optimising.
    better, after = problem.compute(_add, without_points(state), without_points(found))
    after = replace(after, points=choose_points(problem, better, found.points, state.points))
    if not under_transformation():
        current_monitor().publish_or_stop(problem, state, after, attack)
    return after


def _add(state: State, found: Findings) -> tuple[Array, State]:
    return found.counts & state.order.prefers(found.judged, state.best), state.add(found)


def choose_points(problem: Problem, flags: Array, new: Array, old: Array) -> Array:
    """The new point of each flagged row, and the old one of every other."""
    return problem.placement.launch(_choose, (), (flags, new, old), hot=True)


def _choose(placement: Placement, shared: tuple[()], batch: tuple[Array, Array, Array]) -> Array:
    return where_rows(*batch)


def search(
    problem: Problem,
    state: State,
    attack: Attack,
    key: PRNGKeyArray,
    rows: AnyArray,
    *,
    targets: Array | None = None,
    warm: ArrayLike = False,
    until_success: ArrayLike = True,
    threat: Threat | None = None,
    model: Model | None = None,
    goal: Rule | None = None,
) -> Findings:
    """Attack some rows, and judge each one's best point. Give the result to `add_findings`.

    Args:
        problem: The problem.
        state: What is known so far.
        attack: Any attack.
        key: Decides the draws, together with each row's id.
        rows: A flag for each row or for each entry of `targets`, or how many runs each gets.
        targets: The class to steer each row towards, or a line of them. -1 is none.
        warm: Whether to start from each row's best point so far. For a gradient attack it may be
            the share of that point's features to keep.
        until_success: Whether a row's search ends at its first success.
        threat: Another threat to search and judge in. A wider one's points are not kept.
        model: What a gradient attack runs on, in place of `problem.guide`.
        goal: Another goal to search for. Points are still judged by the problem's.
    """
    threat = problem.threat if threat is None else threat
    scorer = scorer_for(problem, attack, model, goal)
    warm = _flag(warm).astype(np.float32)
    terms = SearchTerms(attack, threat, key, _flag(until_success), warm, scorer.stochastic)
    wanted, targets = _table(problem, state, scorer, attack, rows, targets)
    jobs = Jobs(wanted, targets, state.search_margin, state.points)
    with current_monitor().ending_early():
        found = run_pool(problem.placement, scorer, terms, problem.rows, jobs)
    judged = _judge_in_time(problem, state, found, threat)
    flags = (
        (threat.eps <= problem.threat.eps).all(),
        _flag(until_success) & attack.uses_gradient,
        model is None and goal is None,
    )
    brief = found._replace(best=found.best._replace(x=None))  # type: ignore[arg-type]
    findings = problem.compute(_findings, brief, judged, *map(_flag, flags))
    return findings._replace(points=found.best.x)


def _judge_in_time(problem: Problem, state: State, found: Unjudged, threat: Threat) -> Judgement:
    """Judge each best point. Once time has run out, judge those that a report should not lose."""

    def verdicts(chosen: Array) -> Judgement:
        points = found.best.x
        return judge(problem, points, state.tie_margin, chosen, threat=threat, with_logits=True)

    monitor = current_monitor()
    chosen = found.searched
    if not monitor.ran_out:
        with contextlib.suppress(OutOfTimeError):
            return verdicts(chosen)
    if not state.maximises:
        chosen &= (found.best.rank.level > 0) | (
            np.asarray(chosen).cumsum() <= _MISSES_AFTER_A_STOP
        )
    with monitor.without_deadline():
        return verdicts(chosen)


def search_unjudged(
    problem: Problem, attack: Attack, jobs: Jobs, *, until_success: ArrayLike = True
) -> Unjudged:
    """Run an attack's jobs, with the problem's own key and threat. Nothing is judged."""
    scorer = scorer_for(problem, attack)
    terms = SearchTerms(
        attack,
        problem.threat,
        problem.key,
        _flag(until_success),
        np.zeros((), np.float32),
        scorer.stochastic,
    )
    return run_pool(problem.placement, scorer, terms, problem.rows, jobs)


def search_together(
    problem: Problem,
    state: State,
    settings: Sequence[tuple[Attack, Threat]],
    key: PRNGKeyArray,
    rows: AnyArray,
) -> list[Findings]:
    """`search` with attacks and threats that differ only in their numbers, vmapped."""
    rows = problem.placement.put_rows(rows)

    def one(setting: tuple[Attack, Threat]) -> Findings:
        return search(problem, state, setting[0], key, rows, threat=setting[1])

    if len(settings) == 1:
        return [one(settings[0])]
    found = jax.vmap(one)(jax.tree.map(lambda *leaves: np.stack(leaves), *settings))
    # Under vmap, every setting's loop runs for as long as the longest.
    passes = jnp.broadcast_to(found.judged.passes.max(0), found.judged.passes.shape)
    found = found._replace(judged=found.judged._replace(passes=passes))
    return [take_rows(found, index) for index in range(len(settings))]


def scorer_for(
    problem: Problem, attack: Attack, model: Model | None = None, goal: Rule | None = None
) -> Scorer:
    """The kernels that an attack runs on. `model` and `goal` are as in `search`."""
    goal = goal or problem.goal
    objective = problem.objective(goal.choose_loss(attack.loss, attack.default_loss), goal)

    def kernel(model: Model) -> Kernel:
        if attack.uses_gradient and problem.bfloat16_search:
            model = in_bfloat16(model)
        return replace(problem.forward(model), fast=problem.placement.fast_gradient).with_any_draw()

    if not attack.uses_gradient:
        return Scorer(kernel(problem.model), None, objective)
    # A repair has the model's own outputs, unless it leaves out a last stage.
    repair = model or problem.repaired
    skips_tail = repair is not None and problem.logit_model is not None
    needs_referee = skips_tail or (repair is None and problem.search_model is not None)
    guide = replace(kernel(repair or problem.guide), objective=objective)
    referee = kernel(problem.model) if needs_referee else None
    is_random = guide.model.stochastic or (needs_referee and problem.model.stochastic)
    return Scorer(
        guide, referee, objective, attack.gradient_draws if is_random else None, skips_tail
    )


def rescore(problem: Problem, state: State) -> State:
    """Bring outputs and losses up to date, after the goal's loss or the logit model has changed."""
    clean = judge(problem, problem.rows.x, state.tie_margin, with_logits=True)
    best = judge(problem, state.points, state.tie_margin, with_logits=True)
    return replace(
        state.charged(clean.passes + best.passes),
        clean=state.clean._replace(outputs=clean.outputs, loss=clean.loss),
        best=state.best._replace(outputs=best.outputs, loss=best.loss),
    )


def finish(problem: Problem, state: State) -> tuple[State, AttackResult]:
    """Verify every row's best point once more."""
    final = judge(problem, state.points, state.tie_margin, draws=Draws.FINAL)
    return state.charged(final.passes), result_of(problem, state, final)


def result_of(problem: Problem, state: State, final: Judgement) -> AttackResult:
    """Each row's outcome, given the last verdict on its best point."""
    result = problem.compute(_result, problem.goal, problem.rows.aim, without_points(state), final)
    return replace(result, x_adv=state.points)


def _result(goal: Rule, aim: Aim, state: State, final: Judgement) -> AttackResult:
    # A stochastic model's verdict may differ on fresh draws, with nothing amiss.
    claimed = (state.claimed | (state.best.met & state.best.clear)) & (not state.stochastic)
    return AttackResult.of(
        state.clean,
        state.points,
        final,
        goal=goal,
        aim=aim,
        claimed=claimed,
        tally=state.tally,
        queries=state.queries,
        stochastic=state.stochastic,
    )


def _findings(
    found: Unjudged, judged: Judgement, within: Array, white_box: Array, own: Array
) -> Findings:
    return Findings(
        points=found.best.x,
        judged=judged._replace(passes=judged.passes + found.passes),
        tried=found.searched,
        counts=found.searched & within,
        white_box=found.searched & white_box,
        claimed=found.settled & own,
        tally=found.best.tally,
        scores=found.scores,
    )


def _table(
    problem: Problem,
    state: State,
    scorer: Scorer,
    attack: Attack,
    rows: AnyArray,
    targets: Array | None,
) -> tuple[Array, Array | None]:
    """Flags for the jobs and their targets, as tables with a line for each row."""
    goal = scorer.objective.goal
    if targets is None and attack.rivals:
        targets = goal.likeliest_targets(state.clean.outputs, problem.rows.aim, attack.rivals)
    if targets is None:
        # In the scheduler's shape, the attack shares a round's program.
        placed = problem.placement.put_rows(rows)
        wanted, no_targets = problem.compute(_first_column, placed, state.race.targets)
        takes_targets = goal.steerable and scorer.objective.loss in (log_odds, margin)
        return wanted, no_targets if takes_targets else None
    if len(targets) != len(rows) or targets.ndim > 2:
        raise InputError(
            f"targets must have one class or one line for each of {len(rows)} rows: "
            f"got shape {targets.shape}."
        )
    if rows.ndim == 1:
        targets = targets.reshape(len(rows), -1)
        rows = jnp.broadcast_to(rows[:, None], targets.shape)
    return jnp.asarray(rows, jnp.int32), targets if goal.steerable else None


def _first_column(rows: Array, table: Array) -> tuple[Array, Array]:
    return jnp.zeros_like(table).at[:, 0].set(rows.astype(table.dtype)), jnp.full_like(table, -1)


def _flag(value: Any) -> AnyArray:
    return value if isinstance(value, jax.Array) else np.asarray(value)
