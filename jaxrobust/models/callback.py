"""A pure host callback that cannot run out of threads.

`jax.pure_callback` copies its arguments on the CPU's thread pool, while the program that waits for
it holds one of those threads. With a single core that is a deadlock. On a CPU this one reads the
program's own buffers, and elsewhere it is `jax.pure_callback`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import batching, mlir
from jaxtyping import Array

Function = Callable[..., Sequence[np.ndarray]]
Results = tuple[ShapedArray, ...]

# It has the name of JAX's own, so that whatever reads a program treats the two alike.
_callback = core.Primitive("pure_callback")
_callback.multiple_results = True


def callback(function: Function, results: Sequence[Any], *arguments: Array) -> list[Array]:
    """Call a NumPy function, whose arrays have the shapes and dtypes of `results`.

    Each `vmap` adds a leading axis to every argument and every result. The arguments are valid
    only during the call.
    """
    shapes = tuple(ShapedArray(result.shape, result.dtype) for result in results)
    return _callback.bind(*arguments, callback=function, results=shapes)


def _eagerly(*arguments: Array, callback: Function, **_: Any) -> list[Array]:
    return [jnp.asarray(result) for result in callback(*map(np.asarray, arguments))]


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


def _on_cpu(context: Any, *operands: Any, callback: Function, **_: Any) -> Any:
    return mlir.emit_python_callback(
        context,
        callback,
        None,
        operands,
        context.avals_in,
        context.avals_out,
        has_side_effect=False,
        returns_token=False,
    )[0]


def _elsewhere(*arguments: Array, callback: Function, results: Results, **_: Any) -> Any:
    return jax.pure_callback(
        lambda *arrays: tuple(callback(*map(np.asarray, arrays))), results, *arguments
    )


_callback.def_impl(_eagerly)
_callback.def_abstract_eval(lambda *_, results, **__: results)
batching.primitive_batchers[_callback] = _batched
mlir.register_lowering(_callback, _on_cpu, platform="cpu", cacheable=False)
mlir.register_lowering(_callback, mlir.lower_fun(_elsewhere), cacheable=False)
