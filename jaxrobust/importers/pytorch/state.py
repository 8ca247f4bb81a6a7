"""A module whose answers depend on its earlier calls has no one figure, and is refused."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from jaxrobust.errors import InputError
from jaxrobust.importers.pytorch.contents import Contents

_NAMES_SHOWN = 3


class State:
    """A copy of the tensors and numbers that a module holds."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._contents = Contents(module)
        weights = self._contents.weights
        self._copies = {name: w.detach().to("cpu", copy=True) for name, w in weights.items()}
        self._versions = {name: _version(weight) for name, weight in weights.items()}
        self._gradients = {name: w.grad for name, w in weights.items() if w.is_leaf}
        self._numbers = _numbers(self._contents)
        self._put_back = self._contents.saved()

    def changes(self) -> list[str]:
        """The names of those that have been written to since."""
        now = Contents(self._module)
        tensors = [name for name, weight in now.weights.items() if self._differs(name, weight)]
        numbers = _numbers(now)
        return tensors + [name for name in numbers if numbers[name] != self._numbers.get(name)]

    def restore(self) -> None:
        """Undo the changes."""
        self._put_back()
        for name, weight in self._contents.weights.items():
            if self._differs(name, weight):
                weight.data = self._copies[name].to(weight.device, copy=True)
            if name in self._gradients:
                weight.grad = self._gradients[name]

    def _differs(self, name: str, weight: torch.Tensor) -> bool:
        if id(weight) != id(self._contents.weights.get(name)):
            return True
        is_written = _version(weight) != self._versions[name]
        return is_written or not torch.equal(weight.detach().cpu(), self._copies[name])


@contextlib.contextmanager
def restored(module: Any) -> Iterator[None]:
    """Undo what a module does to itself meanwhile."""
    state = State(module)
    try:
        yield
    finally:
        state.restore()


def require_no_memory(module: Any, before: State, call: Callable[[], np.ndarray]) -> None:
    """Refuse a module that has changed, keeps changing, and answers otherwise each time.

    A cache, a counter, or weights that are clipped in every call do no harm.
    """
    if not before.changes():
        return
    first = call()
    settled = State(module)
    second = call()
    if not (names := settled.changes()) or np.array_equal(first, second, equal_nan=True):
        return
    before.restore()
    more = f", and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    raise InputError(
        f"The module changes its own state in each call: {', '.join(names[:_NAMES_SHOWN])}{more}. "
        "Its answers then depend on the order of its inputs, and no one figure describes it. Reset "
        "that state at the start of forward, or turn the updates off."
    )


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _numbers(contents: Contents) -> dict[str, str]:
    """As text, so that a NaN equals itself."""
    return {
        prefix + name: repr(value)
        for module, prefix in contents.prefixes.items()
        for name, value in vars(module).items()
        if type(value) in (int, float)
    }
