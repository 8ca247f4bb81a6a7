"""The settings that functions can reach: all but their arrays and floats."""

import argparse
import enum
import functools
import inspect
import itertools
import sys
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxrobust.models.model import Model, Static, Translation
from jaxrobust.models.reflection import (
    MOST_OBJECTS,
    OPAQUE,
    instructions,
    is_jitted,
    is_users,
    is_users_code,
    named_pairs,
    names_in,
    tallies_in,
)

_PLAIN = (int, str, bytes, enum.Enum, np.dtype, range, slice, types.NoneType)
_RECORDS = (types.SimpleNamespace, argparse.Namespace)


def settings_within(roots: list[Any]) -> list[str]:
    """The whole numbers, flags, strings and choices of function within reach, in words.

    What the user's code adds to or appends to is a counter or a log, and is left out. It changes
    whenever the code is traced, so every call would compile again.
    """
    queue: list[tuple[tuple[Any, ...], Any]] = [((None,), root) for root in roots]
    found: list[tuple[tuple[Any, ...], Any]] = []
    codes, seen = [], set()
    for path, item in queue:
        if isinstance(item, _PLAIN):
            found.append((path, item))
        elif id(item) not in seen and len(queue) < MOST_OBJECTS:
            seen.add(id(item))
            if isinstance(item, types.FunctionType) and is_users_code(item.__code__):
                codes.append((path[-1], item.__code__))
                found.append((path, _checksum(item.__code__)))
            elif isinstance(item, type) or inspect.isroutine(item) or is_jitted(item):
                found.append((path, getattr(item, "__name__", None)))
            parts = itertools.islice(_parts(item), MOST_OBJECTS)
            queue += [((*path, name), part) for name, part in parts]
    tallies = {name for code in _called(codes) for name in tallies_in(code)}
    return [f"{path[-1]}={value!r}" for path, value in found if tallies.isdisjoint(path)]


def _called(codes: list[tuple[Any, types.CodeType]]) -> list[types.CodeType]:
    """All but the methods that nothing calls. What those add to, such as a depth, is a setting."""
    methods: dict[str, list[types.CodeType]] = {}
    called = []
    for name, code in codes:
        if name == code.co_name != "__call__" and code.co_varnames[:1] == ("self",):
            methods.setdefault(name, []).append(code)
        else:
            called.append(code)
    for code in called:
        called += [method for name in names_in(code)[0] for method in methods.pop(name, ())]
    return called


def _parts(item: Any) -> Iterable[tuple[Any, Any]]:
    """What an object holds, by name. Of a library's objects, only the public side counts."""
    if isinstance(item, dict):
        return ((key if isinstance(key, _PLAIN) else None, value) for key, value in item.items())
    if isinstance(item, list | tuple):
        return enumerate(item)
    if isinstance(item, set | frozenset):
        return enumerate(sorted(repr(each) for each in item if isinstance(each, _PLAIN)))
    if isinstance(item, functools.partial):
        return enumerate([item.func, *item.args, item.keywords])
    if isinstance(item, types.MethodType):
        return enumerate([item.__func__, item.__self__])
    if isinstance(item, types.FunctionType):
        named = named_pairs(item, with_globals=is_users_code(item.__code__))
        return [*named, *enumerate([item.__defaults__, item.__kwdefaults__])]
    if isinstance(item, (*OPAQUE, jax.Array, np.ndarray, Translation)) or is_jitted(item):
        return ()
    if isinstance(item, Static) and type(item.value).__name__ == "GraphDef":
        return ()  # An NNX graph is large and frozen, and the model's structure compares it.
    return () if isinstance(item, Model) and item.on_host else _attributes(item)


def _attributes(item: Any) -> Iterator[tuple[str, Any]]:
    kind: Any = type(item)
    written_by_user = _users_classes(kind)
    if _package(kind) in sys.stdlib_module_names and not (
        written_by_user or isinstance(item, _RECORDS)
    ):
        return
    state: Any = object.__getstate__(item)  # Its `__dict__`, paired with its slots if it has any.
    for attributes in state if isinstance(state, tuple) else [state]:
        for name, value in (attributes or {}).items():
            entries = isinstance(value, dict) and hasattr(kind, "__getitem__")  # As in ConfigDict.
            if written_by_user or entries or not name.startswith("_"):
                yield name, value
    for owner in written_by_user:
        for name, value in vars(owner).items():
            if name == "__call__" or not name.startswith("__"):
                yield name, value.fget if isinstance(value, property) else value


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _users_classes(kind: type) -> list[type]:
    ours = {*sys.builtin_module_names, _package(Model)}
    return [owner for owner in kind.__mro__ if is_users(owner) and _package(owner) not in ours]


@functools.lru_cache(maxsize=1024)
def _checksum(code: types.CodeType) -> int:
    return zlib.crc32(repr(instructions(code)).encode())
