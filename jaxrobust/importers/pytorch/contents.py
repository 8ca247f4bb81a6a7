"""All that a module or a function reaches: its layers, weights, generators and settings."""

import contextlib
import functools
import itertools
import random
import sys
import threading
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from jaxrobust.importers.pytorch.tensors import map_leaves, to_numpy
from jaxrobust.models.reflection import is_users, named_values

_MOST_OBJECTS = 200_000
_LONGEST_LIST = 256
"""A longer one is a data set or a log, and is not searched further."""
_LARGEST_CHECKSUMMED = 1 << 22
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CLOSED_PACKAGES = sys.stdlib_module_names - {"types", "argparse"} | {"jax", "jaxlib", "jaxrobust"}
_IN_USE = threading.RLock()
"""Modes are switched on shared objects, and JAX calls back from threads of its own."""


class Contents:
    """What is found through attributes, closures, and the globals of the user's own code.

    Attributes:
        modules: Every `torch.nn.Module`.
        weights: The tensors that those hold, under the names of a `state_dict`.
        loose: Every other tensor.
        generators: Sources of random numbers.
    """

    def __init__(self, root: Any) -> None:
        self.modules: list[torch.nn.Module] = []
        self.weights: dict[str, torch.Tensor] = {}
        self.loose: list[torch.Tensor] = []
        self.generators: list[Any] = []
        self._containers: list[Any] = []
        self._settings: list[Any] = []
        self._seen: set[int] = set()
        queue = [root]
        for item in itertools.islice(queue, _MOST_OBJECTS):
            if item is None or isinstance(item, int | float | str | np.generic | torch.dtype):
                self._settings.append(item)
            elif self._is_new(item):
                queue += self._open(item)

    @property
    def size(self) -> int:
        """How many numbers the weights hold."""
        return sum(weight.numel() for weight in self.weights.values())

    def fingerprint(self) -> list[Any]:
        """Differs from an earlier one if anything but the weights' values has changed."""
        layout = [(name, w.shape, w.dtype) for name, w in self.weights.items()]
        return [layout, *map(_summary, [*self._settings, *self.loose])]

    @contextlib.contextmanager
    def for_inference(self) -> Iterator[None]:
        """Evaluation mode, with none of the caller's modes. Each is given back afterwards."""
        with _IN_USE, contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            for device in ("cpu", "cuda"):
                if torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
            for module in self.modules:
                if getattr(module, "training", False):
                    module.training = False
                    stack.callback(setattr, module, "training", True)
            yield

    def differentiable(self) -> contextlib.AbstractContextManager[Any]:
        """Let autograd use the tensors that were made in inference mode, which it would refuse."""
        tensors = [*self.weights.values(), *self.loose]
        return _Thawed() if any(map(torch.is_inference, tensors)) else contextlib.nullcontext()

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo whatever is stored in an attribute, a list or a dict meanwhile."""
        saved = [(container, _items(container)) for container in self._containers]
        try:
            yield
        finally:
            for container, items in saved:
                if list(map(id, _items(container))) == list(map(id, items)):
                    continue
                container.clear()
                if isinstance(container, dict):
                    container.update(zip(items[::2], items[1::2], strict=True))
                else:
                    container.extend(items)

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
        elif isinstance(item, _GENERATORS):
            self.generators.append(item)
        elif isinstance(item, np.ndarray):
            self._settings.append(item)
        elif isinstance(item, list | dict | tuple):
            self._containers += [] if isinstance(item, tuple) else [item]
            values = item.values() if isinstance(item, dict) else item
            return list(itertools.islice(values, _LONGEST_LIST))
        elif isinstance(item, types.FunctionType):
            self._settings.append(item.__code__)
            return [*named_values(item), item.__defaults__, item.__kwdefaults__]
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
        self._settings.append(type(module))
        self._containers.append(vars(module))
        held = {name: value for name, value in vars(module).items() if name != "training"}
        own = module.named_parameters(recurse=False), module.named_buffers(recurse=False)
        for name, value in itertools.chain(*own, held.items()):
            if _is_weight(value) and self._is_new(value):
                self.weights[prefix + name] = value
                self._containers.append(vars(value))
        found = list(held.values())
        for cls in filter(is_users, type(module).__mro__[:-1]):
            found += [value for name, value in vars(cls).items() if not name.startswith("__")]
        for name, child in module.named_children():
            if self._is_new(child):
                found += self._open_module(child, f"{prefix}{name}.")
        return found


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


def _summary(value: Any) -> Any:
    if _is_weight(value) and value.nbytes <= _LARGEST_CHECKSUMMED:
        value = to_numpy(value)
    if isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_CHECKSUMMED:
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, torch.Tensor):
        return id(value), 0 if value.is_inference() else value._version
    return id(value) if isinstance(value, np.ndarray) else repr(value)
