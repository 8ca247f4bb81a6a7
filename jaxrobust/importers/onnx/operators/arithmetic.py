"""Elementwise arithmetic, comparisons, logic and casts."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrobust.importers.onnx.dtypes import in_float32
from jaxrobust.importers.onnx.operators.table import operator

_UNARY: dict[str, Callable[[Array], Array]] = {
    "Abs": jnp.abs,
    "Atan": jnp.arctan,
    "Ceil": jnp.ceil,
    "Cos": jnp.cos,
    "Erf": lax.erf,
    "Exp": jnp.exp,
    "Floor": jnp.floor,
    "Identity": jnp.asarray,
    "IsNaN": jnp.isnan,
    "Log": jnp.log,
    "Neg": jnp.negative,
    "Not": jnp.logical_not,
    "Reciprocal": jnp.reciprocal,
    "Round": jnp.rint,
    "Sign": jnp.sign,
    "Sin": jnp.sin,
    "Sqrt": jnp.sqrt,
}
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "Add": jnp.add,
    "And": jnp.logical_and,
    "Equal": jnp.equal,
    "Greater": jnp.greater,
    "GreaterOrEqual": jnp.greater_equal,
    "Less": jnp.less,
    "LessOrEqual": jnp.less_equal,
    "Mul": jnp.multiply,
    "Or": jnp.logical_or,
    "Sub": jnp.subtract,
    "Xor": jnp.logical_xor,
}
_VARIADIC: dict[str, Callable[[Array, Array], Array]] = {
    "Max": jnp.maximum,
    "Min": jnp.minimum,
}


def _unary(function: Callable[[Array], Array], x: Array, /) -> Array:
    return function(x)


def _binary(function: Callable[[Array, Array], Array], a: Array, b: Array, /) -> Array:
    return function(a, b)


def _variadic(function: Callable[[Array, Array], Array], first: Array, /, *rest: Array) -> Array:
    return functools.reduce(function, rest, first)


for _name in _UNARY:
    operator(_name)(functools.partial(_unary, _UNARY[_name]))
for _name in _BINARY:
    operator(_name)(functools.partial(_binary, _BINARY[_name]))
for _name in _VARIADIC:
    operator(_name)(functools.partial(_variadic, _VARIADIC[_name]))


@operator("Sum")
@in_float32
def _sum(*terms: Array) -> Array:
    return _variadic(jnp.add, *terms)


@operator("Mean")
@in_float32
def _mean(*terms: Array) -> Array:
    return _sum(*terms) / len(terms)


@operator("Div")
def _div(a: Array, b: Array) -> Array:
    """A quotient of integers is truncated, where `//` would floor it."""
    if jnp.issubdtype(a.dtype, jnp.integer):
        return lax.div(*jnp.broadcast_arrays(a, b))
    return jnp.divide(a, b)


@operator("Mod")
def _mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    return jnp.fmod(a, b) if fmod else jnp.mod(a, b)


@operator("Pow")
def _pow(x: Array, y: Array) -> Array:
    if isinstance(y, np.ndarray) and not y.shape and y in (2, 3):  # As in a norm, or a GELU.
        return lax.integer_pow(x, int(y))
    return jnp.power(x, y).astype(x.dtype)


@operator("Clip")
def _clip(x: Array, min: Array | float | None = None, max: Array | float | None = None) -> Array:
    x = x if min is None else jnp.maximum(x, min)
    return x if max is None else jnp.minimum(x, max)


@operator("Where")
def _where(condition: Array, x: Array, y: Array) -> Array:
    return jnp.where(condition, x, y)


@operator("Cast")
def _cast(x: Array, *, to: np.dtype, saturate: int = 1, round_mode: str = "up") -> Array:
    """`saturate` and `round_mode` concern only the 8-bit floats, which are refused."""
    return jnp.asarray(x).astype(to)


@operator("CastLike")
def _cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return jnp.asarray(x).astype(like.dtype)
