"""Expectation over transformation (Athalye et al. 2018, arXiv 1802.00420)."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxrobust.arrays import as_key, count, is_traced, widen
from jaxrobust.errors import InputError

T = TypeVar("T")


def eot(fn: Callable[..., T], samples: ArrayLike, *, chunk: int = 8) -> Callable[..., T]:
    """Turn `fn(*arguments, key)` into its mean over `samples` draws. It may give any pytree.

    It is for steering a search: verdicts come from the real model. Draws are vmapped `chunk` at a
    time, so memory does not grow with `samples`, under `jax.grad` too. The price is a second
    forward pass for each draw of a gradient that needs several chunks. Draw i uses
    `fold_in(key, i)`, whatever the chunk. If `samples` is traced, draws are taken one by one, and
    `jax.grad` must be inside: `eot(jax.grad(fn), samples)`.

    Examples:
        >>> noisy = lambda x, key: (x + jax.random.normal(key)) ** 2
        >>> round(float(jax.grad(eot(noisy, 10_000))(3.0, jax.random.key(0))))
        6
    """
    draws = count(samples, "samples")
    width = 1 if is_traced(draws) else min(int(count(chunk, "chunk")), int(draws))

    def expected(*arguments: Any, **options: Any) -> T:
        by_name = "key" in options
        if not (by_name or arguments):
            raise InputError("The function that eot gives takes a key as its last argument.")
        key = as_key(options["key"] if by_name else arguments[-1])

        def one(draw: Array) -> T:
            own = jax.random.fold_in(key, draw)
            if by_name:
                return fn(*arguments, **options | {"key": own})
            return fn(*arguments[:-1], own, **options)

        def total(first: ArrayLike, size: int) -> T:
            each = jax.vmap(one)(jnp.arange(size, dtype=jnp.int32) + jnp.int32(first))
            return jax.tree.map(lambda leaf: _as_float(leaf).sum(0), each)

        summed = _sum_in_chunks(total, draws, width)
        return jax.tree.map(lambda leaf: leaf / jnp.asarray(draws, leaf.dtype), summed)

    return expected


def _sum_in_chunks(total: Callable[[ArrayLike, int], T], draws: Any, width: int) -> T:
    if not is_traced(draws) and draws == width:
        return total(0, width)
    # Computing a chunk again in the backward pass keeps its activations from being stored.
    chunk = jax.checkpoint(lambda number: total(number * width, width), prevent_cse=False)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(chunk, 0))
    chunks = draws if is_traced(draws) else int(draws) // width
    summed = lax.fori_loop(0, chunks, lambda n, so_far: _add(so_far, chunk(n)), zeros)
    if not is_traced(draws) and (left := int(draws) % width):
        return _add(summed, total(chunks * width, left))
    return summed


def _add(a: T, b: T) -> T:
    return jax.tree.map(jnp.add, a, b)


def _as_float(values: Array) -> Array:
    """The mean of flags or counts is a float too."""
    return widen(values if jnp.issubdtype(values.dtype, jnp.inexact) else jnp.float32(values))
