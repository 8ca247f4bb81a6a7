"""Challenging a search: another attack on its survivors, for as long as that pays.

The survivors that are nearest to falling go first, and their number doubles until a batch gives no
flip. Flips are counted against all the rows and not against those tried, so the count only rises,
and a verdict at any look would stand at the last. With a metric every row is a survivor, and one
that is made markedly worse does what a flip does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrobust.arrays import where_rows
from jaxrobust.attacks.pgd import PGD
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.harm import TOLERANCE, excess
from jaxrobust.checks.sample import places
from jaxrobust.core.judge import Judgement
from jaxrobust.core.problem import Problem
from jaxrobust.core.state import Effort, State
from jaxrobust.objectives.losses import log_odds
from jaxrobust.runtime.loops import anywhere, repeat
from jaxrobust.statistics import lower_bound

NEGLIGIBLE = 0.01
"""The share of the rows that a search may be shown to have missed."""
MASKED = (
    "The gradient is probably masked. Wrap each step of the model that rounds, compares or is not "
    "smooth in jrb.bpda, or pass a smooth copy of the model as search_model=, and evaluate again."
)
NO_SURVIVOR = "No surviving input was left to try it on."
_CLEAR_GAP = 0.25
"""On a stochastic model, a row falls if it fails more often by more than draws do by chance."""
_MOST_EOT_SAMPLES = 4

Attempt = Callable[[State, Array], tuple[State, Judgement]]
"""Attacks the flagged rows, and gives the next state and the verdict on its own points."""


class Outcome(NamedTuple):
    """How a challenger did.

    Attributes:
        tried: The rows that it had.
        fell: Those that it was the first to flip, within the threat.
        beat: Those too, and any whose metric it made markedly worse.
        met: Those on which it met the goal, in whatever threat it had.
        loss: The loss at its points.
        harm: The harm there, if the goal has a metric.
        gain: What it added to each row's harm within the threat, if the search maximises that.
        effort: What it spent.
    """

    tried: Bool[Array, " rows"]
    fell: Bool[Array, " rows"]
    beat: Bool[Array, " rows"]
    met: Bool[Array, " rows"]
    loss: Float[Array, " rows"]
    harm: Float[Array, " rows"] | None
    gain: Float[Array, " rows"] | None
    effort: Effort


def challenge(
    problem: Problem,
    state: State,
    attempt: Attempt,
    among: Callable[[State], Array],
    first: Int[Array, " rows"],
    distance: Array,
) -> tuple[State, Outcome]:
    """Attempt the `first` so many rows `among` some, by least `distance`, and more if they fall.

    Every entry of `first` is that number.
    """
    ids = problem.rows.ids

    def more(carry: tuple[State, Outcome, Array]) -> tuple[State, Outcome, Array]:
        before, outcome, rows = carry
        after, judged = attempt(before, rows)
        outcome, size = problem.compute(_note, before, after, rows, judged, outcome)
        return (
            after,
            outcome,
            problem.compute(_Nearest(among), after, outcome.tried, size, ids, distance),
        )

    outcome = problem.compute(untried, state)
    rows = problem.compute(_Nearest(among), state, outcome.tried, first, ids, distance)
    state, outcome, _ = repeat(lambda carry: anywhere(carry[2]), more, (state, outcome, rows))
    return state, outcome


def standing(state: State) -> Bool[Array, " rows"]:
    """The rows that a robust accuracy could be wrong about."""
    return state.open if state.stochastic else state.survivors


def improvable(state: State) -> Bool[Array, " rows"]:
    """The rows that a metric could be wrong about."""
    return state.open


def fallen(before: State, after: State) -> Bool[Array, " rows"]:
    """The rows that were flipped between two states."""
    was, now = (state.best.failure * state.best.feasible for state in (before, after))
    return now > was + _CLEAR_GAP


def plain_pgd(problem: Problem, steps: int, restarts: int = 1, **settings: Any) -> PGD:
    """PGD whose momentum and smoothing are zero. So written, it shares the presets' program."""
    shared = {
        "momentum": 0,
        "smoothing": 0 if problem.smooth else None,
        "loss": log_odds if problem.goal.classifies else problem.loss,
        "eot_samples": problem.eot_samples.clip(max=_MOST_EOT_SAMPLES),
    }
    return PGD(steps, restarts, **shared | settings)


def too_many(flips: int, rows: int, strict: bool) -> bool:
    """Whether so many flips show, by an exact bound, that a search missed more than it may."""
    return flips > 0 if strict else flips > 1 and lower_bound(flips, rows) > NEGLIGIBLE


def tally(outcome: Outcome, rows: Any) -> dict[str, int]:
    """The counts behind a verdict, out of so many rows in all."""
    return {"rows": int(rows), "tried": int(outcome.tried.sum()), "flips": int(outcome.fell.sum())}


def judged(
    name: str, failed: Any, finding: str, counts: dict[str, Any], advice: str = MASKED
) -> Check:
    """A pass, or a failure with its advice."""
    verdict = Verdict.FAIL if failed else Verdict.PASS
    return Check(name, verdict, finding, advice * bool(failed), counts)


def untried(state: State) -> Outcome:
    """The outcome of no attempt."""
    effort = jax.tree.map(jnp.zeros_like, state.effort)
    no = effort.flips > 0
    loss, harm = jax.tree.map(jnp.zeros_like, (state.best.loss, state.harm))
    gain = jnp.zeros(len(no), jnp.float32) if state.maximises else None
    return Outcome(no, no, no, no, loss, harm, gain, effort)


@dataclass(frozen=True)
class _Nearest:
    """Flags the untried rows `among` some that are nearest to falling."""

    among: Callable[[State], Array]

    def __call__(
        self, state: State, tried: Array, size: Array, ids: Array, distance: Array
    ) -> Array:
        left = self.among(state) & ~tried
        return left & (places(~left, distance, ids) < size)


def _note(
    before: State, after: State, rows: Array, judged: Judgement, outcome: Outcome
) -> tuple[Outcome, Array]:
    spent = jax.tree.map(lambda a, b, c: a + b - c, outcome.effort, after.effort, before.effort)
    fell = beat = fallen(before, after)
    gain = None
    if after.maximises:
        gain = excess(after.harm, before.harm)
        beat |= gain > TOLERANCE * excess(before.harm, before.clean_harm)
    new = Outcome(rows, fell, beat, judged.met, judged.loss, judged.harm, gain, spent)
    outcome = where_rows(rows, new, outcome)._replace(effort=spent)
    size = jnp.where(jnp.any(rows & beat), outcome.tried.sum(dtype=jnp.int32), 0)
    return outcome, jnp.full(len(rows), size)
