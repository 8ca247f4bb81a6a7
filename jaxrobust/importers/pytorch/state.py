"""A module whose answers depend on its earlier calls has no one figure, and is refused."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from jaxrobust.errors import InputError
from jaxrobust.importers.pytorch.contents import LARGEST_COPY, Contents

_NAMES_SHOWN = 3
_ROUNDING = 1e-6


class State:
    """A copy of all that a module holds, but for large tensors and arrays that are no weights."""

    def __init__(self, module: Any) -> None:
        contents = self._contents = Contents(module)
        loose = filter(_is_plain, contents.loose)
        small = [tensor for tensor in loose if tensor.numel() <= LARGEST_COPY]
        self._tensors = [_Copy.of(tensor) for tensor in (*contents.weights.values(), *small)]
        self._saved = contents.saved()

    def changes(self) -> list[str]:
        """The names of what has been written to since, or failing a name, its type."""
        names = {id(weight): name for name, weight in self._contents.weights.items()}
        for module, prefix in self._contents.prefixes.items():
            names = {id(value): prefix + name for name, value in vars(module).items()} | names
        changed = [copy.tensor for copy in self._tensors if copy.is_out_of_date()]
        changed += [array for array, _ in self._saved.written()]
        found = [names.get(id(each), f"a {type(each).__name__}") for each in changed]
        for container, items in self._saved.changed():
            found += self._replaced(container, items) or [
                names.get(id(container), f"a {type(container).__name__}")
            ]
        return list(dict.fromkeys(found))

    def restore(self) -> None:
        """Undo the changes."""
        self._saved.put_back()
        for copy in self._tensors:
            copy.restore()

    def _replaced(self, container: Any, items: Sequence[Any]) -> list[str]:
        """If it holds a module's attributes or buffers, the names of those that were replaced."""
        for module, prefix in self._contents.prefixes.items():
            if container is vars(module) or container is vars(module).get("_buffers"):
                before = dict(zip(items[::2], items[1::2], strict=True))
                return [
                    prefix + name for name, now in container.items() if now is not before.get(name)
                ]
        return []


class _Copy(NamedTuple):
    """A tensor, with its values, how often it had been written to, and its gradient."""

    tensor: torch.Tensor
    values: torch.Tensor
    version: int
    gradient: torch.Tensor | None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Copy":
        gradient = tensor.grad if tensor.is_leaf else None
        return cls(tensor, tensor.detach().to("cpu", copy=True), _version(tensor), gradient)

    def is_out_of_date(self) -> bool:
        """A write through `.data` leaves the version as it was."""
        is_written = _version(self.tensor) != self.version
        return is_written or not torch.equal(self.tensor.detach().cpu(), self.values)

    def restore(self) -> None:
        if self.is_out_of_date():
            self.tensor.data = self.values.to(self.tensor.device, copy=True)
        if self.tensor.is_leaf:
            self.tensor.grad = self.gradient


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

    A cache, a counter, or weights that are clipped in every call do no harm. `call` must make the
    same draws each time.
    """
    if not before.changes():
        return
    first = call()
    settled = State(module)
    second = call()
    if not (names := settled.changes()) or not _differ(first, second):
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


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return is_dense and not (tensor.is_quantized or tensor.is_meta)


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    """By more than a card's order of summation explains."""
    a, b = (np.nan_to_num(each.astype(float), posinf=0, neginf=0) for each in (first, second))
    return bool(np.abs(a - b).max() > _ROUNDING * np.abs(a).max())
