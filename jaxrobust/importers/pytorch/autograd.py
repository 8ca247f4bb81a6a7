"""Gradients from PyTorch's autograd, for code that `torch.autograd.grad` alone would fail on."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from jaxrobust.importers.pytorch.contents import Contents

Tensors = Sequence[torch.Tensor]


def gradients(
    outputs: Tensors, inputs: Tensors, cotangents: Tensors, contents: Contents
) -> Sequence[torch.Tensor | None]:
    """Those of the inputs, which are leaves. There are none if a function has no `backward`."""
    try:
        if not _has_reentrant_checkpoint(outputs):
            return torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)
        with _frozen(contents):  # Such a checkpoint insists on the gradient of every leaf.
            torch.autograd.backward(outputs, cotangents)
    except NotImplementedError:
        return [None] * len(inputs)
    return [leaf.grad for leaf in inputs]


@contextlib.contextmanager
def differentiable_in_eval(contents: Contents) -> Iterator[None]:
    """Leave out cuDNN if there is a recurrent layer, for which it has no such backward pass."""
    before = torch.backends.cudnn.enabled
    is_recurrent = any(isinstance(module, torch.nn.RNNBase) for module in contents.modules)
    torch.backends.cudnn.enabled = before and not is_recurrent
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def _has_reentrant_checkpoint(outputs: Tensors) -> bool:
    nodes: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    for node in nodes:
        if node not in seen:
            seen.add(node)
            nodes += [source for source, _ in node.next_functions]
    return any(getattr(node, "_forward_cls", None) is CheckpointFunction for node in seen)


@contextlib.contextmanager
def _frozen(contents: Contents) -> Iterator[None]:
    tensors = [*contents.weights.values(), *contents.loose]
    leaves = [tensor for tensor in tensors if tensor.is_leaf and tensor.requires_grad]
    for leaf in leaves:
        leaf.requires_grad_(False)
    try:
        yield
    finally:
        for leaf in leaves:
            leaf.requires_grad_(True)
