"""Data that comes as an iterable of batches, such as a PyTorch `DataLoader`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxrobust.arrays import as_array
from jaxrobust.errors import InputError


def read_data(x: Any, y: Any, *, needs_labels: bool = True) -> tuple[Any, Any]:
    """Join batches on the host. An array, a memory map or a tensor is left as it is."""
    if _is_batches(x, y):
        batches = [_on_host(batch) for batch in x]
        if not batches:
            raise InputError("x gave no batches. An iterator can be read only once.")
        if all(map(_is_pair, batches)):
            if y is not None:
                raise InputError("x gives (x, y) batches, so leave y out.")
            batches, y = [batch[0] for batch in batches], _joined([b[1] for b in batches], "y")
        elif _is_stream(y) or (
            isinstance(y, list | tuple) and len(y) == len(batches) and np.ndim(y[0])
        ):
            y = _joined([_on_host(batch) for batch in y], "y")
        x = _joined(batches, "x")
    if y is None and needs_labels:
        raise InputError("y is missing. Pass the labels, or let x give (x, y) batches.")
    return x, y


def _on_host(batch: Any) -> Any:
    """Copy each batch as it comes, since it may be on a device, or its buffer may be used again."""
    if isinstance(batch, list | tuple) and 0 < len(batch) <= 2 and hasattr(batch[0], "shape"):
        return tuple(map(_on_host, batch)) if len(batch) == 2 else _on_host(batch[0])
    if isinstance(batch, Mapping):
        raise InputError(f"A batch is a mapping of {list(batch)}. Give (x, y) pairs in its place.")
    return np.array(as_array(batch, "A batch"))


def _is_stream(value: Any) -> bool:
    whole = isinstance(value, list | tuple | str | bytes | Mapping) or hasattr(value, "shape")
    return isinstance(value, Iterable) and not whole


def _is_pair(batch: Any) -> bool:
    return isinstance(batch, list | tuple) and len(batch) == 2 and hasattr(batch[0], "shape")


def _is_batches(x: Any, y: Any) -> bool:
    """A list of arrays is a list of rows, unless the labels show that it is one of batches."""
    if not (isinstance(x, list | tuple) and x):
        return _is_stream(x)
    if _is_pair(x[0]) and np.ndim(x[0][0]) >= 2:
        return True
    if y is None or isinstance(y, Mapping) or not all(getattr(b, "ndim", 0) >= 2 for b in x):
        return False
    if _is_stream(y) or (
        isinstance(y, list | tuple) and [np.shape(b)[:1] for b in y] == [b.shape[:1] for b in x]
    ):
        return True
    return len(x) != len(y) == sum(map(len, x))


def _joined(arrays: list[np.ndarray], name: str) -> np.ndarray:
    if not all(array.ndim for array in arrays):
        raise InputError(
            f"{name} gives single rows, not batches. Batch them, as a DataLoader does."
        )
    if len(shapes := {array.shape[1:] for array in arrays}) > 1:
        raise InputError(f"The batches of {name} hold rows of different shapes: {sorted(shapes)}.")
    return np.concatenate(arrays)
