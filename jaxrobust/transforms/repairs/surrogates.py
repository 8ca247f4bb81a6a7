"""Smooth stand-ins for single operations. Widths are fractions of a row's RMS."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrobust.arrays import widen
from jaxrobust.transforms.bpda import held_constant

_HUGE = 1e15
_SATURATED_SQUASH, _SATURATED_GAP, _MASKED_GAP = 10.0, 14.0, 1e6
_LOWEST = {"logistic": 0.0, "tanh": -1.0, "erf": -1.0}


class Softener(NamedTuple):
    """The width of every surrogate, and the batch size, so that no RMS mixes rows."""

    width: Array | float
    rows: int

    def rms(self, values: Array) -> Array:
        """Each row's RMS, without derivative. Infinite entries, as from a mask, are left out."""
        axes = tuple(range(values.shape[:1] == (self.rows,), values.ndim))
        finite = jnp.where(jnp.abs(values) < _HUGE, values, 0)
        return held_constant(jnp.sqrt(jnp.mean(finite**2, axes, keepdims=True) + 1e-30))

    def step(self, distance: Array) -> Array:
        """From 0 to 1 as `distance` passes zero. Its tails are heavy, so far entries count too."""
        distance = jnp.clip(jnp.nan_to_num(widen(distance)), -_HUGE, _HUGE)
        return 0.5 + 0.5 * distance / (jnp.abs(distance) + self.width * self.rms(distance))

    def bump(self, gap: Array) -> Array:
        """1 where `gap` is zero. It reaches the nearest other value, in a row that has a zero."""
        gap = jnp.clip(jnp.nan_to_num(widen(gap)), -_HUGE, _HUGE)
        axes = tuple(range(gap.shape[:1] == (self.rows,), gap.ndim))
        nearest = jnp.min(jnp.where(gap == 0, _HUGE, jnp.abs(gap)), axes, keepdims=True)
        width = held_constant(jnp.maximum(nearest, self.width * self.rms(gap)))
        return jnp.any(gap == 0, axes, keepdims=True) / (1 + (gap / width) ** 2)

    def squash(self, name: str, x: Array, exact: Array) -> Array:
        """A sigmoid whose inputs are so large that it is a step, or else the sigmoid itself."""
        soft = _LOWEST[name] + (1 - _LOWEST[name]) * self.step(x)
        return jnp.where(self.rms(widen(x)) > _SATURATED_SQUASH, soft, exact)

    def choice(self, scores: Array, axis: int) -> Array:
        """A soft argmax, as weights along a last axis."""
        scores = jnp.clip(widen(scores), -_HUGE, _HUGE)
        spread = self.rms(scores - jnp.max(scores, axis, keepdims=True))
        return jax.nn.softmax(jnp.moveaxis(scores / (self.width * spread), axis, -1))

    def ranks(self, x: Array, ordered: Array, axis: int) -> Array:
        """Each sorted entry as a mean of the entries that are nearly tied with it."""
        x, ordered = (jnp.moveaxis(widen(values), axis, -1) for values in (x, ordered))
        gaps = ordered[..., :, None] - x[..., None, :]
        weights = 1 / (1 + (gaps / (self.width * self.rms(gaps))) ** 2)
        weights = held_constant(weights / jnp.sum(weights, -1, keepdims=True))
        return jnp.moveaxis(jnp.sum(weights * x[..., None, :], -1), -1, axis)

    def table_slope(self, look_up: Callable[[Array], Array], index: Array, size: int) -> Array:
        """A table's slope, over a stretch that is long enough to span the steps of a staircase."""
        reach = jnp.maximum(jnp.round(jnp.maximum(self.width, 0.1) * size / 2), 1).astype(jnp.int32)
        index = index.astype(jnp.int32)
        ends = jnp.minimum(index + reach, size - 1), jnp.maximum(index - reach, 0)
        return (widen(look_up(ends[0])) - widen(look_up(ends[1]))) / (2 * reach)


def cooled_softmax(scores: Array, axes: Sequence[int]) -> Array:
    """A softmax whose scores are scaled down wherever one of them has taken all the weight."""
    scores = jnp.maximum(widen(scores), -_HUGE)
    top = jnp.max(scores, axes, keepdims=True)
    gap = top - jnp.max(jnp.where(scores < top, scores, -_HUGE), axes, keepdims=True)
    scale = jnp.where((gap > _SATURATED_GAP) & (gap < _MASKED_GAP), gap / 2, 1)
    return jax.nn.softmax(scores / held_constant(scale), tuple(axes))


def bin_position(edges: Array, x: Array) -> Array:
    """Where `x` lies among sorted edges, on a straight line from the first to the last."""
    span = widen(edges[-1] - edges[0])
    return 0.5 + (widen(x) - edges[0]) * max(len(edges) - 1, 1) / jnp.where(span > 0, span, 1)
