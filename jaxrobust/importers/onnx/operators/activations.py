"""Activations, written with the functions of `jax.nn` that smoothing and repairs know."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrobust.arrays import widen
from jaxrobust.importers.onnx.dtypes import in_float32
from jaxrobust.importers.onnx.operators.table import choose, operator


@operator("Relu")
def _relu(x: Array) -> Array:
    return jax.nn.relu(x)


@operator("LeakyRelu")
def _leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return jax.nn.leaky_relu(x, alpha)


@operator("PRelu")
def _prelu(x: Array, slope: Array) -> Array:
    return jax.nn.leaky_relu(x, slope)


@operator("ThresholdedRelu")
def _thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return jnp.where(x > alpha, x, 0)


@operator("Elu")
def _elu(x: Array, *, alpha: float = 1.0) -> Array:
    return jax.nn.elu(x, alpha)


@operator("Celu")
def _celu(x: Array, *, alpha: float = 1.0) -> Array:
    return jax.nn.celu(x, alpha)


@operator("Selu")
def _selu(x: Array, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Array:
    return gamma * jax.nn.elu(x, alpha)


@operator("Gelu")
@in_float32
def _gelu(x: Array, *, approximate: str = "none") -> Array:
    return jax.nn.gelu(x, choose({"none": False, "tanh": True}, approximate, "approximate"))


@operator("Sigmoid")
def _sigmoid(x: Array) -> Array:
    return lax.logistic(x)


@operator("Tanh")
def _tanh(x: Array) -> Array:
    return lax.tanh(x)


@operator("HardSigmoid")
def _hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return jnp.clip(alpha * x + beta, 0, 1)


@operator("HardSwish")
def _hard_swish(x: Array) -> Array:
    return jax.nn.hard_swish(x)


@operator("Swish")
def _swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * lax.logistic(alpha * x)


@operator("Mish")
def _mish(x: Array) -> Array:
    return jax.nn.mish(x)


@operator("Softplus")
def _softplus(x: Array) -> Array:
    return jax.nn.softplus(x)


@operator("Softsign")
def _softsign(x: Array) -> Array:
    return jax.nn.soft_sign(x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _log_softmax(x: Array, axis: int) -> Array:
    """`jax.nn.log_softmax` rounds a confident class's value to zero, which ONNX does not allow."""
    shifted = x - jnp.max(x, axis, keepdims=True)
    others = jnp.sum(jnp.exp(shifted), axis, keepdims=True, where=shifted < 0)
    ties = jnp.sum(shifted == 0, axis, x.dtype, keepdims=True) - 1
    return shifted - jnp.log1p(others + ties)


@_log_softmax.defjvp
def _log_softmax_jvp(
    axis: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    y, (change,) = _log_softmax(primals[0], axis), tangents
    return y, change - jnp.sum(jnp.exp(y) * change, axis, keepdims=True)


def _along_axis(function: Callable[..., Array], x: Array, /, *, axis: int = -1) -> Array:
    return function(widen(x), axis).astype(x.dtype)


def _from_axis_on(function: Callable[..., Array], x: Array, /, *, axis: int = 1) -> Array:
    return _along_axis(function, x.reshape(math.prod(x.shape[:axis]), -1)).reshape(x.shape)


_SOFTMAXES: dict[str, Callable[..., Array]] = {
    "Softmax": jax.nn.softmax,
    "LogSoftmax": _log_softmax,
}
for _name, _function in _SOFTMAXES.items():
    operator(_name)(functools.partial(_from_axis_on, _function))
    operator(_name, since=13)(functools.partial(_along_axis, _function))
