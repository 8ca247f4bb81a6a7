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
    NO_SURVIVOR,
    Outcome,
    challenge,
    improvable,
    judged,
    plain_pgd,
    standing,
    tally,
    too_many,
    untried,
)
from jaxrobust.checks.check import Check, skipped
from jaxrobust.checks.harm import STRICT_TOLERANCE, TOLERANCE, Comparison, excess, is_material
from jaxrobust.checks.sample import FIRST_SAMPLE
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.core.judge import Judgement, height
from jaxrobust.core.problem import Problem
from jaxrobust.core.records import Record
from jaxrobust.core.search import attack_rows
from jaxrobust.core.state import State
from jaxrobust.models.model import Model
from jaxrobust.objectives.rule import Aim, Rule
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
"""Of the rows for a loss, and of the harm for a metric."""
_BY_SCORES = 0.5
"""What the search's own queries may add to the harm that its gradients did."""
_TOO_WEAK = (
    'Evaluate again with preset="thorough". If this still fails, the gradient is masked: wrap each '
    "step of the model that is not smooth in jrb.bpda."
)
_TOO_SOON = 'The search stopped too soon. Use preset="thorough", or give your attack more steps.'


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
    gradient_distance: Array
    gradient_harm: Array | None
    queried: Array
    goal: Rule

    @property
    def by_metric(self) -> bool:
        return self.outcomes[Rung.RESTART].gain is not None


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

    tests_search = True

    def measure(self, problem: Problem, state: State, key: PRNGKeyArray) -> tuple[State, Any]:
        """Run each in turn, on what the others have left."""
        goal = problem.goal
        queried, unasked = problem.placement.compute_whole(_queried, state)
        among = improvable if state.maximises else standing
        runs = self._runs(problem, _QUERIED_ROWS if state.maximises else unasked)
        names = [f"check: {_NAMES[rung]}" for rung in runs]

        def climb(now: State, item: tuple[Any, _Run]) -> tuple[State, Outcome]:
            number, run = item

            def attempt(before: State, rows: Array) -> tuple[State, Judgement]:
                after, found = attack_rows(
                    problem,
                    before,
                    run.attack,
                    jax.random.fold_in(key, number),
                    rows,
                    threat=run.threat,
                    model=run.surrogate,
                    warm=run.warm,
                    until_success=run.surrogate is None,
                )
                return after, found.judged

            rows = problem.placement.put_whole(run.rows)
            due = problem.compute(_due, goal, problem.rows.aim, state.harm, now, rows, run.after)
            return challenge(problem, now, attempt, among, *due)

        items = [(np.int32(rung), run) for rung, run in runs.items()]
        blank = problem.compute(untried, state)
        after, outcomes = for_each(climb, state, items, [blank] * len(items), names)
        records = {
            rung: Record.of(
                problem, name, run.attack, outcome.effort, outside_threat=rung == Rung.WIDER
            )
            for (rung, run), name, outcome in zip(runs.items(), names, outcomes, strict=True)
        }
        by_rung = dict(zip(runs, outcomes, strict=True))
        before = state.clean, state.best, state.gradient_distance, state.gradient_harm
        return after, _Evidence(by_rung, records, *before, queried, goal)

    def verdicts(self, evidence: Any) -> list[Check]:
        """A run fails the search if it flips more than a few survivors, or adds much harm."""
        outcomes, beaten = evidence.outcomes, partial(self._beaten, evidence)
        restart = Rung.RESTART, "A new random start with 20 PGD steps"
        if outcomes[Rung.RESTART_AGAIN].tried.any():
            restart = Rung.RESTART_AGAIN, "Even after 10 restarts of 200 PGD steps, one more of 20"
        checks = [
            beaten("more_steps", Rung.ONE_STEP, "A single gradient step"),
            beaten("more_restarts", *restart),
            _radius(evidence),
            beaten("transfer", Rung.TRANSFER, "A transfer attack from the surrogate model")
            if Rung.TRANSFER in outcomes
            else skipped("transfer", "No model was given as surrogate= to transfer from."),
            self._black_box(evidence),
        ]
        if Rung.MORE_DRAWS in outcomes:
            draws = int(evidence.records[Rung.MORE_DRAWS].attack.eot_samples)
            attack = f"PGD with its gradient averaged over {draws} random draws (EOT)"
            advice = f"Evaluate again with eot_samples={draws}, on any attack of your own too."
            checks.append(beaten("eot", Rung.MORE_DRAWS, attack, advice))
        if Rung.ONWARDS in outcomes:
            onwards = "convergence", Rung.ONWARDS, "Going on for 20 more PGD steps", _TOO_SOON
            if evidence.by_metric:
                checks.append(self._harmed(evidence, *onwards))
            else:
                checks.append(_convergence(evidence, self.strict))
        return [
            skipped(check.name, NO_SURVIVOR) if check and not check.evidence["tried"] else check
            for check in checks
        ]

    def stages_for_other_rows(self, evidence: Any) -> list[Stage]:
        """The runs that flipped a survivor, or made a row's metric markedly worse."""
        return [
            RunAttack(evidence.records[rung].name, evidence.records[rung].attack)
            for rung, outcome in evidence.outcomes.items()
            if outcome.beat.any() and rung != Rung.TRANSFER
        ]

    def _runs(self, problem: Problem, unasked: Any) -> dict[Rung, _Run]:
        pgd, threat = partial(plain_pgd, problem), problem.threat

        def run(attack: Attack, rows: Any, after: int = 0, **options: Any) -> _Run:
            if self.full:
                rows, after = FIRST_SAMPLE, 0
            rows = np.int32(rows) if isinstance(rows, int) else rows
            return _Run(attack, options.pop("threat", threat), rows, after, **options)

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

    def _beaten(
        self, evidence: _Evidence, name: str, rung: Rung, attack: str, advice: str = MASKED
    ) -> Check:
        """Judge a run by its flips and by the metric, whichever of them the goal has."""
        counts = tally(evidence.outcomes[rung], evidence.clean.valid.sum())
        failed = too_many(counts["flips"], counts["rows"], self.strict)
        if evidence.by_metric and not failed:
            return self._harmed(evidence, name, rung, attack, advice)
        done = "raised the error rate of" if Rung.MORE_DRAWS in evidence.outcomes else "broke"
        finding = (
            f"{attack} {done} {counts['flips']} of {counts['tried']} inputs that had survived "
            "every attack before it."
        )
        return judged(name, failed, finding, counts, advice)

    def _harmed(
        self, evidence: _Evidence, name: str, rung: Rung, attack: str, advice: str
    ) -> Check:
        outcome, n = evidence.outcomes[rung], max(int(evidence.clean.valid.sum()), 1)
        assert outcome.gain is not None
        damage = excess(evidence.searched.harm, evidence.clean.harm) * evidence.clean.valid
        added, done = float(outcome.gain.sum()) / n, float(damage.sum()) / n
        allowed = STRICT_TOLERANCE if self.strict else TOLERANCE
        counts = tally(outcome, n) | {"gain": added, "damage": done, "tolerance": allowed}
        finding = (
            f"{attack}, tried on {counts['tried']} inputs, made the mean "
            f"{evidence.goal.metric_name} worse by a further {added:.3g}. The search had made it "
            f"worse by {done:.3g}, and may miss {allowed:.0%} of that"
        )
        finding += "." if self.strict or n == 1 else ", and one input."
        return judged(name, is_material(outcome.gain, damage, self.strict), finding, counts, advice)

    def _black_box(self, evidence: _Evidence) -> Check:
        """The search's own stages with scores alone are evidence too."""
        attack = "A black-box attack that uses no gradient"
        check = self._beaten(evidence, "black_box", Rung.SCORES, attack, _TOO_WEAK)
        if evidence.by_metric:
            return _harm_by_scores(evidence, check) if check else check
        flipped = evidence.clean.correct & evidence.searched.met
        by_gradients = int(np.sum(flipped & (evidence.gradient_distance < np.inf)))
        alone = check.evidence["flips"] + int(flipped.sum()) - by_gradients
        counts = check.evidence | {"by_gradients": by_gradients, "by_scores": alone}
        failed = alone > by_gradients and too_many(alone, counts["rows"], self.strict)
        if counts["tried"] and not failed:
            return check
        counts["tried"] = max(counts["tried"], int(evidence.queried))
        finding = (
            f"Gradient attacks broke {by_gradients} inputs. Black-box attacks, which should add "
            f"little, broke {alone} more. They were tried on at least {counts['tried']} survivors."
        )
        return judged("black_box", failed, finding, counts, _TOO_WEAK)


def _harm_by_scores(evidence: _Evidence, passed: Check) -> Check:
    """Fail if, within the search, it took queries to do much of the harm."""
    clean, harms = evidence.clean, (evidence.searched.harm, evidence.gradient_harm)
    both, by_gradients = Comparison.of(*harms, clean.harm, clean.valid)
    counts = passed.evidence | {"by_gradients": by_gradients, "by_scores": both - by_gradients}
    failed = counts["by_scores"] > _BY_SCORES * by_gradients
    finding = (
        f"Gradient attacks made the mean {evidence.goal.metric_name} worse by {by_gradients:.3g}. "
        f"Black-box attacks, which should add little, made it worse by {both:.3g}."
    )
    return judged("black_box", failed, finding if failed else passed.finding, counts, _TOO_WEAK)


def _queried(state: State) -> tuple[Array, Array]:
    """How many survivors the search has attacked with scores alone, and how many the check must."""
    queried = jnp.sum(standing(state) & (state.queries >= _QUERIES))
    enough = queried >= jnp.minimum(_QUERIED_ROWS, standing(state).sum())
    return queried, jnp.where(enough, 0, _QUERIED_ROWS).astype(jnp.int32)


def _due(
    goal: Rule, aim: Aim, searched: Any, state: State, rows: Any, after: Any
) -> tuple[Array, Array]:
    """The rows that a run starts with, and their order: nearest to falling, or least harmed."""
    signs, level = jnp.sum(state.flipped & ~state.before_checks), height(goal, state.best, aim)
    order = jnp.abs(level) if goal.classifies else -level
    if state.maximises:
        gain, damage = excess(state.harm, searched), excess(searched, state.clean_harm)
        signs += _WEAK_SEARCH * is_material(gain, damage)
        order = damage + gain
    return jnp.full(len(order), jnp.where(signs >= after, rows, 0), jnp.int32), order


def _radius(evidence: _Evidence) -> Check:
    plain, wider = evidence.outcomes[Rung.RESTART], evidence.outcomes[Rung.WIDER]
    both = plain.tried & wider.tried
    tried = int(both.sum())
    if evidence.by_metric:
        twice, once = Comparison.of(wider.harm, plain.harm, evidence.clean.harm, both)
        finding = (
            f"On {tried} inputs, 20 PGD steps made the mean {evidence.goal.metric_name} worse by "
            f"{once:.3g} within eps, and by {twice:.3g} within twice eps, which must not be less "
            f"than {_MOSTLY:.0%} of that."
        )
        counts = {"tried": tried, "damage": once, "wider_damage": twice}
        return judged("radius", twice < _MOSTLY * once, finding, counts)
    with np.errstate(invalid="ignore"):  # A masked class makes a loss infinite.
        fell = wider.loss < plain.loss - 0.01 * np.abs(plain.loss)
    lower = int(np.sum(both & ~wider.met & fell))
    finding = (
        f"Doubling eps should make PGD stronger. It reached at least as high a loss on "
        f"{tried - lower} of {tried} surviving inputs."
    )
    failed = lower_bound(lower, tried) > _MOSTLY
    return judged("radius", failed, finding, {"tried": tried, "lower": lower})


def _convergence(evidence: _Evidence, strict: bool) -> Check:
    onwards, before = evidence.outcomes[Rung.ONWARDS], evidence.searched.loss
    with np.errstate(invalid="ignore"):
        gain, climb = onwards.loss - before, before - evidence.clean.loss
    # A gain matters if it is a real part of the climb, and would soon close the gap.
    near = onwards.fell
    if evidence.goal.classifies and Rung.MORE_DRAWS not in evidence.outcomes:
        near = near | (gain > -0.5 * before)
    rising = onwards.tried & near & (gain > np.maximum(_LEAST_GAIN * climb, 0))
    counts = tally(onwards, evidence.clean.correct.sum()) | {"rising": int(rising.sum())}
    finding = (
        "Going on for 20 more PGD steps from where the search stopped broke, or came much nearer "
        f"to breaking, {counts['rising']} of {counts['tried']} surviving inputs."
    )
    failed = lower_bound(counts["rising"], max(counts["rows"], counts["rising"])) > _STILL_RISING
    failed |= strict and counts["flips"] > 0
    return judged("convergence", failed, finding, counts, _TOO_SOON)
