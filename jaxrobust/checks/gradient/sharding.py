"""The check's rows are too few to shard, which an Explicit mesh has to be told."""

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array


def whole(array: Array) -> NamedSharding | None:
    """The sharding that gives every device all of an array, if its type says that it is split."""
    sharding = jax.typeof(array).sharding
    return NamedSharding(sharding.mesh, PartitionSpec()) if any(sharding.spec) else None


def replicated(array: Array) -> Array:
    """The array, whole on every device."""
    return jax.reshard(array, whole(array)) if whole(array) else array
