"""What can be read off a Python function without calling it."""

import dis
import functools
import gc
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

MOST_OBJECTS = 50_000
_LIBRARY_PATHS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OWN_PATH = str(Path(__file__).parents[1])
_REGISTRY = type(jax.tree_util.default_registry)
"""Every tree structure points to this list of all pytree classes, which no model depends on."""
OPAQUE = (str, bytes, int, type, types.ModuleType, types.CodeType, types.FrameType, _REGISTRY)


def named_values(function: types.FunctionType) -> Iterator[Any]:
    """What a function reads from outside itself, through the user's modules and classes too."""
    with_globals = not function.__code__.co_filename.startswith(_LIBRARY_PATHS)
    return (value for _, value in named_pairs(function, with_globals))


def named_pairs(function: types.FunctionType, with_globals: bool) -> Iterator[tuple[str, Any]]:
    """`named_values`, each with its name."""
    code = function.__code__
    names, written = names_in(code)
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    pairs = [(n, v) for n, cell in cells if n not in written for v in gc.get_referents(cell)]
    pairs += [(name, function.__globals__.get(name)) for name in names if with_globals]
    for pair in pairs:
        yield pair
        if isinstance(owner := pair[1], type | types.ModuleType) and is_users(owner):
            yield from ((name, vars(owner).get(name)) for name in names)


def is_users(owner: type | types.ModuleType) -> bool:
    """Whether a class or a module is defined outside the installed libraries."""
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    return not (getattr(module, "__file__", None) or "").startswith(_LIBRARY_PATHS)


def is_users_code(code: types.CodeType) -> bool:
    """Whether code is neither an installed library's nor this one's."""
    return not code.co_filename.startswith((*_LIBRARY_PATHS, _OWN_PATH))


def is_jitted(item: Any) -> bool:
    """Whether it is a jitted function, which has a cache of its own."""
    return hasattr(type(item), "lower") and callable(item)


def instructions(code: types.CodeType) -> list[Any]:
    """What code does, without its file and line numbers."""
    constants = [instructions(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
    unordered = [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]
    return [code.co_code, code.co_names, unordered]


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The global and attribute names that some code only reads, and the names that it writes."""
    stores = ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")
    written = {step.argval for step in dis.get_instructions(code) if step.opname in stores}
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = names_in(constant)
            names, written = names + list(inner[0]), written | inner[1]
    return tuple(name for name in names if name not in written), frozenset(written)


@functools.lru_cache(maxsize=1024)
def tallies_in(code: types.CodeType) -> frozenset[str]:
    """Each `n` in `n.append(...)`, `a.n += ...`, `a["n"] += ...` and `n[i] += ...`."""
    steps, names = list(dis.get_instructions(code)), set()
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        if after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in ("append", "extend"):
            names.add(None if step.opname.startswith("LOAD_FAST") else step.argval)
        elif (step.opname, step.arg, after.opname) == ("COPY", 1, "LOAD_ATTR"):
            names.add(after.argval)
        elif (after.opname, after.arg) == ("COPY", 2) and step.opname.startswith("LOAD"):
            is_key = step.opname == "LOAD_CONST" and isinstance(step.argval, str)
            names.add((step if is_key else before).argval)
    inner = (tallies_in(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return frozenset(name for name in names if isinstance(name, str)).union(*inner)
