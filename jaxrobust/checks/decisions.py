"""The boundary check for a metric, which may be made of decisions whose scores mislead."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from jaxrobust.checks.boundary import Boundary, BoundaryEvidence
from jaxrobust.checks.check import Check, skipped
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.core.judge import Judgement, judge
from jaxrobust.core.problem import Problem
from jaxrobust.core.rows import Rows, row_keys
from jaxrobust.core.search import attack_rows, begin
from jaxrobust.core.state import State
from jaxrobust.objectives.decisions import Question, question_about
from jaxrobust.runtime.monitor import announce
from jaxrobust.stages.presets import smooth
from jaxrobust.stages.round import guided

_STEPS = 30


class _Evidence(NamedTuple):
    boundary: BoundaryEvidence | None
    has_success: bool


class MetricBoundary(SanityCheck):
    """Attacks one decision of each row by its score, and gives the survivors to `Boundary`.

    Attributes:
        strict: As in `Boundary`.
        full: As in `Boundary`.
    """

    strict: bool = eqx.field(static=True, default=False)
    full: bool = eqx.field(static=True, default=False)

    tests_search = True

    def measure(self, problem: Problem, state: State, key: PRNGKeyArray) -> tuple[State, Any]:
        """A goal with no metric gives no evidence."""
        if not state.maximises:
            return state, None
        question = question_about(problem.goal)
        if question is None:
            return state, _Evidence(None, problem.goal.has_success)
        for_rows, for_attack, for_check = jax.random.split(key, 3)
        rows = problem.compute(_asked, question, problem.rows, state, for_rows)
        loss = question.choose_loss(None, problem.loss)
        asked = replace(problem, goal=question, rows=rows, loss=loss)

        announce("check: one decision")
        side = begin(asked)
        side, _ = attack_rows(asked, side, guided(smooth(_STEPS), asked), for_attack, side.open)
        side, seen = Boundary(self.strict, self.full).measure(asked, side, for_check)
        assert seen is not None  # A question has a success rule.

        judged = judge(problem, side.points, state.tie_margin, side.flipped, with_logits=True)
        state = problem.compute(_merge, state, side, judged)
        # Its flips are those of one decision, and so have no place among the report's attacks.
        return state, _Evidence(seen._replace(records=[], by_metric=True), problem.goal.has_success)

    def verdicts(self, evidence: Any) -> list[Check]:
        """Beside a success rule, which has a boundary of its own, it takes another name."""
        if evidence is None:
            return []
        if evidence.boundary is None:
            why = "The metric is not made of decisions, and so has no boundary."
            return [] if evidence.has_success else [skipped("boundary", why)]
        (check,) = Boundary(self.strict, self.full).verdicts(evidence.boundary)
        name = "boundary (metric)" if evidence.has_success else "boundary"
        finding = f"One decision behind each input's metric was attacked by itself. {check.finding}"
        return [replace(check, name=name, finding=finding)]


def _asked(question: Question, rows: Rows, state: State, key: PRNGKeyArray) -> Rows:
    keys = row_keys(key, rows.ids)
    aim = question.pose(state.clean.outputs, state.best.outputs, rows.aim, keys)
    return rows._replace(aim=aim, real=state.clean.valid)


def _merge(state: State, side: State, judged: Judgement) -> State:
    passes = side.effort.passes + judged.passes
    return state.keep(side.points, judged, side.flipped).charged(passes)
