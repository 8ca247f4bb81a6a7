"""The masking ladder: no simpler attack may break the rows that the search left standing.

The signs come from Athalye et al. 2018 (arXiv 1802.00420), Carlini et al. 2019 (arXiv 1902.06705)
and, for a search that stops early, Pintor et al. 2022 (arXiv 2106.09947).
"""

import enum
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.attacks import Attack, Square
from jaxrobust.checks.challenge import (
    MASKED,
    Outcome,
    challenge,
    height,
    judged,
    plain_pgd,
    standing,
    tally,
    too_many,
)
from jaxrobust.checks.check import Check, skipped
from jaxrobust.checks.sample import FIRST_SAMPLE
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.core.judge import Judgement
from jaxrobust.core.problem import Problem
from jaxrobust.core.records import Record
from jaxrobust.core.search import attack_rows
from jaxrobust.core.state import State
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import Aim, Rule
from jaxrobust.program.compat import Jitted
from jaxrobust.runtime.loops import for_each
from jaxrobust.stages.round import guided
from jaxrobust.stages.stage import RunAttack, Stage
from jaxrobust.statistics import lower_bound
from jaxrobust.threats import Threat

_WEAK_SEARCH = 2
"""So many flips by 20 plain steps call for 10 restarts of 200."""
_QUERIES, _QUERIED_ROWS = 250, 16
"""A search that gave so many survivors so many queries needs no further black-box run."""
_EOT_FACTOR = 4
_STILL_RISING = 0.05
"""The share of the rows on which a search may have stopped short."""
_LEAST_GAIN = 0.1
_MOSTLY = 0.75


class Rung(enum.IntEnum):
    """The ladder's runs, in order."""

    MORE_DRAWS, ONWARDS, RESTART, LONG, RESTART_AGAIN, ONE_STEP, WIDER, TRANSFER, SCORES = range(9)


_NAMES = (
    *("more draws", "20 more steps", "20 steps", "200 steps x 10", "20 steps again"),
    *("1 step", "twice the radius", "transfer", "black box"),
)


class _Run(NamedTuple):
    """An attack, the survivors that it starts with, and the ladder's flips that it waits for."""

    attack: Attack
    threat: Threat
    rows: Any
    after: int = 0
    warm: bool = False
    surrogate: Model | None = None


class _Evidence(NamedTuple):
    outcomes: dict[Rung, Outcome]
    records: dict[Rung, Record]
    clean: Judgement
    searched: Judgement
    by_gradients: Array
    queried: Array
    classifies: Any


class MaskingLadder(SanityCheck):
    """Challenges the search with runs of plain PGD, and with one that takes no gradient.

    Attributes:
        strict: Whether a single flip fails.
        surrogate: A model to transfer from.
        full: Whether every run starts with 64 survivors, and none waits for evidence.
    """

    strict: bool = eqx.field(static=True, default=False)
    surrogate: Model | None = None
    full: bool = eqx.field(static=True, default=False)

    def measure(self, problem: Problem, state: State, key: PRNGKeyArray) -> tuple[State, Any]:
        """Run each in turn, on what the others have left."""
        driver, (queried, unasked) = problem.driver, _queried(state)
        runs = self._runs(problem, unasked)
        names = [f"check: {_NAMES[rung]}" for rung in runs]

        def climb(now: State, item: tuple[Any, _Run]) -> tuple[State, Outcome]:
            number, run = item
            options = {"threat": run.threat, "model": run.surrogate, "warm": run.warm}
            options["until_success"] = run.surrogate is None

            def attempt(before: State, rows: Array) -> tuple[State, Judgement]:
                own = jax.random.fold_in(key, number)
                after, found = attack_rows(problem, before, run.attack, own, rows, **options)
                return after, found.judged

            due = _due(problem.goal, problem.rows.aim, now, run.rows, run.after)
            return challenge(problem, now, attempt, *due)

        items = [(np.int32(rung), run) for rung, run in runs.items()]
        after, outcomes = for_each(climb, state, items, lambda i: driver.announce(names[i]))
        records = {
            rung: Record.of(problem, name, run.attack, outcome.effort)
            for (rung, run), name, outcome in zip(runs.items(), names, outcomes, strict=True)
        }
        by_rung, classifies = dict(zip(runs, outcomes, strict=True)), problem.goal.classifies
        before = state.clean, state.best, state.gradient_distance
        return after, _Evidence(by_rung, records, *before, queried, classifies)

    def verdicts(self, evidence: Any) -> list[Check]:
        """A run fails the search if it flips more than a few of the survivors."""
        outcomes = evidence.outcomes
        again = outcomes[Rung.RESTART_AGAIN].tried.any()
        restart = "After 200 steps x 10, a restart" if again else "A restart"
        flipped = partial(self._flipped, evidence)
        checks = [
            flipped("more_steps", Rung.ONE_STEP, "A single step"),
            flipped("more_restarts", Rung.RESTART_AGAIN if again else Rung.RESTART, restart),
            _radius(outcomes[Rung.RESTART], outcomes[Rung.WIDER]),
            flipped("transfer", Rung.TRANSFER, "Transfer from the surrogate")
            if Rung.TRANSFER in outcomes
            else skipped("transfer", "No surrogate was given."),
            self._black_box(evidence),
        ]
        if Rung.MORE_DRAWS in outcomes:
            draws = f"PGD with {evidence.records[Rung.MORE_DRAWS].attack.eot_samples} draws a step"
            advice = "Robustness collapses under EOT. Raise eot_samples, on your own attacks too."
            checks.append(flipped("eot", Rung.MORE_DRAWS, draws, advice))
        if Rung.ONWARDS in outcomes:
            checks.append(_convergence(evidence))
        return [
            skipped(check.name, "No row needed it.")
            if check and not check.evidence["tried"]
            else check
            for check in checks
        ]

    def follow_up(self, evidence: Any) -> list[Stage]:
        """The runs that flipped a survivor."""
        return [
            RunAttack(record.name, record.attack)
            for rung, record in evidence.records.items()
            if evidence.outcomes[rung].fell.any() and rung != Rung.TRANSFER
        ]

    def _runs(self, problem: Problem, unasked: Array) -> dict[Rung, _Run]:
        pgd, threat = partial(plain_pgd, problem), problem.threat

        def run(attack: Attack, rows: Any, after: int = 0, **options: Any) -> _Run:
            spending = (FIRST_SAMPLE, 0) if self.full else (rows, after)
            return _Run(attack, options.pop("threat", threat), *spending, **options)

        averaged = pgd(20, eot_samples=_EOT_FACTOR * problem.eot_samples)
        square = guided(Square(1000 if self.full else _QUERIES), problem)
        runs = {
            Rung.MORE_DRAWS: problem.model.stochastic and run(averaged, 16),
            Rung.ONWARDS: not problem.nearest
            and run(pgd(20, step_size=0.25, decay=1), 32, warm=True),
            Rung.RESTART: run(pgd(20), 32),
            Rung.LONG: run(pgd(200, 10), 16, _WEAK_SEARCH),
            Rung.RESTART_AGAIN: run(pgd(20), 32, _WEAK_SEARCH),
            Rung.ONE_STEP: run(pgd(1, start="clean"), 64),
            Rung.WIDER: run(pgd(20), 16, threat=threat.with_eps(2 * threat.eps)),
            Rung.TRANSFER: self.surrogate is not None
            and run(pgd(100, smoothing=None), 16, surrogate=self.surrogate),
            Rung.SCORES: run(square, unasked, warm=not (self.full or problem.nearest)),
        }
        return {rung: run for rung, run in runs.items() if isinstance(run, _Run)}

    def _flipped(
        self, evidence: _Evidence, name: str, rung: Rung, attack: str, advice: str = MASKED
    ) -> Check:
        counts = tally(evidence.outcomes[rung], evidence.clean.valid.sum())
        done = "raised the failure rate on" if Rung.MORE_DRAWS in evidence.outcomes else "flipped"
        finding = f"{attack} {done} {{flips}} of the {{tried}} survivors nearest to falling."
        failed = too_many(counts["flips"], counts["rows"], self.strict)
        return judged(name, failed, finding, counts, advice)

    def _black_box(self, evidence: _Evidence) -> Check:
        """The search's own stages with scores alone are evidence too."""
        advice = (
            "The gradients mislead, or the white-box search is too weak. Try a stronger preset, "
            "wrap rough steps in jrb.bpda, or give a smooth search_model."
        )
        check = self._flipped(evidence, "black_box", Rung.SCORES, "An attack by scores", advice)
        flipped = evidence.clean.correct & evidence.searched.met
        by_gradients = int(np.sum(flipped & (evidence.by_gradients < np.inf)))
        alone = check.evidence["flips"] + int(flipped.sum()) - by_gradients
        counts = check.evidence | {"by_gradients": by_gradients, "by_scores": alone}
        failed = alone > by_gradients and too_many(alone, counts["rows"], self.strict)
        if counts["tried"] and not failed:
            return check
        counts["tried"] = max(counts["tried"], int(evidence.queried))
        finding = (
            "Gradients flipped {by_gradients} rows. Scores alone flipped {by_scores} more, and "
            "were tried on the {tried} survivors nearest to falling."
        )
        return judged("black_box", failed, finding, counts, advice)


@Jitted
def _queried(state: State) -> tuple[Array, Array]:
    """How many survivors the search has attacked with scores alone, and how many the check must."""
    queried = jnp.sum(standing(state) & (state.queries >= _QUERIES))
    enough = queried >= jnp.minimum(_QUERIED_ROWS, standing(state).sum())
    return queried, jnp.where(enough, 0, _QUERIED_ROWS)


@Jitted
def _due(goal: Rule, aim: Aim, state: State, rows: Any, after: Any) -> tuple[Array, Array]:
    """The survivors that a run starts with, and how far each row is from falling."""
    flips, level = jnp.sum(state.flipped & ~state.before_checks), height(goal, state.best, aim)
    return jnp.where(flips >= after, rows, 0), jnp.abs(level) if goal.classifies else -level


def _radius(plain: Outcome, wider: Outcome) -> Check:
    both = plain.tried & wider.tried
    worse = both & ~wider.met & (wider.loss < plain.loss - 0.01 * np.abs(plain.loss))
    counts = {"tried": int(both.sum()), "lower": int(worse.sum())}
    finding = "In twice the radius, 20 steps reached a lower loss on {lower} of {tried} survivors."
    return judged(
        "radius", lower_bound(counts["lower"], counts["tried"]) > _MOSTLY, finding, counts
    )


def _convergence(evidence: _Evidence) -> Check:
    onwards, before = evidence.outcomes[Rung.ONWARDS], evidence.searched.loss
    with np.errstate(invalid="ignore"):
        gain, climb = onwards.loss - before, before - evidence.clean.loss
    # A gain matters if it is a real part of the climb, and would soon close the gap.
    near = onwards.fell
    if evidence.classifies and Rung.MORE_DRAWS not in evidence.outcomes:
        near = near | (gain > -0.5 * before)
    rising = onwards.tried & near & (gain > np.maximum(_LEAST_GAIN * climb, 0))
    counts = tally(onwards, evidence.clean.correct.sum()) | {"rising": int(rising.sum())}
    finding = (
        "From where the search stopped, 20 more steps raised the loss markedly on {rising} of "
        "{tried} survivors."
    )
    failed = lower_bound(counts["rising"], max(counts["rows"], counts["rising"])) > _STILL_RISING
    advice = "The search stopped too soon. Use a stronger preset, or more or longer steps."
    return judged("convergence", failed, finding, counts, advice)
