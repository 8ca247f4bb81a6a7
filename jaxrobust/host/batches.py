"""Data that comes as an iterable of batches, such as a PyTorch `DataLoader`, or as a dataset.

A row or a batch is `x`, a tuple `(x, y, context...)`, or a mapping. In a mapping, `x` is the one
entry that `X_KEYS` names, `y` is the one that `Y_KEYS` names, and all the others are the context.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax
import numpy as np

from jaxrobust.arrays import as_array
from jaxrobust.errors import InputError
from jaxrobust.frames import require_same_order
from jaxrobust.host.loaders import has_known_order, is_dataset, is_stream
from jaxrobust.narrowing import narrowed_rows
from jaxrobust.storage import files
from jaxrobust.threats.inputs import require_resolution, require_threat

X_KEYS = ("x", "inputs_embeds", "pixel_values", "input_values", "input_features")
Y_KEYS = ("y", "labels", "label")

_ROWS_A_BATCH = 64

_PAD = (
    "Pad every row to one length, the same in all batches. Give the model the padding mask or the "
    "lengths as context, and keep the attack off the padding with mask=jrb.PerRow(...) in the "
    "threat."
)


class Data(NamedTuple):
    """Rows, with their labels and their context. Either of those is None if there is none."""

    x: Any
    y: Any = None
    context: Any = None


def read_data(
    x: Any,
    y: Any,
    context: Any = None,
    threat: Any = None,
    goal: Any = None,
    *,
    needs_labels: bool = True,
    folder: str | Path | None = None,
    **by_row: Any,
) -> Data:
    """Write batches to scratch files as they come, and map those. Arrays are left as they are.

    Whatever goes with the rows by position needs them in a known order. That may be a part of the
    threat or the goal, or another argument in `by_row`, such as `row_ids`.
    """
    beside = _paired_by_position(threat, goal, y=y, context=context, **by_row)
    for name, value in beside.items():
        require_same_order(x, value, name)
    batches = [x] if isinstance(x, Mapping) else x
    if is_dataset(batches) or _is_batches(batches, y):
        if beside:
            _require_known_order(batches, "x", list(beside))
        if is_stream(y):
            _require_known_order(y, "y", ["x"])
        carried, count, were_doubles = _read_batches(_in_batches(batches), folder)
        for each in _threats(threat) if were_doubles else ():
            require_resolution(carried.x, require_threat(each))
        if carried.y is not None and y is not None:
            raise InputError("x gives (x, y) batches, so leave y out.")
        if carried.context is not None and context is not None:
            raise InputError("The batches of x carry a context, so leave context out.")
        if is_stream(y) or (isinstance(y, list | tuple) and len(y) == count and np.ndim(y[0])):
            y = _join([_on_host(batch, "y") for batch in y], "y")
        x = carried.x
        y = carried.y if y is None else y
        context = carried.context if context is None else context
    if y is None and goal is None and needs_labels:
        raise InputError(
            "y is missing. Pass the labels, or let x give (x, y) batches, or mappings that hold "
            f"them under one of {Y_KEYS}."
        )
    return Data(x, y, context)


def _paired_by_position(threat: Any, goal: Any, **arguments: Any) -> dict[str, Any]:
    """All that has an entry for each row of `x`, by what messages call it."""
    paired = {name: value for name, value in arguments.items() if value is not None}
    if any(getattr(each, "per_row", ()) for each in _threats(threat)):
        paired["the threat's PerRow"] = threat
    if np.ndim(getattr(goal, "targets", 0)) > 0:
        paired["the goal's targets"] = goal
    return paired


def _threats(threat: Any) -> list[Any]:
    if threat is None:
        return []
    return list(threat) if isinstance(threat, list | tuple) else [threat]


def _require_known_order(batches: Any, name: str, others: list[str]) -> None:
    if not has_known_order(batches):
        raise InputError(
            f"{name} is a {type(batches).__name__} whose order is not known. If it shuffles, its "
            f"rows would be parted from {' and '.join(others)}. Let the batches carry the labels "
            "and the context, as (x, y, context). Or use a DataLoader with shuffle=False and no "
            f"sampler or collate_fn, or its dataset. If you know the order, pass list({name})."
        )


def _read_batches(batches: Iterable[Data], folder: str | Path | None) -> tuple[Data, int, bool]:
    """All their rows, how many batches there were, and whether `x` was narrowed from doubles.

    Only the labels are kept in memory.
    """
    labels, spools = [], []
    were_doubles = False
    layout: Any = None
    with contextlib.ExitStack() as stack:
        for number, batch in enumerate(batches):
            _require_rows(batch, number)
            if batch.x.dtype.kind == "f":  # Later, this would read all of x into memory.
                (narrow,) = narrowed_rows({"x": batch.x})
                were_doubles |= narrow.dtype != batch.x.dtype
                batch = batch._replace(x=narrow)
            if layout is None:
                layout, first = jax.tree.structure(batch), batch._replace(y=None)
                spools = [
                    _Spool(stack.enter_context(files.scratch(folder)), name, leaf)
                    for name, leaf in _named(first)
                ]
            if layout != jax.tree.structure(batch):
                raise InputError(
                    f"Batch {number} of x holds {[name for name, _ in _named(batch)]}, which the "
                    "first batch does not match. Every batch must hold the same entries."
                )
            labels.append(batch.y)
            for spool, (_, leaf) in zip(spools, _named(batch._replace(y=None)), strict=True):
                spool.write(leaf)
        if not spools or not spools[0].rows:
            raise InputError("x gave no batches. An iterator can be read only once.")
        data = jax.tree.unflatten(jax.tree.structure(first), [spool.mapped() for spool in spools])
    return data._replace(y=_join(labels, "y")), len(labels), were_doubles


class _Spool:
    """One array, which grows on disk by a batch at a time."""

    def __init__(self, file: IO[bytes], name: str, first: np.ndarray) -> None:
        self.file, self.name, self.rows = file, name, 0
        self.shape, self.dtype = first.shape[1:], first.dtype

    def write(self, batch: np.ndarray) -> None:
        _require_one_shape({self.shape, batch.shape[1:]}, self.name)
        if batch.dtype != self.dtype:
            dtypes = sorted(map(str, (batch.dtype, self.dtype)))
            raise InputError(f"The batches of {self.name} have different dtypes: {dtypes}.")
        self.file.write(batch.tobytes())
        self.rows += len(batch)

    def mapped(self) -> np.ndarray:
        if not self.file.tell():  # An empty file cannot be mapped.
            return np.empty((self.rows, *self.shape), self.dtype)
        self.file.flush()
        return np.memmap(self.file, self.dtype, "r").reshape(self.rows, *self.shape)


def _in_batches(source: Any) -> Iterator[Data]:
    """Its batches, or its rows in batches. A single label shows that an iterable gives rows."""
    if is_dataset(source):
        yield from _stacked(_split(source[row], is_row=True) for row in range(len(source)))
        return
    items: Iterator[Data] = map(_split, source)
    if (first := next(items, None)) is None:
        return
    items = itertools.chain([first], items)
    yield from _stacked(items) if getattr(first.y, "ndim", None) == 0 else items


def _stacked(rows: Iterable[Data]) -> Iterator[Data]:
    def stack(path: Any, *arrays: np.ndarray) -> np.ndarray:
        _require_one_shape({array.shape for array in arrays}, _name(path))
        return np.stack(arrays)

    rows = iter(rows)
    while group := list(itertools.islice(rows, _ROWS_A_BATCH)):
        if len(set(map(jax.tree.structure, group))) > 1:
            raise InputError("The rows of x do not all hold the same entries.")
        yield jax.tree.map_with_path(stack, *group)


def _split(batch: Any, is_row: bool = False) -> Data:
    """The parts of a batch, copied, since it may be on a device or its buffer may be used again."""
    has_parts = _is_tuple(batch) or (is_row and isinstance(batch, tuple))
    x, y, *others = (*batch, None)[: max(len(batch), 2)] if has_parts else (batch, None)
    context = others[0] if len(others) == 1 else tuple(others) or None
    if isinstance(x, Mapping):
        x, label, rest = _split_mapping(x)
        if (label is not None and y is not None) or (rest is not None and context is not None):
            raise InputError(
                "A batch has its labels or its context both in its mapping and beside it. "
                "Give each once."
            )
        y, context = label if y is None else y, rest if context is None else context
    return Data(np.array(as_array(x, "A batch")), _on_host(y, "y"), _on_host(context, "context"))


def _split_mapping(batch: Mapping[str, Any]) -> Data:
    inputs, labels = ([key for key in batch if key in keys] for keys in (X_KEYS, Y_KEYS))
    if len(inputs) != 1 or len(labels) > 1:
        tokens = (
            " Token ids cannot be perturbed: embed them, and give 'inputs_embeds' in their place."
        )
        hint = tokens if "input_ids" in batch and not inputs else ""
        raise InputError(
            f"A batch is a mapping of {list(batch)}. It needs exactly one of the keys {X_KEYS} for "
            f"what is attacked, and at most one of {Y_KEYS} for the labels. All other entries are "
            "the context. Rename its keys, or pass the array to attack as x, and the rest as "
            f"context=.{hint}"
        )
    context = {key: value for key, value in batch.items() if key not in inputs + labels}
    return Data(batch[inputs[0]], batch[labels[0]] if labels else None, context or None)


def _on_host(value: Any, name: str) -> Any:
    """A copy in NumPy arrays. A list of numbers is one array."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        return {key: _on_host(part, f"{name}[{key!r}]") for key, part in value.items()}
    if _is_tuple(value):
        parts = [_on_host(part, f"{name}[{place}]") for place, part in enumerate(value)]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return np.array(as_array(value, f"A batch's {name}"))


def _named(batch: Data) -> list[tuple[str, np.ndarray]]:
    return [(_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(batch)]


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path).removeprefix(".")


def _require_rows(batch: Data, number: int) -> None:
    """Totals can agree where batches do not, and every later row would get another's context."""
    for name, leaf in _named(batch):
        if not leaf.ndim:
            raise InputError(_single_rows(name))
        if len(leaf) != len(batch.x):
            raise InputError(
                f"Batch {number} has {len(batch.x)} rows of x, and {len(leaf)} of {name}. "
                "Each entry of a batch needs one row for each row of x."
            )


def _join(batches: list[Any], name: str) -> Any:
    def join(*arrays: np.ndarray) -> np.ndarray:
        if not all(array.ndim for array in arrays):
            raise InputError(_single_rows(name))
        _require_one_shape({array.shape[1:] for array in arrays}, name)
        return np.concatenate(arrays)

    return jax.tree.map(join, *batches) if batches else None


def _single_rows(name: str) -> str:
    return f"{name} gives single rows, not batches. Batch them, as a DataLoader does."


def _require_one_shape(shapes: set[tuple[int, ...]], name: str) -> None:
    if len(shapes) > 1:
        raise InputError(
            f"The batches of {name} hold rows of different shapes: {sorted(shapes)}. {_PAD}"
        )


def _is_tuple(batch: Any) -> bool:
    """Whether it is several arrays, and not one array written as a list."""
    if not (isinstance(batch, list | tuple) and batch):
        return False
    return isinstance(batch[0], Mapping) or bool(getattr(batch[0], "shape", ()))


def _is_batches(x: Any, y: Any) -> bool:
    """A list of arrays is a list of rows, unless the labels show that it is one of batches."""
    if not (isinstance(x, list | tuple) and x):
        return is_stream(x)
    if isinstance(first := x[0], Mapping):
        return True
    if _is_tuple(first) and len(first) > 1:
        if np.ndim(first[1]) == 0 and y is None:  # Rows, each with its label.
            return True
        # Three or more arrays of one shape are a row's channels or frames.
        alike = len(first) > 2 and len({getattr(part, "shape", None) for part in first}) == 1
        if isinstance(first[0], Mapping) or (first[0].ndim >= 2 and (y is None or not alike)):
            return True
    if y is None or isinstance(y, Mapping) or not all(getattr(b, "ndim", 0) >= 2 for b in x):
        return False
    if is_stream(y) or (
        isinstance(y, list | tuple) and [np.shape(b)[:1] for b in y] == [b.shape[:1] for b in x]
    ):
        return True
    return len(x) != len(y) == sum(map(len, x))
