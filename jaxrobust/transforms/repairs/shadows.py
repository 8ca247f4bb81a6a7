"""How a derivative travels through integers and booleans, which have none of their own.

Such a value may carry a shadow: the same number as a float, with a surrogate's derivative. Where
the program turns the value back into a float, or chooses or looks up by it, the shadow's goes on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxrobust.arrays import widen
from jaxrobust.program import compat
from jaxrobust.transforms.bpda import declared_bpda
from jaxrobust.transforms.repairs.program import Step
from jaxrobust.transforms.repairs.sites import COMPARISONS
from jaxrobust.transforms.repairs.surrogates import Softener

_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "neg": jnp.negative,
    "abs": jnp.abs,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "clamp": lambda low, x, high: jnp.clip(x, low, high),
    "shift_left": lambda x, bits: x * 2**bits,
    "shift_right_logical": lambda x, bits: x / 2**bits,
    "shift_right_arithmetic": lambda x, bits: x / 2**bits,
    "convert_element_type": lambda x: x,
    "eq": lambda a, b: jnp.exp(-((a - b) ** 2) / 2),
    "ne": lambda a, b: 1 - jnp.exp(-((a - b) ** 2) / 2),
}
_LOGIC: dict[str, Callable[..., Array]] = {
    "not": lambda a: 1 - a,
    "and": jnp.multiply,
    "or": lambda a, b: a + b - a * b,
    "xor": lambda a, b: a + b - 2 * a * b,
}
_MOVES = (
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "transpose",
    "slice",
    "rev",
    "gather",
    "dynamic_slice",
)
_JOINS = ("concatenate", "stack", "pad", "reduce_sum", "cumsum", "reduce_max", "reduce_min", "sort")


def as_float(value: Any) -> Array:
    """An integer or a boolean as a float."""
    return jnp.asarray(value).astype(jnp.float32)


def with_derivative(exact: Any, smooth: Any) -> Array:
    """`exact` as a float, with the derivative of `smooth`."""
    exact = jnp.asarray(exact)
    exact = exact if jnp.issubdtype(exact.dtype, jnp.floating) else as_float(exact)
    return declared_bpda(exact, jnp.broadcast_to(smooth, exact.shape).astype(exact.dtype))


def follow(
    step: Step, inputs: Sequence[Any], shadows: Sequence[Any], exact: Array, soften: Softener
) -> Array | None:
    """A smooth version of a step's result, from its inputs' shadows, if the step has one."""
    name, first = step.name, step.eqn.invars[0].aval
    if name == "select_n":
        return _select(inputs, shadows, exact)
    if name in _MOVES:
        return None if shadows[0] is None else _moved(step, shadows[0], inputs[1:])
    if name not in (*_LOGIC, *COMPARISONS, *_ARITHMETIC, *_JOINS) or (
        name == "sort" and inputs[1:]
    ):
        return None
    floats = [_shadowed(value, shadow) for value, shadow in zip(inputs, shadows, strict=True)]
    if first.dtype == bool and name in _LOGIC:
        return _LOGIC[name](*floats)
    if first.dtype == bool and name in ("eq", "ne"):
        return None  # JAX compares signs so within its own division.
    if name in ("and", "or"):  # A bit mask, as in x & 0xF0, keeps the value's size.
        return next(shadow for shadow in shadows if shadow is not None)
    if name in COMPARISONS:
        lead = floats[0] - floats[1] if name in ("gt", "ge") else floats[1] - floats[0]
        return soften.step(lead + (0.5 if name in ("ge", "le") else -0.5))
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](*floats)
    return compat.bind(step.eqn, floats)[0] if name in _JOINS else None


def _moved(step: Step, shadow: Array, indices: Sequence[Any]) -> Array:
    fill = {"fill_value": 0.0} if step.eqn.params.get("fill_value") is not None else {}
    return compat.bind(step.eqn.replace(params=step.eqn.params | fill), [shadow, *indices])[0]


def _shadowed(value: Any, shadow: Array | None) -> Array:
    return as_float(value) if shadow is None else shadow


def _select(inputs: Sequence[Any], shadows: Sequence[Any], exact: Array) -> Array | None:
    if len(inputs) != 3:
        return None
    if shadows[1] is not None or shadows[2] is not None:
        # Between integers that vary, a choice is bookkeeping, such as wrapping a negative index.
        return jnp.where(inputs[0], *map(_shadowed, inputs[:0:-1], shadows[:0:-1]))
    off, on = (widen(case) for case in inputs[1:])
    both = jnp.isfinite(off) & jnp.isfinite(on)
    off, on = (jnp.where(both, case, 0) for case in (off, on))
    return jnp.where(both, shadows[0] * on + (1 - shadows[0]) * off, exact)
