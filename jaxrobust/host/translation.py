"""A translated model answers to the module that it came from, before the search and after."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.arrays import as_array, as_key, take_rows, widen
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.core.problem import Problem
from jaxrobust.core.records import Cost
from jaxrobust.core.result import AttackResult, Status
from jaxrobust.core.search import begin
from jaxrobust.models.context import read_context
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.losses import margin
from jaxrobust.runtime.driver import Driver
from jaxrobust.runtime.placement import Where, choose_placement
from jaxrobust.threats.inputs import read_inputs

_ROWS, _DRAWS = 8, 32
_OUTPUTS, _GRADIENTS = 0.01, 0.1
"""The relative differences allowed, with room for a GPU's rounding and the kinks that it moves."""
_STANDARD_ERRORS = 3
_BLOCK_BYTES = 32 << 20


def checked_translation(
    model: Any, x: Any, key: Any, context: Any = None
) -> tuple[Model, list[Check], Cost]:
    """Compare a translation with its module on some rows, and give the one that is to be attacked.

    A stochastic model is compared by its means over draws, with their standard errors allowed for.
    """
    if not require_model(model).note:
        return model, [], Cost()
    x = as_array(x, "x")
    stride = max(len(x) // _ROWS, 1)
    spread = slice(0, stride * _ROWS, stride)
    x, context = read_inputs(x[spread]), take_rows(read_context(context, len(x)), spread)
    model = require_model(model, x=x, context=context)
    if (original := model.original) is None or model.on_host:
        return model, [skipped("translation", model.note)], Cost()
    keys = jax.random.split(as_key(key), _DRAWS if model.stochastic else 1)
    ours, theirs = (
        jax.device_get(_sampled(each.given(context).current(x), x, keys))
        for each in (model, original)
    )
    outputs, gradients = map(_difference, ours, theirs)
    figures = {"rows": len(x), "outputs": outputs, "gradients": gradients}
    finding = (
        f"On {len(x)} inputs, the JAX version's outputs differ from PyTorch's by {outputs:.1e} of "
        f"their size, and its gradients by {gradients:.1e}."
    )
    cost = Cost(*[2 * len(x) * len(keys)] * 2)
    if outputs <= _OUTPUTS and gradients <= _GRADIENTS:
        finding = f"{model.note} {finding} The examples found were scored again in PyTorch."
        return model, [Check("translation", Verdict.PASS, finding, evidence=figures)], cost
    finding += " That is too much, so the PyTorch module itself was attacked, on the host."
    fix = "The figure is not affected. Please report the difference as a bug in jaxrobust."
    return (
        original,
        [Check("translation", Verdict.SKIPPED, finding, fix, figures, required=False)],
        cost,
    )


@jax.jit
def _sampled(model: Model, x: Any, keys: Any) -> tuple[Any, Any]:
    """The outputs, and the gradient of a fixed random mix of them, for each draw."""

    def one(key: Any) -> tuple[Any, Any]:
        outputs, pull = jax.vjp(lambda x: widen(model(x, key)), x)
        mix = np.random.default_rng(0).normal(size=outputs.shape)
        return outputs, widen(pull(jnp.asarray(mix, outputs.dtype))[0])

    with jax.default_matmul_precision("highest"):
        # A CPU's convolutions are slow inside a loop.
        each = jax.lax.map(one, keys) if len(keys) > 1 else take_rows(one(keys[0]), None)
    return jax.tree.map(jnp.nan_to_num, each)


def _difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The median row's relative difference, beyond what the draws explain."""
    a, b = (np.asarray(each, np.float64).reshape(*each.shape[:2], -1) for each in (ours, theirs))
    chance = np.sqrt((a.var(0) + b.var(0)).sum(1) / len(a))
    gap, size = (np.linalg.norm(v, axis=1) for v in (a.mean(0) - b.mean(0), b.mean(0)))
    excess = np.maximum(gap - _STANDARD_ERRORS * chance, 0)
    return float(np.median(excess / np.where(size > 0, size, 1)))


def confirmed(problem: Any, model: Model, examples: AttackResult) -> tuple[AttackResult, Cost]:
    """Judge the successes again on the module, if `model` is a translation. All are on the host.

    With a stochastic model or a metric, all rows are judged, since each one's figure counts.
    """
    has_metric = examples.metric is not None
    chosen = np.flatnonzero(np.asarray(examples.success) | model.stochastic | has_metric)
    if (original := model.original) is None or not chosen.size:
        return examples, Cost()
    rows = problem.rows._replace(x=examples.x_adv)
    traced = original.given(rows.first_context).current(rows.x)
    on_module = Problem(
        model=original,
        threat=problem.threat,
        goal=problem.goal,
        key=problem.key,
        search_model=None,
        loss=problem.goal.choose_loss(None, margin),
        rows=rows,
        draws=problem.draws,
        driver=Driver(choose_placement([traced], rows.x, Where(devices=1))),
    )
    blocks = np.array_split(chosen, -(-len(chosen) * rows.x[0].nbytes // _BLOCK_BYTES))
    fooled, failure, cost = np.zeros(len(rows.x), bool), np.zeros(len(rows.x), np.float32), Cost()
    harm = np.zeros(len(rows.x), np.float32)
    for block in filter(len, blocks):
        state = begin(replace(on_module, rows=take_rows(rows, block)))
        fooled[block], failure[block] = state.clean.fooled, state.clean.failure
        if has_metric:
            harm[block] = state.clean.harm
        cost += Cost.of(state.effort)
    success = fooled & np.asarray(examples.eligible)
    lost = Status.SURVIVED if model.stochastic else Status.UNVERIFIED
    status = np.where(success, Status.SUCCESS, np.where(examples.success, lost, examples.status))
    probability = failure if model.stochastic else None
    changes: Any = {"status": status.astype(np.int32), "failure_probability": probability}
    if has_metric:
        signed = harm if problem.goal.higher_is_worse else -harm
        changes["metric"] = np.where(harm > -np.inf, signed, np.nan)
    return replace(examples, success=success, **changes), cost
