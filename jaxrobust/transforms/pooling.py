"""Max-pooling and its gradient as elementwise operations, which XLA vectorises on a CPU."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrobust.program import Step, Values
from jaxrobust.transforms.windows import Window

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


def channels_last(window: Window, fn: Callable[..., Array], *arrays: Array) -> Array:
    """`fn(window, *arrays)`, with a first axis of channels moved last, where it vectorises."""
    rank = len(window.sizes)
    if rank < 3 or window.sizes[1] > 1 or window.sizes[-1] == 1:
        return fn(window, *arrays)
    order = (0, *range(2, rank), 1)
    moved = Window._make([each[axis] for axis in order] for each in window)
    return jnp.moveaxis(fn(moved, *(array.transpose(order) for array in arrays)), -1, 1)


def max_pool(step: Step, values: Values) -> list[Array] | None:
    """Rewrite `reduce_window_max`."""
    if step.name != "reduce_window_max" or (window := pooling_window(step)) is None:
        return None
    return [channels_last(window, _greatest, *values.read(step.inputs))]


def max_pool_gradient(step: Step, values: Values) -> list[Array] | None:
    """Rewrite `select_and_scatter_add`. As in XLA, the first of tied entries wins."""
    window = pooling_window(step) if step.name == "select_and_scatter_add" else None
    if window is None or step.params["select_prim"] is not lax.ge_p:
        return None
    return [channels_last(window, _to_winners, *values.read(step.inputs))]


def _greatest(window: Window, x: Array) -> Array:
    return functools.reduce(jnp.maximum, window.taps(x, -jnp.inf))


def _to_winners(window: Window, cotangent: Array, x: Array) -> Array:
    best, *others = window.taps(x, -jnp.inf)
    winner = jnp.zeros(best.shape, jnp.int32)
    for number, tap in enumerate(others, start=1):
        winner, best = jnp.where(tap > best, number, winner), jnp.maximum(best, tap)
    shares = [jnp.where(winner == number, cotangent, 0) for number in range(1 + len(others))]
    return window.scatter(shares, x.shape)
