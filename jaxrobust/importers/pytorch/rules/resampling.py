"""Pooling, resizing and patches."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.importers import operations, resize
from jaxrobust.importers.pytorch.graph import Call, Rule
from jaxrobust.importers.pytorch.rules.layers import per_axis
from jaxrobust.importers.pytorch.tensors import Spec

Sizes = Sequence[int]

_SMALL_IMAGE = 128


def _window(axes: int, sizes: Sizes, strides: Sizes, padding: Any, dilation: Any) -> dict[str, Any]:
    return {
        "sizes": per_axis(sizes, axes),
        "strides": per_axis(strides or sizes, axes),
        "padding": [(amount, amount) for amount in per_axis(padding, axes)],
        "dilation": per_axis(dilation, axes),
    }


def _max_pool(
    axes: int,
    call: Call,
    x: Array,
    sizes: Sizes,
    strides: Sizes = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    window = _window(axes, sizes, strides, padding, dilation)

    def winners() -> Array:
        space = x.shape[-axes:]
        room = [
            (low, high + s)
            for (low, high), s in zip(window["padding"], window["strides"], strict=True)
        ]
        places = jnp.broadcast_to(jnp.arange(math.prod(space)).reshape(space), x.shape)
        values, places = (
            jnp.stack(
                operations.window_taps(
                    operations.pad(array, room, value=fill),
                    window["sizes"],
                    window["strides"],
                    window["dilation"],
                )
            )
            for array, fill in ((x.astype(float), -np.inf), (places, 0))
        )
        found = jnp.take_along_axis(places, jnp.argmax(values, 0, keepdims=True), 0)[0]
        return found[tuple(map(slice, call.shape))]

    return operations.max_pool(x, **window, ceil_mode=ceil_mode), winners


def _average_pool(
    axes: int,
    call: Call,
    x: Array,
    sizes: Sizes,
    strides: Sizes = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Array:
    window = _window(axes, sizes, strides, padding, 1)
    options: dict[str, Any] = {"count_padding": count_padding, "divisor": divisor}
    return operations.average_pool(x, **window, ceil_mode=ceil_mode, **options)


def _bins(length: int, count: int) -> list[tuple[int, int]]:
    """The stretch of the input that each output of an adaptive pool covers."""
    return [(at * length // count, -(-(at + 1) * length // count)) for at in range(count)]


def _adaptive_average_pool(call: Call, x: Array, sizes: Sizes) -> Array:
    for axis, count in enumerate(sizes, start=x.ndim - len(sizes)):
        starts, ends = np.array(_bins(x.shape[axis], count)).T[..., None]
        inside = (starts <= np.arange(x.shape[axis])) & (np.arange(x.shape[axis]) < ends)
        x = resize.mix(x, axis, inside / (ends - starts))
    return x


def _adaptive_max_pool(call: Call, x: Array, sizes: Sizes) -> Any:
    def winners() -> Array:
        raise NotImplementedError("the indices of an adaptive pool")

    for axis, count in enumerate(sizes, start=x.ndim - len(sizes)):
        bins = _bins(x.shape[axis], count)
        x = jnp.stack([jax.lax.slice_in_dim(x, *ends, axis=axis).max(axis) for ends in bins], axis)
    return x, winners


def _step(length: int, count: int, scale: float | None) -> np.float32:
    """The distance between output pixels, in the precision with which PyTorch places them."""
    return np.float32(1 / scale) if scale else np.float32(length) / np.float32(count)


def _nearest(offset: float, call: Call, x: Array, sizes: Sizes, *scales: float | None) -> Array:
    # PyTorch's kernel for small images ignores a scale that keeps or doubles the size.
    is_small_image = not offset and len(sizes) == 2 and sum(sizes) <= _SMALL_IMAGE
    for axis, (count, scale) in enumerate(itertools.zip_longest(sizes, scales), start=2):
        if is_small_image and count in (x.shape[axis], 2 * x.shape[axis]):
            scale = None
        places = (np.arange(count, dtype=np.float32) + offset) * _step(x.shape[axis], count, scale)
        x = resize.nearest(x, axis, np.floor(places))
    return x


def _interpolate(
    kernel: Any, antialias: bool, call: Call, x: Array, sizes: Sizes, corners: bool, *scales: Any
) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise NotImplementedError("interpolating integers")
    for axis, (count, scale) in enumerate(itertools.zip_longest(sizes, scales), start=2):
        length, at = x.shape[axis], np.arange(count, dtype=np.float32)
        step = (
            _step(length - 1, max(count - 1, 1), None) * (count > 1)
            if corners
            else _step(length, count, scale)
        )
        places = at * step if corners and not antialias else (at + 0.5) * step - 0.5
        if count == length and (antialias or kernel == "linear"):
            continue
        options: dict[str, Any] = {"cubic_coefficient": -0.5, "stretch": max(float(step), 1.0)}
        options = options | {"exclude_outside": True} if antialias else {}
        x = resize.interpolate(x, axis, places, kernel, **options)
    return x


def _patches(
    call: Call, x: Array, sizes: Sizes, dilation: Sizes, padding: Sizes, strides: Sizes
) -> Array:
    x = operations.pad(x, [(amount, amount) for amount in padding])
    return jnp.stack(operations.window_taps(x, sizes, strides, dilation), axis=-3).reshape(
        call.shape
    )


def _pulled_back(forward: Rule, call: Call, pull: Array, x: Array, *settings: Any) -> Array:
    """A backward operator, as the derivative of the forward one at `x`."""

    def first(x: Array) -> Array:
        results = forward(call._replace(results=[Spec(pull.shape, pull.dtype)]), x, *settings)
        return results[0] if isinstance(results, tuple) else results

    return jax.vjp(first, x)[1](pull)[0]


def _resize_backward(
    forward: Rule, call: Call, pull: Array, sizes: Sizes, _: Any, *rest: Any
) -> Array:
    return _pulled_back(forward, call, pull, jnp.zeros(call.shape, call.dtype), sizes, *rest)


def _max_pool_backward(axes: int, call: Call, pull: Array, x: Array, *settings: Any) -> Array:
    return _pulled_back(functools.partial(_max_pool, axes), call, pull, x, *settings[:-1])


def _fold(call: Call, patches: Array, _: Sizes, *settings: Any) -> Array:
    return _pulled_back(_patches, call, patches, jnp.zeros(call.shape, call.dtype), *settings)


_RESIZES: dict[str, Rule] = {
    **{f"upsample_nearest{n}d": functools.partial(_nearest, 0.0) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": functools.partial(_nearest, 0.5) for n in (1, 2, 3)},
    "upsample_linear1d": functools.partial(_interpolate, "linear", False),
    "upsample_bilinear2d": functools.partial(_interpolate, "linear", False),
    "upsample_trilinear3d": functools.partial(_interpolate, "linear", False),
    "upsample_bicubic2d": functools.partial(_interpolate, "cubic", False),
    "_upsample_bilinear2d_aa": functools.partial(_interpolate, "linear", True),
    "_upsample_bicubic2d_aa": functools.partial(_interpolate, "cubic", True),
}


def _pools(n: int) -> dict[str, Rule]:
    average = functools.partial(_average_pool, n)
    return {
        f"_adaptive_avg_pool{n}d": _adaptive_average_pool,
        f"_adaptive_avg_pool{n}d_backward": lambda call, pull, x: _pulled_back(
            _adaptive_average_pool, call, pull, x, pull.shape[-n:]
        ),
        f"adaptive_max_pool{n}d": _adaptive_max_pool,
        f"avg_pool{n}d": average,
        f"avg_pool{n}d_backward": functools.partial(_pulled_back, average),
        f"max_pool{n}d_with_indices": functools.partial(_max_pool, n),
        f"max_pool{n}d_with_indices_backward": functools.partial(_max_pool_backward, n),
    }


RULES: dict[str, Rule] = {
    **_pools(2),
    **_pools(3),
    **{f"{name}.default": rule for name, rule in _RESIZES.items()},
    **{f"{name}_backward": functools.partial(_resize_backward, r) for name, r in _RESIZES.items()},
    "col2im": _fold,
    "im2col": _patches,
}
