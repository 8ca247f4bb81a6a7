"""Sliding windows as slices, and their transpose, in forms that XLA fuses well on a CPU."""

import itertools
import math
from collections.abc import Callable, Sequence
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

    def scatter(self, share: Callable[[Array], Array], shape: Sequence[int]) -> Array:
        """The transpose of `taps`: add up what each window sends back to each of its offsets.

        Args:
            share: Maps offset numbers to what is sent there. The numbers have a pair of axes for
                each axis of the input, of sizes (1, stride), and the result (windows, stride).
                A number of -1 is outside the window, and must get zero.
            shape: The shape of the array that the window slid over.
        """
        # A window covers a few whole blocks of the stride's size, so each block is one shift.
        blocks = [-(-size // stride) for size, stride in zip(self.sizes, self.strides, strict=True)]
        parts = []
        for block in itertools.product(*map(range, blocks)):
            shifts = [((b, n - 1 - b), (0, 0)) for b, n in zip(block, blocks, strict=True)]
            parts.append(pad(share(self._offset_numbers(block)), list(itertools.chain(*shifts))))
        total = sum(parts[1:], parts[0])
        total = total.reshape([math.prod(total.shape[i : i + 2]) for i in range(0, total.ndim, 2)])
        ends = zip(self.padding, shape, total.shape, strict=True)
        return pad(total, [(-low, length + low - have) for (low, _), length, have in ends])

    def _offset_numbers(self, block: Sequence[int]) -> Array:
        shape = [n for stride in self.strides for n in (1, stride)]
        number, inside = jnp.zeros(shape, jnp.int32), jnp.ones(shape, bool)
        for axis, (size, stride) in enumerate(zip(self.sizes, self.strides, strict=True)):
            at = block[axis] * stride + lax.broadcasted_iota(jnp.int32, shape, 2 * axis + 1)
            number, inside = number * size + at, inside & (at < size)
        return jnp.where(inside, number, -1)


def paired(x: Array) -> Array:
    """Follow each axis with one of size 1, as `Window.scatter` expects."""
    return x.reshape([n for length in x.shape for n in (length, 1)])


def pad(x: Array, padding: Pads, fill: float = 0.0) -> Array:
    """Pad each axis at both ends. A negative amount crops."""
    if not any(low or high for low, high in padding):
        return x
    return lax.pad(x, jnp.asarray(fill, x.dtype), [(low, high, 0) for low, high in padding])
