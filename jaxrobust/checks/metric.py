"""The checks that a search can move a metric: within the threat, and with no limit at all."""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.checks.anchors import borrowed, find_anchors
from jaxrobust.checks.challenge import judged
from jaxrobust.checks.check import Check, skipped
from jaxrobust.checks.harm import Comparison, excess
from jaxrobust.checks.room import NO_ROOM, attack_without_limit, has_room, huge_threat
from jaxrobust.checks.sample import Sample, draw_sample
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.core.judge import Judgement, judge
from jaxrobust.core.problem import Problem
from jaxrobust.core.records import Record
from jaxrobust.core.rows import Rows
from jaxrobust.core.state import State
from jaxrobust.objectives.rule import Rule
from jaxrobust.threats import Threat

_SAMPLE = 16
_LEAST_SHARE = 0.5
"""Of the harm that is known to be possible. An error has two sides, and PGD climbs only one."""


class _Evidence(NamedTuple):
    """The verdicts on four points for each sampled row. `other` is the input of another row."""

    sampled: Array
    clean: Judgement
    searched: Judgement
    far: Judgement
    other: Judgement
    record: Record
    goal: Rule


class MetricResponse(SanityCheck):
    """Compares what gradients do to a metric with what another row's input does, on 16 rows.

    Attributes:
        full: Whether the huge budget has 3 restarts of 200 steps.
    """

    full: bool = eqx.field(static=True, default=False)

    tests_search = True

    def measure(self, problem: Problem, state: State, key: PRNGKeyArray) -> tuple[State, Any]:
        """A goal with no metric gives no evidence."""
        if not state.maximises:
            return state, None
        huge = huge_threat(problem)
        sample = draw_sample(problem, state)
        anchors = find_anchors(problem, huge, state, sample).inputs
        rows, points = problem.compute(
            _prepare, problem.threat, huge, problem.rows, state, sample, anchors
        )
        after, far, record = attack_without_limit(problem, state, key, rows, self.full)
        other = judge(problem, points, state.tie_margin, rows, threat=huge, with_logits=True)
        after = after.charged(other.passes)
        seen = state.clean, state.best, far.judged, other
        return after, _Evidence(rows, *seen, record, problem.goal)

    def verdicts(self, evidence: Any) -> list[Check]:
        """These take the place of the checks of the same names that go by a success rule."""
        if evidence is None:
            return []
        if not evidence.sampled.any():
            return [skipped(name, NO_ROOM) for name in ("huge_budget", "response")]
        return [_huge_budget(evidence), _response(evidence)]


def _prepare(
    threat: Threat, huge: Threat, rows: Rows, state: State, sample: Sample, anchors: Array
) -> tuple[Array, Array]:
    """The rows to examine, and another row's input for each."""
    chosen = sample.among(state.clean.valid & has_room(threat, rows), _SAMPLE)
    others = anchors[(sample.place + 1) % len(anchors)]
    return chosen, borrowed(huge, rows, others)


def _huge_budget(evidence: _Evidence) -> Check:
    rows, metric = evidence.sampled, evidence.goal.metric_name
    searched, other = np.asarray(evidence.searched.harm), np.asarray(evidence.other.harm)
    possible = np.fmax(searched, np.where(evidence.other.feasible, other, -np.inf))
    far, known = Comparison.of(evidence.far.harm, possible, evidence.clean.harm, rows)
    if not (far or known):
        return skipped("huge_budget", f"No input is known that makes the {metric} worse.")
    finding = (
        f"With no limit on the perturbation, PGD made the mean {metric} of {rows.sum()} inputs "
        f"worse by {far:.3g}. The search's own examples, or other inputs of the data set put in "
        f"their place, make it worse by {known:.3g}, and PGD must reach half of that."
    )
    counts = {"rows": int(rows.sum()), "damage": far, "known_damage": known}
    return judged("huge_budget", far < _LEAST_SHARE * known, finding, counts)


def _response(evidence: _Evidence) -> Check:
    """A metric that counts may rightly stay put in a small threat, if the loss leads its way."""
    rows, metric = evidence.sampled, evidence.goal.metric_name
    clean, other = evidence.clean, evidence.other
    worse = rows & (excess(evidence.searched.harm, clean.harm) > 0)
    astray = rows & ~worse & (excess(other.harm, clean.harm) > 0) & ~(other.loss > clean.loss)
    counts = {"rows": int(rows.sum()), "worse": int(worse.sum()), "astray": int(astray.sum())}
    finding = f"The attacks made the {metric} worse on {worse.sum()} of {rows.sum()} inputs."
    if astray.any():
        finding += f" For {astray.sum()} more, an input with a worse {metric} has no higher loss."
    todo = (
        f"Give the goal a loss that rises as the {metric} gets worse. If the model alters its "
        "logits before it returns them, pass it without that step as search_model=."
    )
    return judged("response", 2 * counts["astray"] > counts["rows"], finding, counts, todo)
