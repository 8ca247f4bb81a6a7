"""What the model's answers on the clean rows can show to be wrong, before any search."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxrobust.arrays import per_row
from jaxrobust.core.judge import Judgement, judge
from jaxrobust.core.problem import Problem
from jaxrobust.core.state import State
from jaxrobust.errors import InputError
from jaxrobust.models.combine import with_one_key
from jaxrobust.runtime.loops import for_each

SOFTMAX_MESSAGE = (
    "The model's outputs are never negative and sum to 1, so it seems to end in a softmax. Taken "
    'as logits, they flatten the loss and weaken every attack. Pass output="probabilities", or '
    "better, remove the softmax."
)
_ROWS = 4


class Screening(NamedTuple):
    """Flags for each row.

    Attributes:
        unsteady: Its outputs changed between two calls on the same batch.
        coupled: They changed when its batch-mates did.
        softmax: They were declared as logits, and are a distribution.
    """

    unsteady: Bool[Array, " rows"]
    coupled: Bool[Array, " rows"]
    softmax: Bool[Array, " rows"]

    def fault(self) -> str:
        """What makes verdicts meaningless, if anything, and what to do about it."""
        if self.unsteady.any():
            return (
                "The model gave two different answers for the same batch. Turn Dropout off, or if "
                "the randomness is part of the defence, wrap the model with stochastic=True. A JAX "
                "function then takes a key as its last argument."
            )
        return bool(self.coupled.any()) * (
            "A row's outputs changed when the other rows of its batch did. The usual cause is "
            "BatchNorm in training mode, or a normalisation over the whole batch. Switch the model "
            "to inference, and use stored statistics."
        )


def screen(problem: Problem, state: State) -> tuple[State, Screening]:
    """Compare a few rows' outputs on a repeat, and with every other row changed."""
    # Verdicts send a stochastic model's rows one by one, which would hide the fault.
    model = with_one_key(problem.model, problem.key) if problem.model.stochastic else problem.model
    compute, x = problem.driver.compute, problem.rows.x
    first = np.arange(len(x)) < _ROWS

    def predict(carry: None, changed: Array) -> tuple[None, Judgement]:
        points = compute(_change_odd_rows, x, changed)
        return carry, judge(problem, points, state.tie_margin, first, model=model)

    # A pure function's repeats could only give the clean outputs again.
    pure = model is problem.model and not (model.on_host or problem.survey().has_callback)
    _, answers = for_each(predict, None, [np.False_] * (0 if pure else 2) + [np.True_])
    logits = np.asarray(problem.goal.classifies and problem.model.output == "logits")
    return compute(_compare, problem.goal, state, problem.rows.real, answers, logits)


def refuse_faults(problem: Problem, state: State) -> tuple[State, bool]:
    """On the host, raise for bad labels or a faulty model. Also say if it ends in a softmax."""
    fetch, goal = problem.driver.placement.fetch, problem.goal
    no_rows = np.zeros((0, *state.clean.outputs.shape[1:]))
    goal.check_labels(fetch(problem.rows.aim), goal.logits(no_rows).shape[-1])
    state, screening = screen(problem, state)
    if fault := (screening := fetch(screening)).fault():
        raise InputError(fault)
    return state, bool(screening.softmax.all())


def is_distribution(outputs: Any) -> Any:
    """Whether each row is never negative and sums to 1."""
    flat = outputs.reshape(len(outputs), -1)
    return (flat >= 0).all(1) & (abs(flat.sum(1) - 1) <= 4e-3)


def differs(a: Any, b: Any, tolerance: float = 1e-3, xp: Any = np) -> Any:
    """Whether each row of two batches of outputs differs by more than rounding."""
    a, b = (xp.nan_to_num(v, posinf=0, neginf=0).reshape(len(v), -1) for v in (a, b))
    return abs(a - b).max(1) > tolerance * abs(b).max()


def _change_odd_rows(x: Array, changed: Array) -> Array:
    """Drawn halfway to one value, they stay within the range of the data."""
    odd = (jnp.arange(len(x)) % 2 == 1).reshape(-1, *[1] * (x.ndim - 1))
    return jnp.where(odd & changed, x / 2 + jnp.nanmin(x) / 2, x)


def _compare(
    goal: Any, state: State, real: Array, answers: list[Judgement], logits: Array
) -> tuple[State, Screening]:
    scored = per_row(jnp.arange(len(real)) < _ROWS, state.clean.outputs)
    clean = jnp.where(scored, state.clean.outputs, 0)
    plain, again, changed = [clean, clean, *(answer.outputs for answer in answers)][-3:]
    screening = Screening(
        unsteady=differs(again, plain, xp=jnp),
        coupled=differs(changed, plain, xp=jnp) & real & (jnp.arange(len(real)) % 2 == 0),
        softmax=logits & (is_distribution(goal.logits(state.clean.outputs)) | ~real),
    )
    return state.charged(jnp.stack([answer.passes for answer in answers]).sum(0)), screening
