"""The table of operators, and how one is entered in it.

An operator is a JAX function. It takes the node's inputs by position, and its attributes by
keyword under ONNX's names. Where a later opset turned an attribute into an input, one parameter
serves both.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from jaxrobust.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


class Operator(NamedTuple):
    """One version of an operator.

    Attributes:
        function: Computes the node's output, or a tuple of them.
        static: The positions of the inputs that decide a shape. They are known while tracing, and
            are passed as lists, or as NumPy scalars.
    """

    function: Callable[..., Any]
    static: frozenset[int]


OPERATORS: dict[str, dict[int, Operator]] = {}
"""By name, and by the first opset in which a version applies."""


def operator(name: str, *, since: int = 1, static: tuple[str, ...] = ()) -> Callable[[F], F]:
    """Enter a function in the table. `static` names parameters, as for `jax.jit`."""

    def enter(function: F) -> F:
        parameters = list(inspect.signature(function).parameters)
        positions = frozenset(parameters.index(parameter) for parameter in static)
        OPERATORS.setdefault(name, {})[since] = Operator(function, positions)
        return function

    return enter


def look_up(name: str, opset: int) -> Operator | None:
    """The version of an operator that applies in an opset."""
    versions = OPERATORS.get(name, {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def choose(options: Mapping[str, T], value: str, attribute: str) -> T:
    """What an attribute's value stands for."""
    if value not in options:
        raise InputError(f"{attribute}={value!r} is not supported, only {', '.join(options)}")
    return options[value]
