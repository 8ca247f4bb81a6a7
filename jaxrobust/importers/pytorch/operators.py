"""What an ATen operator's schema and tags say about one call of it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from jaxrobust.importers.pytorch.lines import UntranslatableError
from jaxrobust.importers.pytorch.tensors import leaves, map_leaves

_PLACEMENT = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
_NOT_FOR_RULES = (*_PLACEMENT, "generator", "out", "implicit")
_SWITCHES = {"dropout_p": 0.0, "train": False, "training": False}
"""An operator that is tagged as random is not so with one of these arguments."""


def plain_name(func: Any) -> str:
    """The operator's name, which its in-place form shares."""
    name = func.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


def describe(func: Any) -> str:
    """The operator as a user would know it."""
    known = {"_local_scalar_dense": "a Python number or condition", "index": "a boolean mask"}
    return known.get(plain_name(func), str(func))


def settings(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments that a rule takes. It learns the dtype from its `Call`."""
    return {name: value for name, value in kwargs.items() if name not in _NOT_FOR_RULES}


def view_arguments(name: str, args: Any) -> tuple[Any, ...]:
    """A view's arguments, with `None` for the tensor. `as_strided` is told that tensor's layout."""
    if name != "as_strided":
        return None, *args[1:]
    tensor, sizes, strides = args[:3]
    offset = args[3] if len(args) > 3 else None
    start = 0 if offset is None else offset - tensor.storage_offset()
    return None, sizes, strides, start, tensor.stride()


@functools.cache
def is_composite(func: Any) -> bool:
    """Whether the operator is defined by other operators, and has no derivative of its own."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd")


def draws(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call draws random numbers."""
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    given = _arguments(func, args, kwargs)
    return not any(given[name] == off for name, off in _SWITCHES.items() if name in given)


def depends_on_values(func: Any, args: Any) -> bool:
    """Whether the call gives a Python number, or a tensor whose shape depends on the data."""
    if plain_name(func) == "index":
        return any(i.dtype in (torch.bool, torch.uint8) for i in leaves(torch.Tensor, args[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})


def written(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The tensor that the call writes its result into, if any."""
    given = (
        _arguments(func, args, kwargs)
        if func._schema.is_mutable or "batch_norm" in str(func)
        else {}
    )
    if given.get("training") and given.get("running_mean") is not None:
        raise UntranslatableError("a batch normalisation updates its running statistics")
    names = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    if not names or not given.get("training", True):
        return None
    if names not in (["self"], ["out"]) or not isinstance(given[names[0]], torch.Tensor):
        raise UntranslatableError(f"{func} writes into several tensors")
    return given[names[0]]


def without_mutation(func: Any) -> Any:
    """The form of an operator that returns a new tensor."""
    if not func._schema.is_mutable:
        return func
    packet = getattr(getattr(torch.ops, func.namespace), plain_name(func), None)
    pure = getattr(packet, func._overloadname, None)
    if pure is None or pure._schema.is_mutable:
        raise UntranslatableError(f"{func} has no translation")
    return pure


def on_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., list[torch.Tensor]]:
    """The call as a function of its tensors alone, which gives a list."""
    template = map_leaves(lambda _: _Gap(), torch.Tensor, (args, kwargs))

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = iter(tensors)
        args, kwargs = map_leaves(lambda _: next(given), _Gap, template)
        results = func(*args, **kwargs)
        parts = results if isinstance(results, tuple | list) else [results]
        return [part for part in parts if isinstance(part, torch.Tensor)]

    return call


class _Gap:
    """Where a tensor was."""


def _arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = func._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs
