"""Matrix products, convolution, normalisation and attention."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrobust.arrays import widen
from jaxrobust.importers import operations
from jaxrobust.importers.pytorch.graph import Call, Rule
from jaxrobust.importers.pytorch.rules.reductions import safe_softmax

Sizes = Sequence[int]


def per_axis(values: int | Sizes, axes: int) -> list[int]:
    """A setting for each spatial axis, where PyTorch lets one number stand for all."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * axes if len(listed) == 1 else listed


def _affine(
    call: Call, bias: Array, a: Array, b: Array, *, beta: float = 1, alpha: float = 1
) -> Array:
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product if beta == 0 else product + (bias if beta == 1 else beta * bias)


def _convolve(
    x: Array,
    kernel: Array,
    bias: Array | None,
    strides: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Array:
    axes = x.ndim - 2
    options: dict[str, Any] = {
        "strides": per_axis(strides, axes),
        "padding": [(amount, amount) for amount in per_axis(padding, axes)],
        "dilation": per_axis(dilation, axes),
        "groups": groups,
    }
    if not transposed:
        return operations.convolution(x, kernel, bias, **options)
    extra = per_axis(output_padding, axes)
    return operations.transposed_convolution(x, kernel, bias, output_padding=extra, **options)


def _convolution_backward(call: Call, pull: Array, x: Array, kernel: Array, *rest: Any) -> Any:
    settings = rest[1:-1]
    return (
        lambda: jax.vjp(lambda x: _convolve(x, kernel, None, *settings), x)[1](pull)[0],
        lambda: jax.vjp(lambda k: _convolve(x, k, None, *settings), kernel)[1](pull)[0],
        lambda: pull.sum((0, *range(2, pull.ndim))),
    )


def _standardised(x: Array, axes: Sizes, eps: float) -> tuple[Array, Array, Array]:
    x = widen(x)
    mean = jnp.mean(x, tuple(axes), keepdims=True)
    centred = x - mean
    scale = lax.rsqrt(jnp.mean(jnp.square(centred), tuple(axes), keepdims=True) + eps)
    return centred * scale, mean, scale


def _scale_and_shift(x: Array, weight: Array | None, bias: Array | None, shape: Sizes) -> Array:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _statistics(call: Call, *found: Array) -> list[Callable[[], Array]]:
    """A normalisation's further results, which only its backward pass reads."""
    return [
        functools.partial(jnp.resize, array, spec.shape)
        for array, spec in zip(found, call.results[1:], strict=True)
    ]


def _batch_norm(
    call: Call,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    variance: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    channels = (-1, *(1,) * (x.ndim - 2))
    if training:
        y, mean, scale = _standardised(x, (0, *range(2, x.ndim)), eps)
        return _scale_and_shift(y, weight, bias, channels), *_statistics(call, mean, scale)
    scale = lax.rsqrt(widen(variance) + eps)
    gain = scale if weight is None else scale * weight
    shift = -mean * gain if bias is None else bias - mean * gain
    return _scale_and_shift(x, gain, shift, channels), *_statistics(call, mean, scale)


def _layer_norm(call: Call, x: Array, shape: Sizes, weight: Any, bias: Any, eps: float) -> Any:
    y, mean, scale = _standardised(x, range(x.ndim - len(shape), x.ndim), eps)
    return _scale_and_shift(y, weight, bias, shape), *_statistics(call, mean, scale)


def _group_norm(call: Call, x: Array, weight: Any, bias: Any, *settings: Any) -> Any:
    rows, channels, size, groups, eps = settings
    y, mean, scale = _standardised(x.reshape(rows, groups, channels // groups * size), (2,), eps)
    y = _scale_and_shift(y.reshape(x.shape), weight, bias, (-1, *(1,) * (x.ndim - 2)))
    return y, *_statistics(call, mean, scale)


def _weight_norm(call: Call, direction: Array, length: Array, axis: int = 0) -> Any:
    others = tuple(each for each in range(direction.ndim) if each != axis % direction.ndim)
    norm = jnp.sqrt(jnp.sum(jnp.square(widen(direction)), others, keepdims=True))
    return direction * (length / norm), *_statistics(call, norm)


def _attention(
    call: Call,
    query: Array,
    key: Array,
    value: Array,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> Any:
    key, value = (jnp.repeat(x, query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    scores = widen(query @ key.mT) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if causal:
        scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)
    scores = scores if attn_mask is None else scores + attn_mask
    weights = (jax.nn.softmax if attn_mask is None else safe_softmax)(scores, -1)
    return weights.astype(value.dtype) @ value, lambda: jax.nn.logsumexp(scores, -1)


def _attention_backward(call: Call, pull: Array, *args: Any, **options: Any) -> Any:
    def attend(query: Array, key: Array, value: Array) -> Array:
        return _attention(call, query, key, value, *args[5:], **options)[0]

    return jax.vjp(attend, *args[:3])[1](pull)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), lambda call, a, b: a @ b),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _affine),
    "_convolution": lambda call, *args: _convolve(*args[:9]),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "_weight_norm_interface": _weight_norm,
    "convolution": lambda call, *args: _convolve(*args),
    "convolution_backward": _convolution_backward,
    "native_batch_norm": _batch_norm,
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
}
