"""A fingerprint of the arrays that functions close over.

`jax.jit` bakes such arrays into the executable and finds it again by the function's identity. If
the weights were rebound in between, it would attack the old ones. With this fingerprint in the
cache key, it compiles again instead.
"""

import gc
import sysconfig
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

_MOST_OBJECTS = 50_000
_LIBRARY_PATHS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OPAQUE = (str, bytes, int, float, type, types.ModuleType, types.CodeType, types.FrameType)


class Captured:
    """Equal to another if the same functions reach the same arrays."""

    def __init__(self, functions: Iterable[Any]) -> None:
        # Holding the arrays keeps their ids from being used again.
        self.arrays = list(_reachable_arrays(functions))
        self._key = tuple(map(_identify, self.arrays))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Captured) and self._key == other._key


def _identify(array: Any) -> Any:
    if isinstance(array, np.ndarray):  # It can change in place.
        return array.shape, zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return id(array)


def _reachable_arrays(roots: Iterable[Any]) -> Iterator[Any]:
    queue, seen = list(roots), set()
    for item in queue:
        if isinstance(item, _OPAQUE) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, jax.Array | np.ndarray):
            if item.dtype != object:
                yield item
        elif len(queue) < _MOST_OBJECTS:
            queue.extend(_references(item))


def _references(item: Any) -> list[Any]:
    if isinstance(item, types.FunctionType):
        found = [item.__closure__, item.__defaults__, item.__kwdefaults__]
        if not item.__code__.co_filename.startswith(_LIBRARY_PATHS):
            found += [item.__globals__.get(name) for name in _global_names(item.__code__)]
        return found
    if hasattr(type(item), "lower") and callable(item):  # A jitted function has its own cache.
        return []
    return gc.get_referents(item)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
