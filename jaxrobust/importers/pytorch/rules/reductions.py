"""Sums, extremes, norms and Fourier transforms over axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrobust.arrays import widen
from jaxrobust.importers.pytorch.graph import Call, Rule
from jaxrobust.importers.pytorch.rules.elementwise import cast

Axes = int | Sequence[int] | None


def _axes(x: Array, axes: Axes) -> tuple[int, ...]:
    """PyTorch takes no axes to mean all of them, and lets a scalar have an axis 0."""
    listed = [axes] if isinstance(axes, int) else axes
    return tuple(listed) if listed and x.ndim else tuple(range(x.ndim))


def _reduced(function: Callable[..., Array]) -> Rule:
    def rule(call: Call, x: Array, axes: Axes = None, keepdim: bool = False) -> Array:
        return function(cast(x, call.dtype), _axes(x, axes), keepdims=keepdim)

    return rule


def _position(function: Callable[..., Array]) -> Rule:
    def rule(call: Call, x: Array, axis: int | None = None, keepdim: bool = False) -> Array:
        return function(x, axis if x.ndim else None).reshape(call.shape)

    return rule


def _with_position(extreme: Callable[..., Array], position: Callable[..., Array]) -> Rule:
    def rule(call: Call, *args: Any) -> Any:
        return _reduced(extreme)(call, *args), lambda: _position(position)(call, *args)

    return rule


def _along(function: Callable[..., Array]) -> Rule:
    def rule(call: Call, x: Array, axis: int, half_to_float: bool = False) -> Array:
        x = cast(x, call.dtype)
        narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
        return function(jnp.atleast_1d(x.astype(jnp.float32) if narrow else x), axis).reshape(
            x.shape
        )

    return rule


def safe_softmax(x: Array, axis: int) -> Array:
    """A softmax that gives zeros where everything is masked."""
    masked = jnp.all(jnp.isneginf(x), axis, keepdims=True)
    return jnp.where(masked, 0, jax.nn.softmax(jnp.where(masked, 0, x), axis))


def _root(x: Array, degree: float = 2) -> Array:
    """PyTorch gives a norm, and a standard deviation, a derivative of zero at zero."""
    positive = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(positive) if degree == 2 else positive ** (1 / degree))


def _variance(
    call: Call, x: Array, axes: Axes = None, *, correction: Any = None, keepdim: bool = False
) -> Array:
    return jnp.var(
        x, _axes(x, axes), ddof=1 if correction is None else correction, keepdims=keepdim
    )


def _with_mean(finish: Callable[[Array], Array]) -> Rule:
    def rule(call: Call, x: Array, axes: Axes = None, **options: Any) -> Any:
        mean = jnp.mean(x, _axes(x, axes)).reshape(call.shape)
        return finish(_variance(call, x, axes, **options)), mean

    return rule


def _norm(call: Call, x: Array, order: Any = 2, axes: Axes = None, keepdim: bool = False) -> Array:
    if order == 2 and not jnp.iscomplexobj(x):
        return _root(jnp.sum(jnp.square(widen(x)), _axes(x, axes), keepdims=keepdim))
    sizes = jnp.where(x == 0, 0, jnp.abs(x))
    if order == 0:
        return _reduced(jnp.sum)(call, sizes != 0, axes, keepdim)
    if math.isinf(order):
        return _reduced(jnp.max if order > 0 else jnp.min)(call, sizes, axes, keepdim)
    return _root(_reduced(jnp.sum)(call, sizes**order, axes, keepdim), order)


def _distances(call: Call, a: Array, b: Array, order: float, _: Any) -> Array:
    return _norm(call, a[..., :, None, :] - b[..., None, :, :], order, -1)


def _scaled(y: Array, lengths: Sequence[int], normalisation: int) -> Array:
    """PyTorch's normalisations are none, by the root of the length, and by the length."""
    return y / math.prod(lengths) ** (normalisation / 2) if normalisation else y


def _fft_of_real(call: Call, x: Array, axes: Sequence[int], norm: int, onesided: bool) -> Array:
    y = (jnp.fft.rfftn if onesided else jnp.fft.fftn)(x, axes=axes)
    return _scaled(y, [x.shape[axis] for axis in axes], norm)


def _fft_to_real(call: Call, x: Array, axes: Sequence[int], norm: int, last: int) -> Array:
    lengths = [call.shape[axis] for axis in axes]
    return _scaled(jnp.fft.irfftn(x, lengths, axes, norm="forward"), lengths, norm)


def _fft(call: Call, x: Array, axes: Sequence[int], norm: int, forward: bool) -> Array:
    y = jnp.fft.fftn(x, axes=axes) if forward else jnp.fft.ifftn(x, axes=axes, norm="forward")
    return _scaled(y, [x.shape[axis] for axis in axes], norm)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("amax", "max.default"), _reduced(jnp.max)),
    **dict.fromkeys(("amin", "min.default"), _reduced(jnp.min)),
    **dict.fromkeys(("sum", "prims::sum"), _reduced(jnp.sum)),
    "_cdist_forward": _distances,
    "_fft_c2c": _fft,
    "_fft_c2r": _fft_to_real,
    "_fft_r2c": _fft_of_real,
    "_log_softmax": _along(jax.nn.log_softmax),
    "_safe_softmax": _along(safe_softmax),
    "_softmax": _along(jax.nn.softmax),
    "all": _reduced(jnp.all),
    "any": _reduced(jnp.any),
    "argmax": _position(jnp.argmax),
    "argmin": _position(jnp.argmin),
    "cumprod": _along(jnp.cumprod),
    "cumsum": _along(jnp.cumsum),
    "linalg_vector_norm": _norm,
    "logsumexp": _reduced(jax.nn.logsumexp),
    "max.dim": _with_position(jnp.max, jnp.argmax),
    "mean": _reduced(jnp.mean),
    "min.dim": _with_position(jnp.min, jnp.argmin),
    "prod": _reduced(jnp.prod),
    "std.correction": lambda call, *args, **options: _root(_variance(call, *args, **options)),
    "std_mean.correction": _with_mean(_root),
    "var.correction": _variance,
    "var_mean.correction": _with_mean(lambda variance: variance),
}
