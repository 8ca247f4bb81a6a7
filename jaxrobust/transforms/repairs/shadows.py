"""How a derivative travels through integers and booleans, which have none of their own.

Such a value may carry a shadow: the same number as a float, with a surrogate's derivative. Where
the program turns the value back into a float, or chooses or looks up by it, the shadow's goes on.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxrobust.arrays import widen
from jaxrobust.program import Shadowed, Step, Value, Values
from jaxrobust.transforms.bpda import stand_in, with_derivative
from jaxrobust.transforms.repairs.sites import COMPARISONS, divides
from jaxrobust.transforms.repairs.surrogates import Softener, Surrogate, remainder

_ARITHMETIC: dict[str, Callable[..., Array]] = {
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
_SAME_ON_FLOATS = ("add", "sub", "mul", "div", "neg", "abs", "max", "min")
_MOVES = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev", "pad")
_JOINS = ("concatenate", "stack", "reduce_sum", "cumsum", "reduce_max", "reduce_min", "sort")
_INDEXED = {"gather": [0], "dynamic_slice": [0], "dynamic_update_slice": [0, 1], "scatter": [0, 2]}
"""The positions of the inputs that are data, and not indices."""


def smooth_part(value: Value, held: Any) -> Array | None:
    """What has a value's derivative: a float itself, or the shadow of anything else."""
    return held.shadow if isinstance(held, Shadowed) else held if value.is_float else None


def join(value: Value, exact: Any, smooth: Array | Surrogate | None) -> Any:
    """Give a float the derivative of `smooth`, and anything else a shadow that has it."""
    if smooth is None:
        return exact
    if not isinstance(smooth, Surrogate):
        joined = with_derivative(exact, smooth)
    elif smooth.is_checked:
        joined = stand_in(exact, smooth.smooth, smooth.claim)
    else:
        joined = with_derivative(exact, smooth.smooth)
    return joined if value.is_float else Shadowed(exact, joined)


def carry(value: Value, held: Any) -> Any:
    """Rounds and branches must agree on what has a shadow: each integer or boolean that varies."""
    array = held.array if isinstance(held, Shadowed) else held
    whole = any(jnp.issubdtype(value.aval.dtype, kind) for kind in (jnp.integer, bool))
    return Shadowed(array, _as_float(held)) if whole and value.varies else array


def follow(step: Step, values: Values, exact: Array, soften: Softener) -> Array | Surrogate | None:
    """A smooth version of a step's result, from its inputs' shadows, if the step has one."""
    name, inputs, held = step.name, values.read(step.inputs), [values[v] for v in step.inputs]
    data = _INDEXED.get(name, range(len(inputs)))
    if not any(isinstance(held[place], Shadowed) for place in data):
        return None
    if divides(step):
        return _divided(name, held[0].shadow, jnp.asarray(inputs[1]), exact, soften)
    if name == "select_n":
        return _select(inputs, held, exact) if len(inputs) == 3 else None
    known = (*_LOGIC, *COMPARISONS, *_ARITHMETIC, *_SAME_ON_FLOATS, *_MOVES, *_JOINS, *_INDEXED)
    if name not in known or (name == "sort" and inputs[1:]):
        return None
    floats = [_as_float(held[place]) if place in data else x for place, x in enumerate(inputs)]
    if step.inputs[0].aval.dtype == bool and name in (*_LOGIC, "eq", "ne"):
        # JAX compares signs with eq and ne within its own division.
        return _LOGIC[name](*floats) if name in _LOGIC else None
    if name in ("and", "or"):  # A bit mask, as in x & 0xF0, keeps the value's size.
        return next(each.shadow for each in held if isinstance(each, Shadowed))
    if name in COMPARISONS:
        gap = floats[0] - floats[1] if name in ("gt", "ge") else floats[1] - floats[0]
        return soften.step(gap + (0.5 if name in ("ge", "le") else -0.5))
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](*floats)
    fill = {"fill_value": 0.0} if step.params.get("fill_value") is not None else {}
    return None if name in _LOGIC else step.bind(floats, **fill)[0]


def _divided(name: str, x: Array, by: Array, exact: Array, soften: Softener) -> Surrogate:
    """An edge lies halfway between the last integer of one level and the first of the next."""
    if name == "and":  # A mask such as 0xF0 rounds to its lowest bit.
        size = jnp.maximum(by & -by, 1).astype(jnp.float32)
        return Surrogate(x + size * soften.flooring(x + 0.5, size))
    size = by.astype(jnp.float32)
    if name == "rem":
        return remainder(x + 0.5, size, exact, soften)
    size = size if name == "div" else 2**size
    return Surrogate(x / size + soften.flooring(x + 0.5, size))


def _as_float(held: Any) -> Array:
    return held.shadow if isinstance(held, Shadowed) else jnp.asarray(held).astype(jnp.float32)


def _select(inputs: list[Any], held: list[Any], exact: Array) -> Array:
    if any(isinstance(case, Shadowed) for case in held[1:]):
        # Between integers that vary, a choice is bookkeeping, such as wrapping a negative index.
        return jnp.where(inputs[0], _as_float(held[2]), _as_float(held[1]))
    off, on = (widen(case) for case in inputs[1:])
    both = jnp.isfinite(off) & jnp.isfinite(on)
    off, on = (jnp.where(both, case, 0) for case in (off, on))
    return jnp.where(both, held[0].shadow * on + (1 - held[0].shadow) * off, exact)
