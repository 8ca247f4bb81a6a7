"""How far rounding moves a model's outputs. No success may rest on less than that."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrobust.arrays import take_rows, widen
from jaxrobust.core.judge import Judgement
from jaxrobust.core.problem import Problem, Rows, Task
from jaxrobust.models.combine import with_one_key
from jaxrobust.models.model import Model
from jaxrobust.runtime.loops import share_out
from jaxrobust.runtime.tiles import Backend
from jaxrobust.transforms.precision import at_highest_precision, in_bfloat16
from jaxrobust.transforms.survey import survey

_ROWS = 16
_SAFETY = 3
"""A margin is so many times the median row's largest change."""

Measured = tuple[Float[Array, "shards 2"], Array]


def rounding_margins(problem: Problem, clean: Judgement) -> Measured:
    """The margins that the deployed precision, and a search in bfloat16, call for, and the passes.

    GPUs and TPUs round the operands of a float32 product by default. A CPU does not.
    """
    exact = problem.driver.placement.on_cpu and not problem.survey().rounds
    if problem.model.on_host or (exact and not problem.bfloat16_search):
        return np.zeros((1, 2), np.float32), np.int32(0)  # type: ignore[return-value]
    model = with_one_key(problem.model, problem.key) if problem.model.stochastic else problem.model
    program = _with_bfloat16 if problem.bfloat16_search else _as_deployed
    task = problem.task(model=model, search_model=None)
    return problem.launch(program, task, rows=(None if model is not problem.model else clean,))


def _as_deployed(backend: Backend, shared: tuple[Task], batch: tuple[Rows, Judgement]) -> Measured:
    return _measure(backend, shared[0], *batch, None)


def _with_bfloat16(
    backend: Backend, shared: tuple[Task], batch: tuple[Rows, Judgement]
) -> Measured:
    return _measure(backend, shared[0], *batch, in_bfloat16)


def _measure(
    backend: Backend,
    task: Task,
    rows: Rows,
    clean: Judgement | None,
    narrow: Callable[[Model], Model] | None,
) -> Measured:
    x, context = take_rows((rows.x, rows.context), slice(min(_ROWS, backend.forward_tile)))
    task = task.given(context)
    rounds = not backend.on_cpu or survey(task.model, x).rounds
    others = [at_highest_precision if rounds else None, narrow]
    deployed = widen(task.model(x)) if clean is None else clean.outputs[: len(x)]

    def margin(transform: Callable[[Model], Model] | None) -> Array:
        if transform is None:
            return jnp.float32(0)
        change = jnp.abs(task.goal.logits(widen(transform(task.model)(x)) - deployed))
        largest = jnp.nan_to_num(change, posinf=0).reshape(len(x), -1).max(1)
        typical = jnp.nanmedian(jnp.where(rows.real[: len(x)], largest, jnp.nan))
        return _SAFETY * jnp.nan_to_num(typical).astype(jnp.float32)

    forwards = len(x) * (sum(map(bool, others)) + (clean is None))
    passes = share_out(jnp.array([forwards, 0]), jnp.arange(len(rows.x)) < len(x))
    return jnp.stack([margin(other) for other in others])[None], passes
