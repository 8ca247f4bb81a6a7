"""Max-pooling and its gradient as elementwise operations, which XLA vectorises on a CPU."""

import functools
import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrobust.program import Step, Values
from jaxrobust.transforms.windows import Window, paired

_MOST_TAPS = 16


def pooling_window(step: Step) -> Window | None:
    """The window of a pooling step, if it is undilated and small enough to unroll."""
    params = step.params
    dilations = (*params.get("base_dilation", ()), *params.get("window_dilation", ()))
    shapes = [value.aval.shape for value in (*step.inputs, *step.outputs)]
    if (
        any(dilation != 1 for dilation in dilations)
        or math.prod(params["window_dimensions"]) > _MOST_TAPS
        or any(0 in shape for shape in shapes)
        or not step.outputs[0].is_float
    ):
        return None
    return Window(params["window_dimensions"], params["window_strides"], params["padding"])


def max_pool(step: Step, values: Values) -> list[Array] | None:
    """Rewrite `reduce_window_max`."""
    if step.name != "reduce_window_max" or (window := pooling_window(step)) is None:
        return None
    return [functools.reduce(jnp.maximum, window.taps(values[step.inputs[0]], -jnp.inf))]


def max_pool_gradient(step: Step, values: Values) -> list[Array] | None:
    """Rewrite `select_and_scatter_add`. As in XLA, the first of tied entries wins."""
    window = pooling_window(step) if step.name == "select_and_scatter_add" else None
    if window is None or step.params["select_prim"] is not lax.ge_p:
        return None
    cotangent, x = values.read(step.inputs)
    best, *others = window.taps(x, -jnp.inf)
    winner = jnp.zeros(best.shape, jnp.int32)
    for number, tap in enumerate(others, start=1):
        winner, best = jnp.where(tap > best, number, winner), jnp.maximum(best, tap)
    winner, cotangent = paired(winner), paired(cotangent)
    return [window.scatter(lambda numbers: jnp.where(winner == numbers, cotangent, 0), x.shape)]
