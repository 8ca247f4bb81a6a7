"""Comparing attacks on a goal's metric, by how much worse than on the clean inputs they make it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrobust.arrays import is_traced

TOLERANCE, STRICT_TOLERANCE = 0.1, 0.01
"""What a check's attack may add to the harm, as a share of what the search added."""
_ROUNDING = 1e-4

Harm = Float[Array, " rows"]


def excess(harm: Any, over: Any) -> Any:
    """By how much each row's harm is above another, or zero if by no more than rounding."""
    xp: Any = jnp if is_traced((harm, over)) else np
    known = xp.isfinite(harm) & xp.isfinite(over)
    harm, over = (xp.where(known, values, 0).astype(np.float32) for values in (harm, over))
    return xp.where(harm - over > _ROUNDING * abs(over), harm - over, 0)


def is_material(gain: Harm, damage: Harm, strict: bool = False) -> Any:
    """Whether gains move the mean by more than the tolerance. Of several rows, one is let off."""
    if strict:
        return gain.sum() > STRICT_TOLERANCE * damage.sum()
    several = ((gain > 0) | (damage > 0)).sum() > 1
    return gain.sum() - several * gain.max() > TOLERANCE * damage.sum()


class Comparison(NamedTuple):
    """How much worse than on clean inputs two attacks made a metric, as means over some rows."""

    ours: float
    theirs: float

    @classmethod
    def of(cls, ours: Any, theirs: Any, clean: Any, rows: Any) -> "Comparison":
        """From each row's three harms."""
        n = max(int(rows.sum()), 1)
        return cls(*(float(excess(harm, clean)[rows].sum()) / n for harm in (ours, theirs)))
