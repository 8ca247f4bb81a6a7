"""A function as it is at one moment: its jaxpr, and the arrays that it closes over."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jaxrobust.program.compat import open_jaxpr
from jaxrobust.program.identity import identify, identify_steps
from jaxrobust.program.interpreter import trace

T = TypeVar("T")

ROWS = 17
"""The batch that a model is read on. A prime tells activations from weights."""
OTHER_ROWS = 2
"""The batch that shows what depends on the number of rows."""

_MOMENT = jax.make_user_context()
"""JAX's caches are keyed by this, so a new value makes it trace the user's own `jit` again."""


class Snapshot:
    """Equal to another whose jaxpr is the same, so that the two share their compiled programs.

    Args:
        call_on: Calls the function through this snapshot, on a batch of so many rows.

    Attributes:
        constants: The arrays that the function closes over, for programs to take as arguments.
        jaxpr: What was traced.
    """

    def __init__(self, call_on: Callable[["Snapshot", int], object]) -> None:
        self._moment = object()
        self._traces: dict[Hashable, tuple[Any, Any]] = {}

        def trace_on(rows: int) -> Any:
            call_on(self, rows)
            return list(self._traces.values())[-1][0]

        closed = trace_on(ROWS)
        self._constants = open_jaxpr(closed)[1]
        # Constants that depend on the batch's size stay in the program.
        if self._constants and not self._are_mine(open_jaxpr(trace_on(OTHER_ROWS))[1]):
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
        """`fn(*args)` under a trace, with `constants` in place of the arrays that it closes over.

        It is traced once for each size of batch, and its jaxpr is run from then on.
        """
        arrays, others = eqx.partition(args, eqx.is_array)
        leaves = jax.tree.leaves(arrays)
        kind = _kind_of_call(leaves)
        if kind not in self._traces:
            with _MOMENT(self._moment):
                self._traces[kind] = trace(lambda arrays: fn(*eqx.combine(arrays, others)), arrays)
        closed, structure = self._traces[kind]
        jaxpr, found = open_jaxpr(closed)
        given = constants if constants and self._are_mine(found) else found
        return structure.unflatten(jax.core.eval_jaxpr(jaxpr, given, *leaves))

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


def _kind_of_call(leaves: Sequence[Any]) -> Hashable:
    """All that a trace depends on. Only Explicit mesh axes are part of an array's type."""
    types = [jax.typeof(leaf) for leaf in leaves]
    mesh = jax.sharding.get_abstract_mesh()
    return (
        tuple(
            (each.shape, each.dtype, each.sharding.spec if any(each.sharding.spec) else None)
            for each in types
        ),
        mesh if mesh.explicit_axes or mesh.auto_axes else None,
        jax.config.values["jax_default_matmul_precision"],
    )


def _as_argument(constant: Any) -> Any:
    return constant if isinstance(constant, jax.Array) else np.asarray(constant)
