"""Radii, bounds and masks that differ from row to row."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jaxrobust.arrays import AnyArray, as_array, is_traced
from jaxrobust.errors import InputError

Limits = dict[str, Any]
"""The arrays of a threat's `PerRow` arguments, under "eps", "lower", "upper" and "mask"."""

ARGUMENTS = {"eps": "eps", "lower": "the lower bound", "upper": "the upper bound", "mask": "mask"}
"""What messages call each."""


class PerRow(eqx.Module):
    """Marks a threat's `eps`, a bound or its `mask` as having one entry for each row of `x`.

    Args:
        values: An array whose first axis runs over the rows. Each entry is what the threat would
            take for that row alone: a number, or an array that broadcasts over one example.

    Examples:
        >>> import jaxrobust as jrb
        >>> lengths = np.array([2, 3])
        >>> threat = jrb.Linf(0.1, mask=PerRow(np.arange(4) < lengths[:, None]))
        >>> threat.per_row
        ('mask',)
    """

    values: AnyArray

    def __init__(self, values: ArrayLike) -> None:
        self.values = as_array(values, "PerRow's array")
        if not self.values.ndim or not len(self.values):
            raise InputError(
                f"PerRow needs an entry for each row, but got shape {self.values.shape}. "
                "Give a value that all rows share without PerRow."
            )


def require_same_rows(limits: Limits) -> None:
    """Refuse arrays that disagree about the number of rows."""
    if len({len(values) for values in limits.values()}) > 1:
        counts = ", ".join(f"{ARGUMENTS[name]} has {len(each)}" for name, each in limits.items())
        raise InputError(f"Every PerRow needs one entry for each row of x, but {counts}.")


def envelope(name: str, values: AnyArray) -> AnyArray:
    """The one value that allows all that any row's allows."""
    widest = values.min(0) if name == "lower" else values.max(0)
    return widest if is_traced(widest) else np.asarray(widest)


def rescaled(own: AnyArray, largest: AnyArray, eps: AnyArray) -> AnyArray:
    """A row's radius, once the largest of all rows has been changed to `eps`."""
    xp: Any = np if all(isinstance(v, np.ndarray) for v in (own, largest, eps)) else jnp
    finite = xp.isfinite(largest)
    share = xp.where(finite, own, 0) / xp.where(finite & (largest > 0), largest, 1)
    changed = xp.where(finite, share * xp.where(share > 0, eps, 0), xp.minimum(own, eps))
    return xp.where(eps == largest, own, changed)


def with_rank(values: AnyArray, rank: int, *, has_rows: bool) -> AnyArray:
    """Add axes of length one, so that the array lines up with a batch of that rank."""
    rows, features = (values.shape[:1], values.shape[1:]) if has_rows else ((), values.shape)
    return values.reshape(*rows, *(1,) * (rank - values.ndim), *features)
