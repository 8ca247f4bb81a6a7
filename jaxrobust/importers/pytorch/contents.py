"""All that a module or a function reaches: its layers, weights and generators."""

import collections
import contextlib
import functools
import itertools
import random
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from jaxrobust.importers.pytorch.tensors import map_leaves

_MOST_OBJECTS = 200_000
LARGEST_COPY = 1 << 20
_LONGEST_LIST = 256
"""A longer one is a data set or a log, and is not searched further."""
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CLOSED_PACKAGES = sys.stdlib_module_names - {"types", "argparse"} | {"jax", "jaxlib", "jaxrobust"}
_LIBRARY_PATHS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Contents:
    """What is found through attributes, closures, and the globals of the user's own code.

    Attributes:
        modules: Every `torch.nn.Module`.
        prefixes: What the names of each one's weights begin with.
        weights: The tensors that those hold, under the names of a `state_dict`.
        loose: Every other tensor.
        generators: Sources of random numbers.
    """

    def __init__(self, root: Any) -> None:
        self.modules: list[torch.nn.Module] = []
        self.prefixes: dict[torch.nn.Module, str] = {}
        self.weights: dict[str, torch.Tensor] = {}
        self.loose: list[torch.Tensor] = []
        self._arrays: list[np.ndarray] = []
        self.generators: list[Any] = []
        self._containers: list[Any] = []
        self._seen: set[int] = set()
        queue = [root]
        for item in itertools.islice(queue, _MOST_OBJECTS):
            if self._is_new(item):
                queue += self._open(item)

    @property
    def size(self) -> int:
        """How many numbers the weights hold."""
        return sum(weight.numel() for weight in self.weights.values())

    @functools.cached_property
    def device(self) -> torch.device | None:
        """Where most of its parameters are, or else most of its tensors that are off the CPU."""
        tensors = [*self.weights.values(), *self.loose]
        parameters = [t for t in self.weights.values() if isinstance(t, torch.nn.Parameter)]
        sizes: collections.Counter[torch.device] = collections.Counter()
        for tensor in parameters or [t for t in tensors if not (t.is_cpu or t.is_meta)]:
            sizes[tensor.device] += tensor.numel()
        return max(sizes, key=sizes.__getitem__, default=None)

    def differentiable(self) -> contextlib.AbstractContextManager[Any]:
        """Let autograd use the tensors that were made in inference mode, which it would refuse."""
        tensors = [*self.weights.values(), *self.loose]
        return _Thawed() if any(map(torch.is_inference, tensors)) else contextlib.nullcontext()

    def saved(self) -> "Saved":
        """What is now stored in each attribute, list, dict or small NumPy array."""
        return Saved(self._containers, self._arrays)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo whatever is stored so meanwhile."""
        saved = self.saved()
        try:
            yield
        finally:
            saved.put_back()

    def _is_new(self, item: Any) -> bool:
        new = id(item) not in self._seen
        self._seen.add(id(item))
        return new

    def _open(self, item: Any) -> Iterable[Any]:
        """Take note of an object, and give those that it holds."""
        if isinstance(item, torch.nn.Module):
            return self._open_module(item, f"{len(self.modules)}:" if self.modules else "")
        if isinstance(item, torch.Tensor):
            self.loose.append(item)
        elif isinstance(item, np.ndarray):
            self._arrays += [item] if item.size <= LARGEST_COPY and item.flags.writeable else []
        elif isinstance(item, _GENERATORS):
            self.generators.append(item)
        elif isinstance(item, list | dict | tuple | set | collections.deque):
            self._containers += [] if isinstance(item, tuple) else [item]
            values = item.values() if isinstance(item, dict) else item
            return list(itertools.islice(values, _LONGEST_LIST))
        elif isinstance(item, types.FunctionType):
            return [*_closed_over(item), item.__defaults__, item.__kwdefaults__]
        elif isinstance(item, types.MethodType):
            return item.__self__, item.__func__
        elif isinstance(item, functools.partial):
            return item.func, item.args, item.keywords
        elif not isinstance(item, type | types.ModuleType) and hasattr(item, "__dict__"):
            package = type(item).__module__.partition(".")[0]
            return () if package in _CLOSED_PACKAGES else (vars(item),)
        return ()

    def _open_module(self, module: torch.nn.Module, prefix: str) -> list[Any]:
        self.modules.append(module)
        self.prefixes[module] = prefix
        self._containers.append(vars(module))
        held = {name: value for name, value in vars(module).items() if name != "training"}
        own = module.named_parameters(recurse=False), module.named_buffers(recurse=False)
        for name, value in itertools.chain(*own, held.items()):
            if _is_weight(value) and self._is_new(value):
                self.weights[prefix + name] = value
                self._containers.append(vars(value))
        found = list(held.values())
        for cls in filter(_is_users, type(module).__mro__[:-1]):
            found += [value for name, value in vars(cls).items() if not name.startswith("__")]
        for name, child in module.named_children():
            if self._is_new(child):
                found += self._open_module(child, f"{prefix}{name}.")
        return found


class Saved:
    """The items of some containers and arrays, as they were at one moment."""

    def __init__(self, containers: Iterable[Any], arrays: Iterable[np.ndarray]) -> None:
        self._arrays = [(array, array.copy()) for array in arrays]
        self._items = [(container, _items(container)) for container in containers]

    def changed(self) -> list[tuple[Any, list[Any]]]:
        """Each container that holds other items now, with those that it held."""
        return [
            (container, items)
            for container, items in self._items
            if list(map(id, _items(container))) != list(map(id, items))
        ]

    def written(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each array that has other values now, with those that it had."""
        return [(array, copy) for array, copy in self._arrays if array.tobytes() != copy.tobytes()]

    def put_back(self) -> None:
        """Undo the changes."""
        for array, values in self.written():
            array[...] = values
        for container, items in self.changed():
            container.clear()
            if isinstance(container, dict):
                container.update(zip(items[::2], items[1::2], strict=True))
            elif isinstance(container, set):
                container.update(items)
            else:
                container.extend(items)


class _Thawed(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def thawed(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone() if tensor.is_inference() else tensor

        args, kwargs = map_leaves(thawed, torch.Tensor, (args, kwargs or {}))
        return func(*args, **kwargs)


def _is_weight(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and not torch.nn.parameter.is_lazy(value)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_meta)
    )


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for pair in container.items() for part in pair]
    return list(container)


def _closed_over(function: types.FunctionType) -> Iterator[Any]:
    """Its closure, and for the user's own code the globals that it names, within modules too."""
    names = _names(function.__code__)
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # A variable that is not yet assigned.
            values.append(cell.cell_contents)
    if not function.__code__.co_filename.startswith(_LIBRARY_PATHS):
        values += map(function.__globals__.get, names)
    for value in values:
        yield value
        if isinstance(value, type | types.ModuleType) and _is_users(value):
            yield from map(vars(value).get, names)


def _names(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *itertools.chain.from_iterable(map(_names, inner))]


def _is_users(owner: type | types.ModuleType) -> bool:
    """Whether a class or a module is defined outside the installed libraries."""
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    return not (getattr(module, "__file__", None) or "").startswith(_LIBRARY_PATHS)
