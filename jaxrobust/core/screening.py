"""What the model's answers on the clean rows can show to be wrong, before any search."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxrobust.arrays import per_row, take_rows, widen
from jaxrobust.core.kernel import Query
from jaxrobust.core.problem import Problem
from jaxrobust.core.records import charged
from jaxrobust.core.rows import Rows
from jaxrobust.core.state import State
from jaxrobust.errors import InputError
from jaxrobust.models.combine import with_one_key
from jaxrobust.objectives.multi_label import MultiLabel
from jaxrobust.objectives.rule import Rule
from jaxrobust.objectives.segmentation import Segmentation
from jaxrobust.runtime.loops import map_each
from jaxrobust.runtime.rows import no_passes

SOFTMAX_MESSAGE = (
    "The model's outputs are never negative and sum to 1, so it seems to end in a softmax. Taken "
    'as logits, they flatten the loss and weaken every attack. Pass output="probabilities", or '
    "better, remove the softmax."
)
_SIGMOID_MESSAGE = (
    "The model's scores stay between 0 and 1, even far from the data, so it seems to end in a "
    "sigmoid. Taken as logits, they always answer yes. For one score a row, pass "
    'output="probabilities". For several labels, pass goal=jrb.MultiLabel(threshold=0.5). Or '
    "better, remove the sigmoid."
)
_ROWS = 4
_FAR = 1000
"""How many times the size of the data a probe lies from it, so that a logit leaves [0, 1]."""
_LOG_ONE = 0.01
_LOG_ZERO = -80
"""The logarithms of 1 and of 0, as they are after rounding and clipping."""


class Screening(NamedTuple):
    """What was seen.

    Attributes:
        unsteady: A row's outputs changed between two calls on the same batch.
        coupled: They changed when its batch-mates did.
        softmax: The outputs were declared as logits, and every row's are a distribution.
        sigmoid: They are compared with zero, and stay between 0 and 1 wherever they were probed.
        improbable: They were declared as probabilities, and one is above 1 or none is above 0.
    """

    unsteady: Bool[Array, ""]
    coupled: Bool[Array, ""]
    softmax: Bool[Array, ""]
    sigmoid: Bool[Array, ""]
    improbable: Bool[Array, ""]

    def fault(self) -> str:
        """What makes verdicts meaningless, if anything, and what to do about it."""
        if self.unsteady:
            return (
                "The model gave two different answers for the same batch. Turn Dropout off, or if "
                "the randomness is part of the defence, wrap the model with stochastic=True. A JAX "
                "function then takes a key as its last argument."
            )
        if self.coupled:
            return (
                "A row's outputs changed when the other rows of its batch did. The usual cause is "
                "BatchNorm in training mode, or a normalisation over the whole batch. Switch the "
                "model to inference, and use stored statistics."
            )
        if self.improbable:
            return (
                "The model's outputs were declared as probabilities, but are not between 0 and "
                '1. For logits or log-probabilities pass output="logits", or output="binary_logit" '
                "if there is one a row."
            )
        return _SIGMOID_MESSAGE if self.sigmoid else ""


def screen(problem: Problem, state: State) -> tuple[State, Screening]:
    """Compare a few rows' outputs on a repeat, with every other row changed, and far away."""
    placement = problem.placement
    goal = problem.goal
    outputs = state.clean.outputs
    # Verdicts send a stochastic model's rows one by one, which would hide the fault.
    model = with_one_key(problem.model, problem.key) if problem.model.stochastic else problem.model
    kernel = problem.forward(model)
    same, changed, *far = placement.compute_whole(_probes, goal, problem.rows, outputs)
    # A pure function's repeats could only give the clean outputs again.
    is_pure = model is problem.model and not kernel.survey.has_callback
    near = [changed] if is_pure else [same, same, changed]
    if problem.model.output == "probabilities" or not _may_be_signs(goal, outputs):
        far = []
    answers = map_each(lambda query: kernel.on_few(placement, query), near + far)
    seen = [answer.outputs for answer, _ in answers]
    screening = placement.compute_whole(
        _compare,
        goal,
        outputs,
        problem.rows.real,
        seen[: len(near)],
        seen[len(near) :],
        np.asarray(goal.classifies and problem.model.output == "logits"),
        np.asarray(problem.model.output == "probabilities"),
    )
    return charged(problem, state, sum((passes for _, passes in answers), no_passes())), screening


def refuse_faults(problem: Problem, state: State) -> tuple[State, bool]:
    """On the host, raise for bad labels or a faulty model. Also say if it ends in a softmax."""
    fetch = problem.placement.fetch
    goal = problem.goal
    no_rows = np.zeros((0, *state.clean.outputs.shape[1:]))
    goal.check_labels(fetch(problem.rows.aim), goal.logits(no_rows).shape[-1])
    state, screening = screen(problem, state)
    screening = fetch(screening)
    if fault := screening.fault():
        raise InputError(f"{fault} {problem.model.note}".strip())
    return state, bool(screening.softmax)


def is_distribution(outputs: Any) -> Any:
    """Whether each row is never negative and sums to 1."""
    flat = outputs.reshape(len(outputs), -1)
    return (flat >= 0).all(1) & (abs(flat.sum(1) - 1) <= 4e-3)


def differs(a: Any, b: Any, tolerance: float = 1e-3, xp: Any = np) -> Any:
    """Whether each row of two batches of outputs differs by more than rounding."""
    a, b = (xp.nan_to_num(v, posinf=0, neginf=0).reshape(len(v), -1) for v in (a, b))
    return abs(a - b).max(1) > tolerance * abs(b).max()


def _may_be_signs(goal: Rule, outputs: Any) -> bool:
    """Whether the goal may decide by the sign of each score, as for a binary logit."""
    if isinstance(goal, MultiLabel):
        return goal.threshold == 0
    if isinstance(goal, Segmentation):
        return goal.class_axis is None
    return goal.classifies and jax.eval_shape(goal.logits, outputs).shape[-1] == 2


def _in_unit_range(goal: Rule, outputs: Array) -> Bool[Array, ""]:
    """Whether no score is outside [0, 1]. A binary logit is the second of two, after a zero."""
    scores = goal.logits(outputs)
    inside = ~((scores < 0) | (scores > 1)).any()
    return inside & ~(scores[..., 0] > 0).any() if goal.classifies else inside


def _is_improbable(goal: Rule, logarithms: Array) -> Bool[Array, " rows"]:
    """Whether a row has a probability above 1, or a classifier gives no class a chance."""
    largest = logarithms.reshape(len(logarithms), -1).max(1)
    return (largest > _LOG_ONE) | (goal.classifies & (largest < _LOG_ZERO))


def _probes(goal: Rule, rows: Rows, clean: Array) -> list[Query]:
    """The first rows: as they are, with the odd ones changed, and far away in two directions.

    Only a suspect model is sent far from the data.
    """
    x, context = take_rows((rows.x, rows.context), slice(_ROWS))
    index = jnp.arange(len(x))
    # Drawn halfway to one value, they stay within the range of the data.
    changed = jnp.where(per_row(index % 2 == 1, x), x / 2 + jnp.nanmin(x) / 2, x)
    reach = _FAR * jnp.maximum(jnp.nanmax(abs(widen(x))), 1)
    scattered = reach * jnp.sin(jnp.outer(1.0 + index, 1.0 + jnp.arange(x[0].size)))
    far = scattered.reshape(x.shape).astype(x.dtype)
    suspect = _in_unit_range(goal, clean)
    batches = x, changed, jnp.where(suspect, far, x), jnp.where(suspect, -far, x)
    return [Query(points, context) for points in batches]


def _compare(
    goal: Rule,
    outputs: Array,
    real: Array,
    near: list[Array],
    far: list[Array],
    logits: Array,
    probabilities: Array,
) -> Screening:
    clean = outputs[:_ROWS]
    plain, again, changed = [clean, clean, *near][-3:]
    sigmoid = jnp.asarray(False)
    if far:
        seen = jnp.concatenate([jnp.where(per_row(real, outputs), outputs, jnp.nan), *far])
        varies = (jnp.nanmax(seen, 0) > jnp.nanmin(seen, 0)).any()
        sigmoid = _in_unit_range(goal, seen) & varies
    unchanged = real[:_ROWS] & (jnp.arange(len(clean)) % 2 == 0)
    return Screening(
        unsteady=differs(again, plain, xp=jnp).any(),
        coupled=jnp.any(differs(changed, plain, xp=jnp) & unchanged),
        softmax=logits & jnp.all(is_distribution(goal.logits(outputs)) | ~real),
        sigmoid=sigmoid,
        improbable=probabilities & jnp.any(real & _is_improbable(goal, outputs)),
    )
