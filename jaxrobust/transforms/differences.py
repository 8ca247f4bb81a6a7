"""Batched central differences."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxrobust.arrays import AnyArray, as_array, count, is_traced, widen
from jaxrobust.errors import InputError


def central_differences(
    f: Callable[[Float[Array, "rows *features"]], Float[Array, " rows"]],
    x: Float[Array, "rows *features"],
    coordinates: Int[Array, "rows probes"] | Float[Array, "rows probes *features"],
    step: ArrayLike,
    *,
    chunk: int = 256,
) -> Float[Array, "rows probes"]:
    """Estimate derivatives as (f(x + h v) - f(x - h v)) / 2h, with two passes for each.

    Matmuls run at the highest precision, and a coordinate's divisor is the step that was really
    taken after rounding. A step that rounds away, or an index out of range under a trace, gives
    NaN.

    Args:
        f: Maps a batch to one number a row. It always sees the rows in the order of `x`, so it may
            close over their labels.
        x: The points to differentiate at.
        coordinates: Flat feature indices of shape (rows, probes), or float directions of shape
            (rows, probes, *features).
        step: h: a number, or an array that broadcasts to (rows, probes).
        chunk: About how many rows go through `f` at once.

    Examples:
        >>> f = lambda x: jnp.sum(x**2, axis=1)
        >>> central_differences(f, jnp.array([[1.0, 2.0]]), jnp.array([[0, 1]]), 0.5).tolist()
        [[2.0, 4.0]]
    """
    x, probes = jnp.asarray(as_array(x, "x")), as_array(coordinates, "coordinates")
    steps = as_array(step, "step")
    _check(x, probes, steps)
    rows, size = len(x), x[0].size
    steps = jnp.broadcast_to(steps, probes.shape[:2]).astype(x.dtype)
    by_index = jnp.issubdtype(probes.dtype, jnp.integer)

    def difference(probe_and_step: tuple[Array, Array]) -> Array:
        probe, h = probe_and_step
        direction = jax.nn.one_hot(probe, size, dtype=x.dtype) if by_index else probe
        move = (h[:, None] * direction.reshape(rows, size).astype(x.dtype)).reshape(x.shape)
        points = jnp.stack([x + move, x - move])
        with jax.default_matmul_precision("highest"):
            values = widen(jax.vmap(f)(points))
        if values.shape != (2, rows):
            raise InputError(f"f must give one number a row, ({rows},): got {values.shape[1:]}.")
        taken = (widen(points[0]) - widen(points[1])).reshape(rows, size).sum(1)
        return (values[0] - values[1]) / (taken if by_index else 2 * widen(h))

    batch = min(max(1, int(count(chunk, "chunk")) // (2 * rows)), probes.shape[1])
    return jax.lax.map(difference, (jnp.swapaxes(probes, 0, 1), steps.T), batch_size=batch).T


def _check(x: Array, probes: AnyArray, steps: AnyArray) -> None:
    if x.ndim < 1 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise InputError(f"x must be a batch of floats: got {x.dtype} with shape {x.shape}.")
    by_index = jnp.issubdtype(probes.dtype, jnp.integer)
    features = () if by_index else x.shape[1:]
    if probes.ndim < 2 or not probes.size or probes.shape != (len(x), probes.shape[1], *features):
        raise InputError(
            f"coordinates must be integer indices of shape ({len(x)}, probes), or float directions "
            f"of shape ({len(x)}, probes, *{x.shape[1:]}): got {probes.dtype} {probes.shape}."
        )
    size = int(np.prod(x.shape[1:]))
    if by_index and not is_traced(probes):
        indices = np.asarray(probes)
        if indices.min() < 0 or indices.max() >= size:
            raise InputError(
                f"coordinates run from {indices.min()} to {indices.max()}, but an example has "
                f"{size} features, 0 to {size - 1}."
            )
    if not is_traced(steps) and not (np.asarray(steps) > 0).all():
        raise InputError(f"step must be above zero: got {steps}.")
