"""How far a pure function has come on the host: the carry of each of its loops.

Between its loops such a function does little. So to go on after a stop, it is called again, and
each loop begins at the carry that it had. One that had ended then takes no turn.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.runtime import hosts
from jaxrobust.storage.tensors import Arrays

T = TypeVar("T")


class Position:
    """The loops that are under way, and those that have ended within their current turns.

    A loop's name is its path: "/2:5/0" is the first loop within turn 5 of the third.

    Args:
        saved: What `arrays` gave in an earlier run, or `None` to keep track of nothing.
    """

    def __init__(self, saved: Arrays | None = None) -> None:
        self._is_kept = saved is not None
        saved = saved or {}
        self._loops: dict[str, tuple[int, Any]] = {}
        self._turn = ""
        self._begun = 0
        for key, turns in saved.items():
            if key.endswith(" turns"):
                name = key.removesuffix(" turns")
                self._loops[name] = int(turns), leaves_named(name, saved)

    @contextlib.contextmanager
    def loop(self, start: T) -> Iterator[tuple[T, Callable[[T], None]]]:
        """Give the carry to begin with, and a function to call with the carry after each turn."""
        name = f"{self._turn}/{self._begun}"
        outside = self._turn, self._begun + 1
        turns, carry = self._resume(name, start)
        self._turn, self._begun = f"{name}:{turns}", 0

        def turned(carry: T) -> None:
            nonlocal turns
            turns += 1
            self._turn, self._begun = f"{name}:{turns}", 0
            if self._is_kept:
                self._loops = self._outside_of(name) | {name: (turns, carry)}

        try:
            yield carry, turned
        finally:
            self._turn, self._begun = outside

    def freeze(self) -> None:
        """Keep the position as it is, since what follows is cut short."""
        self._is_kept = False

    def arrays(self) -> Arrays:
        """The position, to save."""
        arrays: Arrays = {}
        for name, (turns, carry) in self._loops.items():
            # Ctrl-C can come just as a turn has given its carry's memory to the next.
            if not any(map(_is_deleted, jax.tree.leaves(carry))):
                arrays |= named_leaves(name, carry) | {f"{name} turns": np.asarray(turns)}
        return arrays

    def _resume(self, name: str, start: T) -> tuple[int, T]:
        if not self._is_kept or name not in self._loops:
            return 0, start
        turns, saved = self._loops[name]
        leaves, structure = jax.tree.flatten(start)
        return turns, jax.tree.unflatten(structure, map(_placed_like, saved, leaves))

    def _outside_of(self, name: str) -> dict[str, tuple[int, Any]]:
        return {key: loop for key, loop in self._loops.items() if not key.startswith(f"{name}:")}


def named_leaves(name: str, tree: Any) -> Arrays:
    """A pytree's leaves as NumPy arrays, numbered under a name."""
    leaves = [jax.random.key_data(a) if _is_key(a) else a for a in jax.tree.leaves(tree)]
    return {f"{name} {n}": np.asarray(leaf) for n, leaf in enumerate(hosts.gather(leaves))}


def leaves_named(name: str, arrays: Arrays) -> list[np.ndarray]:
    """Undo `named_leaves`, but for the structure."""
    leaves: list[np.ndarray] = []
    while (key := f"{name} {len(leaves)}") in arrays:
        leaves.append(arrays[key])
    return leaves


def _placed_like(saved: np.ndarray, like: Any) -> Any:
    if not isinstance(like, jax.Array):
        return saved[()]
    placed = jax.make_array_from_callback(saved.shape, like.sharding, saved.__getitem__)
    return (
        jax.random.wrap_key_data(placed, impl=jax.random.key_impl(like))
        if _is_key(like)
        else placed
    )


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_deleted(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()
