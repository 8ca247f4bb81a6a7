"""Copies of the user's arrays, which no later change to their source can reach."""

import contextlib
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxrobust.storage import files

T = TypeVar("T")

_MOST_BYTES_IN_MEMORY = 16 << 20


def private(tree: T, folder: str | Path | None = None) -> T:
    """Copy each array. A large one goes to a scratch file, in `folder` if there is one.

    A read-only array is copied too: it may be a view of a frame, a tensor or a file.
    """
    return jax.tree.map(lambda leaf: _private(np.asarray(leaf), folder), tree)


def _private(array: np.ndarray, folder: str | Path | None) -> np.ndarray:
    if _is_scratch(array):
        return array
    if array.nbytes > _MOST_BYTES_IN_MEMORY:
        with contextlib.suppress(OSError):  # With no room on disk, there may be some in memory.
            return _on_disk(array, folder)
    return np.array(array)


def _on_disk(array: np.ndarray, folder: str | Path | None) -> np.ndarray:
    rows = max(_MOST_BYTES_IN_MEMORY // array[0].nbytes, 1)
    with files.scratch(folder) as file:
        for start in range(0, len(array), rows):
            file.write(array[start : start + rows].tobytes())
        file.flush()
        return np.asarray(np.memmap(file, array.dtype, "r", shape=array.shape))


def _is_scratch(array: Any) -> bool:
    """Whether it is a read-only map of a file that has no name, so that nothing can write to it."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return isinstance(array, np.memmap) and array.mode == "r" and array.filename is None
