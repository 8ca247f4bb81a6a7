"""Max-pooling and its gradient as elementwise operations, which XLA vectorises on a CPU."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array

from jaxrobust.transforms.windows import Window, paired

_MOST_TAPS = 16


def pooling_window(eqn: core.JaxprEqn) -> Window | None:
    """The window of a pooling equation, if it is undilated and small enough to unroll."""
    params = eqn.params
    dilations = (*params.get("base_dilation", ()), *params.get("window_dilation", ()))
    shapes = [var.aval.shape for var in (*eqn.invars, *eqn.outvars)]
    if (
        any(dilation != 1 for dilation in dilations)
        or math.prod(params["window_dimensions"]) > _MOST_TAPS
        or any(0 in shape for shape in shapes)
        or not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)
    ):
        return None
    return Window(params["window_dimensions"], params["window_strides"], params["padding"])


def max_pool(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> list[Array] | None:
    """Rewrite `reduce_window_max`."""
    if (window := pooling_window(eqn)) is None:
        return None
    return [functools.reduce(jnp.maximum, window.taps(inputs[0], -jnp.inf))]


def max_pool_gradient(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> list[Array] | None:
    """Rewrite `select_and_scatter_add`. As in XLA, the first of tied entries wins."""
    window = pooling_window(eqn)
    if window is None or eqn.params["select_prim"] is not lax.ge_p:
        return None
    cotangent, x = inputs
    best, *others = window.taps(x, -jnp.inf)
    winner = jnp.zeros(best.shape, jnp.int32)
    for number, tap in enumerate(others, start=1):
        winner, best = jnp.where(tap > best, number, winner), jnp.maximum(best, tap)
    winner, cotangent = paired(winner), paired(cotangent)
    return [window.scatter(lambda numbers: jnp.where(winner == numbers, cotangent, 0), x.shape)]
