"""Runs that span several processes of `jax.distributed`.

Every host runs the same program on the same data, and sends its own devices their share of the
rows. Results come back to every host, so all take the same decisions.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from jaxrobust.errors import InputError

T = TypeVar("T")


def spans_hosts(devices: Sequence[jax.Device]) -> bool:
    """Whether some of the devices belong to another process."""
    return any(device.process_index != jax.process_index() for device in devices)


def scatter(tree: T, sharding: NamedSharding) -> T:
    """Make global arrays from values that every host has."""

    def place(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return jax.device_put(leaf, sharding)
        leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        return jax.make_array_from_callback(leaf.shape, sharding, lambda index: leaf[index])

    return jax.tree.map(place, tree)


def gather(tree: T) -> T:
    """Give every host the whole of each global array. Others are on every host already."""

    def whole(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return multihost_utils.process_allgather(leaf, tiled=True)
        return jax.device_get(leaf)

    return jax.tree.map(whole, tree)


def from_first_host(payload: bytes) -> bytes:
    """Give every host the bytes that the first one has."""
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(payload))))
    if not size:
        return b""
    padded = np.zeros(1 << size.bit_length(), np.uint8)  # Few sizes compile little.
    padded[: len(payload)] = np.frombuffer(payload, np.uint8)
    return multihost_utils.broadcast_one_to_all(padded)[:size].astype(np.uint8).tobytes()


def require_agreement(digests: dict[str, str]) -> None:
    """Refuse, on every host, a run that is not the same on all of them."""
    ours = np.array([int(digest[:7], 16) for digest in digests.values()], np.int32)
    everyone = multihost_utils.process_allgather(ours)
    differing = [name for name, each in zip(digests, everyone.T, strict=True) if np.ptp(each)]
    if differing:
        raise InputError(
            f"The hosts differ in: {', '.join(differing)}. Give each the same arguments and all "
            "of the data. The rows are shared out for you."
        )
