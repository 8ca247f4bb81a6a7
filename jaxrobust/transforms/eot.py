"""Expectation over transformation (Athalye et al. 2018, arXiv 1802.00420)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import as_key, count, widen

RandomLoss = Callable[[Array, PRNGKeyArray], Array]


def eot(loss_fn: RandomLoss, samples: int, *, chunk: int = 8) -> RandomLoss:
    """Turn `loss_fn(x, key)` into its mean over `samples` draws.

    It averages losses, not logits, and is for steering a search: verdicts come from the real
    model. Draws are vmapped `chunk` at a time, so memory does not grow with `samples`, under
    `jax.grad` too. The price is a second forward pass for each draw of a gradient that needs
    several chunks. Draw i uses `fold_in(key, i)`, whatever the chunk.

    Examples:
        >>> noisy = lambda x, key: (x + jax.random.normal(key)) ** 2
        >>> round(float(jax.grad(eot(noisy, 10_000))(3.0, jax.random.key(0))))
        6
    """
    samples = int(count(samples, "samples"))
    chunk = min(int(count(chunk, "chunk")), samples)
    chunks, left = divmod(samples, chunk)

    def expected(x: Array, key: PRNGKeyArray) -> Array:
        key = as_key(key)

        def total(first: Array | int, size: int) -> Array:
            draws = first + jnp.arange(size)
            losses = jax.vmap(lambda draw: loss_fn(x, jax.random.fold_in(key, draw)))(draws)
            return jnp.sum(widen(losses), axis=0)

        if chunks == 1:
            summed = total(0, chunk)
        else:
            # Recomputing a chunk in the backward pass keeps its activations from being stored.
            recomputed = jax.checkpoint(lambda first: total(first, chunk), prevent_cse=False)
            zero = jnp.zeros_like(jax.eval_shape(recomputed, 0))
            firsts = jnp.arange(chunks) * chunk
            summed, _ = jax.lax.scan(lambda acc, i: (acc + recomputed(i), None), zero, firsts)
        return (summed + total(chunks * chunk, left) if left else summed) / samples

    return expected
