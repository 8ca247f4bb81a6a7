"""A translation is compared with the module or the file that it came from, before any search."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.arrays import as_array, as_key, take_rows, widen
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.core.records import Cost
from jaxrobust.host.confirmation import SAFETY
from jaxrobust.models.context import first_row, read_context
from jaxrobust.models.model import Model, require_model
from jaxrobust.threats.inputs import read_inputs
from jaxrobust.transforms.fast import plain_layout
from jaxrobust.transforms.repairs.obstacles import diagnose
from jaxrobust.transforms.smoothing import has_kinks
from jaxrobust.transforms.survey import survey

_ROWS, _DRAWS = 8, 32
_OUTPUTS, _GRADIENTS = 0.01, 0.1
"""The relative differences allowed, with room for a GPU's rounding and the kinks that it moves."""
_STANDARD_ERRORS = 3
_NUDGE = 0.01


class CheckedModel(NamedTuple):
    """The model to attack.

    Attributes:
        model: The one that was given or, if its translation is wrong, the original.
        checks: The `translation` check, if it is not a JAX model.
        cost: What that took.
        margin: By how much a flip of the translation must lead, to hold on the original.
    """

    model: Model
    checks: list[Check]
    cost: Cost = Cost()
    margin: float = 0.0


def checked_translation(model: Any, x: Any, key: Any, context: Any = None) -> CheckedModel:
    """Compare a translation with its original on some rows.

    A stochastic model is compared by its means over draws, with their standard errors allowed for.
    """
    if not require_model(model).note:
        return CheckedModel(model, [])
    x = as_array(x, "x")
    stride = max(len(x) // _ROWS, 1)
    spread = slice(0, stride * _ROWS, stride)
    context = take_rows(read_context(context, len(x)), spread)
    x = read_inputs(x[spread])
    model = require_model(model, x=x, context=first_row(context))
    faster = model.given(context).faster_original(x)
    if faster and not _needs_rewriting(model, x, context):
        model = faster.given(None)
    if (original := model.original) is None or model.on_host:
        return CheckedModel(
            model, [replace(skipped("translation", model.note), evidence={"ran": model.note})]
        )
    keys = jax.random.split(as_key(key), _DRAWS if model.stochastic else 1)
    bound = model.given(context), original.given(context).current(x)
    outputs, gradients, margin = _compared(*bound, x, keys)
    cost = Cost(*[2 * len(x) * len(keys)] * 2)
    if outputs <= _OUTPUTS and gradients > _GRADIENTS:
        # Data often lies on a kink, such as a bound of a clamp, where either slope is right.
        gradients = _compared(*bound, _nudged(x), keys)[1]
        cost += cost
    figures = {"rows": len(x), "outputs": outputs, "gradients": gradients, "ran": model.note}
    finding = (
        f"On {len(x)} inputs, the translation's outputs differ from the original's by "
        f"{outputs:.1e} of their size, and its gradients by {gradients:.1e}."
    )
    if outputs <= _OUTPUTS and gradients <= _GRADIENTS:
        finding = f"{model.note} {finding} The original scored every clean row and every example."
        check = Check("translation", Verdict.PASS, finding, evidence=figures)
        return CheckedModel(model, [check], cost, 0.0 if model.stochastic else margin)
    finding += f" That is too much, so the original itself was attacked. {original.note}"
    fix = "The figure is not affected."
    check = Check(
        "translation",
        Verdict.SKIPPED,
        finding,
        fix,
        figures | {"ran": original.note},
        required=False,
    )
    return CheckedModel(original, [check], cost)


def fastest_form(model: Any, x: Any, context: Any) -> Model:
    """For a search that rewrites nothing: the original if that is the faster, or else the model."""
    if require_model(model).original is None:
        return model
    x = as_array(x, "x")
    context = first_row(read_context(context, len(x)))
    faster = model.given(context).faster_original(read_inputs(x[:1]))
    return faster.given(None) if faster else model


def _needs_rewriting(model: Model, x: Any, context: Any) -> bool:
    """Whether it may need a repair, or has kinks to smooth and is not slowed by a callback."""
    bound = model.given(context)
    if not survey(bound, x).has_callback and has_kinks(bound, x):
        return True
    found = diagnose(model, x, None, context=context)
    return bool(found.tail or found.loop) or any(o.kind != "random" for o in found.obstacles)


def _compared(model: Model, original: Model, x: Any, keys: Any) -> tuple[float, float, float]:
    """The differences of the outputs and of the gradients, and the margin that they call for."""
    outputs = jax.eval_shape(model, x, keys[0])
    mix = np.random.default_rng(0).normal(size=outputs.shape).astype(np.float32)

    def in_every_draw(sample: Any, model: Model, rows: slice) -> Any:
        context, *batch = take_rows((model.context, x, mix), rows)
        draws = (jax.random.fold_in(key, rows.start) for key in keys)
        each = [sample(model.given(context), *batch, key) for key in draws]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *each)

    ours = in_every_draw(_compiled_sample, model, slice(0, len(x)))
    # The original's device may have little memory to spare.
    parts = (in_every_draw(_sample, original, slice(at, at + 2)) for at in range(0, len(x), 2))
    theirs = jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=1), *parts)
    in_outputs, in_gradients = map(_difference, ours, theirs)
    return in_outputs, in_gradients, _margin(ours[0][0], theirs[0][0])


def _nudged(x: Any) -> np.ndarray:
    """Each feature, moved a little towards the mean of them all."""
    wide = np.asarray(x, np.float64)
    share = np.random.default_rng(0).uniform(_NUDGE, 2 * _NUDGE, x.shape)
    return (wide + share * (wide.mean() - wide)).astype(x.dtype)


def _margin(ours: np.ndarray, theirs: np.ndarray) -> float:
    """A multiple of the median row's largest difference."""
    largest = np.abs(ours - theirs).reshape(len(ours), -1).max(1)
    return SAFETY * float(np.median(largest))


def _sample(model: Model, x: Any, mix: Any, key: Any) -> tuple[Any, Any]:
    """The outputs on one draw, and the gradient of a mix of them."""
    with jax.default_matmul_precision("highest"):
        outputs, pull = jax.vjp(lambda x: widen(model(x, key)), jnp.asarray(x))
        (gradient,) = pull(jnp.asarray(mix, outputs.dtype))
    return jnp.nan_to_num(outputs), jnp.nan_to_num(widen(gradient))


_compiled_sample = jax.jit(plain_layout(_sample))


def _difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The median row's relative difference, beyond what the draws explain."""
    a, b = (np.asarray(each, np.float64).reshape(*each.shape[:2], -1) for each in (ours, theirs))
    chance = np.sqrt((a.var(0) + b.var(0)).sum(1) / len(a))
    gap, size = (np.linalg.norm(v, axis=1) for v in (a.mean(0) - b.mean(0), b.mean(0)))
    excess = np.maximum(gap - _STANDARD_ERRORS * chance, 0)
    return float(np.median(excess / np.where(size > 0, size, 1)))
