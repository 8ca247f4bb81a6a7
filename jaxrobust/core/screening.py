"""What the model's answers on the clean rows can show to be wrong, before any search."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxrobust.arrays import per_row, widen
from jaxrobust.core.judge import Judgement, judge
from jaxrobust.core.problem import Problem
from jaxrobust.core.state import State
from jaxrobust.errors import InputError
from jaxrobust.models.combine import with_one_key
from jaxrobust.objectives.multi_label import MultiLabel
from jaxrobust.objectives.segmentation import Segmentation
from jaxrobust.runtime.loops import for_each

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
    """Flags for each row.

    Attributes:
        unsteady: Its outputs changed between two calls on the same batch.
        coupled: They changed when its batch-mates did.
        softmax: They were declared as logits, and are a distribution.
        sigmoid: They are compared with zero, and stay between 0 and 1 wherever they were probed.
        improbable: They were declared as probabilities, and one is above 1 or none is above 0.
    """

    unsteady: Bool[Array, " rows"]
    coupled: Bool[Array, " rows"]
    softmax: Bool[Array, " rows"]
    sigmoid: Bool[Array, " rows"]
    improbable: Bool[Array, " rows"]

    def fault(self) -> str:
        """What makes verdicts meaningless, if anything, and what to do about it."""
        if self.unsteady.any():
            return (
                "The model gave two different answers for the same batch. Turn Dropout off, or if "
                "the randomness is part of the defence, wrap the model with stochastic=True. A JAX "
                "function then takes a key as its last argument."
            )
        if self.coupled.any():
            return (
                "A row's outputs changed when the other rows of its batch did. The usual cause is "
                "BatchNorm in training mode, or a normalisation over the whole batch. Switch the "
                "model to inference, and use stored statistics."
            )
        if self.improbable.any():
            return (
                "The model's outputs were declared as probabilities, but are not between 0 and "
                '1. For logits or log-probabilities pass output="logits", or output="binary_logit" '
                "if there is one a row."
            )
        return _SIGMOID_MESSAGE if self.sigmoid.all() else ""


class _Probe(NamedTuple):
    """A batch to score: the clean one, or one with its odd rows `changed`, or one `far` away."""

    changed: Any = np.False_
    far: Any = np.int32(0)


def screen(problem: Problem, state: State) -> tuple[State, Screening]:
    """Compare a few rows' outputs on a repeat, with every other row changed, and far away."""
    # Verdicts send a stochastic model's rows one by one, which would hide the fault.
    model = with_one_key(problem.model, problem.key) if problem.model.stochastic else problem.model
    compute = problem.driver.compute
    goal = problem.goal

    def predict(carry: None, probe: _Probe) -> tuple[None, Judgement]:
        points, rows = compute(_points, goal, problem.rows.x, state.clean.outputs, probe)
        return carry, judge(problem, points, state.tie_margin, rows, model=model)

    # A pure function's repeats could only give the clean outputs again.
    pure = model is problem.model and not (model.on_host or problem.survey().has_callback)
    probes = [] if pure else [_Probe(), _Probe()]
    probes.append(_Probe(changed=np.True_))
    near = len(probes)
    if problem.model.output != "probabilities" and _may_be_signs(goal, state.clean.outputs):
        probes += [_Probe(far=np.int32(1)), _Probe(far=np.int32(-1))]
    _, answers = for_each(predict, None, probes)
    logits = np.asarray(goal.classifies and problem.model.output == "logits")
    probabilities = np.asarray(problem.model.output == "probabilities")
    real = problem.rows.real
    return compute(
        _compare, goal, state, real, answers[:near], answers[near:], logits, probabilities
    )


def refuse_faults(problem: Problem, state: State) -> tuple[State, bool]:
    """On the host, raise for bad labels or a faulty model. Also say if it ends in a softmax."""
    fetch, goal = problem.driver.placement.fetch, problem.goal
    no_rows = np.zeros((0, *state.clean.outputs.shape[1:]))
    goal.check_labels(fetch(problem.rows.aim), goal.logits(no_rows).shape[-1])
    state, screening = screen(problem, state)
    if fault := (screening := fetch(screening)).fault():
        raise InputError(f"{fault} {problem.model.note}".strip())
    return state, bool(screening.softmax.all())


def is_distribution(outputs: Any) -> Any:
    """Whether each row is never negative and sums to 1."""
    flat = outputs.reshape(len(outputs), -1)
    return (flat >= 0).all(1) & (abs(flat.sum(1) - 1) <= 4e-3)


def differs(a: Any, b: Any, tolerance: float = 1e-3, xp: Any = np) -> Any:
    """Whether each row of two batches of outputs differs by more than rounding."""
    a, b = (xp.nan_to_num(v, posinf=0, neginf=0).reshape(len(v), -1) for v in (a, b))
    return abs(a - b).max(1) > tolerance * abs(b).max()


def _may_be_signs(goal: Any, outputs: Any) -> bool:
    """Whether the goal may decide by the sign of each score, as for a binary logit."""
    if isinstance(goal, MultiLabel):
        return goal.threshold == 0
    if isinstance(goal, Segmentation):
        return goal.class_axis is None
    return goal.classifies and jax.eval_shape(goal.logits, outputs).shape[-1] == 2


def _in_unit_range(goal: Any, outputs: Array) -> Bool[Array, ""]:
    """Whether no score is outside [0, 1]. A binary logit is the second of two, after a zero."""
    scores = goal.logits(outputs)
    inside = ~((scores < 0) | (scores > 1)).any()
    return inside & ~(scores[..., 0] > 0).any() if goal.classifies else inside


def _is_improbable(goal: Any, logarithms: Array) -> Bool[Array, " rows"]:
    """Whether a row has a probability above 1, or a classifier gives no class a chance."""
    largest = logarithms.reshape(len(logarithms), -1).max(1)
    return (largest > _LOG_ONE) | (goal.classifies & (largest < _LOG_ZERO))


def _points(goal: Any, x: Array, clean: Array, probe: _Probe) -> tuple[Array, Array]:
    """A probe's batch, and which rows to score. Only a suspect model is sent far from the data."""
    index = jnp.arange(len(x))
    # Drawn halfway to one value, they stay within the range of the data.
    odd = per_row(index % 2 == 1, x)
    near = jnp.where(odd & probe.changed, x / 2 + jnp.nanmin(x) / 2, x)
    suspect = _in_unit_range(goal, clean)
    reach = _FAR * jnp.maximum(jnp.nanmax(abs(widen(x))), 1)
    scattered = jnp.sin(jnp.outer(1.0 + index % _ROWS, 1.0 + jnp.arange(x[0].size)))
    far = probe.far * reach * scattered.reshape(x.shape)
    points = jnp.where(suspect & (probe.far != 0), far.astype(x.dtype), near)
    return points, (index < _ROWS) & (suspect | (probe.far == 0))


def _compare(
    goal: Any,
    state: State,
    real: Array,
    near: list[Judgement],
    far: list[Judgement],
    logits: Array,
    probabilities: Array,
) -> tuple[State, Screening]:
    outputs = state.clean.outputs
    probed = jnp.arange(len(real)) < _ROWS
    clean = jnp.where(per_row(probed, outputs), outputs, 0)
    plain, again, changed = [clean, clean, *(answer.outputs for answer in near)][-3:]
    sigmoid = jnp.asarray(False)
    if far:
        seen = jnp.concatenate([outputs, *(answer.outputs for answer in far)])
        scored = jnp.concatenate([real, *(probed for _ in far)])
        seen = jnp.where(per_row(scored, seen), seen, jnp.nan)
        varies = (jnp.nanmax(seen, 0) > jnp.nanmin(seen, 0)).any()
        sigmoid = _in_unit_range(goal, seen) & varies
    screening = Screening(
        unsteady=differs(again, plain, xp=jnp),
        coupled=differs(changed, plain, xp=jnp) & real & (jnp.arange(len(real)) % 2 == 0),
        softmax=logits & (is_distribution(goal.logits(outputs)) | ~real),
        sigmoid=jnp.broadcast_to(sigmoid, real.shape),
        improbable=probabilities & real & _is_improbable(goal, outputs),
    )
    return state.charged(jnp.stack([answer.passes for answer in near + far]).sum(0)), screening
