"""Verdicts from the user's own model, called as the user would call it.

A search runs on a copy: a translation, or a compiled trace. The reference is what it was made from.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.arrays import take_rows, widen
from jaxrobust.core.judge import Draws, Judgement, judge
from jaxrobust.core.problem import Problem, within_memory
from jaxrobust.core.rows import Rows
from jaxrobust.core.screening import differs
from jaxrobust.errors import InputError
from jaxrobust.models.direct import is_direct
from jaxrobust.models.model import Model
from jaxrobust.models.snapshot import afresh
from jaxrobust.objectives.objective import Objective
from jaxrobust.objectives.rule import Aim
from jaxrobust.program.compat import Jitted
from jaxrobust.runtime import hosts
from jaxrobust.runtime.placement import Where, choose_placement
from jaxrobust.transforms.survey import survey

T = TypeVar("T")

_ACTIVATION_BYTES = 128 << 20
_INPUT_BYTES = 32 << 20


def reference_of(model: Model) -> Model | None:
    """The module or file behind a translation, or a JAX function itself, to call uncompiled.

    A model on the host has given every verdict itself. A random JAX function has no one answer.
    """
    if model.original is not None:
        return model.original
    return None if model.on_host or model.stochastic else model


def rejudge(problem: Problem, reference: Model, points: np.ndarray, judged: Judgement) -> Judgement:
    """`judged`, with all that it says of the model's outputs at `points` said by the reference."""
    fields = _in_blocks(problem, reference, partial(_verdicts, problem, reference, points))
    return judged._replace(**fields)


def outputs_of(problem: Problem, reference: Model) -> np.ndarray:
    """A deterministic reference's outputs on the clean rows."""
    return _in_blocks(problem, reference, partial(_call, problem, reference, problem.rows.x))


def is_near_goal(problem: Problem, outputs: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Whether each row's outputs would meet the goal, if they were off by up to `reach`."""
    return np.asarray(_leads(problem.objective(), outputs, problem.rows.aim, -reach))


def require_one_answer(problem: Problem, points: np.ndarray, row: int) -> None:
    """Refuse a JAX function whose outputs near a row depend on what JAX has cached."""
    block = next(block for block in _blocks(problem, problem.model) if row in block)
    call = partial(_call, problem, problem.model, points, block)
    if differs(call(), afresh(call)).any():
        raise InputError(
            "The model disagrees with itself: traced again, it gives other outputs. Most likely a "
            "jitted function closes over weights that have changed, and JAX's cache holds the old "
            "ones. Pass the weights to it as an argument, or call jax.clear_caches(). If it draws "
            "random numbers from NumPy, draw them from a key, and pass stochastic=True."
        )


def on_one_device(problem: Problem, model: Model, rows: Rows) -> Problem:
    """The problem of some rows, with another model, apart from the run and its journal."""
    guides = [other for other in (problem.repaired, problem.search_model, model) if other]
    bound = [each.given(rows.first_context).traced(rows.x) for each in guides]
    placement = choose_placement(bound, rows.x, Where(devices=1)).narrowed(problem.placement.widest)
    return replace(problem, model=model, rows=rows, placement=placement)


def _in_blocks(problem: Problem, reference: Model, score: Callable[[np.ndarray], T]) -> T:
    """Score every row, in smaller blocks if memory runs out."""

    def attempt(narrowed: Problem) -> list[T]:
        return list(map(score, _blocks(narrowed, reference)))

    parts, _ = within_memory(problem, attempt)
    return jax.tree.map(lambda *each: np.concatenate(each)[: len(problem.rows.x)], *parts)


def _blocks(problem: Problem, reference: Model) -> np.ndarray:
    """The rows of each call: all at once if they fit. The last row fills the last block.

    A module gets no more rows than fit in a tile.
    """
    x = problem.rows.x
    row_bytes = survey(problem.model.given(problem.rows.first_context), x).activation_bytes
    most = max(min(_ACTIVATION_BYTES // row_bytes, _INPUT_BYTES // x[0].nbytes), 1)
    if is_direct(reference):
        most = problem.placement.widest
    blocks = -(-len(x) // most)
    size = -(-len(x) // blocks)
    return np.minimum(np.arange(blocks * size), len(x) - 1).reshape(blocks, size)


def _call(problem: Problem, reference: Model, points: np.ndarray, block: np.ndarray) -> np.ndarray:
    model = reference.given(take_rows(problem.rows.context, block))
    model, batch = jax.tree.map(jnp.asarray, (model, points[block]))
    return np.asarray(hosts.gather(widen(model(batch))))


def _verdicts(
    problem: Problem, reference: Model, points: np.ndarray, block: np.ndarray
) -> dict[str, Any]:
    if reference.stochastic:
        rows = take_rows(problem.rows, block)
        margin = np.zeros(len(block), np.float32)
        on_reference = on_one_device(problem, reference, rows)
        judged = judge(on_reference, points[block], margin, draws=Draws.FINAL)
        names = "outputs", "accuracy", "failure", "fooled", "loss", "harm"
        return jax.device_get({name: getattr(judged, name) for name in names})
    outputs = _call(problem, reference, points, block)
    aim = take_rows(problem.rows.aim, block)
    read = _read(problem.objective(), outputs, aim)
    return jax.device_get(read) | {"outputs": outputs}


@Jitted
def _read(objective: Objective, outputs: Array, aim: Aim) -> dict[str, Any]:
    goal = objective.goal
    met = goal.met(outputs, aim)
    return {
        "accuracy": goal.correct(outputs, aim).astype(jnp.float32),
        "failure": met.astype(jnp.float32),
        "fooled": met,
        "loss": objective.losses(outputs, aim),
        "harm": objective.harm(outputs, aim),
    }


@Jitted
def _leads(objective: Objective, outputs: Array, aim: Aim, by: Array) -> Array:
    return objective.goal.leads(outputs, aim, by)
