"""The fast CPU path: rewrite a function after differentiation, and prepare its weights once.

Because it works on the finished gradient's jaxpr, it needs no derivative rule of its own, and
reaches convolutions inside BPDA surrogates and custom derivatives too.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

from jaxrobust.program import Program, RuleSet, Step, Values, compat, rewritten
from jaxrobust.program.interpreter import call, trace
from jaxrobust.transforms.convolution import channels_last, convolution
from jaxrobust.transforms.pooling import max_pool, max_pool_gradient

T = TypeVar("T")

_PRODUCTS = ("conv_general_dilated", "dot_general")


def _faster(step: Step, values: Values) -> list[Any] | None:
    return convolution(step, values) or max_pool(step, values) or max_pool_gradient(step, values)


def fast_on_cpu(fn: Callable[..., T], *example: Any) -> Callable[..., T]:
    """A faster `fn` for arguments shaped like `example`. The result must not be differentiated.

    Call this outside a loop, and its result inside. Whatever a convolution or matmul needs from the
    weights alone, such as a transposed kernel, is computed here. XLA would do it at every step, or
    fold it back into a layout that has no fast kernel.
    """
    faster = rewritten(fn, RuleSet(_faster, compat.has_custom_derivative))
    jaxpr, structure = trace(faster, *example)
    program = Program.of(jaxpr)
    products = [step for step in program.steps if step.name in _PRODUCTS and step.varies]
    weights = [value for step in products for value in step.inputs if not value.varies]
    steps = program.leading_to(weights)
    if any(step.eqn.effects for step in steps):
        weights, steps = [], []
    found = call(Program([], steps, weights), [], RuleSet())
    prepared = dict(zip(weights, map(lax.optimization_barrier, found), strict=True))

    def product(step: Step, values: Values) -> list[Any] | None:
        operands = [prepared.get(value, values[value]) for value in step.inputs]
        return step.bind(operands) if step.name in _PRODUCTS else None

    rules = RuleSet(product)
    return lambda *args: jax.tree.unflatten(structure, call(program, jax.tree.leaves(args), rules))


def plain_layout(fn: Callable[..., T]) -> Callable[..., T]:
    """`fn`, with each convolution transposed to channels last. It must not be differentiated.

    Outside a loop, XLA's CPU backend makes this change by itself. Inside one it does not, and runs
    other layouts tens of times slower. The arithmetic is unchanged, so it can give verdicts.
    """
    return rewritten(fn, RuleSet(channels_last, compat.has_custom_derivative))
