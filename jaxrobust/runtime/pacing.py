"""Programs that the host can run a second or two at a time, to the same result as in one go."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrobust.runtime.placement import Program
from jaxrobust.runtime.tiles import Backend
from jaxrobust.storage.tensors import Arrays

T = TypeVar("T")


class Loop(NamedTuple):
    """A long loop on one shard.

    Attributes:
        start: Its first carry.
        advance: Takes a carry on by about so many passes, or with `None` to its end.
        result: What has been found by the time of a carry.
        passes: Those that a carry has behind it, and the most that it has ahead: 0 only at the end.
    """

    start: Any
    advance: Callable[[Any, Array | None], Any]
    result: Callable[[Any], Any]
    passes: Callable[[Any], Float[Array, " 2"]]


@dataclass(frozen=True)
class Pausable:
    """Makes a program of a function that gives a `Loop`. Called, it runs the loop to its end."""

    loop: Program[Loop]

    def __call__(self, backend: Backend, shared: Any, rows: Any) -> Any:
        """The whole loop."""
        loop = self.loop(backend, shared, rows)
        return loop.result(loop.advance(loop.start, None))

    def start(self, backend: Backend, shared: Any, rows: Any) -> Any:
        """The program that gives the first carry."""
        return _with_shard_axis(self.loop(backend, shared, rows).start)

    def advance(self, backend: Backend, shared: Any, rows: Any) -> Any:
        """The program that gives the next carry, its passes, and the result so far.

        The passes to make come last in `shared`, and the carry last in `rows`.
        """
        loop = self.loop(backend, shared[:-1], rows[:-1])
        carry = loop.advance(jax.tree.map(lambda leaf: leaf[0], rows[-1]), shared[-1])
        return *_with_shard_axis((carry, loop.passes(carry))), loop.result(carry)


@dataclass(frozen=True)
class Rowwise(Generic[T]):
    """A program that works on the rows flagged by its last array, each apart from the others.

    Attributes:
        program: The program.
        passes: About how many a row takes, given what the rows share.
        kept: Whether its results cost enough to be kept in the journal.
    """

    program: Program[T]
    passes: Callable[[Any], Any]
    kept: bool = False

    def __call__(self, backend: Backend, shared: Any, rows: Any) -> T:
        """All flagged rows."""
        return self.program(backend, shared, rows)


def rowwise(passes: Callable[[Any], Any], *, kept: bool = False) -> Callable[[Program[T]], Any]:
    """Decorates a program as `Rowwise`."""
    return functools.partial(Rowwise, passes=passes, kept=kept)


def numbered(tree: Any) -> Arrays:
    """The leaves of a pytree on the host, for a journal."""
    leaves = (
        jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in jax.tree.leaves(tree)
    )
    return {str(number): np.asarray(leaf) for number, leaf in enumerate(leaves)}


def rebuilt(like: T, arrays: Arrays) -> T | None:
    """Undo `numbered`, or give `None` if the arrays were made for other devices or tiles."""
    leaves, structure = jax.tree.flatten(like)
    pairs: list[Any] = [(leaf, arrays.get(str(number))) for number, leaf in enumerate(leaves)]
    if any(b is None or a.shape != b.shape[: -1 if _is_key(a) else None] for a, b in pairs):
        return None
    stored = [
        jax.random.wrap_key_data(b, impl=jax.random.key_impl(a)) if _is_key(a) else b
        for a, b in pairs
    ]
    return jax.tree.unflatten(structure, stored)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _with_shard_axis(tree: T) -> T:
    """Weak types are dropped too, or else the second slice would be compiled anew."""
    return jax.tree.map(lambda a: (a if _is_key(a) else jnp.array(a, a.dtype))[None], tree)
