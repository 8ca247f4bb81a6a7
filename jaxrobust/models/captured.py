"""A fingerprint of the arrays and settings that functions close over.

`jax.jit` bakes such values into the executable and finds it again by the function's identity. If
the weights were rebound in between, it would attack the old ones. With this fingerprint in the
cache key, it compiles again instead.
"""

import functools
import gc
import inspect
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxrobust.models.model import Model, Translation
from jaxrobust.models.reflection import (
    MOST_OBJECTS,
    OPAQUE,
    instructions,
    is_jitted,
    is_users_code,
    named_values,
)
from jaxrobust.models.settings import settings_within


class Captured:
    """Equal to another if the same functions reach the same values.

    It covers arrays and floats at any depth, and the settings that `settings_within` finds.
    """

    def __init__(self, functions: Iterable[Any]) -> None:
        roots = list(functions)
        reached = list(_reachable(roots))
        # Holding the arrays keeps their ids from being used again.
        self.values = [value for value in reached if not inspect.isfunction(value)]
        self.values += settings_within([*roots, *filter(inspect.isfunction, reached)])
        self._key = tuple(map(_identify, self.values))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Captured) and self._key == other._key


def definition(function: Any, seen: frozenset[int] = frozenset()) -> list[Any]:
    """What a function does, as values that are the same in another process: code and constants."""
    if id(function) in seen:
        return []
    seen |= {id(function)}
    if isinstance(function := inspect.unwrap(function), functools.partial):
        parts = [function.func, *function.args, *sorted(function.keywords.items())]
        return [definition(part, seen) if callable(part) else part for part in parts]
    if not isinstance(function, types.FunctionType):
        return [type(function).__name__, Captured([function]).values]
    if not is_users_code(function.__code__):
        return [function.__qualname__, Captured([function]).values]
    helpers = [definition(value, seen) for value in named_values(function) if callable(value)]
    return [instructions(function.__code__), Captured([function]).values, helpers]


def _identify(value: Any) -> Any:
    if isinstance(value, np.ndarray):  # It can change in place.
        return value.shape, zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return id(value) if isinstance(value, jax.Array | Translation) else repr(value)


def _reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """The floats, arrays, translations and functions at any depth."""
    queue, seen = list(roots), set()
    for item in queue:
        if isinstance(item, float | np.generic):
            yield item
        elif isinstance(item, OPAQUE) or id(item) in seen:
            continue
        elif isinstance(item, jax.Array | np.ndarray):
            seen.add(id(item))
            if item.dtype != object:
                yield item
        elif isinstance(item, Translation):  # It never changes: `current` makes another.
            yield item
        elif len(queue) < MOST_OBJECTS:
            seen.add(id(item))
            if isinstance(item, Model) and isinstance(item.function.value, Translation):
                model = item.current()
                queue += [model.function.value, model.weights]
            elif isinstance(item, types.FunctionType):
                yield item
                queue += [*named_values(item), item.__defaults__, item.__kwdefaults__]
            elif not is_jitted(item):
                queue += gc.get_referents(item)
