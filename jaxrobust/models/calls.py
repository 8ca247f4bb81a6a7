"""How an adapter reads the call of a model's function, and hands its context to a module."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxtyping import PRNGKeyArray, PyTree

from jaxrobust.errors import InputError


def context_and_key(rest: Sequence[Any], stochastic: bool) -> tuple[PyTree, PRNGKeyArray | None]:
    """What follows `x` in the call of a model's function, with `None` for what is absent."""
    context = rest[0] if len(rest) > stochastic else None
    return context, rest[-1] if stochastic else None


def as_arguments(context: PyTree) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A dict as keyword arguments, a tuple as positional ones, and anything else as one."""
    if context is None:
        return (), {}
    if isinstance(context, Mapping):
        return (), dict(context)
    return tuple(context) if type(context) in (tuple, list) else (context,), {}


@contextlib.contextmanager
def fitting(forward: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[None]:
    """Explain a call of `forward` that fails because the context does not fit its signature."""
    try:
        yield
    except TypeError as error:
        if misfit := _misfit(forward, args, kwargs):
            raise InputError(
                f"{misfit} After x, a dict in context= becomes keyword arguments, a tuple "
                "positional ones, and one array the next argument."
            ) from error
        raise


def _misfit(forward: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    try:
        signature = inspect.signature(forward)
    except (TypeError, ValueError):  # A built-in function may have no signature.
        return ""
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        return f"The module takes ({names}), which x and context do not fit: {error}."
    return ""
