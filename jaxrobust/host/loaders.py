"""What is known of datasets and loaders, without importing the libraries that define them."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_LISTED: tuple[type, ...] = (list, tuple, type(iter([])), type(iter(())))


def is_stream(value: Any) -> bool:
    """Whether it is an iterable that is neither an array nor a plain container."""
    return isinstance(value, Iterable) and not _is_whole(value)


def is_dataset(value: Any) -> bool:
    """Whether it gives one row for each index, as PyTorch's and Hugging Face's `Dataset` do."""
    if _is_whole(value) or not (hasattr(value, "__getitem__") and hasattr(value, "__len__")):
        return False
    if _is_instance(value, "torch.utils.data", "IterableDataset"):
        return False
    return (
        not isinstance(value, Iterable)
        or _is_instance(value, "torch.utils.data", "Dataset")
        or _is_instance(value, "datasets", "Dataset")
    )


def has_known_order(batches: Any) -> bool:
    """Whether its rows are sure to come in the order in which the user holds them."""
    if isinstance(batches, _LISTED) or is_dataset(batches):
        return True
    if not _is_instance(batches, "torch.utils.data", "DataLoader"):
        return False
    data = sys.modules["torch.utils.data"]
    sampler = batches.sampler if batches.batch_sampler is None else batches.batch_sampler
    if type(sampler) is data.BatchSampler:
        sampler = sampler.sampler
    return (
        type(batches).__iter__ is data.DataLoader.__iter__
        and (type(sampler) is data.SequentialSampler or _counts_up(sampler))
        and batches.in_order
        # One that pads a batch often sorts it by length too.
        and batches.collate_fn in (data.default_collate, data.default_convert)
    )


def _counts_up(sampler: Any) -> bool:
    """Whether it lists rising indices, or batches of them."""
    if not isinstance(sampler, list | tuple | range | np.ndarray) or not len(sampler):
        return False
    return bool((np.diff(np.hstack(list(sampler))) > 0).all())


def _is_whole(value: Any) -> bool:
    plain = isinstance(value, list | tuple | str | bytes | Mapping)
    return plain or hasattr(value, "__array__") or hasattr(value, "dtype")


def _is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
