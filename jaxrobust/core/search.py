"""The three steps of every protocol: `begin`, any number of `search`es, and `finish`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import take_rows
from jaxrobust.attacks.base import Attack
from jaxrobust.core.judge import Draws, Judgement, judge
from jaxrobust.core.pool import Found, Jobs, Orders, run_pool
from jaxrobust.core.problem import Problem, Task
from jaxrobust.core.result import AttackResult
from jaxrobust.core.rounding import rounding_margins
from jaxrobust.core.state import Effort, Findings, Race, State
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import TIE_MARGIN, Aim, Rule, magnitude
from jaxrobust.objectives.losses import log_odds, margin
from jaxrobust.threats.base import Threat
from jaxrobust.transforms.precision import in_bfloat16

MOST_TARGETS = 19
"""The most classes that a stage can steer one row towards."""
SEARCH_FACTOR = 4
"""A search asks for a wider margin than the verdict does, since its arithmetic differs a little."""


def begin(problem: Problem) -> State:
    """Score the clean rows. Each is its own best point so far."""
    clean = judge(problem, problem.rows.x, np.zeros(len(problem.rows.x), np.float32))
    rounding = rounding_margins(problem, clean)
    state = problem.driver.compute(_first_state, problem.goal, problem.rows.x, clean, *rounding)
    return replace(state, stochastic=problem.model.stochastic, nearest=problem.nearest)


def _first_state(goal: Rule, x: Array, clean: Judgement, rounding: Array, passes: Array) -> State:
    logits, zeros = goal.logits(clean.outputs), jnp.zeros(len(x), jnp.int32)
    shape = len(x), min(goal.count_targets(clean.outputs), MOST_TARGETS)
    unused, no = jnp.full(shape, jnp.nan, jnp.float32), zeros > 0
    scores, moved = unused.at[:, 0].set(-jnp.inf), jnp.full(len(x), jnp.inf, jnp.float32)
    least = TIE_MARGIN * magnitude(logits).astype(jnp.float32)
    return State(
        clean=clean,
        tie_margin=jnp.maximum(least, rounding[:, 0].max()),
        search_margin=jnp.maximum(SEARCH_FACTOR * least, 2 * rounding.max()),
        points=x,
        best=clean,
        gradient_distance=jnp.full_like(clean.distance, jnp.inf),
        gradient_harm=clean.harm,
        queries=zeros,
        before_checks=no,
        claimed=no,
        tally=jnp.zeros((len(x), 3), jnp.int32),
        effort=Effort(zeros, zeros, zeros, clean.passes + passes),
        race=Race(jnp.full(shape, -1, jnp.int32), scores, unused > 0, moved, no),
    )


def search(
    problem: Problem,
    state: State,
    attack: Attack,
    key: PRNGKeyArray,
    rows: Any,
    *,
    targets: Array | None = None,
    warm: Any = False,
    until_success: Any = True,
    threat: Threat | None = None,
    model: Model | None = None,
    goal: Rule | None = None,
) -> Findings:
    """Attack some rows, and judge each one's best point. Give the result to `State.add`.

    Args:
        problem: The problem.
        state: What is known so far.
        attack: Any attack.
        key: Decides the draws, together with each row's id.
        rows: A flag for each row, or for each entry of `targets`.
        targets: The class to steer each row towards, or a line of them. -1 is none.
        warm: Whether to start from each row's best point so far.
        until_success: Whether a row's search ends at its first success.
        threat: Another threat to search and judge in. A wider one's points are not kept.
        model: What a gradient attack runs on, in place of `problem.guide`.
        goal: Another goal to search for. Points are still judged by the problem's.
    """
    threat = problem.threat if threat is None else threat
    task = _task(problem, attack, key, threat, model, goal or problem.goal)
    orders = Orders(attack, *(_flag(value) for value in (until_success, warm)))
    within = (threat.eps <= problem.threat.eps).all()
    flags = within, orders.retire & attack.uses_gradient, model is None and goal is None
    if targets is None:
        rows, targets = _table(problem, state, task, attack, rows)
    elif len(targets) != len(rows) or targets.ndim > 2:
        raise InputError(
            f"targets must have one class or one line for each of {len(rows)} rows: "
            f"got shape {targets.shape}."
        )
    elif rows.ndim == 1:
        targets = targets.reshape(len(rows), -1)
        rows = jnp.broadcast_to(rows[:, None], targets.shape)
    targets = targets if task.goal.steerable else None

    def call(wanted: Array) -> Findings:
        jobs = Jobs(wanted, targets, state.search_margin, state.points)
        found: Found = problem.launch(run_pool, task, orders, rows=(jobs,))
        judged = score(problem, found.best.x, state.tie_margin, wanted.any(1), threat=threat)
        return problem.driver.compute(_findings, found, judged, wanted, jax.tree.map(_flag, flags))

    nothing = partial(nothing_found, problem, state, rows.shape[1])
    return problem.driver.in_parts(call, rows, problem.rows.real, nothing)


def search_together(
    problem: Problem, state: State, settings: Sequence[tuple[Attack, Threat]], key: Any, rows: Any
) -> list[Findings]:
    """`search` with attacks and threats that differ only in their numbers, vmapped."""

    def one(setting: tuple[Attack, Threat], rows: Any) -> Findings:
        return search(problem, state, setting[0], key, rows, threat=setting[1])

    def call(wanted: Any) -> list[Findings]:
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *settings)
        found = jax.vmap(one, (0, None))(stacked, problem.driver.put(wanted[:, 0]))
        # Under vmap, every setting's loop runs for as long as the longest.
        judged = found.judged._replace(passes=0 * found.judged.passes + found.judged.passes.max(0))
        return [take_rows(found._replace(judged=judged), index) for index in range(len(settings))]

    if len(settings) == 1:
        return [one(settings[0], rows)]
    attack, columns = settings[0][0], state.race.targets.shape[1]

    def nothing() -> list[Findings]:
        blank = nothing_found(problem, state, min(attack.rivals, columns) or columns)
        return [blank] * len(settings)

    return problem.driver.in_parts(call, rows[:, None], problem.rows.real, nothing)


def attack_rows(
    problem: Problem, state: State, attack: Attack, key: PRNGKeyArray, rows: Any, **options: Any
) -> tuple[State, Findings]:
    """`search`, and the state with its findings added."""
    found = search(problem, state, attack, key, rows, **options)
    state = problem.driver.compute(State.add, state, found)
    problem.driver.reached(problem, state, attack)
    return state, found


def score(
    problem: Problem, points: Array, tie_margin: Array, rows: Any, **changes: Any
) -> Judgement:
    """The model's verdicts, with the outputs and losses of the logit model if there is one."""
    judged = judge(problem, points, tie_margin, rows, **changes)
    if problem.logit_model is None:
        return judged
    seen = judge(problem, points, tie_margin, rows, model=problem.logit_model, **changes)
    return judged._replace(outputs=seen.outputs, loss=seen.loss, passes=judged.passes + seen.passes)


def rescore(problem: Problem, state: State) -> State:
    """Bring outputs and losses up to date, after the goal's loss or the logit model has changed."""
    clean, best = (
        score(problem, points, state.tie_margin, None) for points in (problem.rows.x, state.points)
    )
    return replace(
        state.charged(clean.passes + best.passes),
        clean=state.clean._replace(outputs=clean.outputs, loss=clean.loss),
        best=state.best._replace(outputs=best.outputs, loss=best.loss),
    )


def finish(problem: Problem, state: State) -> tuple[State, AttackResult]:
    """Verify every row's best point once more."""
    final = judge(problem, state.points, state.tie_margin, draws=Draws.FINAL)
    return problem.driver.compute(_result, problem.goal, problem.rows.aim, state, final)


def _result(goal: Rule, aim: Aim, state: State, final: Judgement) -> tuple[State, AttackResult]:
    # A stochastic model's verdict may differ on fresh draws, with nothing amiss.
    claimed = (state.claimed | (state.best.met & state.best.clear)) & (not state.stochastic)
    counted: dict[str, Any] = {n: getattr(state, n) for n in ("tally", "queries", "stochastic")}
    result = AttackResult.of(
        state.clean, state.points, final, goal=goal, aim=aim, claimed=claimed, **counted
    )
    return state.charged(final.passes), result


def nothing_found(problem: Problem, state: State, columns: int) -> Findings:
    """The findings of a search with no jobs."""
    blank = problem.driver.compute(_Blank(columns), state.best, state.tally)
    return blank._replace(points=state.points)


@dataclass(frozen=True)
class _Blank:
    columns: int

    def __call__(self, judged: Judgement, tally: Array) -> Findings:
        judged, tally = jax.tree.map(jnp.zeros_like, (judged, tally))
        no, scores = judged.valid, jnp.full((len(tally), self.columns), -jnp.inf, jnp.float32)
        return Findings(no, judged, no, no, no, no, tally, scores)


def _findings(found: Found, judged: Judgement, wanted: Array, flags: Any) -> Findings:
    tried, (within, white_box, own) = wanted.any(1), flags
    return Findings(
        points=found.best.x,
        judged=judged._replace(passes=judged.passes + found.passes),
        tried=tried,
        counts=tried & within,
        white_box=tried & white_box,
        claimed=found.hit & own,
        tally=found.best.tally,
        scores=found.scores,
    )


def _task(
    problem: Problem, attack: Attack, key: Array, threat: Threat, model: Model | None, goal: Rule
) -> Task:
    loss = goal.choose_loss(attack.loss, attack.default_loss)
    task = problem.task(key=key, threat=threat, goal=goal, loss=loss)
    if not attack.uses_gradient:
        return replace(task, search_model=None)
    guide = model or problem.repaired
    if guide is not None and problem.logit_model is not None:
        task = replace(task, search_model=guide, search_model_scores=True)
    elif guide is not None:
        task = replace(task, model=guide, search_model=None)
    if not problem.bfloat16_search:
        return task
    narrow = task.search_model and in_bfloat16(task.search_model)
    return replace(task, model=in_bfloat16(task.model), search_model=narrow)


def _table(problem: Problem, state: State, task: Task, attack: Attack, rows: Any) -> Any:
    """The attack's own targets, or else none in the scheduler's shape, to share its program."""
    if attack.rivals:
        targets = task.goal.likeliest_targets(state.clean.outputs, problem.rows.aim, attack.rivals)
        return rows[:, None] & np.ones(targets.shape[1], bool), targets
    wanted, none = problem.driver.compute(
        _first_column, problem.driver.put(rows), state.race.targets
    )
    return wanted, none if task.loss in (log_odds, margin) else None


def _first_column(rows: Array, table: Array) -> tuple[Array, Array]:
    return rows[:, None] & (jnp.arange(table.shape[1]) == 0), jnp.full_like(table, -1)


def _flag(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, bool) else value
