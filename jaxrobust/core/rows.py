"""What each row has of its own, and the random draws that follow from its id."""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray, PyTree

from jaxrobust.arrays import AnyArray, as_array, is_traced
from jaxrobust.errors import InputError
from jaxrobust.models.context import first_row
from jaxrobust.objectives.rule import Aim
from jaxrobust.threats.per_row import Limits


class Rows(NamedTuple):
    """What each row has of its own, as a pytree that moves as one.

    Attributes:
        x: The clean inputs. On the host, all these are NumPy arrays.
        aim: Labels and targets.
        ids: What each row's random draws are derived from.
        real: False for rows that are left alone, such as padding that gives each device as many.
        context: What the model takes beside `x`. See `Model.given`.
        limits: Each row's own radius, bounds or mask. See `Threat.at`.
    """

    x: Any
    aim: Aim
    ids: Int[Array, " rows"]
    real: Bool[Array, " rows"]
    context: PyTree = None
    limits: Limits = {}  # noqa: RUF012

    @property
    def first_context(self) -> PyTree:
        """What to bind a model to that is only traced, for batches of any size."""
        return first_row(self.context)

    def padded(self, size: int) -> "Rows":
        """With the last row repeated up to `size`."""
        if not (extra := size - len(self.ids)):
            return self

        def extend(leaf: AnyArray) -> AnyArray:
            xp: ModuleType = np if isinstance(leaf, np.ndarray) else jnp
            return xp.pad(leaf, [(0, extra)] + [(0, 0)] * (leaf.ndim - 1), mode="edge")

        extended = jax.tree.map(extend, self)
        return extended._replace(real=extended.real & (np.arange(size) < len(self.ids)))


def row_keys(key: PRNGKeyArray, ids: AnyArray, *path: ArrayLike) -> PRNGKeyArray:
    """One key for each row, from its id and further numbers, and nothing else."""

    def derive(numbers: Array) -> PRNGKeyArray:
        # As a loop, the hash is compiled once and not once for each number.
        return jax.lax.scan(lambda k, n: (jax.random.fold_in(k, n), None), key, numbers)[0]

    return jax.vmap(derive)(jnp.stack(jnp.broadcast_arrays(ids, *path), axis=1, dtype=jnp.int32))


def read_ids(row_ids: ArrayLike | None, rows: int) -> Any:
    """Each row's id, by default its position."""
    ids = as_array(np.arange(rows) if row_ids is None else row_ids, "row_ids")
    in_range = is_traced(ids) or (ids.size and 0 <= np.min(ids) <= np.max(ids) < 2**31)
    if ids.shape != (rows,) or ids.dtype.kind not in "iu" or not in_range:
        raise InputError(
            f"row_ids must be {rows} integers from 0 to 2**31 - 1, one for each row of x: "
            f"got {ids.dtype} with shape {ids.shape}."
        )
    return ids.astype(np.int32)
