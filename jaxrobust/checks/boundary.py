"""The checks that rest on decisions: inputs that are known to meet the goal, and paths to them."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import where_rows, widen
from jaxrobust.checks.anchors import Anchors, find_anchors, with_borrowed
from jaxrobust.checks.challenge import (
    NEGLIGIBLE,
    NO_SURVIVOR,
    Outcome,
    challenge,
    fallen,
    height,
    judged,
    standing,
    tally,
    too_many,
)
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.crossing import MISLED, Crossing, Path, cross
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
from jaxrobust.core.judge import Judgement
from jaxrobust.core.problem import Problem, Rows
from jaxrobust.core.records import Record, effort_between
from jaxrobust.core.search import score
from jaxrobust.core.state import Findings, State
from jaxrobust.objectives.goals import Rule, magnitude
from jaxrobust.objectives.losses import loss_name, margin
from jaxrobust.program.compat import Jitted
from jaxrobust.runtime.loops import repeat
from jaxrobust.statistics import lower_bound
from jaxrobust.threats import Threat
from jaxrobust.transforms.precision import uses_half_precision
from jaxrobust.transforms.survey import survey

_HUGE_SURVIVORS = _DOWNHILL = 0.1
_SAMPLE = 16
_FIRST_ROWS, _STEPS, _CHAINED = 12, 16, 8
"""The attack from the boundary follows up one anchor for some steps, and then tries the others."""
_FINE, _COARSE = 2.0**-7, 2.0**-2
"""The size of a probe, for an exact gradient and for one that only holds on a larger scale."""
_NAME = "check: from the boundary"
_MISLEADS = (
    "If the model alters its logits before it returns them, pass it without that step as "
    "search_model=. If a step rounds or compares, give it a closer surrogate with jrb.bpda."
)


class BoundaryEvidence(NamedTuple):
    """What `Boundary` saw. `by_metric` says that a metric is reported, with checks of its own."""

    rows: dict[str, Array]
    crossing: Crossing
    attack: Outcome
    records: list[Record]
    approximate: Any
    by_metric: Any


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
        if not goal.has_success:
            return state, None
        huge, approximate = huge_threat(problem), _is_approximate(problem)
        sample = draw_sample(problem, state)
        anchors, rows, lacking = _prepare(goal, problem.threat, huge, problem.rows, state, sample)
        now, far, record = attack_without_limit(problem, state, key, lacking, self.full)
        now, ends = with_borrowed(problem, now, huge, anchors, far)
        now, inert = ignored(problem, now, key, _unreachable(lacking, anchors, ends))

        loss = margin if goal.classifies else problem.loss
        scores = problem.logit_model is not None
        task = problem.task(
            key=key, search_model=problem.guide, loss=loss, search_model_scores=scores
        )

        def step(state: State, path: Path, index: Any, rows: Array, probing: bool) -> Any:
            path, rows = _next_path(
                problem.rows.x, state, anchors, ends, path, index, rows, probing
            )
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
        path = driver.compute(_no_path, problem.rows.x, state, anchors, ends, scale)
        probed, path, crossing = step(now, path, np.int32(0), rows, True)
        first = FIRST_SAMPLE if self.full else _FIRST_ROWS
        after, attack = challenge(problem, probed, attempt, standing, first, crossing.distance)
        records = [
            record,
            Record(_NAME, None, loss_name(loss), effort_between(problem, now, after)),
        ]
        seen = _by_row(goal, problem.threat, problem.rows, state, probed, anchors, far, ends, inert)
        return after, BoundaryEvidence(
            seen, crossing, attack, records, approximate, state.maximises
        )

    def verdicts(self, evidence: Any) -> list[Check]:
        """With a metric, `MetricResponse` gives the first two, and `MetricBoundary` any other."""
        if evidence is None:
            return []
        rows = evidence.rows
        if rows["standing"].any():
            checks = [_huge_budget(rows), _response(rows, evidence.crossing)]
            checks.append(self._boundary(evidence))
        else:
            why = NO_ROOM if rows["stuck"].any() else NO_SURVIVOR
            checks = [skipped(name, why) for name in ("huge_budget", "response", "boundary")]
        return checks[2:] if evidence.by_metric else checks

    def _boundary(self, evidence: BoundaryEvidence) -> Check:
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
    model, x = problem.model.given(problem.rows.first_context), problem.rows.x
    inexact = problem.guide is not problem.model or model.stochastic or survey(model, x).bpda_stages
    return bool(inexact or uses_half_precision(model, x, problem.key))


@Jitted
def _prepare(
    goal: Rule, threat: Threat, huge: Threat, rows: Rows, state: State, sample: Sample
) -> tuple[Anchors, Array, Array]:
    """The anchors, the rows to examine, and those of them that get the huge budget."""
    anchors, room = find_anchors(goal, huge, rows, state, sample), has_room(threat, rows)
    left = standing(state) & room
    some = sample.among(state.clean.correct & room, _SAMPLE) & left.any()
    return anchors, left | some, some | (left & ~anchors.reachable)


@Jitted
def _unreachable(rows: Array, anchors: Anchors, ends: Findings) -> Array:
    return rows & ~anchors.reachable & ~ends.judged.met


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
    claimed = rows & judged.met & judged.clear
    return state.add(Findings(points, judged, rows, rows, rows, claimed, *untold))


@Jitted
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
) -> dict[str, Array]:
    room = has_room(threat, rows) & ~inert
    return {
        "stuck": standing(before) & ~room,
        "valid": before.clean.valid,
        "standing": standing(before) & room,
        "movable": can_move(threat, rows),
        "by_gradients": before.gradient_distance < jnp.inf,
        "fell": fallen(before, after),
        "clean": height(goal, before.clean, rows.aim),
        "best": height(goal, before.best, rows.aim),
        "reachable": far.tried & (anchors.reachable | ends.judged.met),
        "reached": far.judged.met,
    }


def _huge_budget(rows: dict[str, Any]) -> Check:
    n, left = int(rows["reachable"].sum()), int(np.sum(rows["reachable"] & ~rows["reached"]))
    if not n:
        return skipped("huge_budget", "No input is known to be breakable at any radius.")
    finding = (
        f"With no limit on the perturbation, PGD broke {n - left} of {n} inputs that are known to "
        "be breakable. It should break nearly all."
    )
    failed = lower_bound(left, n) > _HUGE_SURVIVORS
    return judged("huge_budget", failed, finding, {"rows": n, "survivors": left})


def _response(rows: dict[str, Any], crossing: Crossing) -> Check:
    """Fail if the loss falls on the way to the boundary, or if nothing moves it."""
    clean = rows["clean"]
    slack = np.where(np.isfinite(clean), 1e-6 * np.abs(clean), 0)
    movable = rows["standing"] & rows["movable"]
    paths, survivors = int(crossing.found.sum()), int(movable.sum())
    falling = int(np.sum(crossing.found & (crossing.loss < clean - slack)))
    unmoved = int(np.sum(movable & ~(rows["best"] > clean + slack)))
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
    idle = rows["by_gradients"].sum() <= 2 * NEGLIGIBLE * rows["valid"].sum()
    return judged("response", idle and 2 * unmoved > survivors, finding, counts)
