"""Which features of a table are on a grid, and which encode one category together."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxrobust.arrays import as_array, is_traced
from jaxrobust.errors import InputError

Groups = tuple[tuple[int, ...], ...]


class Columns:
    """The layout of one flattened example. All of it is known before a trace.

    Attributes:
        levels: Each feature's number of levels: 0 if it is continuous, or in a group.
        members: Each group's features, with the first repeated to fill the line.
        group: Each feature's group, or 0 if it is in none.
        grouped: Whether it is in one.
    """

    def __init__(self, levels: Any, one_hot: Groups, shape: tuple[int, ...]) -> None:
        size, width = math.prod(shape), max(map(len, one_hot), default=1)
        if (last := max(map(max, one_hot), default=0)) >= size:
            raise InputError(f"one_hot names feature {last}, but an example has only {size}.")
        filled = [group + group[:1] * (width - len(group)) for group in one_hot]
        self.members = np.array(filled, np.int32).reshape(-1, width)
        self.group, self.grouped = np.zeros(size, np.int32), np.zeros(size, bool)
        self.group[self.members], self.grouped[self.members] = np.c_[: len(one_hot)], True
        self.levels = np.where(self.grouped, 0, np.broadcast_to(levels or 0, (1, *shape)).ravel())
        self._real = np.arange(width) < np.array([len(group) for group in one_hot])[:, None]

    @property
    def discrete_count(self) -> int:
        """How many columns are not continuous, with each group as one."""
        return int(np.count_nonzero(self.levels)) + len(self.members)

    def group_total(self, values: Array) -> Array:
        """For each feature the sum over its group, or its own value if it is in none."""
        if not len(self.members):
            return values
        sums = jnp.sum(values[self.members], axis=1, where=self._real)
        return jnp.where(self.grouped, sums[self.group], values)

    def largest(self, values: Array) -> Bool[Array, " features"]:
        """Marks each group's largest value, and of equals the first."""
        if not len(self.members):
            return jnp.zeros(values.shape, bool)
        place = jnp.argmax(values[self.members], axis=1, keepdims=True)
        winners = jnp.take_along_axis(self.members, place, axis=1)[:, 0]
        return (winners[self.group] == np.arange(len(values))) & self.grouped

    def in_broken_group(self, values: Array) -> Bool[Array, " features"]:
        """Marks the features of each group that is not one 1 among zeros."""
        one_hot = (self.group_total(values != 0) == 1) & (self.group_total(values) == 1)
        return ~one_hot & self.grouped


columns_of = functools.lru_cache(64)(Columns)


def read_levels(levels: Any) -> Any:
    """A number of levels for each feature as nested tuples, or `None` if all are continuous."""
    array = as_array(levels, "levels")
    if is_traced(array):
        raise InputError("levels decides the shape of the search, so it cannot be traced.")
    array = np.asarray(array)
    whole = (array >= 0) & (array < 2**31) & (array == np.round(array))
    if array.dtype == bool or not whole.all():
        raise InputError(
            "levels must give each feature's number of values, or 0 for a continuous one: "
            f"got {array.tolist()}."
        )
    return _nested(array.astype(int).tolist()) if array.any() else None


def read_groups(one_hot: Any) -> Groups:
    """Disjoint groups of at least two flat indices."""
    try:
        groups = [np.asarray(group) for group in (() if one_hot is None else one_hot)]
    except (TypeError, ValueError):
        groups = [np.asarray(None)]
    if any(g.ndim != 1 or g.size < 2 or g.dtype.kind not in "iu" or g.min() < 0 for g in groups):
        raise InputError(
            "one_hot must be a list of groups, each of two or more feature indices from 0 up, such "
            f"as [[0, 1, 2], [5, 6]]: got {one_hot!r}. A frame's columns.get_indexer(names) gives "
            "the indices."
        )
    read = tuple(tuple(group.tolist()) for group in groups)
    features, uses = np.unique([index for group in read for index in group], return_counts=True)
    if (uses > 1).any():
        raise InputError(f"one_hot names feature {features[uses > 1][0]} more than once.")
    return read


def _nested(values: Any) -> Any:
    return tuple(map(_nested, values)) if isinstance(values, list) else values
