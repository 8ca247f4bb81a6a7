"""A fingerprint of the arrays and settings that functions close over.

`jax.jit` bakes such values into the executable and finds it again by the function's identity. If
the weights were rebound in between, it would attack the old ones. With this fingerprint in the
cache key, it compiles again instead.
"""

import dis
import functools
import gc
import inspect
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrobust.models.model import Model, Translation

_MOST_OBJECTS = 50_000
_LIBRARY_PATHS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OWN_PATH = str(Path(__file__).parents[1])
_REGISTRY = type(jax.tree_util.default_registry)
"""Every tree structure points to this list of all pytree classes, which no model depends on."""
_OPAQUE = (str, bytes, int, type, types.ModuleType, types.CodeType, types.FrameType, _REGISTRY)


class Captured:
    """Equal to another if the same functions reach the same values.

    It covers arrays and floats at any depth, and whole numbers, flags and strings that a function
    names directly. Deeper down, those are more often counters and logs than settings.
    """

    def __init__(self, functions: Iterable[Any]) -> None:
        # Holding the arrays keeps their ids from being used again.
        self.values = list(_reachable(functions))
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
    if function.__code__.co_filename.startswith((*_LIBRARY_PATHS, _OWN_PATH)):
        return [function.__qualname__, Captured([function]).values]
    helpers = [definition(value, seen) for value in named_values(function) if callable(value)]
    return [_instructions(function.__code__), Captured([function]).values, helpers]


def _instructions(code: types.CodeType) -> list[Any]:
    constants = [_instructions(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
    unordered = [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]
    return [code.co_code, code.co_names, unordered]


def _identify(value: Any) -> Any:
    if isinstance(value, np.ndarray):  # It can change in place.
        return value.shape, zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return id(value) if isinstance(value, jax.Array | Translation) else repr(value)


def _reachable(roots: Iterable[Any]) -> Iterator[Any]:
    queue, seen = list(roots), set()
    for item in queue:
        if isinstance(item, float | np.generic):
            yield item
        elif isinstance(item, _OPAQUE) or id(item) in seen:
            continue
        elif isinstance(item, jax.Array | np.ndarray):
            seen.add(id(item))
            if item.dtype != object:
                yield item
        elif isinstance(item, Translation):  # It never changes: `current` makes another.
            yield item
        elif len(queue) < _MOST_OBJECTS:
            seen.add(id(item))
            if isinstance(item, Model) and isinstance(item.function.value, Translation):
                model = item.current()
                queue += [model.function.value, model.weights]
            elif isinstance(item, types.FunctionType):
                named = list(named_values(item))
                yield from (value for value in named if isinstance(value, int | str))
                queue += [*named, item.__defaults__, item.__kwdefaults__]
            elif not (hasattr(type(item), "lower") and callable(item)):  # jit has its own cache.
                queue += gc.get_referents(item)


def named_values(function: types.FunctionType) -> Iterator[Any]:
    """What a function reads from outside itself, through the user's modules and classes too."""
    code = function.__code__
    names, written = _names(code)
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    values = [
        value for name, cell in cells if name not in written for value in gc.get_referents(cell)
    ]
    if not code.co_filename.startswith(_LIBRARY_PATHS):
        values += [function.__globals__.get(name) for name in names]
    for value in values:
        yield value
        if isinstance(value, type | types.ModuleType) and is_users(value):
            yield from (vars(value).get(name) for name in names)


def is_users(owner: type | types.ModuleType) -> bool:
    """Whether a class or a module is defined outside the installed libraries."""
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    return not (getattr(module, "__file__", None) or "").startswith(_LIBRARY_PATHS)


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The global and attribute names that some code only reads, and the names that it writes."""
    stores = ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")
    written = {step.argval for step in dis.get_instructions(code) if step.opname in stores}
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = _names(constant)
            names, written = names + list(inner[0]), written | inner[1]
    return tuple(name for name in names if name not in written), frozenset(written)
