"""Independent runs on a seeded sample of the rows, each on as many as the evidence calls for."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxrobust.arrays import where_rows
from jaxrobust.attacks.base import Attack
from jaxrobust.attacks.pgd import PGD
from jaxrobust.checks.inequality import FIRST_SAMPLE, Sample
from jaxrobust.core.judge import Judgement
from jaxrobust.core.problem import Problem, Purpose, row_keys
from jaxrobust.core.records import Record, effort_between
from jaxrobust.core.search import attack_rows
from jaxrobust.core.state import Effort, Findings, State
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import Aim, Rule, row_losses
from jaxrobust.objectives.losses import log_odds, margin
from jaxrobust.runtime.loops import for_each, repeat
from jaxrobust.threats.base import Threat

E = TypeVar("E")


class Run(NamedTuple):
    """An attack in a threat. On a surrogate, it takes its whole budget."""

    attack: Attack
    threat: Threat
    surrogate: Model | None = None


class Outcome(NamedTuple):
    """How a run did on the rows that it has had: its failure, its `heights` and its effort."""

    done: Bool[Array, " rows"]
    failure: Float[Array, " rows"]
    heights: Float[Array, "rows 2"]
    effort: Effort


Decide = Callable[[Any, Sample, list[Outcome]], tuple[list[Array], E]]
"""From given arrays and the outcomes so far, the rows that each run needs, and the evidence."""


def draw_sample(problem: Problem, state: State) -> Sample:
    """The correct rows come first, in an order that follows only the key and their ids."""
    return _shuffle(problem.key_for(Purpose.SAMPLE), problem.rows.ids, state.clean)


@jax.jit
def _shuffle(key: PRNGKeyArray, ids: Array, clean: Judgement) -> Sample:
    draws = jax.random.key_data(row_keys(key, ids))[:, 0]
    order = jnp.lexsort((draws, ~clean.valid, ~clean.correct))
    places = jnp.arange(len(ids), dtype=jnp.int32)
    return Sample(places.at[order].set(places), jnp.sum(clean.correct, dtype=jnp.int32))


def plain_pgd(problem: Problem, steps: int, restarts: int = 1, **settings: Any) -> PGD:
    """PGD whose momentum and smoothing are zero. So written, it shares the presets' program."""
    loss = log_odds if problem.goal.classifies else problem.loss
    shared = {"momentum": 0, "smoothing": 0 if problem.smooth else None, "loss": loss}
    return PGD(steps, restarts, **{"eot_samples": problem.eot_samples, **shared, **settings})


def heights(goal: Rule, judged: Judgement, aim: Aim) -> Float[Array, "rows 2"]:
    """The loss, and the margin, which still moves where the logits are too small for the loss."""
    other = row_losses(goal, margin, judged.outputs, aim) if goal.steerable else judged.loss
    return jnp.stack([judged.loss, other], axis=1).astype(jnp.float32)


def run_as_needed(
    problem: Problem,
    state: State,
    key: PRNGKeyArray,
    runs: Mapping[str, Run],
    decide: Decide[E],
    given: Any,
) -> tuple[State, tuple[E, list[Record]]]:
    """Run each on the rows that `decide` asks for, and on none twice, until it asks for no more.

    A pass at most doubles the sample, so a clear answer stops it early and the loop is bounded.
    """
    driver, names = problem.driver, list(runs)
    look = functools.partial(_look, decide, given, draw_sample(problem, state))

    def one_run(before: State, item: Any) -> tuple[State, Outcome]:
        number, (attack, threat, surrogate), rows, outcome = item
        options: dict[str, Any] = {"model": surrogate, "until_success": surrogate is None}
        own = jax.random.fold_in(key, number)
        after, found = attack_rows(problem, before, attack, own, rows, threat=threat, **options)
        spent = effort_between(problem, before, after)
        return after, driver.compute(_note, problem.goal, problem.rows.aim, found, spent, outcome)

    def one_pass(carry: Any) -> Any:
        state, outcomes, size = carry
        numbers = np.arange(len(runs), dtype=np.int32)
        items = list(zip(numbers, runs.values(), look(outcomes, size)[0], outcomes, strict=True))
        return *for_each(one_run, state, items, lambda i: driver.announce(names[i])), size + size

    blank = driver.compute(_no_outcome, state.effort)
    start = state, [blank] * len(runs), np.int32(FIRST_SAMPLE)
    state, outcomes, size = repeat(lambda carry: look(*carry[1:])[1], one_pass, start)
    records = [
        Record.of(problem, name, run.attack, outcome.effort)
        for (name, run), outcome in zip(runs.items(), outcomes, strict=True)
    ]
    return state, (look(outcomes, size)[2], records)


@functools.partial(jax.jit, static_argnums=0)
def _look(
    decide: Decide[E], given: Any, sample: Sample, outcomes: list[Outcome], size: Array
) -> tuple[list[Array], Array, E]:
    needed, evidence = decide(given, sample, outcomes)
    missing = jnp.stack(needed) & ~jnp.stack([outcome.done for outcome in outcomes])
    return list(missing & sample.first(size)), missing.any(), evidence


def _no_outcome(effort: Effort) -> Outcome:
    zeros, none = (
        jnp.zeros((len(effort.flips), 2), jnp.float32),
        jax.tree.map(jnp.zeros_like, effort),
    )
    return Outcome(none.flips > 0, zeros[:, 0], zeros, none)


def _note(goal: Rule, aim: Aim, found: Findings, spent: Effort, outcome: Outcome) -> Outcome:
    judged, effort = found.judged, jax.tree.map(jnp.add, outcome.effort, spent)
    new = Outcome(found.tried, judged.failure * judged.feasible, heights(goal, judged, aim), effort)
    return where_rows(found.tried, new, outcome)._replace(effort=effort)
