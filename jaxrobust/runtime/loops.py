"""The one loop: a `while_loop` under a trace, and plain Python on the host."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrobust.arrays import AnyArray, take_rows
from jaxrobust.program.compat import under_transformation
from jaxrobust.runtime import hosts
from jaxrobust.runtime.monitor import announce, current_monitor

C = TypeVar("C")
T = TypeVar("T")

Count = Any
"""An integer: a NumPy one on the host, and an array under a trace."""


def repeat(condition: Callable[[C], Any], body: Callable[[C], C], carry: C) -> C:
    """Apply `body` while `condition` holds. The carry keeps its shapes and dtypes.

    On the host, the current monitor can stop it between turns, and save its carry.
    """
    if under_transformation():
        return lax.while_loop(condition, body, carry)
    monitor = current_monitor()
    if monitor.is_dry:
        return body(carry) if monitor.allows_a_turn() else carry
    with monitor.position.loop(carry) as (carry, turned):
        while condition(carry) and monitor.allows_a_turn():
            carry = body(carry)
            turned(carry)
    return carry


def anywhere(flags: AnyArray) -> Any:
    """Whether any flag is set, for a loop's condition. On the host it compiles nothing."""
    return flags.any() if under_transformation() else hosts.gather(flags).any()


def count_turns(
    body: Callable[[Count, C], C],
    carry: C,
    most: Count,
    flags: Callable[[C], Array] | None = None,
) -> tuple[C, Count]:
    """Apply `body(turn, carry)` up to `most` times, while any of the carry's `flags` is set.

    Returns:
        The last carry, and how many turns were taken.
    """

    def condition(both: tuple[C, Count]) -> Any:
        carry, turn = both
        return (turn < most) & (flags is None or anywhere(flags(carry)))

    def counted(both: tuple[C, Count]) -> tuple[C, Count]:
        carry, turn = both
        return body(turn, carry), turn + np.int32(1)

    return repeat(condition, counted, (carry, np.int32(0)))


def for_each(
    body: Callable[[C, Any], tuple[C, T]],
    carry: C,
    items: Sequence[Any],
    blanks: Sequence[T],
    names: Sequence[str] = (),
) -> tuple[C, list[T]]:
    """Fold `body` over pytrees. Under a trace, neighbours that are alike are compiled once.

    Args:
        body: Gives the next carry and an output.
        carry: The first carry.
        items: The pytrees.
        blanks: Shaped like the outputs.
        names: What to announce before each item, if anything.
    """
    if under_transformation():
        return _scan_alike(body, carry, items)

    def one(turn: Any, both: tuple[C, list[T]]) -> tuple[C, list[T]]:
        carry, outputs = both
        if names:
            announce(names[turn])
        carry, output = body(carry, items[turn])
        return carry, [*outputs[:turn], output, *outputs[turn + 1 :]]

    start = carry, list(blanks)
    if current_monitor().is_dry:
        for turn in {_likeness(item): turn for turn, item in enumerate(items)}.values():
            start = one(turn, start)
        return start
    return count_turns(one, start, len(items))[0]


def map_each(fn: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """`for_each` for a few short calls with no carry. After a stop they are all made again."""
    if under_transformation():
        return _scan_alike(lambda _, item: (None, fn(item)), None, items)[1]
    return [fn(item) for item in items if current_monitor().allows_a_turn()]


def _scan_alike(
    body: Callable[[C, Any], tuple[C, T]], carry: C, items: Sequence[Any]
) -> tuple[C, list[T]]:
    outputs: list[T] = []
    for _, alike in itertools.groupby(items, _likeness):
        group = list(alike)
        if len(group) > 1:
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *group)
            carry, each = lax.scan(body, carry, stacked)
            outputs += [take_rows(each, index) for index in range(len(group))]
        else:
            carry, output = body(carry, group[0])
            outputs.append(output)
    return carry, outputs


def _likeness(item: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(item)
    if all(map(eqx.is_array_like, leaves)):
        return structure, tuple(map(jnp.shape, leaves))
    return object()
