"""The fast CPU path: rewrite a function after differentiation, and prepare its weights once.

Because it works on the finished gradient's jaxpr, it needs no derivative rule of its own, and
reaches convolutions inside BPDA surrogates and custom derivatives too.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxrobust.program import compat
from jaxrobust.program.interpreter import Rules, Values, interpret, rewritten, trace
from jaxrobust.transforms.convolution import convolution
from jaxrobust.transforms.pooling import max_pool, max_pool_gradient

T = TypeVar("T")

_PRODUCTS = ("conv_general_dilated", "dot_general")


def _inline(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    return interpret(eqn.params.get("jaxpr", eqn.params.get("call_jaxpr")), inputs, _RULES)


_RULES: Rules = {
    "conv_general_dilated": convolution,
    "reduce_window_max": max_pool,
    "select_and_scatter_add": max_pool_gradient,
    "jit": _inline,
    "custom_jvp_call": _inline,
    "custom_vjp_call": _inline,
}


def fast_on_cpu(fn: Callable[..., T], *example: Any) -> Callable[..., T]:
    """A faster `fn` for arguments shaped like `example`. The result must not be differentiated.

    Call this outside a loop, and its result inside. Whatever a convolution or matmul needs from the
    weights alone, such as a transposed kernel, is computed here. XLA would do it at every step, or
    fold it back into a layout that has no fast kernel.
    """
    closed, structure = trace(rewritten(fn, _RULES), *example)
    jaxpr, consts = compat.open_jaxpr(closed)
    fixed = Values(zip(jaxpr.constvars, consts, strict=True))
    prepared = Values()
    for eqn in jaxpr.eqns:
        if not eqn.effects and all(map(fixed.knows, eqn.invars)):
            fixed.update(zip(eqn.outvars, compat.bind(eqn, fixed.read(eqn.invars)), strict=True))
        elif eqn.primitive.name in _PRODUCTS:
            operands = [v for v in eqn.invars if isinstance(v, core.Var) and v in fixed]
            prepared.update((var, lax.optimization_barrier(fixed[var])) for var in operands)

    def apply(*args: Any) -> T:
        values = Values(zip(jaxpr.constvars, consts, strict=True))
        values.update(zip(jaxpr.invars, jax.tree.leaves(args), strict=True))
        values.update(prepared)
        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, compat.bind(eqn, values.read(eqn.invars)), strict=True))
            values.update((var, prepared[var]) for var in eqn.outvars if var in prepared)
        return jax.tree.unflatten(structure, values.read(jaxpr.outvars))

    return apply


def plain_layout(fn: Callable[..., T]) -> Callable[..., T]:
    """`fn`, with each convolution transposed to channels last. It must not be differentiated.

    Outside a loop, XLA's CPU backend makes this change by itself. Inside one it does not, and runs
    other layouts tens of times slower. The arithmetic is unchanged, so it can give verdicts.
    """

    def inline(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
        return interpret(eqn.params["call_jaxpr"], inputs, rules)

    rules: Rules = {
        "conv_general_dilated": _channels_last,
        "custom_jvp_call": inline,
        "custom_vjp_call": inline,
    }
    return rewritten(fn, rules)


def _channels_last(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any] | None:
    (n, c, *space), (o, i, *taps), (out_n, out_c, *out_space) = eqn.params["dimension_numbers"]
    last = len(space) + 1
    images = (0, last, *range(1, last))
    layout = lax.ConvDimensionNumbers(images, (last, last - 1, *range(last - 1)), images)
    # Without the barriers, XLA folds these transposes, or the model's own, into the convolution.
    x = lax.optimization_barrier(lax.transpose(inputs[0], (n, *space, c)))
    kernel = lax.optimization_barrier(lax.transpose(inputs[1], (*taps, i, o)))
    (y,) = compat.bind(eqn.replace(params=eqn.params | {"dimension_numbers": layout}), [x, kernel])
    return [lax.optimization_barrier(y).transpose(np.argsort([out_n, *out_space, out_c]))]
