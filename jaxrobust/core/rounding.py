"""How far rounding moves a model's outputs. No success may rest on less than that."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrobust.arrays import AnyArray, take_rows
from jaxrobust.core.judge import Judgement
from jaxrobust.core.kernel import Kernel, Query
from jaxrobust.core.problem import Problem
from jaxrobust.core.rows import Rows
from jaxrobust.models.combine import with_one_key
from jaxrobust.objectives.rule import Rule
from jaxrobust.runtime.placement import Placement
from jaxrobust.runtime.rows import no_passes, share_out
from jaxrobust.transforms.precision import at_highest_precision, in_bfloat16

_ROWS = 16
_SAFETY = 3
"""A margin is so many times the median row's largest change."""

Margins = tuple[Float[AnyArray, "rows 2"], Int[AnyArray, "rows 2"]]


class _Kernels(eqx.Module):
    """The model at each precision. `deployed` is `None` if the clean outputs are its own."""

    deployed: Kernel | None
    highest: Kernel
    narrow: Kernel | None
    emulates_rounding: bool = eqx.field(static=True)


def rounding_margins(problem: Problem, clean: Judgement) -> Margins:
    """The margins that the deployed precision, and a search in bfloat16, call for, and the passes.

    GPUs and TPUs round the operands of a float32 product by default. A CPU does not.
    """
    exact = problem.placement.on_cpu and not problem.survey().rounds
    if problem.model.on_host or (exact and not problem.bfloat16_search):
        return np.zeros((1, 2), np.float32), np.zeros((1, 2), np.int32)
    model = with_one_key(problem.model, problem.key) if problem.model.stochastic else problem.model
    kernels = _Kernels(
        deployed=problem.forward(model) if problem.model.stochastic else None,
        highest=problem.forward(at_highest_precision(model)),
        narrow=problem.forward(in_bfloat16(model)) if problem.bfloat16_search else None,
        emulates_rounding=problem.survey().rounds,
    )
    batch = problem.rows, clean.outputs
    return problem.placement.on_each_shard(_measure, (kernels, problem.goal), batch)


def _measure(
    placement: Placement, shared: tuple[_Kernels, Rule], batch: tuple[Rows, Array]
) -> Margins:
    kernels, goal = shared
    rows, clean = placement.compute_whole(_first_rows, batch)
    rounds = not placement.on_cpu or kernels.emulates_rounding
    passes = no_passes()
    outputs: list[Array | None] = []
    for kernel in (kernels.deployed, kernels.highest if rounds else None, kernels.narrow):
        if kernel is None:
            outputs.append(None)
            continue
        answer, spent = kernel.on_few(placement, Query(rows.x, rows.context), hot=False)
        outputs.append(answer.outputs)
        passes += spent
    deployed = clean if outputs[0] is None else outputs[0]
    return placement.compute(_margins, goal, batch[0].real, deployed, outputs[1:], passes)


def _first_rows(batch: tuple[Rows, Array]) -> tuple[Rows, Array]:
    return take_rows(batch, slice(_ROWS))


def _margins(
    goal: Rule, real: Array, deployed: Array, others: list[Array | None], passes: Array
) -> Margins:
    def margin(outputs: Array | None) -> Array:
        if outputs is None:
            return jnp.float32(0)
        change = jnp.abs(goal.logits(outputs - deployed))
        largest = jnp.nan_to_num(change, posinf=0).reshape(len(change), -1).max(1)
        typical = jnp.nanmedian(jnp.where(real[: len(change)], largest, jnp.nan))
        return _SAFETY * jnp.nan_to_num(typical).astype(jnp.float32)

    margins = jnp.stack([margin(outputs) for outputs in others])
    return jnp.broadcast_to(margins, (len(real), 2)), share_out(passes, real)
