"""An attack from the decision boundary: cross it, step along its normal, and cross it again.

It gathers a tile of rows at a time, so the rows that it leaves alone take no memory.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrobust.arrays import where_rows, widen
from jaxrobust.checks.anchors import Anchors
from jaxrobust.checks.crossing import Crossing, Path, Terms, cross
from jaxrobust.checks.sides import Sides
from jaxrobust.core.judge import Judge, Judgement, judge_tile
from jaxrobust.core.kernel import Kernel
from jaxrobust.core.problem import Problem
from jaxrobust.core.rows import Rows
from jaxrobust.core.search import add_findings
from jaxrobust.core.state import Findings, Order, State
from jaxrobust.objectives.losses import Loss, margin
from jaxrobust.objectives.rule import magnitude
from jaxrobust.runtime.loops import Count, count_turns
from jaxrobust.runtime.placement import Placement
from jaxrobust.runtime.rows import Passes, map_rows, no_passes

_STEPS = 16
_CHAINED = 8
"""The attack follows up one anchor for so many steps, and then tries the others."""
_FINE = 2.0**-7
_COARSE = 2.0**-2
"""The size of a probe, for an exact gradient and for one that only holds on a larger scale."""


class _Ends(NamedTuple):
    """Where each row's paths lead: to its own far point if that met the goal, then to anchors."""

    far: Float[Array, "rows *features"]
    has_far: Bool[Array, " rows"]
    far_meets_goal: Bool[Array, " rows"]
    order: Int[Array, "rows anchors"]
    usable: Int[Array, " rows"]


class _Shared(NamedTuple):
    judge: Judge
    guide: Kernel
    terms: Terms
    order: Order
    anchors: Float[Array, "anchors *features"]
    steps: Count


class _Start(NamedTuple):
    """What a row's walk begins with. `share` is a probe's, of the distance between rows."""

    rows: Rows
    ends: _Ends
    tie_margin: Float[Array, " rows"]
    share: Float[Array, " rows"]


class _Walked(NamedTuple):
    """Each row's best point on its walk, the verdict on that, and its last crossing."""

    points: Float[Array, "rows *features"]
    judged: Judgement
    crossing: Crossing
    tried: Bool[Array, " rows"]


class _Carry(NamedTuple):
    walked: _Walked
    path: Path
    going: Bool[Array, " rows"]


def boundary_loss(problem: Problem) -> Loss:
    """A classifier's margin, which is zero on its boundary, or else the problem's loss."""
    return margin if problem.goal.classifies else problem.loss


def walk(
    problem: Problem,
    state: State,
    key: PRNGKeyArray,
    chosen: Bool[Array, " rows"],
    anchors: Anchors,
    far: Findings,
    *,
    is_approximate: bool,
    probing: bool,
) -> tuple[State, Crossing]:
    """Attack the chosen rows from the boundary, and give each one's last crossing.

    Args:
        problem: The problem.
        state: What is known so far.
        key: Decides the probes.
        chosen: Flags for the rows.
        anchors: Other rows, which meet each one's goal.
        far: Each row's own point from an attack with no limit.
        is_approximate: Whether the gradient only holds on a larger scale.
        probing: Whether to take just one step, and test the gradient at its crossing.
    """
    loss = boundary_loss(problem)
    terms = Terms(
        problem.objective(loss),
        problem.threat,
        key,
        np.bool_(probing),
        problem.logit_model is not None,
    )
    shared = _Shared(
        judge=Judge.of(problem, with_logits=True),
        guide=problem.gradient(problem.guide, loss),
        terms=terms,
        order=state.order,
        anchors=anchors.inputs,
        steps=np.int32(1 if probing else _STEPS),
    )
    ends = _Ends(far.points, far.tried, far.judged.met, anchors.order, anchors.usable)
    least = np.float32(_COARSE if is_approximate else _FINE)
    share, nothing = problem.compute(_prepare, state, least)
    start = _Start(problem.rows, ends, state.tie_margin, share)
    walked, passes = map_rows(problem.placement, _walk_tile, shared, start, chosen, nothing)
    found = problem.compute(_findings, walked, passes, state)._replace(points=walked.points)
    return add_findings(problem, state, found, None), walked.crossing


def _prepare(state: State, least: Array) -> tuple[Array, _Walked]:
    """Probes grow with the rounding that was measured."""
    rounding = jnp.nan_to_num(64 * state.tie_margin / magnitude(state.clean.outputs))
    return jnp.clip(rounding, least, _COARSE), _no_walk(state.points, state.best)


def _no_walk(points: Array, judged: Judgement) -> _Walked:
    no = jnp.zeros(len(points), bool)
    zero = jnp.zeros(len(points), jnp.float32)
    crossing = Crossing(no, zero, zero, Sides.untested(no))
    return _Walked(jnp.zeros_like(points), jax.tree.map(jnp.zeros_like, judged), crossing, no)


def _findings(walked: _Walked, passes: Array, state: State) -> Findings:
    """Without its points, which a program would only copy."""
    _, judged, _, tried = walked
    return Findings(
        points=tried,
        judged=judged._replace(passes=passes),
        tried=tried,
        counts=tried,
        white_box=tried,
        claimed=judged.met & judged.clear,
        tally=jnp.zeros_like(state.tally),
        scores=jnp.zeros_like(state.race.scores),
    )


def _walk_tile(
    placement: Placement, shared: _Shared, start: _Start, real: Array
) -> tuple[_Walked, Passes]:
    judge, guide, terms, order, anchors, steps = shared
    rows = start.rows

    def step(index: Count, both: tuple[_Carry, Passes]) -> tuple[_Carry, Passes]:
        (walked, path, going), passes = both
        crossing, path, asked = cross(placement, judge.kernel, guide, terms, rows, path, going)
        judged, scored = judge_tile(placement, judge, (rows, path.start, start.tie_margin), going)
        reached = _Walked(path.start, judged, crossing, going)
        carry = placement.compute(_stepped, order, walked, reached, path, start, anchors, index)
        return carry, passes + asked + scored

    blank = judge.blank(placement, (rows, rows.x, start.tie_margin))
    first = placement.compute(_first, start, anchors, real, blank), no_passes()
    (last, passes), _ = count_turns(step, first, steps, lambda both: both[0].going)
    return last.walked, passes


def _first(start: _Start, anchors: Array, real: Array, blank: Judgement) -> _Carry:
    x = start.rows.x
    ends = start.ends
    furthest = anchors[ends.order[:, 0]], where_rows(ends.has_far, ends.far, x)
    lengths = (jnp.linalg.norm(widen(end - x).reshape(len(x), -1), axis=1) for end in furthest)
    size = (start.share * jnp.fmax(*lengths)).astype(jnp.float32)
    end, exists = _end_of_path(anchors, ends, 0)
    return _Carry(_no_walk(x, blank), Path(x, end, jnp.zeros_like(widen(x)), size), real & exists)


def _stepped(
    order: Order,
    walked: _Walked,
    reached: _Walked,
    path: Path,
    start: _Start,
    anchors: Array,
    index: Array,
) -> _Carry:
    """Keep the point that a step reached if it is better, and set the next step's path."""
    going = reached.tried
    better = going & order.prefers(reached.judged, walked.judged)
    points, judged = where_rows(better, reached[:2], walked[:2])
    crossing = where_rows(going, reached.crossing, walked.crossing)
    end, exists = _end_of_path(anchors, start.ends, index + 1)
    is_chained = index + 1 < _CHAINED
    path = Path(
        start=jnp.where(is_chained, path.start, start.rows.x),
        end=end,
        normals=jnp.where(is_chained, path.normals, 0),
        size=path.size,
    )
    walked = _Walked(points, judged, crossing, walked.tried | going)
    return _Carry(walked, path, going & exists & ~order.is_beaten(judged))


def _end_of_path(anchors: Array, ends: _Ends, index: Array | int) -> tuple[Array, Array]:
    """Where each row's path leads in a step, and whether it has anywhere left to lead."""
    turn = jnp.maximum(index - _CHAINED + 1, 0) - ends.far_meets_goal
    other = anchors[ends.order[jnp.arange(len(turn)), jnp.maximum(turn, 0)]]
    return where_rows(turn < 0, ends.far, other), turn < ends.usable
