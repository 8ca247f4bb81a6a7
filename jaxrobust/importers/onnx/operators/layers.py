"""Matrix products, normalisation and dropout."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrobust.arrays import widen
from jaxrobust.errors import InputError
from jaxrobust.importers.onnx.dtypes import in_float32
from jaxrobust.importers.onnx.operators.table import operator


@operator("MatMul")
def _matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b)


@operator("Gemm")
@in_float32
def _gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    product = jnp.tensordot(a, b, (-2 if transA and a.ndim > 1 else -1, 1 if transB else 0))
    product = product if alpha == 1 else alpha * product
    if c is not None and beta:
        product = product + (c if beta == 1 else beta * c)
    return product


@operator("Einsum")
@in_float32
def _einsum(*operands: Array, equation: str) -> Array:
    return jnp.einsum(equation, *operands)


@operator("Dropout", static=("training_mode",))
def _dropout(
    x: Array, ratio: Array | float = 0.5, training_mode: bool = False, *, seed: int = 0
) -> tuple[Array, Array]:
    if training_mode:
        raise InputError("it is in training mode. Export the model in evaluation mode")
    return x, jnp.ones(x.shape, bool)


@operator("BatchNormalization")
def _batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Array, ...]:
    """Weight standardisation, as in an NFNet, is exported in training mode even for inference."""
    if training_mode:
        axes = (0, *range(2, x.ndim)) if spatial else (0,)
        own = jnp.mean(widen(x), axes), jnp.var(widen(x), axes)
        return (
            _batch_normalization(x, scale, bias, *own, epsilon=epsilon)[0],
            (momentum * mean + (1 - momentum) * own[0]).astype(mean.dtype),
            (momentum * variance + (1 - momentum) * own[1]).astype(variance.dtype),
        )
    gain = scale * lax.rsqrt(widen(variance) + epsilon)
    centred = widen(x) - per_channel(mean, x)
    return ((centred * per_channel(gain, x) + per_channel(bias, x)).astype(x.dtype),)


@operator("InstanceNormalization")
def _instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    standard = _standardised(x, range(2, x.ndim), epsilon)[0]
    return standard * per_channel(scale, x) + per_channel(bias, x)


@operator("GroupNormalization")
def _group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    """Before opset 21, `scale` and `bias` have one entry a group."""
    standard = _standardised(x.reshape(len(x), num_groups, -1), [2], epsilon)[0].reshape(x.shape)
    scale, bias = (jnp.repeat(v, x.shape[1] // len(v)) for v in (scale, bias))
    return standard * per_channel(scale, x) + per_channel(bias, x)


@operator("LayerNormalization")
def _layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, Array, Array]:
    standard, mean, gain = _standardised(x, range(axis % x.ndim, x.ndim), epsilon)
    return standard * scale if bias is None else standard * scale + bias, mean, gain


@operator("RMSNormalization")
def _rms_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    power = jnp.mean(widen(x) ** 2, tuple(range(axis % x.ndim, x.ndim)), keepdims=True)
    return (x * lax.rsqrt(power + epsilon)).astype(scale.dtype) * scale


@operator("LRN")
def _local_response_normalization(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    padding = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.ndim)]
    squares = jnp.pad(widen(x) ** 2, padding)
    power = sum(squares[:, start : start + x.shape[1]] for start in range(size))
    return (x / (bias + alpha / size * power) ** beta).astype(x.dtype)


def per_channel(values: Array, like: Array) -> Array:
    """Give `values` trailing axes, so that its first lines up with the channels of `like`."""
    return jnp.reshape(values, values.shape + (1,) * (like.ndim - 1 - values.ndim))


def _standardised(x: Array, axes: Sequence[int], epsilon: float) -> tuple[Array, Array, Array]:
    """`x` with zero mean and unit variance, that mean, and one over the standard deviation."""
    mean = jnp.mean(widen(x), tuple(axes), keepdims=True)
    centred = x - mean
    gain = lax.rsqrt(jnp.mean(centred**2, tuple(axes), keepdims=True) + epsilon)
    return (centred * gain).astype(x.dtype), mean, gain
