"""Code that runs outside JAX, as a function that JAX can trace, vmap and differentiate."""

import abc
import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrobust.arrays import as_array, is_traced
from jaxrobust.errors import InputError
from jaxrobust.models.callback import callback
from jaxrobust.models.calls import context_and_key
from jaxrobust.models.layouts import Shape, advising_on_layout

Arrays = list[np.ndarray]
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
        self, results: Sequence[Any], seeds: np.ndarray, *arrays: np.ndarray
    ) -> Arrays:
        calls = self._calls(seeds, arrays)
        return _joined([self._run(*call, False)[0] for call in calls], results, seeds)

    def _forward_on_host(
        self, results: Sequence[Any], seeds: np.ndarray, *arrays: np.ndarray
    ) -> Arrays:
        passes = [self._run(*call, True) for call in self._calls(seeds, arrays)]
        ticket = next(self._tickets) % 2**31
        self._waiting[ticket] = seeds.shape, [pullback for _, pullback in passes]
        self._waiting.pop(ticket - _KEPT_PASSES, None)
        outputs = _joined([outputs for outputs, _ in passes], results, seeds)
        return [np.full(seeds.shape, ticket, np.int32), *outputs]

    def _backward_on_host(
        self, shapes: Sequence[Any], tickets: np.ndarray, seeds: np.ndarray, *arrays: np.ndarray
    ) -> Arrays:
        count = len(shapes)
        calls = self._calls(seeds, arrays)
        pullbacks: Iterable[Pullback]
        shape, pullbacks = self._waiting.pop(int(tickets.flat[0]), (None, []))
        if shape != tickets.shape or np.ptp(tickets):  # Repeated, or vmapped on its own.
            pullbacks = (self._run(given[:count], seed, True)[1] for given, seed in calls)
        found = [
            _filled(pullback(given[count:]), given[:count])
            for pullback, (given, _) in zip(pullbacks, calls, strict=True)
        ]
        return _joined(found, shapes, seeds)

    def _calls(
        self, seeds: np.ndarray, arrays: Sequence[np.ndarray]
    ) -> list[tuple[Arrays, int | None]]:
        """The inputs and seed of each call. `seeds` has just the axes that `vmap` added."""
        if self._by_rows and (seeds == _NO_SEED).all():
            return [([np.array(a).reshape(-1, *a.shape[seeds.ndim + 1 :]) for a in arrays], None)]
        return [
            ([np.array(a[at]) for a in arrays], None if seeds[at] == _NO_SEED else int(seeds[at]))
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


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _filled(cotangents: Sequence[Any], inputs: Arrays) -> list[Any]:
    return [np.zeros_like(x) if c is None else c for c, x in zip(cotangents, inputs, strict=True)]


def _joined(calls: Sequence[Sequence[Any]], results: Sequence[Any], seeds: np.ndarray) -> Arrays:
    """Each result, from its part in every call, with the axes that `vmap` added."""
    joined = []
    for result, parts in zip(results, zip(*calls, strict=True), strict=True):
        arrays = [np.asarray(as_array(part, "the model's result"), result.dtype) for part in parts]
        shares = seeds.size // len(calls)
        expected = result.shape if shares == 1 else (shares * result.shape[0], *result.shape[1:])
        if wrong := [array.shape for array in arrays if array.shape != expected]:
            raise InputError(f"The model gave shape {wrong[0]}, where {expected} was expected.")
        joined.append(np.stack(arrays).reshape((*seeds.shape, *result.shape)))
    return joined


class BatchFunction(abc.ABC):
    """A model's function, from one batch and its context to one array, behind a `Bridge`.

    It is called once on two blank rows, to learn the shape and dtype of its output.
    """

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
    ) -> tuple[Any, Callable[[np.ndarray], Any]]:
        """The output for `inputs`, and what gives the cotangent of `x` from the output's."""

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

    def meet(self, x: Any, context: PyTree) -> jax.ShapeDtypeStruct:
        """The shape and dtype of the output for a batch."""
        arrays, structure = jax.tree.flatten((x, context))
        signature = structure, *((array.shape[1:], array.dtype) for array in arrays)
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
        seed = 0 if self.stochastic else None
        return self.run((np.zeros(shape, dtype), context), seed, False)[0]

    def _flat(
        self, structure: Any, arrays: Arrays, seed: int | None, keep: bool
    ) -> tuple[Sequence[Any], Pullback]:
        output, pull = self.run(jax.tree.unflatten(structure, arrays), seed, keep)
        others = [None] * (len(arrays) - 1)
        return [output], lambda cotangents: [pull(*cotangents), *others]


def _two_rows(array: Any) -> np.ndarray:
    """The first row twice, or if it has no value yet, ones: a valid mask, length or index."""
    if is_traced(array):
        return np.ones((2, *array.shape[1:]), array.dtype)
    return np.asarray(array)[[0, 0]]
