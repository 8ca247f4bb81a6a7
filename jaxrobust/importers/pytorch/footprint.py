"""The memory that a module's gradient takes, and keeping that from growing with a loop's steps."""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.nn.modules import module as hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from jaxrobust.importers.pytorch.contents import Contents
from jaxrobust.importers.pytorch.generators import Generators
from jaxrobust.importers.pytorch.tensors import leaves
from jaxrobust.models.bridge import Batch

_MANY_CALLS = 3
_LARGE_CALL = 8 << 20
"""A submodule that is called so often, and computes so much for a row, is computed again."""
_LARGE_MODEL = 16 << 20
_CPU_BYTES = (256 << 20, 3 << 30)
"""What a call on a CPU should compute at least, and at most."""
_CARD_SHARE = 3
_CARD_ROWS = (32, 512)


class Footprint(TorchDispatchMode):
    """Counts the bytes that a forward pass computes, which is about what its gradient keeps.

    Args:
        rows: How many rows the pass has.
    """

    supports_higher_order_operators = True

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self._bytes = 0
        self._open: list[tuple[torch.nn.Module, int, list[int]]] = []
        self._writers: set[torch.nn.Module] = set()
        self._calls: dict[torch.nn.Module, list[int]] = collections.defaultdict(list)
        self._callers: dict[torch.nn.Module, list[torch.nn.Module]] = {}

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Count what runs meanwhile. Nothing is compiled or fused, which would hide its steps."""
        fuses = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with (
                hooks.register_module_forward_pre_hook(self._enter),
                hooks.register_module_forward_hook(self._leave, always_call=True),
                torch.compiler.set_stance("force_eager"),
                self,
            ):
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fuses)

    @property
    def repeated(self) -> list[torch.nn.Module]:
        """The outermost of the large submodules that are called many times.

        One that writes into its input could not be computed again, and is left out.
        """
        found = [
            module
            for module, sizes in self._calls.items()
            if len(sizes) >= _MANY_CALLS
            and max(sizes) >= _LARGE_CALL * self._rows
            and module not in self._writers
        ]
        return [module for module in found if set(found).isdisjoint(self._callers[module])]

    @property
    def is_large(self) -> bool:
        """Whether a pass takes so long that nothing but the speed of its operators counts."""
        return self._bytes >= _LARGE_MODEL * self._rows

    def batch(self, device: torch.device) -> Batch:
        """The rows that suit a device, once the repeated submodules are `recomputed`."""
        saved = sum(sum(self._calls[m]) - max(self._calls[m]) for m in self.repeated)
        row = max((self._bytes - saved) // self._rows, 1)
        if device.type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory
            return Batch(_CARD_ROWS[0], min(max(memory // _CARD_SHARE // row, 1), _CARD_ROWS[1]))
        sizes = (max(size // row, 1) for size in _CPU_BYTES)
        return Batch(*map(min, sizes, Batch()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        if not (isinstance(func, OpOverload) and (func.is_view or func._schema.is_mutable)):
            self._bytes += sum(t.numel() * t.element_size() for t in leaves(torch.Tensor, results))
        return results

    def _enter(self, module: torch.nn.Module, inputs: Any) -> None:
        self._callers[module] = [caller for caller, *_ in self._open]
        self._open.append((module, self._bytes, _versions(inputs)))

    def _leave(self, module: torch.nn.Module, inputs: Any, outputs: Any) -> None:
        _, before, versions = self._open.pop()
        self._calls[module].append(self._bytes - before)
        if versions != _versions(inputs):
            self._writers.add(module)


def _versions(inputs: Any) -> list[int]:
    return [tensor._version for tensor in leaves(torch.Tensor, inputs) if not tensor.is_inference()]


@contextlib.contextmanager
def recomputed(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Have these modules keep only their inputs, and be computed again in the backward pass."""
    own = {module: vars(module).get("forward") for module in modules}
    for module in own:
        vars(module)["forward"] = functools.partial(_checkpointed, module, module.forward)
    try:
        yield
    finally:
        for module, forward in own.items():
            del vars(module)["forward"]
            if forward is not None:
                vars(module)["forward"] = forward


def _checkpointed(module: torch.nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The second call has the attributes and the draws of the first."""
    contents = Contents(module)
    generators = Generators(contents)
    attributes = contents.saved()
    states = generators.states()

    @contextlib.contextmanager
    def as_it_was() -> Iterator[None]:
        later = generators.states()
        with contents.preserved():
            attributes.put_back()
            generators.restore(states)
            try:
                yield
            finally:
                generators.restore(later)

    def contexts() -> tuple[Any, Any]:
        return contextlib.nullcontext(), as_it_was()

    call = functools.partial(forward, **kwargs)
    return checkpoint(call, *args, use_reentrant=False, context_fn=contexts)
