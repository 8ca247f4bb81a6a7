"""A function as it is at one moment: its jaxpr, and the arrays that it closes over."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jaxrobust.program.compat import open_jaxpr
from jaxrobust.program.identity import identify, identify_steps
from jaxrobust.program.interpreter import trace

T = TypeVar("T")

ROWS = 13
"""The batch that a model is traced on. A prime tells activations from weights."""

_MOMENT = jax.make_user_context()
"""JAX's caches are keyed by this, so a new value makes it trace the user's own `jit` again."""


class Snapshot:
    """Equal to another whose jaxpr is the same, so that the two share their compiled programs.

    Args:
        trace_on: Gives the function's jaxpr, for a batch of so many rows.

    Attributes:
        constants: The arrays that the function closes over, for programs to take as arguments.
        jaxpr: What was traced.
    """

    def __init__(self, trace_on: Callable[[int], Any]) -> None:
        self._moment = object()
        with _MOMENT(self._moment):
            closed = trace_on(ROWS)
            self._constants = open_jaxpr(closed)[1]
            # Constants that depend on the batch's size stay in the program.
            if self._constants and not self._are_mine(open_jaxpr(trace_on(2 * ROWS))[1]):
                self._constants = ()
        self.jaxpr = closed
        self._key = identify_steps(closed) if self._constants else identify(closed)
        self._hash = hash(self._key)
        self.constants = tuple(map(_as_argument, self._constants))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Snapshot) and self._key == other._key)

    def call(self, fn: Callable[..., T], constants: Sequence[Array], *args: Any) -> T:
        """Trace `fn(*args)`, with `constants` in place of the arrays that it closes over."""
        with _MOMENT(self._moment):
            if not constants:
                return fn(*args)
            arrays, others = eqx.partition(args, eqx.is_array)
            closed, structure = trace(lambda arrays: fn(*eqx.combine(arrays, others)), arrays)
        jaxpr, found = open_jaxpr(closed)
        given = constants if self._are_mine(found) else found
        return structure.unflatten(jax.core.eval_jaxpr(jaxpr, given, *jax.tree.leaves(arrays)))

    def _are_mine(self, constants: Sequence[Any]) -> bool:
        """Whether another trace closed over the same arrays, or over equal ones."""
        if len(constants) != len(self._constants):
            return False
        pairs = zip(constants, self._constants, strict=True)
        return all(found is mine or identify(found) == identify(mine) for found, mine in pairs)


def afresh(fn: Callable[[], T]) -> T:
    """Call `fn` as if JAX had never traced or compiled anything."""
    with _MOMENT(object()):
        return fn()


def _as_argument(constant: Any) -> Any:
    return constant if isinstance(constant, jax.Array) else np.asarray(constant)
