"""Arithmetic, comparisons and activations.

Pixels often lie exactly on a kink. Each has there a derivative that a tested PyTorch gives it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special
from jaxtyping import Array

from jaxrobust.importers.pytorch.graph import Call, Rule
from jaxrobust.transforms.bpda import stand_in


def cast(value: Any, dtype: Any) -> Array:
    """An operand in the dtype of the computation. One that already is keeps its identity."""
    return (
        value
        if isinstance(value, jax.Array) and value.dtype == dtype
        else jnp.asarray(value, dtype)
    )


def _promoted(function: Callable[..., Array]) -> Rule:
    """PyTorch casts every operand to the dtype of the result."""
    return lambda call, *operands: function(*(cast(each, call.dtype) for each in operands))


def _as_given(function: Callable[..., Array]) -> Rule:
    return lambda call, *operands: function(*map(_within_32_bits, operands))


def _within_32_bits(operand: Any) -> Any:
    """A Python integer that is too large for JAX compares as a float does."""
    return float(operand) if isinstance(operand, int) and abs(operand) >= 2**31 else operand


def _scaled(function: Callable[[Array, Array], Array]) -> Rule:
    def rule(call: Call, a: Any, b: Any, alpha: float = 1) -> Array:
        b = cast(b, call.dtype)
        return function(cast(a, call.dtype), b if _is_one(alpha) else b * cast(alpha, call.dtype))

    return rule


def _is_one(factor: Any) -> bool:
    return not isinstance(factor, jax.Array) and factor == 1


def _plus_scaled(function: Callable[[Array, Array], Array]) -> Rule:
    def rule(call: Call, x: Array, a: Array, b: Array, *, value: Any = 1) -> Array:
        x, a, b, value = (cast(each, call.dtype) for each in (x, a, b, value))
        return x + function(value * a, b)

    return rule


def _atan2(y: Array, x: Array) -> Array:
    """PyTorch gives it a derivative of zero at the origin."""
    at_origin = (x == 0) & (y == 0)
    elsewhere = jnp.atan2(y, jnp.where(at_origin, 1, x))
    return jnp.where(at_origin, lax.stop_gradient(jnp.atan2(y, x)), elsewhere)


def _multiply(call: Call, a: Any, b: Any) -> Array:
    if (
        isinstance(b, float)
        and jnp.issubdtype(call.dtype, jnp.floating)
        and call.dtype.itemsize < 4
    ):
        return cast(a, jnp.float32) * b  # PyTorch does not round a Python number to half precision.
    return cast(a, call.dtype) * cast(b, call.dtype)


def _divide(call: Call, a: Any, b: Any, *, rounding_mode: str | None = None) -> Array:
    a, b = cast(a, call.dtype), cast(b, call.dtype)
    if rounding_mode == "floor":
        return jnp.floor_divide(a, b)
    if rounding_mode == "trunc":
        whole = jnp.issubdtype(call.dtype, jnp.integer)
        return lax.div(*jnp.broadcast_arrays(a, b)) if whole else jnp.trunc(a / b)
    return a / b


def _power(call: Call, base: Any, exponent: Any) -> Array:
    if isinstance(exponent, int | float) and exponent % 1 == 0 and call.dtype != bool:
        return lax.integer_pow(cast(base, call.dtype), int(exponent))
    return jnp.power(cast(base, call.dtype), cast(exponent, call.dtype))


def _absolute(call: Call, x: Array) -> Array:
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    return jax.nn.relu(x) + jax.nn.relu(-x) if floating else jnp.abs(x)


def _clamp(call: Call, x: Array, low: Any = None, high: Any = None) -> Array:
    x = cast(x, call.dtype)
    for bound, beyond in ((low, lax.lt), (high, lax.gt)):
        if bound is not None:
            x, bound = (_expanded(cast(each, call.dtype), call) for each in (x, bound))
            x = lax.select(beyond(x, bound), bound, x)
    return x


def _expanded(x: Array, call: Call) -> Array:
    return x if x.shape == call.shape else jnp.broadcast_to(x, call.shape)


def _hardtanh(call: Call, x: Array, low: float = -1, high: float = 1) -> Array:
    if (low, high) == (0, 6):
        return jax.nn.relu6(x)
    return lax.clamp(cast(low, x.dtype), x, cast(high, x.dtype))


def _leaky_relu(call: Call, x: Array, slope: Any = 0.01) -> Array:
    return lax.select(x > 0, x, x * slope)


def _elu(call: Call, x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    positive = x > 0
    return scale * jnp.where(
        positive, x, alpha * jnp.expm1(input_scale * jnp.where(positive, 0, x))
    )


def _softplus(call: Call, x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


def _gelu(call: Call, x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))  # XLA's erfc, which jax.nn uses, is slower.


def _where(call: Call, condition: Array, a: Any, b: Any) -> Array:
    return jnp.where(condition, cast(a, call.dtype), cast(b, call.dtype))


def _round(call: Call, x: Array, *, decimals: int = 0) -> Array:
    if decimals or not jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.round(x, decimals)
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _convert(call: Call, x: Array, dtype: Any = None) -> Array:
    if call.dtype in (jnp.uint8, jnp.int8, jnp.int16) and jnp.issubdtype(x.dtype, jnp.floating):
        x = x.astype(jnp.int32)  # PyTorch wraps around, where XLA would saturate.
    return cast(x, call.dtype)


def _fake_quantise(call: Call, x: Array, scale: Any, zero: Any, low: int, high: int) -> Any:
    levels = jnp.round(x * (1 / jnp.float32(scale))) + zero
    inside = (low <= levels) & (levels <= high)
    exact = ((jnp.clip(levels, low, high) - zero) * scale).astype(x.dtype)
    return stand_in(exact, jnp.where(inside, x, exact)), inside


_SAME_NAME = """acos acosh asin asinh atan atanh bitwise_and bitwise_not bitwise_or
bitwise_xor ceil copysign cos cosh exp exp2 expm1 floor floor_divide fmax fmin fmod hypot log log10
log1p log2 logaddexp maximum minimum reciprocal remainder sign sin sinc sinh sqrt tan tanh
trunc"""
_PROMOTED: dict[str, Callable[..., Array]] = {
    **{name: getattr(jnp, name) for name in _SAME_NAME.split()},
    "__lshift__": jnp.left_shift,
    "__rshift__": jnp.right_shift,
    "atan2": _atan2,
    "bitwise_left_shift": jnp.left_shift,
    "bitwise_right_shift": jnp.right_shift,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "hardsigmoid": jax.nn.hard_sigmoid,
    "hardswish": jax.nn.hard_swish,
    "lgamma": special.gammaln,
    "mish": jax.nn.mish,
    "neg": jnp.negative,
    "relu": jax.nn.relu,
    "rsqrt": lax.rsqrt,
    "sgn": jnp.sign,
    "sigmoid": lax.logistic,
    "silu": jax.nn.silu,
}
_AS_GIVEN: dict[str, Callable[..., Array]] = {
    "_conj": jnp.conj,
    "_neg_view": jnp.negative,
    "angle": lambda z: _atan2(z.imag, z.real),
    "complex": lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary)),
    "eq": jnp.equal,
    "ge": jnp.greater_equal,
    "gt": jnp.greater,
    "isinf": jnp.isinf,
    "isnan": jnp.isnan,
    "le": jnp.less_equal,
    "logical_and": jnp.logical_and,
    "logical_not": jnp.logical_not,
    "logical_or": jnp.logical_or,
    "logical_xor": jnp.logical_xor,
    "lt": jnp.less,
    "ne": jnp.not_equal,
    "polar": lambda size, angle: size * jnp.exp(1j * angle),
    "signbit": jnp.signbit,
}

RULES: dict[str, Rule] = {
    **{name: _promoted(function) for name, function in _PROMOTED.items()},
    **{name: _as_given(function) for name, function in _AS_GIVEN.items()},
    "_prelu_kernel": _leaky_relu,
    "_to_copy": _convert,
    "abs": _absolute,
    "add": _scaled(jnp.add),
    "addcdiv": _plus_scaled(jnp.divide),
    "addcmul": _plus_scaled(jnp.multiply),
    "clamp": _clamp,
    "clamp_max": lambda call, x, high: _clamp(call, x, None, high),
    "clamp_min": _clamp,
    "div": _divide,
    "elu": _elu,
    "fake_quantize_per_tensor_affine_cachemask": _fake_quantise,
    "gelu": _gelu,
    "hardtanh": _hardtanh,
    "leaky_relu": _leaky_relu,
    "log_sigmoid_forward": lambda call, x: (jax.nn.log_sigmoid(x), lambda: jnp.exp(-jnp.abs(x))),
    "masked_fill": lambda call, x, mask, value: _where(call, mask, value, x),
    "mul": _multiply,
    "pow": _power,
    "prims::convert_element_type": _convert,
    "round": _round,
    "rsub": lambda call, a, b, alpha=1: _scaled(jnp.subtract)(call, b, a, alpha),
    "softplus": _softplus,
    "sub": _scaled(jnp.subtract),
    "threshold": lambda call, x, level, value: _where(call, x <= level, value, x),
    "threshold_backward": lambda call, pull, x, level: _where(call, x <= level, 0, pull),
    "where": _where,
}
