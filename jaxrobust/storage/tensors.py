"""Named arrays in the form that safetensors takes, and digests of them."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

Arrays = dict[str, np.ndarray]

_BFLOAT16 = ":bfloat16"
_BLOCK = 1 << 22


def pack(arrays: Mapping[str, Any]) -> Arrays:
    """Make each array contiguous. NumPy has no bfloat16, so that is stored as its bits."""
    packed = {}
    for name, value in arrays.items():
        array = np.asarray(value, order="C")
        narrow = array.dtype == jnp.bfloat16
        packed[name + _BFLOAT16 * narrow] = array.view(np.uint16) if narrow else array
    return packed


def unpack(packed: Mapping[str, np.ndarray]) -> Arrays:
    """Undo `pack`."""
    return {
        name.removesuffix(_BFLOAT16): array.view(jnp.bfloat16)
        if name.endswith(_BFLOAT16)
        else array
        for name, array in packed.items()
    }


def as_bytes(text: str) -> np.ndarray:
    """Text as an array, to store beside others."""
    return np.frombuffer(text.encode(), np.uint8)


def as_text(array: np.ndarray) -> str:
    """Undo `as_bytes`."""
    return array.tobytes().decode()


def digest(tree: Any) -> str:
    """The SHA-256 of a pytree's arrays, with their shapes and dtypes, and of its other leaves."""
    summed = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        if not isinstance(leaf, jax.Array | np.ndarray):
            summed.update(repr(leaf).encode() + b"\0")
            continue
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            leaf = multihost_utils.process_allgather(leaf, tiled=True)
        array = np.atleast_1d(leaf)
        summed.update(f"{array.dtype}{leaf.shape}".encode())
        rows = max(_BLOCK * len(array) // max(array.nbytes, 1), 1)
        for start in range(0, len(array), rows):
            summed.update(array[start : start + rows].tobytes())
    return summed.hexdigest()
