"""The checks that rest on decisions: inputs that are known to meet the goal, and paths to them."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxrobust.checks.anchors import Anchors, find_anchors, with_borrowed
from jaxrobust.checks.challenge import (
    NEGLIGIBLE,
    NO_SURVIVOR,
    Outcome,
    challenge,
    fallen,
    judged,
    standing,
    tally,
    too_many,
)
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.crossing import Crossing
from jaxrobust.checks.room import (
    NO_ROOM,
    attack_without_limit,
    can_move,
    has_room,
    huge_threat,
    ignored,
)
from jaxrobust.checks.sample import FIRST_SAMPLE, Sample, draw_sample
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.checks.sides import MISLED
from jaxrobust.checks.walk import boundary_loss, walk
from jaxrobust.core.judge import Judgement, height
from jaxrobust.core.problem import Problem
from jaxrobust.core.records import Record, effort_between
from jaxrobust.core.rows import Rows
from jaxrobust.core.state import Findings, State
from jaxrobust.objectives.losses import loss_name
from jaxrobust.objectives.rule import Rule
from jaxrobust.runtime.monitor import announce
from jaxrobust.statistics import lower_bound
from jaxrobust.threats import Threat

_HUGE_SURVIVORS = _DOWNHILL = 0.1
_SAMPLE = 16
_FIRST_ROWS = 12
_NAME = "check: from the boundary"
_MISLEADS = (
    "If the model alters its logits before it returns them, pass it without that step as "
    "search_model=. If a step rounds or compares, give it a closer surrogate with jrb.bpda."
)


class _ByRow(NamedTuple):
    """What is known of each row.

    Attributes:
        valid: Whether it can be attacked.
        standing: Whether it survived the search, and has room to move.
        stuck: Whether it survived, but has no room that changes the model's outputs.
        movable: Whether its radius reaches another level or category.
        by_gradients: Whether a gradient attack flipped it.
        fell: Whether its first step from the boundary did.
        clean: Its margin, or its loss, when clean.
        best: The same where the search ended.
        reachable: Whether it had the huge budget, and is known to be breakable within that.
        reached: Whether that attack broke it.
    """

    valid: Bool[Array, " rows"]
    standing: Bool[Array, " rows"]
    stuck: Bool[Array, " rows"]
    movable: Bool[Array, " rows"]
    by_gradients: Bool[Array, " rows"]
    fell: Bool[Array, " rows"]
    clean: Float[Array, " rows"]
    best: Float[Array, " rows"]
    reachable: Bool[Array, " rows"]
    reached: Bool[Array, " rows"]


class BoundaryEvidence(NamedTuple):
    """What `Boundary` saw. `by_metric` says that a metric is reported, with checks of its own."""

    rows: _ByRow
    crossing: Crossing
    attack: Outcome
    records: list[Record]
    approximate: bool
    by_metric: bool


class Boundary(SanityCheck):
    """Finds the decision boundary of every survivor, tests the gradient there, and attacks with it.

    Attributes:
        strict: Whether a single flip fails.
        full: Whether the huge budget has 3 restarts of 200 steps, and the attack 64 survivors.
    """

    strict: bool = eqx.field(static=True, default=False)
    full: bool = eqx.field(static=True, default=False)

    tests_search = True

    def measure(
        self, problem: Problem, state: State, key: PRNGKeyArray
    ) -> tuple[State, BoundaryEvidence | None]:
        """A few flipped rows are examined too, so that a few survivors leave enough evidence."""
        if not problem.goal.has_success:
            return state, None
        huge = huge_threat(problem)
        sample = draw_sample(problem, state)
        anchors = find_anchors(problem, huge, state, sample)
        examined, lacking = problem.compute(
            _rows_to_examine, problem.threat, problem.rows, state, sample, anchors.reachable
        )
        now, far, record = attack_without_limit(problem, state, key, lacking, self.full)
        now, ends = with_borrowed(problem, now, huge, anchors, far)
        unreachable = problem.compute(_unreachable, lacking, anchors.reachable, ends.judged)
        now, inert = ignored(problem, now, key, unreachable)

        announce(_NAME)
        approximate = _is_approximate(problem)

        def from_boundary(state: State, rows: Array, probing: bool) -> tuple[State, Crossing]:
            return walk(
                problem,
                state,
                key,
                rows,
                anchors,
                ends,
                is_approximate=approximate,
                probing=probing,
            )

        def attempt(state: State, rows: Array) -> tuple[State, Judgement]:
            state, _ = from_boundary(state, rows, probing=False)
            return state, state.best

        probed, crossing = from_boundary(now, examined, probing=True)
        seen = problem.compute(
            _by_row,
            problem.goal,
            problem.threat,
            problem.rows,
            state,
            probed,
            anchors,
            far,
            ends,
            inert,
        )
        size = FIRST_SAMPLE if self.full else _FIRST_ROWS
        first: Any = problem.placement.put_rows(np.full(len(examined), size, np.int32))
        after, attack = challenge(problem, probed, attempt, standing, first, crossing.distance)
        walked = Record(
            _NAME, None, loss_name(boundary_loss(problem)), effort_between(problem, now, after)
        )
        return after, BoundaryEvidence(
            seen, crossing, attack, [record, walked], approximate, state.maximises
        )

    def verdicts(self, evidence: BoundaryEvidence | None) -> list[Check]:
        """With a metric, `MetricResponse` gives the first two, and `MetricBoundary` any other."""
        if evidence is None:
            return []
        rows = evidence.rows
        if rows.standing.any():
            checks = [_huge_budget(rows), _response(rows, evidence.crossing)]
            checks.append(self._boundary(evidence))
        else:
            why = NO_ROOM if rows.stuck.any() else NO_SURVIVOR
            checks = [skipped(name, why) for name in ("huge_budget", "response", "boundary")]
        return checks[2:] if evidence.by_metric else checks

    def _boundary(self, evidence: BoundaryEvidence) -> Check:
        found, sides = evidence.crossing.found, evidence.crossing.sides
        against = sides.against[evidence.rows.standing]
        counts = tally(evidence.attack, evidence.rows.valid.sum())
        counts["flips"] += int(evidence.rows.fell.sum())
        counts |= {
            "crossings": int(found.sum()),
            "uphill": int(np.sum(sides.uphill > 0)),
            "downhill": int(np.sum(sides.uphill < 0)),
            "misled": int(np.sum(against >= MISLED)),
            "rough": int(np.sum(against < 0)),
        }
        finding = (
            f"The decision boundary was found near {counts['crossings']} inputs. A step along the "
            f"gradient crosses it on {counts['uphill']}, as it should, and a step against the "
            f"gradient on {counts['downhill']}. The gradient points well off the shortest way "
            f"across on {counts['misled']} surviving inputs. Attacks that started at the boundary "
            f"broke {counts['flips']}."
        )
        # A boundary that is made of steps has flat pieces, which a surrogate is not meant to fit.
        allowed = max(1, NEGLIGIBLE * counts["rows"], evidence.approximate * counts["rough"])
        backwards = lower_bound(counts["downhill"], counts["crossings"]) > _DOWNHILL
        misled = counts["misled"] > allowed or (backwards and counts["downhill"] > 1)
        failed = misled or too_many(counts["flips"], counts["rows"], self.strict)
        if failed or counts["uphill"] > counts["downhill"]:
            return judged("boundary", failed, finding, counts, _MISLEADS)
        if found.any():
            return Check("boundary", Verdict.INCONCLUSIVE, finding, _MISLEADS, counts)
        finding = (
            "No input was found on the far side of the decision boundary, even with no limit on "
            "the perturbation, so the gradient could not be tested there."
        )
        todo = "Add inputs that the model puts in other classes, or that otherwise meet the goal."
        required = not evidence.by_metric  # A metric has checks of its own, which need no boundary.
        return Check("boundary", Verdict.INCONCLUSIVE, finding, todo, counts, required=required)


def _is_approximate(problem: Problem) -> bool:
    """Whether the gradient is not meant to be that of each small piece of the boundary."""
    seen = problem.survey()
    inexact = problem.guide is not problem.model or problem.model.stochastic
    return inexact or seen.bpda_stages > 0 or seen.half_precision


def _rows_to_examine(
    threat: Threat, rows: Rows, state: State, sample: Sample, reachable: Array
) -> tuple[Array, Array]:
    """Those rows, and those of them that get the huge budget."""
    room = has_room(threat, rows)
    left = standing(state) & room
    some = sample.among(state.clean.correct & room, _SAMPLE) & left.any()
    return left | some, some | (left & ~reachable)


def _unreachable(rows: Array, reachable: Array, at_ends: Judgement) -> Array:
    return rows & ~reachable & ~at_ends.met


def _by_row(
    goal: Rule,
    threat: Threat,
    rows: Rows,
    before: State,
    after: State,
    anchors: Anchors,
    far: Findings,
    ends: Findings,
    inert: Array,
) -> _ByRow:
    room = has_room(threat, rows) & ~inert
    return _ByRow(
        valid=before.clean.valid,
        standing=standing(before) & room,
        stuck=standing(before) & ~room,
        movable=can_move(threat, rows),
        by_gradients=before.gradient_distance < jnp.inf,
        fell=fallen(before, after),
        clean=height(goal, before.clean, rows.aim),
        best=height(goal, before.best, rows.aim),
        reachable=far.tried & (anchors.reachable | ends.judged.met),
        reached=far.judged.met,
    )


def _huge_budget(rows: _ByRow) -> Check:
    n, left = int(rows.reachable.sum()), int(np.sum(rows.reachable & ~rows.reached))
    if not n:
        return skipped("huge_budget", "No input is known to be breakable at any radius.")
    finding = (
        f"With no limit on the perturbation, PGD broke {n - left} of {n} inputs that are known to "
        "be breakable. It should break nearly all."
    )
    failed = lower_bound(left, n) > _HUGE_SURVIVORS
    return judged("huge_budget", failed, finding, {"rows": n, "survivors": left})


def _response(rows: _ByRow, crossing: Crossing) -> Check:
    """Fail if the loss falls on the way to the boundary, or if nothing moves it."""
    clean = rows.clean
    slack = np.where(np.isfinite(clean), 1e-6 * np.abs(clean), 0)
    movable = rows.standing & rows.movable
    paths, survivors = int(crossing.found.sum()), int(movable.sum())
    falling = int(np.sum(crossing.found & (crossing.loss < clean - slack)))
    unmoved = int(np.sum(movable & ~(rows.best > clean + slack)))
    counts = {"paths": paths, "falling": falling, "survivors": survivors, "unmoved": unmoved}
    if 2 * falling > paths and falling > 1:
        finding = (
            "The loss should rise from a clean input to the decision boundary, but it falls for "
            f"{falling} of {paths} inputs. Attacks that climb it are led away."
        )
        return judged("response", True, finding, counts, _MISLEADS)
    finding = (
        f"The attacks raised the loss on {survivors - unmoved} of {survivors} surviving inputs. It "
        f"rises on the way to the decision boundary for {paths - falling} of {paths} inputs."
    )
    idle = rows.by_gradients.sum() <= 2 * NEGLIGIBLE * rows.valid.sum()
    return judged("response", idle and 2 * unmoved > survivors, finding, counts)
