"""A call of Python from a JAX function: a plain call on the host, and a callback in a program.

`jax.pure_callback` copies its arguments to a CPU device, on a thread pool that the waiting program
holds a thread of. With a single core that is a deadlock, and under `JAX_PLATFORMS=cuda` there is no
such device. This one reads the buffers that the runtime gives it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import batching, mlir
from jaxtyping import Array

from jaxrobust.arrays import AnyArray

Function = Callable[..., Sequence[AnyArray]]
Results = tuple[ShapedArray, ...]

# It has the name of JAX's own, so that whatever reads a program treats the two alike.
_callback = core.Primitive("pure_callback")
_callback.multiple_results = True

_FAILED = "jaxrobust: the code that was called on the host failed"
_last_error: list[Exception] = []
"""Only the text of an error comes back through a program, so the error itself waits here."""


def callback(function: Function, results: Sequence[Any], *arguments: Array) -> list[Array]:
    """Call a function whose arrays have the shapes and dtypes of `results`.

    Within a program it gets NumPy arrays that are valid only during the call, and must not call
    JAX. Outside one it gets the arguments as they are. Each `vmap` adds a leading axis to every
    argument and every result.
    """
    shapes = tuple(ShapedArray(result.shape, result.dtype) for result in results)
    return _callback.bind(*arguments, callback=function, results=shapes)


@contextlib.contextmanager
def with_own_errors() -> Iterator[None]:
    """If a program fails because a callback did, raise the callback's own error."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not (_last_error and _FAILED in str(error)):
            raise
        own = _last_error.pop()
        raise own from own.__cause__


def _eagerly(*arguments: Array, callback: Function, **_: Any) -> list[Array]:
    return [jnp.asarray(result) for result in callback(*arguments)]


def _batched(
    arguments: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int]]:
    pairs = list(zip(arguments, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    leading = [
        jax.lax.broadcast(array, (size,)) if axis is None else jnp.moveaxis(array, axis, 0)
        for array, axis in pairs
    ]
    results = [ShapedArray((size, *result.shape), result.dtype) for result in params["results"]]
    return callback(params["callback"], results, *leading), [0] * len(results)


def _lowered(context: Any, *operands: Any, callback: Function, **_: Any) -> Any:
    def call(*arrays: AnyArray) -> Sequence[AnyArray]:
        try:
            return callback(*arrays)
        except Exception as error:
            _last_error[:] = [error]
            raise RuntimeError(f"{_FAILED}: {error!r}") from error

    return mlir.emit_python_callback(
        context,
        call,
        None,
        operands,
        context.avals_in,
        context.avals_out,
        has_side_effect=False,
        returns_token=False,
    )[0]


_callback.def_impl(_eagerly)
_callback.def_abstract_eval(lambda *_, results, **__: results)
batching.primitive_batchers[_callback] = _batched
mlir.register_lowering(_callback, _lowered, cacheable=False)
