"""Code that runs outside JAX, as a function that JAX can trace, vmap and differentiate."""

import abc
import contextlib
import functools
import itertools
import math
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrobust.arrays import AnyArray, as_array, is_traced
from jaxrobust.errors import InputError
from jaxrobust.models.callback import callback
from jaxrobust.models.calls import context_and_key
from jaxrobust.models.layouts import Shape, advising_on_layout

Arrays = list[AnyArray]
"""NumPy arrays within a program. Outside one they may be JAX arrays, on any device."""
Pullback = Callable[[Arrays], Sequence[Any]]
"""Gives each input's cotangent, or `None` for zero, from those of the outputs."""
Run = Callable[[Arrays, int | None, bool], tuple[Sequence[Any], Pullback]]
"""`run(inputs, seed, keep)` gives the outputs, and a pullback that works once if `keep` is true."""

_NO_SEED = -1
_KEPT_PASSES = 4
"""JAX may drop a backward pass, so only this many forward passes wait for theirs."""


class Bridge:
    """Calls `run` from within a JAX program.

    A gradient costs one forward pass: its pullback waits on the host, under a ticket that JAX
    hands to the backward pass. If JAX repeats that pass, the forward one is run again.

    Args:
        run: The code to call.
        by_rows: Whether the first axis of every array is a batch of independent rows. Then `vmap`
            makes one large batch, unless its parts have seeds of their own.
    """

    def __init__(self, run: Run, *, by_rows: bool) -> None:
        self._run, self._by_rows = run, by_rows
        self._waiting: dict[int, tuple[tuple[int, ...], list[Pullback]]] = {}
        self._tickets = itertools.count()

    def predict(
        self, results: Sequence[Any], inputs: Sequence[Array], key: PRNGKeyArray | None
    ) -> list[Array]:
        """The outputs, shaped like `results`, for inputs that are not being differentiated."""
        on_host = functools.partial(self._predict_on_host, results)
        return callback(on_host, results, _seed(key), *inputs)

    def __call__(
        self, results: Sequence[Any], inputs: Sequence[Array], key: PRNGKeyArray | None
    ) -> list[Array]:
        """The same outputs, with a reverse-mode derivative."""
        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in inputs]
        # Unlike closures, these compare equal from one trace to the next.
        forward_on_host = functools.partial(self._forward_on_host, results)
        backward_on_host = functools.partial(self._backward_on_host, shapes)

        def forward(inputs: list[Array], key: PRNGKeyArray | None) -> tuple[list[Array], Any]:
            seed, scalar = _seed(key), jax.ShapeDtypeStruct((), np.int32)
            ticket, *outputs = callback(forward_on_host, [scalar, *results], seed, *inputs)
            return outputs, (ticket, seed, *inputs)

        def backward(kept: Any, cotangents: list[Array]) -> tuple[list[Array | None], None]:
            pulls = [
                pull if _is_float(result) else jnp.zeros(result.shape, result.dtype)
                for pull, result in zip(cotangents, results, strict=True)
            ]
            found = callback(backward_on_host, shapes, *kept, *pulls)
            return [array if _is_float(array) else None for array in found], None

        call = jax.custom_vjp(lambda inputs, key: self.predict(results, inputs, key))
        call.defvjp(forward, backward)
        return call(list(inputs), key)

    def _predict_on_host(
        self, results: Sequence[Any], seeds: AnyArray, *arrays: AnyArray
    ) -> Arrays:
        calls = self._calls(seeds, arrays)
        return _joined([self._run(*call, False)[0] for call in calls], results, seeds.shape)

    def _forward_on_host(
        self, results: Sequence[Any], seeds: AnyArray, *arrays: AnyArray
    ) -> Arrays:
        passes = [self._run(*call, True) for call in self._calls(seeds, arrays)]
        ticket = next(self._tickets) % 2**31
        self._waiting[ticket] = seeds.shape, [pullback for _, pullback in passes]
        self._waiting.pop(ticket - _KEPT_PASSES, None)
        outputs = _joined([outputs for outputs, _ in passes], results, seeds.shape)
        return [np.full(seeds.shape, ticket, np.int32), *outputs]

    def _backward_on_host(
        self, shapes: Sequence[Any], tickets: AnyArray, seeds: AnyArray, *arrays: AnyArray
    ) -> Arrays:
        count = len(shapes)
        calls = self._calls(seeds, arrays)
        tickets = np.asarray(tickets)
        pullbacks: Iterable[Pullback]
        shape, pullbacks = self._waiting.pop(int(tickets.flat[0]), (None, []))
        if shape != tickets.shape or np.ptp(tickets):  # Repeated, or vmapped on its own.
            pullbacks = (self._run(given[:count], seed, True)[1] for given, seed in calls)
        found = [
            _filled(pullback(given[count:]), given[:count])
            for pullback, (given, _) in zip(pullbacks, calls, strict=True)
        ]
        return _joined(found, shapes, seeds.shape)

    def _calls(
        self, seeds: AnyArray, arrays: Sequence[AnyArray]
    ) -> list[tuple[Arrays, int | None]]:
        """The inputs and seed of each call. `seeds` has just the axes that `vmap` added."""
        seeds = np.asarray(seeds)
        is_seeded = (seeds != _NO_SEED).any()
        if not seeds.ndim:
            own = [a if isinstance(a, jax.Array) else np.array(a) for a in arrays]
            return [(own, int(seeds) if is_seeded else None)]
        copies = [np.array(array) for array in arrays]
        if self._by_rows and not is_seeded:
            return [([a.reshape(-1, *a.shape[seeds.ndim + 1 :]) for a in copies], None)]
        return [
            ([np.asarray(a[at]) for a in copies], int(seeds[at]) if is_seeded else None)
            for at in np.ndindex(seeds.shape)
        ]


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed the global generators of Python and NumPy, and give them their states back."""
    if seed is None:
        yield
        return
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002


def _seed(key: PRNGKeyArray | None) -> Array:
    if key is None:
        return jnp.int32(_NO_SEED)
    return (jax.random.bits(key, (), jnp.uint32) >> 1).astype(jnp.int32)


_compiled_seed = jax.jit(_seed)


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _filled(cotangents: Sequence[Any], inputs: Arrays) -> list[Any]:
    pairs = zip(cotangents, inputs, strict=True)
    return [np.zeros(x.shape, x.dtype) if c is None else c for c, x in pairs]


def _joined(calls: Sequence[Sequence[Any]], results: Sequence[Any], mapped: Shape) -> Arrays:
    """Each result, from its part in every call, with the axes that `vmap` added."""
    joined = []
    for result, parts in zip(results, zip(*calls, strict=True), strict=True):
        arrays = [as_array(part, "the model's result").astype(result.dtype) for part in parts]
        shares = math.prod(mapped) // len(calls)
        expected = result.shape if shares == 1 else (shares * result.shape[0], *result.shape[1:])
        if wrong := [array.shape for array in arrays if array.shape != expected]:
            raise InputError(f"The model gave shape {wrong[0]}, where {expected} was expected.")
        joined.append(np.stack(arrays).reshape((*mapped, *result.shape)) if mapped else arrays[0])
    return joined


class Batch(NamedTuple):
    """How many rows to give code outside JAX.

    Attributes:
        fewest: Fewer would not repay the fixed cost of a call.
        most: More might not fit in memory.
    """

    fewest: int = 16
    most: int = 64


class BatchFunction(abc.ABC):
    """A model's function, from one batch and its context to one array, behind a `Bridge`.

    It is called once on two blank rows, to learn the shape and dtype of its output.

    Attributes:
        draws_in_batches: Whether a search may give a whole batch one seed, not one for each row.
    """

    draws_in_batches: ClassVar[bool] = False

    def __init__(self, name: str, note: str, stochastic: bool) -> None:
        self.__name__ = name
        self.stochastic = stochastic
        self._note = note
        self._bridges: dict[Any, Bridge] = {}
        self._examples: dict[Any, Any] = {}

    @property
    def note(self) -> str:
        """See `Model.note`."""
        return self._note

    @abc.abstractmethod
    def run(
        self, inputs: tuple[Any, ...], seed: int | None, keep: bool
    ) -> tuple[Any, Callable[[Any], Any]]:
        """The output for `inputs`, and what gives the cotangent of `x` from the output's."""

    def batch(self, x: Any, context: PyTree) -> Batch:
        """For rows like these."""
        return Batch()

    def inputs(self, x: Array, context: PyTree) -> tuple[Any, ...]:
        """What is sent to `run`."""
        return x, context

    def __call__(self, x: Array, *rest: Any) -> Array:
        """Predict for a batch."""
        context, key = context_and_key(rest, self.stochastic)
        result = self.meet(x, context)
        arrays, structure = jax.tree.flatten(self.inputs(x, context))
        if structure not in self._bridges:
            self._bridges[structure] = Bridge(
                functools.partial(self._flat, structure), by_rows=True
            )
        return self._bridges[structure]([result], arrays, key)[0]

    def vjp_on_host(
        self, x: Array, context: PyTree, key: PRNGKeyArray | None, keep: bool
    ) -> tuple[AnyArray, Callable[[Array], AnyArray]]:
        """What `jax.vjp` of a call gives, without the milliseconds that it takes outside `jit`."""
        result = self._result(x, context)
        seed = None if key is None else int(_compiled_seed(key))
        output, pull = self.run(self.inputs(x, context), seed, keep)

        def pullback(cotangent: Array) -> AnyArray:
            return _joined([_filled([pull(cotangent)], [x])], [x], ())[0]

        return _joined([[output]], [result], ())[0], pullback

    def meet(self, x: Any, context: PyTree) -> jax.ShapeDtypeStruct:
        """Get ready for such a batch, and give the shape and dtype of its output."""
        return self._result(x, context)

    def _result(self, x: Any, context: PyTree) -> jax.ShapeDtypeStruct:
        signature = row_signature(x, context)
        if signature not in self._examples:
            shape = (2, *x.shape[1:])
            call = functools.partial(self._on_blank_rows, x.dtype, context)
            with advising_on_layout(shape, call):
                outputs = as_array(call(shape), "the output")
            if outputs.shape[:1] != (2,):
                raise InputError(
                    f"The model returned shape {outputs.shape} for a batch of 2. It must keep the "
                    "batch axis: call it on each row, and stack the results."
                )
            self._examples[signature] = outputs
        example = self._examples[signature]
        dtype = jax.dtypes.canonicalize_dtype(example.dtype)
        return jax.ShapeDtypeStruct((x.shape[0], *example.shape[1:]), dtype)

    def _on_blank_rows(self, dtype: Any, context: PyTree, shape: Shape) -> Any:
        """The output for a batch of zeros, of one row or two."""
        context = jax.tree.map(lambda array: _two_rows(array)[: shape[0]], context)
        return self.first_call(np.zeros(shape, dtype), context)

    def first_call(self, x: np.ndarray, context: PyTree) -> Any:
        """The output for blank rows of a new kind."""
        return self.run((x, context), 0 if self.stochastic else None, False)[0]

    def _flat(
        self, structure: Any, arrays: Arrays, seed: int | None, keep: bool
    ) -> tuple[Sequence[Any], Pullback]:
        output, pull = self.run(jax.tree.unflatten(structure, arrays), seed, keep)
        others = [None] * (len(arrays) - 1)
        return [output], lambda cotangents: [pull(*cotangents), *others]


def row_signature(x: Any, context: PyTree) -> Hashable:
    """The same for batches that differ only in their values and how many rows they have."""
    arrays, structure = jax.tree.flatten((x, context))
    return structure, *((array.shape[1:], np.dtype(array.dtype)) for array in arrays)


def _two_rows(array: Any) -> np.ndarray:
    """The first row twice, or if it has no value yet, ones: a valid mask, length or index."""
    if is_traced(array) or isinstance(array, jax.ShapeDtypeStruct):
        return np.ones((2, *array.shape[1:]), array.dtype)
    return np.asarray(array)[[0, 0]]
