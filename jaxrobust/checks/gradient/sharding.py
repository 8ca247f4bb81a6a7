"""The check's few rows are too few to shard, which an Explicit mesh has to be told."""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree


def replicated(tree: PyTree) -> PyTree:
    """The same arrays, whole on every device."""
    return jax.tree.map(lambda a: jax.reshard(a, to) if (to := _whole(a)) else a, tree)


def gather_rows(tree: PyTree, rows: Array) -> PyTree:
    """Some rows of every leaf, whole on every device. No other row moves."""
    return jax.tree.map(lambda a: jax.numpy.asarray(a).at[rows].get(out_sharding=_whole(a)), tree)


def _whole(array: Any) -> NamedSharding | None:
    sharding = jax.typeof(array).sharding
    return NamedSharding(sharding.mesh, PartitionSpec()) if any(sharding.spec) else None
