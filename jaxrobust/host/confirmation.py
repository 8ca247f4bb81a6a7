"""The model as given has the last word on every row, and doubtful rows are searched again."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.arrays import take_rows, where_rows
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.core.judge import Judgement, judge
from jaxrobust.core.problem import Problem, Purpose
from jaxrobust.core.records import Cost
from jaxrobust.core.result import AttackResult, Status
from jaxrobust.core.search import begin
from jaxrobust.core.state import State
from jaxrobust.host.reference import is_near_goal, on_one_device, rejudge, require_one_answer
from jaxrobust.models.model import Model
from jaxrobust.stages.stage import Stage, run_stages

SAFETY = 3
"""A margin is so many times the difference that was seen between the copy and the reference."""
_OUTLIER = 10
_LEAST_ERROR = 0.01
"""A copy is wrong on a row if its loss is off by this share of the median loss, and an outlier."""
_BLOCK_BYTES = 32 << 20
_UNCHECKED = (
    "Evaluate more rows, so that some survive on both, or wrap a PyTorch module with compile=False."
)


class Confirmation(NamedTuple):
    """What the model as given says.

    Attributes:
        examples: The examples, with its verdicts.
        cost: The passes that this took.
        doubtful: How many rows it put in doubt.
        unchecked: How many survive it although the copy left none, so that no check has seen them.
    """

    examples: AttackResult
    cost: Cost
    doubtful: int = 0
    unchecked: int = 0

    def noted(self, checks: Iterable[Check]) -> list[Check]:
        """The checks, with what the model as given has added to them."""
        return [self._noted(check) for check in checks]

    def _noted(self, check: Check) -> Check:
        if check.name == "translation" and self.doubtful:
            said = f" It put {self.doubtful} row(s) in doubt, which were searched again."
            return replace(check, finding=check.finding + said)
        if check.name == "model" and self.unchecked and not check.withholds:
            finding = (
                "Every input was broken on the compiled copy of the model, so the search was not "
                f"checked. But {self.unchecked} survive on the model as given."
            )
            return Check("model", Verdict.INCONCLUSIVE, finding, _UNCHECKED)
        return check


def confirm(
    problem: Problem, reference: Model | None, examples: AttackResult, stages: Sequence[Stage] = ()
) -> Confirmation:
    """Score every clean row and every final point with the reference. All are NumPy arrays.

    A row that could still be made worse is doubtful if the copy decided otherwise, or was off by
    enough to have misled the search. `stages` then search it again, on the reference if that is a
    module or a file. A JAX function cannot be searched uncompiled, so it gets a wider margin.
    """
    if reference is None:
        return Confirmation(examples, Cost())
    scoring = Cost(len(examples.status) * problem.draws)
    known = _as_judgement(problem, examples)
    clean = rejudge(problem, reference, problem.rows.x, known)
    final = rejudge(problem, reference, np.asarray(examples.x_adv), known)
    judged = _with_verdicts(problem, examples, clean, final)
    doubtful, margin = _doubts(problem, reference, examples, judged, final)
    if not (doubtful.size and stages):
        return Confirmation(judged, scoring + scoring, len(doubtful), _unchecked(examples, judged))

    searched, spent = _search_on(problem, reference, judged, doubtful, margin, stages)
    points = np.asarray(searched.x_adv)
    final = rejudge(problem, reference, points, _as_judgement(problem, searched))
    again = _with_verdicts(problem, searched, clean, final)
    lost = jnp.asarray(judged.success & ~again.success)
    best = jax.device_get(where_rows(lost, judged, again)) if lost.any() else again
    cost = scoring + scoring + scoring + spent
    return Confirmation(best, cost, len(doubtful), _unchecked(examples, best))


def _unchecked(by_copy: AttackResult, judged: AttackResult) -> int:
    before, after = (int(np.sum(each.eligible & ~each.success)) for each in (by_copy, judged))
    return 0 if before else after


def with_margin(state: State, margin: float) -> State:
    """The state of a search that goes on until a success leads by at least `margin`."""
    return replace(
        state,
        tie_margin=jnp.maximum(state.tie_margin, margin),
        search_margin=jnp.maximum(state.search_margin, margin),
    )


def _as_judgement(problem: Problem, examples: AttackResult) -> Judgement:
    """What is known of each row's point without the model."""
    readable = examples.status != Status.INVALID_INPUT
    at_target = readable & problem.rows.aim.at_target
    unknown: dict[str, Any] = dict.fromkeys(Judgement._fields)
    return Judgement(**unknown)._replace(
        valid=readable & ~at_target,
        at_target=at_target,
        feasible=readable,
        distance=jnp.asarray(examples.distance),
    )


def _with_verdicts(
    problem: Problem, examples: AttackResult, clean: Judgement, final: Judgement
) -> AttackResult:
    stochastic = problem.model.stochastic
    counted = [examples.points, examples.zero_gradients, examples.non_finite]
    searched: dict[str, Any] = {
        "claimed": examples.success & (not stochastic),
        "tally": np.stack(counted, axis=1),
        "history": examples.history,
        "closest": examples.closest,
    }
    judged = AttackResult.of(
        clean,
        examples.x_adv,
        final,
        goal=problem.goal,
        aim=problem.rows.aim,
        stochastic=stochastic,
        **searched,
    )
    status = np.where(_disagree(examples, judged), judged.status, examples.status)
    return jax.device_get(replace(judged, status=status))


def _disagree(a: AttackResult, b: AttackResult) -> np.ndarray:
    return np.asarray((a.clean_correct != b.clean_correct) | (a.success != b.success))


def _doubts(
    problem: Problem,
    reference: Model,
    by_copy: AttackResult,
    judged: AttackResult,
    final: Judgement,
) -> tuple[np.ndarray, float]:
    """The rows to search again, and the margin to search them with."""
    loss = np.asarray(judged.loss)
    with np.errstate(invalid="ignore"):
        error = np.nan_to_num(np.abs(by_copy.loss - loss), posinf=0)
    typical = float(np.median(error))
    large = error > _LEAST_ERROR * np.median(np.nan_to_num(np.abs(loss), posinf=0))
    differs = _disagree(by_copy, judged)
    if not reference.on_host and (differs | large).any():
        require_one_answer(problem, np.asarray(by_copy.x_adv), int(np.argmax(differs | large)))
    doubtful = large & (error > _OUTLIER * typical)
    if not reference.stochastic:  # Otherwise the two differ by chance.
        reach = np.float32(SAFETY) * np.maximum(error, typical)
        near = is_near_goal(problem, np.asarray(final.outputs), reach)
        doubtful |= differs | (near & ~judged.success)
    return np.flatnonzero(doubtful & _can_be_worse(problem, judged, final)), SAFETY * typical


def _can_be_worse(problem: Problem, examples: AttackResult, final: Judgement) -> np.ndarray:
    if problem.nearest:
        return np.asarray(examples.eligible)
    if problem.goal.has_metric or problem.model.stochastic:
        return np.asarray(final.valid)
    return np.asarray(examples.eligible & ~examples.success)


def _search_on(
    problem: Problem,
    reference: Model,
    examples: AttackResult,
    rows: np.ndarray,
    margin: float,
    stages: Sequence[Stage],
) -> tuple[AttackResult, Cost]:
    """The examples with the best points of another search of some rows, and its passes."""
    x_adv = np.array(examples.x_adv)
    distance = np.array(examples.distance)
    cost = Cost()
    size = max(_BLOCK_BYTES // x_adv[0].nbytes, 1)
    for block in np.split(rows, range(size, len(rows), size)):
        few = on_one_device(problem, reference, take_rows(problem.rows, block))
        few = replace(few, rows=few.placement.put_rows(few.rows))
        state = with_margin(begin(few), margin)
        if not reference.stochastic:
            correct = jnp.asarray(examples.clean_correct[block], jnp.float32)
            state = replace(state, clean=state.clean._replace(accuracy=correct))
        points = few.placement.put_rows(x_adv[block])
        start = judge(few, points, state.tie_margin, with_logits=True)
        state = state.keep(points, start, state.clean.valid).charged(start.passes)
        state, _ = run_stages(few, state, problem.key_for(Purpose.FOLLOW_UP), stages)
        x_adv[block] = state.points
        distance[block] = state.best.distance
        cost += Cost.of(state.effort)
    # A flip that did not hold has now been searched on from, and is an ordinary survivor.
    status = np.array(examples.status)
    status[rows] = np.where(status[rows] == Status.UNVERIFIED, Status.SURVIVED, status[rows])
    return replace(examples, x_adv=x_adv, distance=distance, status=status), cost
