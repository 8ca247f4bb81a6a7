"""`bpda` on tensors."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from jaxrobust.errors import InputError

Stage = Callable[..., Any]


@dataclass
class Watch:
    """How declared stages are to run, and how many have.

    Attributes:
        replace: Whether each surrogate takes its stage's place in the forward pass too.
        call: Calls the stage, with its arguments.
    """

    replace: bool = False
    call: Stage = lambda stage, *args, **kwargs: stage(*args, **kwargs)
    stages: int = 0


_WATCH: contextvars.ContextVar[Watch] = contextvars.ContextVar("watch")


@contextlib.contextmanager
def watched(**options: Any) -> Iterator[Watch]:
    """Put a `Watch` on the stages that run meanwhile."""
    token = _WATCH.set(watch := Watch(**options))
    try:
        yield watch
    finally:
        _WATCH.reset(token)


class Declared(torch.autograd.Function):
    """`exact`, with the derivative of `smooth`. The recorder knows it by its class."""

    @staticmethod
    def forward(context: Any, exact: torch.Tensor, smooth: torch.Tensor) -> torch.Tensor:
        """A copy, so that a later layer may work in place."""
        return exact.clone()

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> tuple[None, torch.Tensor]:
        """All of it goes to `smooth`."""
        return None, cotangent


def bpda(fn: Stage, surrogate: Stage | None, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """`fn(x, ...)`, with the derivative of `surrogate(x, ...)`, or else of `x`."""
    watch = _WATCH.get(Watch())
    watch.stages += 1
    smooth = x if surrogate is None else surrogate(x, *args, **kwargs)
    if watch.replace:
        return smooth
    with torch.no_grad():
        exact = watch.call(functools.partial(_as_tensor, fn), x.detach().clone(), *args, **kwargs)
    if exact.shape != smooth.shape:
        source = "its input" if surrogate is None else "the surrogate's output"
        raise InputError(
            f"The stage gives shape {tuple(exact.shape)}, but {source} has shape "
            f"{tuple(smooth.shape)}. Pass a surrogate with the stage's output shape."
        )
    exact = exact if exact.is_floating_point() else exact.to(smooth.dtype)
    return Declared.apply(exact, smooth.to(exact.dtype))


def _as_tensor(fn: Stage, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.as_tensor(fn(x, *args, **kwargs), device=x.device)
