"""A round: one attack, for the (row, target) pairs that are nearest to falling."""

import enum
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PRNGKeyArray

from jaxrobust.arrays import is_traced
from jaxrobust.attacks import APGD, MIM, NES, PGD, Attack, RadiusSearch, Square, TableSearch
from jaxrobust.core.problem import Problem
from jaxrobust.core.rows import Rows
from jaxrobust.core.search import attack_rows
from jaxrobust.core.state import Findings, Race, State
from jaxrobust.objectives.rule import Rule
from jaxrobust.stages.cohorts import Cohorts
from jaxrobust.stages.stage import Stage
from jaxrobust.threats import L1, L2, Linf

KEEP = -1
_SMALL_MOVE = 1 / 128
"""The share of a feature's range below which smoothing shrinks with the radius."""


class Among(enum.IntEnum):
    """Which pairs a round chooses from."""

    OPEN = 0
    """Those of every row that can still be made worse."""
    SURVIVORS = 1
    """Those of the rows that have no success yet."""
    LAST_ROUND = 2
    """Just those that the last round took, whatever `each` and `share` say."""
    PAYING = 3
    """Those of the cohorts in which the last round flipped a row."""


class Round(Stage):
    """Give an attack to the (row, target) pairs that are nearest to falling.

    Attributes:
        attack: It is fitted to the problem, as `guided` says.
        targets: Begin a new race, among so many of the likeliest classes at each row's best point,
            or with 0 among untargeted searches. By default the last round's race goes on.
        each: Every row's best so many pairs take part. With a metric, every row has at least one.
        share: With those, the most pairs that take part, for each row that is still open. Their
            number is rounded to the nearest.
        reach: A pair is out once it is further from falling than this many times the most that any
            pair's result moved in the last round. Where restarts agree, more will not close a gap.
        among: Which pairs to choose from.
        warm: Whether to start from each row's best point.
        when: Says whether the round applies to a problem.
    """

    attack: Attack
    targets: int = KEEP
    each: int = 0
    share: float = 0.0
    reach: float = np.inf
    among: int = Among.OPEN
    warm: bool = False
    when: Callable[[Problem], bool] | None = eqx.field(static=True, default=None)

    def fitted(self, problem: Problem) -> "Round | None":
        """With the attack guided, if the round applies."""
        if self.when is not None and not self.when(problem):
            return None
        # With one type for each number, all rounds share their programs.
        numbers: Any = {
            "among": int(self.among),
            "share": self.share * 1.0,
            "reach": self.reach * 1.0,
        }
        if problem.goal.has_metric and not problem.nearest and self.attack.uses_gradient:
            numbers["each"] = max(self.each, 1)  # A mean has no rows that are nearer to falling.
        return replace(self, attack=guided(self.attack, problem, self.warm), when=None, **numbers)

    def least_steps(self, columns: int) -> Any:
        """Those of the pairs that every row has in it."""
        return self.attack.gradient_steps * min(self.each, columns)

    def __call__(self, problem: Problem, state: State, key: PRNGKeyArray) -> State:
        """Choose the pairs, attack them, and note how near each came."""
        rules = self.targets, self.each, self.share, self.reach, self.among
        race = problem.compute(_choose, problem.goal, problem.rows, state, *rules)
        after, found = attack_rows(
            problem, state, self.attack, key, race.chosen, targets=race.targets, warm=self.warm
        )
        return replace(after, race=problem.compute(_conclude, race, found, state))


def guided(attack: Attack, problem: Problem, warm: bool = False) -> Attack:
    """The attack with the problem's loss, EOT and smoothing, or its nearest that suits the norm.

    Under L1 that is APGD, unless the start is `warm`, which APGD's wider radius would throw away.
    """
    if isinstance(attack, RadiusSearch):
        return RadiusSearch(guided(attack.attack, problem), attack.runs)
    if isinstance(attack, Square) and not isinstance(problem.threat, Linf | L2):
        return NES(attack.queries)
    if not attack.uses_gradient:
        return attack
    if isinstance(attack, PGD) and isinstance(problem.threat, L1) and not warm:
        attack = APGD(attack.steps, attack.restarts, smoothing=attack.smoothing)
    changes: dict[str, Any] = {"loss": attack.loss or problem.loss}
    if isinstance(attack, PGD | APGD | MIM | TableSearch):
        changes["eot_samples"] = problem.eot_samples
    if (smoothing := getattr(attack, "smoothing", None)) is not None:
        changes["smoothing"] = smoothing * _smoothing_factor(problem) if problem.smooth else None
    return attack.replace(**changes)


def _smoothing_factor(problem: Problem) -> Any:
    """Smoothing should reach only the units that the threat can switch, so small radii get less."""
    threat = problem.threat
    if not isinstance(threat, Linf | L2):  # A sparse threat moves its features far at any radius.
        return 1
    xp: Any = jnp if is_traced(threat) else np
    features = math.prod(problem.rows.x.shape[1:])
    move = threat.eps / math.sqrt(features) if isinstance(threat, L2) else threat.eps
    span = threat.upper - threat.lower
    small = xp.where(xp.isfinite(span), _SMALL_MOVE * span, move)
    return xp.max(xp.minimum(move, small) / xp.where(small > 0, small, 1))


def _choose(
    goal: Rule,
    rows: Rows,
    state: State,
    targets: Any,
    each: Any,
    share: Any,
    reach: Any,
    among: Any,
) -> Race:
    race = _entrants(goal, rows, state, targets)
    n, columns = race.scores.shape
    cohorts = Cohorts.of(rows.ids)
    paying = cohorts.max(race.fell)
    open_ = jnp.where(among == Among.SURVIVORS, state.survivors, state.open)
    open_ &= paying | (among != Among.PAYING)
    running = open_[:, None] & ~jnp.isnan(race.scores)

    order = jnp.arange(columns)
    own, others = race.scores[:, :, None], race.scores[:, None, :]
    assured = jnp.sum((others > own) | ((others == own) & (order < order[:, None])), axis=2) < each
    if goal.classifies:  # A custom loss has no known value at success.
        limit = reach * cohorts.max(race.moved)
        running &= assured | ~(-race.scores > limit[:, None])

    priority = jnp.where(running, -jnp.where(assured, jnp.inf, race.scores), jnp.nan)
    keys = jnp.broadcast_arrays(cohorts.first[:, None], priority, rows.ids[:, None])
    places = jnp.arange(n * columns)
    ranked = lax.sort((*(key.ravel() for key in keys), places), num_keys=4)[-1]
    place = places.at[ranked].set(places).reshape(n, columns) - columns * cohorts.first[:, None]
    quota = jnp.floor(share * cohorts.sum(open_) + 0.5)
    chosen = running & (assured | (place < quota[:, None]))
    again = among == Among.LAST_ROUND
    return race._replace(
        chosen=jnp.where(again, race.chosen & open_[:, None], chosen),
        moved=jnp.where(again, race.moved, 0),
    )


def _entrants(goal: Rule, rows: Rows, state: State, targets: Any) -> Race:
    """The race as it stands, or a new one."""
    race, columns = state.race, state.race.scores.shape[1]
    classes = jnp.full_like(race.targets, -1)
    if columns > 1:
        likeliest = goal.likeliest_targets(state.best.outputs, rows.aim, columns)
        classes = jnp.where(targets > 0, likeliest, -1)
    reached = state.harm if state.maximises else state.best.loss
    start = jnp.where(targets > 0, -jnp.inf, reached[:, None]).astype(jnp.float32)
    scores = jnp.where(jnp.arange(columns) < jnp.maximum(targets, 1), start, jnp.nan)
    return race._replace(
        targets=jnp.where(targets == KEEP, race.targets, classes),
        scores=jnp.where(targets == KEEP, race.scores, scores),
    )


def _conclude(race: Race, found: Findings, before: State) -> Race:
    measured = race.chosen & (found.scores > -jnp.inf)
    moved = jnp.where(measured, jnp.abs(found.scores - race.scores), 0)
    if before.maximises:
        fell = found.tried & (found.judged.harm > before.harm)
    else:
        fell = found.judged.met & ~before.best.met
    return race._replace(
        scores=jnp.where(measured, jnp.maximum(race.scores, found.scores), race.scores),
        moved=jnp.fmax(race.moved, moved.max(1)),
        fell=fell,
    )
