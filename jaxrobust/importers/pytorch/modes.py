"""Training and evaluation modes: which layers are switched, and which are left as they were set."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import nn

from jaxrobust.errors import InputError

_IN_USE = threading.RLock()
"""Modes are switched on shared objects, and JAX calls back from threads of its own."""
_NAMES_SHOWN = 5


class Modes:
    """The modes of some modules, as they are now.

    A module in training mode is switched by its own `eval()`. A layer in training mode under a
    parent in evaluation mode was set so on purpose, as for MC dropout, and stays so.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        children = {child for module in modules for child in module.children()}
        roots = [module for module in modules if module not in children]
        self._switched = list(filter(_is_training, roots))
        self._training: dict[nn.Module, bool] = {}
        self._kept: dict[nn.Module, str] = {}
        for root in roots:
            self._read(root, "", under_evaluation=False)

    @property
    def note(self) -> str:
        """What a report says of the modes, if they are not plain evaluation."""
        notes = []
        if self._switched:
            notes.append(
                "It was in training mode, so its eval() was called, and undone afterwards."
            )
        if kept := [layer for layer in self._kept if self._training[layer]]:
            notes.append(f"Left in training mode, under a parent that is not: {self._named(kept)}.")
        return " ".join(notes)

    @property
    def switches_dropout_off(self) -> bool:
        """Whether `eval()` is about to reach a Dropout layer that is on."""
        return any(self._drops(layer) and layer not in self._kept for layer in self._training)

    def require_inference(self, stochastic: bool) -> None:
        """Refuse layers that stay in training mode, if they couple rows or draw undeclared."""
        if coupled := [layer for layer in self._kept if self._normalises_batch(layer)]:
            raise InputError(
                f"{self._named(coupled)} is in training mode, under a parent that is not. Each "
                "row's outputs would depend on the other rows of its batch. Call eval() on it."
            )
        if not stochastic and (random := list(filter(self._drops, self._kept))):
            raise InputError(
                f"{self._named(random)} is in training mode, under a parent that is not, so the "
                "module is random. If that is the defence, pass stochastic=True to from_torch. "
                "Otherwise call eval() on the module."
            )

    @contextlib.contextmanager
    def switched(self) -> Iterator[None]:
        """Evaluation mode, which is undone afterwards."""
        try:
            for root in self._switched:
                _set_mode(root, training=False)
            self._restore(self._kept)
            yield
        finally:
            self._restore(self._training)

    def _read(self, module: nn.Module, name: str, *, under_evaluation: bool) -> None:
        self._training[module] = _is_training(module)
        if under_evaluation:
            self._kept[module] = name
        under_evaluation = under_evaluation or not self._training[module]
        for part, child in module.named_children():
            self._read(child, f"{name}.{part}".lstrip("."), under_evaluation=under_evaluation)

    def _restore(self, modules: Iterable[nn.Module]) -> None:
        """Parents come before their children, since `train` sets those too."""
        for module in modules:
            if _is_training(module) != self._training[module]:
                _set_mode(module, training=self._training[module])

    def _drops(self, layer: nn.Module) -> bool:
        is_dropout = isinstance(layer, nn.modules.dropout._DropoutNd)
        return is_dropout and self._training[layer] and layer.p > 0

    def _normalises_batch(self, layer: nn.Module) -> bool:
        return isinstance(layer, nn.modules.batchnorm._BatchNorm) and self._training[layer]

    def _named(self, layers: Sequence[nn.Module]) -> str:
        names = [f"layer {self._kept[each]} ({type(each).__name__})" for each in layers]
        more = f", and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        return ", ".join(names[:_NAMES_SHOWN]) + more


@contextlib.contextmanager
def for_inference(modules: Sequence[nn.Module]) -> Iterator[Modes]:
    """Switch the modules, and leave the caller's autocast and inference mode, for a while."""
    with _IN_USE, contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        modes = Modes(modules)
        stack.enter_context(modes.switched())
        yield modes


def _set_mode(module: nn.Module, *, training: bool) -> None:
    try:
        module.train() if training else module.eval()
    except NotImplementedError:  # It is or holds an exported program, whose mode is fixed.
        module.training = training
        for child in module.children():
            _set_mode(child, training=training)


def _is_training(module: nn.Module) -> bool:
    """A frozen TorchScript module has no mode."""
    return getattr(module, "training", False)
