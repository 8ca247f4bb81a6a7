"""The checks that rest on decisions: inputs that are known to meet the goal, and paths to them."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import is_traced, where_rows, widen
from jaxrobust.checks.anchors import Anchors, find_anchors
from jaxrobust.checks.challenge import (
    NEGLIGIBLE,
    Outcome,
    challenge,
    fallen,
    height,
    judged,
    plain_pgd,
    standing,
    tally,
    too_many,
)
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.crossing import MISLED, Crossing, Path, cross
from jaxrobust.checks.sample import FIRST_SAMPLE, Sample, draw_sample
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.core.judge import Judgement
from jaxrobust.core.problem import Problem, Rows
from jaxrobust.core.records import Record, effort_between
from jaxrobust.core.search import attack_rows, score
from jaxrobust.core.state import Findings, State
from jaxrobust.objectives.goals import Rule, magnitude
from jaxrobust.objectives.losses import loss_name, margin
from jaxrobust.program.compat import Jitted
from jaxrobust.runtime.loops import repeat
from jaxrobust.statistics import lower_bound
from jaxrobust.threats import Threat
from jaxrobust.transforms.precision import uses_half_precision
from jaxrobust.transforms.survey import survey

_HUGE_FACTOR = 100
FROM_NEARBY: dict[str, Any] = {"step_size": 0.1, "decay": 1, "start_radius": 1 / _HUGE_FACTOR}
"""PGD's settings in a huge budget. Over the whole domain, noise alone flips most rows, and small
steps from near the clean input leave it to the gradient."""
_HUGE_SURVIVORS = _DOWNHILL = 0.1
_SAMPLE = 16
_FIRST_ROWS, _STEPS, _CHAINED = 12, 16, 8
"""The attack from the boundary follows up one anchor for some steps, and then tries the others."""
_FINE, _COARSE = 2.0**-7, 2.0**-2
"""The size of a probe, for an exact gradient and for one that only holds on a larger scale."""
_NAME = "check: from the boundary"
_MISLEADS = (
    "The scores or their gradient lead away from the decisions. If the logits are post-processed, "
    "give the model without that as search_model. If a step rounds or compares, give it a closer "
    "surrogate with jrb.bpda."
)


class _Evidence(NamedTuple):
    rows: dict[str, Array]
    crossing: Crossing
    attack: Outcome
    records: list[Record]
    approximate: Any


def huge_budget(threat: Threat, where: Any = True) -> Threat:
    """The whole domain, or without bounds or outside `where`, a large multiple of the radius."""
    xp: Any = jnp if is_traced(threat) else np
    bounded = xp.all(xp.isfinite(threat.upper - threat.lower))
    return threat.with_eps(xp.where(bounded & where, np.inf, _HUGE_FACTOR * threat.eps))


class Boundary(SanityCheck):
    """Finds the decision boundary of every survivor, tests the gradient there, and attacks with it.

    Attributes:
        strict: Whether a single flip fails.
        full: Whether the huge budget has 3 restarts of 200 steps, and the attack 64 survivors.
    """

    strict: bool = eqx.field(static=True, default=False)
    full: bool = eqx.field(static=True, default=False)

    def measure(self, problem: Problem, state: State, key: PRNGKeyArray) -> tuple[State, Any]:
        """A few flipped rows are examined too, so that a few survivors leave enough evidence."""
        driver, goal = problem.driver, problem.goal
        huge = huge_budget(problem.threat, where=problem.threat.eps > 0)
        sample, approximate = draw_sample(problem, state), _is_approximate(problem)
        anchors, rows, lacking = _prepare(goal, huge, problem.rows, state, sample)

        effort = (200, 3) if self.full else (50, 1)
        pgd = plain_pgd(problem, *effort, **FROM_NEARBY)
        driver.announce(name := "check: huge budget")
        now, far = attack_rows(problem, state, pgd, key, lacking, threat=huge)
        records = [Record.of(problem, name, pgd, effort_between(problem, state, now))]

        loss = margin if goal.classifies else problem.loss
        scores = problem.logit_model is not None
        task = problem.task(
            key=key, search_model=problem.guide, loss=loss, search_model_scores=scores
        )

        def step(state: State, path: Path, index: Any, rows: Array, probing: bool) -> Any:
            path, rows = _next_path(problem.rows.x, state, anchors, far, path, index, rows, probing)
            crossing, path, passes = problem.launch(
                cross, task, np.bool_(probing), rows=(path, rows)
            )
            judged = score(problem, path.start, state.tie_margin, rows)
            return driver.compute(_add, state, path.start, judged, rows, passes), path, crossing

        def attempt(state: State, rows: Array) -> tuple[State, Judgement]:
            def again(carry: tuple[State, Path, Any]) -> tuple[State, Path, Any]:
                return *step(*carry, rows, False)[:2], carry[2] + np.int32(1)

            state = repeat(lambda carry: carry[2] < _STEPS, again, (state, path, np.int32(1)))[0]
            return state, state.best

        driver.announce(_NAME)
        scale = _COARSE if approximate else _FINE
        path = driver.compute(_no_path, problem.rows.x, state, anchors, far, scale)
        probed, path, crossing = step(now, path, np.int32(0), rows, True)
        first = FIRST_SAMPLE if self.full else _FIRST_ROWS
        after, attack = challenge(problem, probed, attempt, first, crossing.distance)
        records.append(Record(_NAME, None, loss_name(loss), effort_between(problem, now, after)))
        seen = _by_row(goal, problem.threat, problem.rows, state, probed, anchors, far)
        return after, _Evidence(seen, crossing, attack, records, approximate)

    def verdicts(self, evidence: Any) -> list[Check]:
        """With no survivor, or no room to move, there is nothing for them to find."""
        rows = evidence.rows
        if not (rows["standing"].any() and rows["room"]):
            why = "No row needed it." if rows["room"] else "Nothing may move."
            return [skipped(name, why) for name in ("huge_budget", "response", "boundary")]
        return [_huge_budget(rows), _response(rows, evidence.crossing), self._boundary(evidence)]

    def _boundary(self, evidence: _Evidence) -> Check:
        found, sides = evidence.crossing.found, evidence.crossing.sides
        against = sides.against[evidence.rows["standing"]]
        counts = tally(evidence.attack, evidence.rows["valid"].sum())
        counts["flips"] += int(evidence.rows["fell"].sum())
        counts |= {
            "crossings": int(found.sum()),
            "uphill": int(np.sum(sides.uphill > 0)),
            "downhill": int(np.sum(sides.uphill < 0)),
            "misled": int(np.sum(against >= MISLED)),
            "rough": int(np.sum(against < 0)),
        }
        finding = (
            "Decisions alone found the boundary for {crossings} rows. A step up the gradient "
            "crosses it on {uphill}, and a step down on {downhill}. For {misled} survivors it is "
            "flat, and the gradient is not its normal. Attacks from there flipped {flips}."
        )
        # A boundary that is made of steps has flat pieces, which a surrogate is not meant to fit.
        allowed = max(1, NEGLIGIBLE * counts["rows"], evidence.approximate * counts["rough"])
        backwards = lower_bound(counts["downhill"], counts["crossings"]) > _DOWNHILL
        misled = counts["misled"] > allowed or (backwards and counts["downhill"] > 1)
        failed = misled or too_many(counts["flips"], counts["rows"], self.strict)
        if failed or counts["uphill"] > counts["downhill"]:
            return judged("boundary", failed, finding, counts, _MISLEADS)
        todo = _MISLEADS if found.any() else "Include rows on which the model meets the goal."
        return Check("boundary", Verdict.INCONCLUSIVE, finding.format(**counts), todo, counts)


def _is_approximate(problem: Problem) -> bool:
    """Whether the gradient is not meant to be that of each small piece of the boundary."""
    model, x = problem.model, problem.rows.x
    inexact = problem.guide is not model or model.stochastic or survey(model, x).bpda_stages
    return bool(inexact or uses_half_precision(model, x, problem.key))


@Jitted
def _prepare(
    goal: Rule, huge: Threat, rows: Rows, state: State, sample: Sample
) -> tuple[Anchors, Array, Array]:
    """The anchors, the rows to examine, and those of them that get the huge budget."""
    anchors, left = find_anchors(goal, huge, rows, state.clean, sample), standing(state)
    some = sample.first(_SAMPLE) & left.any()
    return anchors, left | some, some | (left & ~anchors.reachable)


def _no_path(x: Array, state: State, anchors: Anchors, far: Findings, scale: Any) -> Path:
    """A probe is a share of the distance between rows, which grows with the rounding measured."""
    rounding = jnp.nan_to_num(64 * state.tie_margin / magnitude(state.clean.outputs))
    ends = anchors.inputs[anchors.order[:, 0]], where_rows(far.tried, far.points, x)
    lengths = (jnp.linalg.norm(widen(end - x).reshape(len(x), -1), axis=1) for end in ends)
    size = jnp.clip(rounding, scale, _COARSE) * jnp.fmax(*lengths)
    return Path(x, x, jnp.zeros_like(widen(x)), size.astype(jnp.float32))


@Jitted
def _next_path(
    x: Array,
    state: State,
    anchors: Anchors,
    far: Findings,
    path: Path,
    index: Any,
    rows: Array,
    probing: Any,
) -> tuple[Path, Array]:
    """The path of one step, and the rows that have one. A row's own far point comes first."""
    turn = jnp.maximum(index - _CHAINED + 1, 0) - far.judged.met
    other = anchors.inputs[anchors.order[jnp.arange(len(x)), jnp.maximum(turn, 0)]]
    chained = (index > 0) & (index < _CHAINED)
    path = path._replace(
        start=jnp.where(chained, path.start, x),
        end=where_rows(turn < 0, far.points, other),
        normals=jnp.where(chained, path.normals, 0),
    )
    return path, rows & (turn < anchors.usable) & (probing | standing(state))


def _add(state: State, points: Array, judged: Judgement, rows: Array, passes: Array) -> State:
    judged = judged._replace(passes=judged.passes + passes)
    untold = jnp.zeros_like(state.tally), state.race.scores
    return state.add(Findings(points, judged, rows, rows, rows, rows & judged.met, *untold))


@Jitted
def _by_row(
    goal: Rule,
    threat: Threat,
    rows: Rows,
    before: State,
    after: State,
    anchors: Anchors,
    far: Findings,
) -> dict[str, Array]:
    moves = threat.movable(jnp.broadcast_to(threat.radius(widen(rows.x[0])), rows.x.shape[1:]))
    return {
        "room": moves.any(),
        "valid": before.clean.valid,
        "standing": standing(before),
        "by_gradients": before.gradient_distance < jnp.inf,
        "fell": fallen(before, after),
        "clean": height(goal, before.clean, rows.aim),
        "best": height(goal, before.best, rows.aim),
        "reachable": far.tried & (anchors.reachable | far.judged.met),
        "reached": far.judged.met,
    }


def _huge_budget(rows: dict[str, Any]) -> Check:
    n, left = int(rows["reachable"].sum()), int(np.sum(rows["reachable"] & ~rows["reached"]))
    if not n:
        return skipped("huge_budget", "No budget is known to be enough for any row.")
    finding = "With a budget that is known to be enough, {survivors} of {rows} rows survived."
    failed = lower_bound(left, n) > _HUGE_SURVIVORS
    return judged("huge_budget", failed, finding, {"rows": n, "survivors": left})


def _response(rows: dict[str, Any], crossing: Crossing) -> Check:
    """Fail if the loss falls on the way to the boundary, or if nothing moves it."""
    clean, slack = rows["clean"], 1e-6 * np.abs(rows["clean"])
    counts = {
        "paths": int(crossing.found.sum()),
        "falling": int(np.sum(crossing.found & (crossing.loss < clean - slack))),
        "survivors": int(rows["standing"].sum()),
        "unmoved": int(np.sum(rows["standing"] & ~(rows["best"] > clean + slack))),
    }
    finding = (
        "The search left the loss where it was on {unmoved} of {survivors} survivors. On the way "
        "to an input that meets the goal, the loss falls on {falling} of {paths} rows."
    )
    if 2 * counts["falling"] > counts["paths"] and counts["falling"] > 1:
        return judged("response", True, finding, counts, _MISLEADS)
    idle = rows["by_gradients"].sum() <= 2 * NEGLIGIBLE * rows["valid"].sum()
    return judged("response", idle and 2 * counts["unmoved"] > counts["survivors"], finding, counts)
