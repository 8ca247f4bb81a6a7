"""A bandit's arithmetic: what a turn has shown, and which runs the next turn makes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrobust.core.rows import Rows
from jaxrobust.core.state import Effort, Findings, Race, State
from jaxrobust.objectives.rule import Rule
from jaxrobust.runtime.loops import Count
from jaxrobust.stages.cohorts import Cohorts
from jaxrobust.stages.gains import LEAST_GAIN, Gains, exposure, gaps_of

_FIRST_TAIL = 12.0
_LATER_TAIL = 2.0
"""A first run gains what many steps add to one. A later one may jump to another basin."""
_MOST_RUNS = 8
"""A pair has no more in one turn, since warm runs build only on those of earlier turns."""
_RUNS_A_ROW = 1 / 4
_FEWEST_RUNS = 2
_TURN_SHARE = 1 / 16
"""A turn has at least so many runs, so that few slots are idle, and this share of all before it."""
_HALVINGS = 16


class Limits(NamedTuple):
    """A bandit's `budget` and `patience`, and the points that a run of each setting scores."""

    budget: float
    patience: float
    steps: list[Count]


class Ledger(NamedTuple):
    """What a bandit knows of each row, and what its next turn does there.

    Attributes:
        entered: Whether the row was open when the bandit began.
        runs: How many each pair has had of each setting.
        turns: How many each setting has had in the row's cohort.
        gains: Those of each setting. Its nth turn counts n times, since gains shrink as it goes on.
        best: The highest score of the row's runs.
        efforts: What each setting has spent.
        setting: That of the next turn.
        jobs: How many runs each pair has in it.
    """

    entered: Bool[Array, " rows"]
    runs: Float[Array, "rows columns settings"]
    turns: Float[Array, "rows settings"]
    gains: Gains
    best: Float[Array, " rows"]
    efforts: list[Effort]
    setting: Int[Array, " rows"]
    jobs: Int[Array, "rows columns"]

    def jobs_of(self, setting: Array) -> Int[Array, "rows columns"]:
        """Those of the cohorts that have chosen a setting."""
        return jnp.where((self.setting == setting)[:, None], self.jobs, 0)


def first_turn(limits: Limits, state: State) -> Ledger:
    """The best pair of each open row has its first run."""
    scores = state.race.scores
    rows, columns = scores.shape
    settings = len(limits.steps)
    best_pair = jnp.nan_to_num(scores, nan=-jnp.inf).argmax(1)
    zeros = jnp.zeros((rows, settings), jnp.float32)
    return Ledger(
        entered=state.open,
        runs=jnp.zeros((rows, columns, settings), jnp.float32),
        turns=zeros,
        gains=Gains(zeros, zeros, zeros),
        best=jnp.full(rows, -jnp.inf, jnp.float32),
        efforts=[jax.tree.map(jnp.zeros_like, state.effort)] * settings,
        setting=jnp.zeros(rows, jnp.int32),
        jobs=jax.nn.one_hot(best_pair, columns, dtype=jnp.int32) * state.open[:, None],
    )


def learn(
    goal: Rule,
    rows: Rows,
    ledger: Ledger,
    setting: Array,
    before: State,
    after: State,
    found: Findings,
) -> tuple[Ledger, Race, Bool[Array, " rows"]]:
    """Note what a setting's runs found, and flag the rows on which one was the best so far."""
    scores = before.race.scores
    jobs = ledger.jobs_of(setting)
    gaps, way = gaps_of(goal, rows, before)
    # A flip ends its run, which might have gained more. Where gaps say nothing of it, it is all.
    of_a_flip = gaps + LEAST_GAIN if goal.classifies else 1
    gain = jnp.where(after.open[:, None], (found.scores - scores) / way, of_a_flip)
    is_evidence = (found.scores > -jnp.inf) & jnp.isfinite(scores)
    gain = jnp.where(is_evidence, jnp.nan_to_num(gain).clip(0, 1), 0)
    seen = Gains(is_evidence * exposure(ledger.runs[:, :, setting], jobs), gain, gain**2)

    is_setting = jnp.arange(ledger.turns.shape[1]) == setting
    turns = ledger.turns + is_setting * (ledger.setting == setting)[:, None]
    weights = is_setting * turns
    gains = jax.tree.map(lambda old, new: old + weights * new.sum(1)[:, None], ledger.gains, seen)
    spent = jax.tree.map(jnp.subtract, after.effort, before.effort)
    efforts = [
        jax.tree.map(lambda old, new, ran=ran: old + ran * new, effort, spent)
        for effort, ran in zip(ledger.efforts, is_setting, strict=True)
    ]
    best = found.scores.max(1)
    noted = ledger._replace(
        runs=ledger.runs + is_setting * jobs[:, :, None],
        turns=turns,
        gains=gains,
        best=jnp.maximum(ledger.best, best),
        efforts=efforts,
    )
    return noted, after.race._replace(scores=jnp.maximum(scores, found.scores)), best > ledger.best


def next_turn(limits: Limits, goal: Rule, rows: Rows, state: State, ledger: Ledger) -> Ledger:
    """Choose the setting with most left to find, and its likeliest runs, unless that is little."""
    cohorts = Cohorts.of(rows.ids)
    steps = jnp.array(limits.steps, jnp.float32)
    # In units of the least that a run must be worth, for its steps.
    worth = _worth(goal, rows, state, ledger, cohorts) * limits.patience / steps
    most = jnp.where(jnp.arange(len(steps)) == 0, 1, _MOST_RUNS)
    worthwhile = _runs_worth_making(worth, ledger.runs, most)
    left = cohorts.sum(jnp.sum(worth * exposure(ledger.runs, worthwhile), axis=1))
    setting = left.argmax(1).astype(jnp.int32)

    entered = cohorts.sum(ledger.entered)
    spent = cohorts.sum(jnp.sum(ledger.runs * steps, axis=(1, 2)))
    least = jnp.maximum(_RUNS_A_ROW * entered, _FEWEST_RUNS)
    runs = jnp.maximum(least, _TURN_SHARE * spent / steps[setting])
    goes_on = (left.max(1) > runs) & (spent < limits.budget * entered)
    own = jnp.s_[jnp.arange(len(setting)), :, setting]
    jobs = _likeliest(cohorts, worth[own], ledger.runs[own], most[setting, None], runs)
    return ledger._replace(setting=setting, jobs=jobs.astype(jnp.int32) * goes_on[:, None])


def _worth(goal: Rule, rows: Rows, state: State, ledger: Ledger, cohorts: Cohorts) -> Array:
    """That of a run of exposure 1, for each pair and setting."""
    seen = jax.tree.map(lambda each: cohorts.sum(each)[:, None, :], ledger.gains)
    first = jax.tree.map(lambda each: each[:, :, :1], seen)
    gains = jax.tree.map(jnp.add, seen, first.as_prior())
    is_first = jnp.arange(ledger.runs.shape[2]) == 0
    beyond = gains.chance_beyond if goal.classifies else gains.gain_beyond
    gaps = gaps_of(goal, rows, state)[0][:, :, None]
    worth = beyond(gaps, jnp.where(is_first, _FIRST_TAIL, _LATER_TAIL))
    is_due = is_first == (ledger.runs[:, :, :1] == 0)
    return jnp.where(is_due & state.open[:, None, None], jnp.nan_to_num(worth), 0)


def _runs_worth_making(worth: Array, before: Array, most: Array) -> Array:
    """How many more are each worth 1 or more, since the nth is worth `worth / n**2`."""
    return jnp.clip(jnp.floor(jnp.sqrt(worth) - before), 0, most)


def _likeliest(cohorts: Cohorts, worth: Array, before: Array, most: Array, runs: Array) -> Array:
    """Each cohort's best so many runs, by bisection on the worth of the last. Ties all count."""

    def above(log_floor: Array) -> Array:
        return _runs_worth_making(worth * jnp.exp(-log_floor)[:, None], before, most)

    def raise_floor(halving: Array, log_floor: Array) -> Array:
        higher = log_floor + jnp.exp2(3 - halving.astype(log_floor.dtype))
        return jnp.where(cohorts.sum(above(higher).sum(1)) >= runs, higher, log_floor)

    return above(lax.fori_loop(0, _HALVINGS, raise_floor, jnp.zeros_like(runs)))
