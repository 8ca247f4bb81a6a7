"""Data that comes as an iterable of batches, such as a PyTorch `DataLoader`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrobust.arrays import as_array
from jaxrobust.errors import InputError
from jaxrobust.storage import files


def read_data(
    x: Any, y: Any, *, needs_labels: bool = True, folder: str | Path | None = None
) -> tuple[Any, Any]:
    """Write batches to a scratch file as they come, and map it. Any array is left as it is."""
    if _is_batches(x, y):
        labels: list[np.ndarray] = []
        heads: list[np.ndarray] = []
        with files.scratch(folder) as file:
            for batch in map(_on_host, x):
                if _is_pair(batch):
                    batch, label = batch
                    labels.append(label)
                if batch.dtype.kind == "f":
                    batch = batch.astype(jax.dtypes.canonicalize_dtype(batch.dtype), copy=False)
                heads.append(batch[:0].copy() if batch.ndim else batch)
                _require_alike([heads[0], heads[-1]], "x", same_dtype=True)
                file.write(batch.tobytes())
            if not file.tell():
                raise InputError("x gave no batches. An iterator can be read only once.")
            file.flush()
            x = np.memmap(file, heads[0].dtype, "r").reshape(-1, *heads[0].shape[1:])
        if labels and y is not None:
            raise InputError("x gives (x, y) batches, so leave y out.")
        if _is_stream(y) or (
            isinstance(y, list | tuple) and len(y) == len(heads) and np.ndim(y[0])
        ):
            labels = [_on_host(batch) for batch in y]
        if labels:
            _require_alike(labels, "y")
            y = np.concatenate(labels)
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


def _require_alike(arrays: list[np.ndarray], name: str, same_dtype: bool = False) -> None:
    if not all(array.ndim for array in arrays):
        raise InputError(
            f"{name} gives single rows, not batches. Batch them, as a DataLoader does."
        )
    if len(shapes := {array.shape[1:] for array in arrays}) > 1:
        raise InputError(f"The batches of {name} hold rows of different shapes: {sorted(shapes)}.")
    if same_dtype and len(dtypes := {str(array.dtype) for array in arrays}) > 1:
        raise InputError(f"The batches of {name} have different dtypes: {sorted(dtypes)}.")
