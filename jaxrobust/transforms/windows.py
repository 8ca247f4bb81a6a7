"""Sliding windows as slices, and their transpose, in forms that XLA fuses well on a CPU."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

Pads = Sequence[tuple[int, int]]


class Window(NamedTuple):
    """A window that slides over every axis of an array."""

    sizes: Sequence[int]
    strides: Sequence[int]
    padding: Pads

    def taps(self, x: Array, fill: float = 0.0) -> list[Array]:
        """For each offset in row-major order, the value that every window sees there."""
        x = pad(x, self.padding, fill)
        spare = [length - size + 1 for length, size in zip(x.shape, self.sizes, strict=True)]
        return [
            lax.slice(x, at, [a + n for a, n in zip(at, spare, strict=True)], self.strides)
            for at in itertools.product(*map(range, self.sizes))
        ]

    def scatter(self, shares: Sequence[Array], shape: Sequence[int]) -> Array:
        """The transpose of `taps`: add up what each offset is sent, in an array of `shape`."""
        # Axis by axis, from the last: offsets that differ only along it are neighbours in the list.
        for axis in reversed(range(len(shape))):
            size = self.sizes[axis]
            groups = (shares[at : at + size] for at in range(0, len(shares), size))
            shares = [self._scatter_along(axis, group, shape[axis]) for group in groups]
        return shares[0]

    def _scatter_along(self, axis: int, shares: Sequence[Array], length: int) -> Array:
        stride, low = self.strides[axis], self.padding[axis][0]
        last = (len(shares) - 1) // stride

        def padded(x: Array, before: int, after: int) -> Array:
            return pad(x, [(before, after) if each == axis else (0, 0) for each in range(x.ndim)])

        shifted = [padded(x, n // stride, last - n // stride) for n, x in enumerate(shares)]
        zeros = jnp.zeros_like(shifted[0])
        total = interleaved([sum(shifted[phase::stride], zeros) for phase in range(stride)], axis)
        return padded(total, -low, length + low - total.shape[axis])


def interleaved(phases: Sequence[Array], axis: int) -> Array:
    """One entry of each array in turn, along an axis."""
    # XLA writes out a concatenation along the last axis. It fuses other forms, unvectorised.
    shape = phases[0].shape
    joined = jnp.concatenate([phase.reshape(*shape[: axis + 1], -1) for phase in phases], axis=-1)
    return joined.reshape(*shape[:axis], -1, *shape[axis + 1 :])


def pad(x: Array, padding: Pads, fill: float = 0.0) -> Array:
    """Pad each axis at both ends. A negative amount crops."""
    if not any(low or high for low, high in padding):
        return x
    return lax.pad(x, jnp.asarray(fill, x.dtype), [(low, high, 0) for low, high in padding])
