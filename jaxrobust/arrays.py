"""Small helpers for arrays that may be concrete or traced, and for pytrees of rows."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.sharding import NamedSharding
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree

from jaxrobust.errors import InputError
from jaxrobust.frames import is_pandas, to_numpy

T = TypeVar("T")
AnyArray = jax.Array | np.ndarray

_LONGEST_DOT = 4096
_THREEFRY = "threefry2x32"


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf has no value yet, because a JAX transformation is running."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def is_sharded(x: Any) -> bool:
    """Whether `x` is a concrete array that is cut into parts on several devices."""
    concrete = isinstance(x, jax.Array) and not is_traced(x)
    return concrete and isinstance(x.sharding, NamedSharding) and not x.is_fully_replicated


def as_array(value: Any, name: str) -> AnyArray:
    """Read a list, NumPy array, pandas table or PyTorch tensor. A JAX array stays as it is."""
    if isinstance(value, jax.Array):
        return value
    if is_pandas(value):
        return to_numpy(value, name)
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # NumPy cannot take it as it is.
            value = value.float().numpy().astype(jnp.bfloat16)
    if isinstance(value, list | tuple) and is_traced(value):
        return jnp.asarray(value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be read as one array: {error}") from error
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise InputError(
            f"{name} must hold numbers, but is a {type(value).__name__} of dtype {array.dtype}."
        )
    return array


def float_leaf(value: Any, name: str) -> AnyArray:
    """A pytree leaf with an explicit float dtype, so that a new value never compiles again."""
    return as_array(value, name).astype(jax.dtypes.canonicalize_dtype(float))


def setting(value: Any, name: str, low: float = 0.0, high: float = np.inf) -> AnyArray:
    """A finite scalar leaf from `low` to `high`."""
    leaf = float_leaf(value, name)
    if leaf.ndim or not (is_traced(leaf) or (np.isfinite(leaf) and low <= leaf <= high)):
        raise InputError(f"{name} must be one finite number from {low:g} to {high:g}: got {value}.")
    return leaf


def count(value: Any, name: str, low: int = 1) -> AnyArray:
    """A whole-number leaf of at least `low`."""
    leaf = as_array(value, name)
    if leaf.ndim or not (is_traced(leaf) or (low <= leaf.item() < 2**31 and leaf % 1 == 0)):
        raise InputError(f"{name} must be one whole number of at least {low}: got {value}.")
    return leaf.astype(np.int32)


def as_key(key: Any) -> PRNGKeyArray:
    """Accept a typed key, a legacy `PRNGKey` or, outside a trace, a seed. Give a Threefry key.

    Under `vmap`, the `rbg` keys that are usual on a TPU draw for all rows from the first's key.
    """
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return _seeded(int(key))
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype == np.uint32 and shape in ((2,), (4,)):
        key = jax.random.wrap_key_data(key, impl=_THREEFRY if shape == (2,) else "rbg")
    if (
        not (isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key))
        or key.ndim
    ):
        raise InputError(
            f"key must be an integer or one JAX random key, such as jax.random.key(0): got {key!r}."
        )
    if str(jax.random.key_impl(key)) == _THREEFRY:
        return key
    words = jax.random.key_data(key)
    return functools.reduce(jax.random.fold_in, words, jax.random.key(0, impl=_THREEFRY))


def _seeded(seed: int) -> PRNGKeyArray:
    if not 0 <= seed < 2**32:
        raise InputError(f"An integer key must be from 0 to 2**32 - 1: got {seed}.")
    key = jax.random.key(np.uint32(seed), impl=_THREEFRY)
    if is_traced(key):
        raise InputError(
            "Under jit, an integer key would make the same draws in every call. Pass a key from "
            "jax.random.key or jax.random.split as an argument of the jitted function."
        )
    return key


def widen(x: ArrayLike) -> Array:
    """Cast to float32 unless the array is already wider."""
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def cast_floats(tree: T, dtype: Any) -> T:
    """Give every float leaf one dtype. With 64-bit mode on, settings are wider than most inputs."""
    return jax.tree.map(
        lambda leaf: leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, tree
    )


def per_row(values: Array, like: Array) -> Array:
    """Give `values` trailing axes, so that it broadcasts over the features of `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def where_rows(condition: Bool[Array, "..."], chosen: T, other: T) -> T:
    """Choose between two pytrees row by row."""
    return jax.tree.map(lambda a, b: jnp.where(per_row(condition, a), a, b), chosen, other)


def batch_shapes(tree: PyTree, rows: int) -> PyTree:
    """The shape and dtype of every leaf, for a batch of so many rows."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype), tree
    )


def take_rows(tree: T, index: Any) -> T:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def put_rows(tree: T, index: Array, rows: T) -> T:
    """Write `rows` into every leaf. An index past the end writes nothing."""
    return jax.tree.map(lambda leaf, new: leaf.at[index].set(new, mode="drop"), tree, rows)


def total(v: Array) -> Array:
    """The sum of all entries, as a float.

    Inside a loop on a CPU, XLA runs a dot product tens of times faster than a fused reduction.
    Summing a long vector in blocks keeps the rounding error near that of pairwise summation.
    """
    v = v.astype(jnp.promote_types(v.dtype, jnp.float32)).ravel()
    if v.size <= _LONGEST_DOT:
        return jnp.dot(v, jnp.ones_like(v), precision="highest")
    blocks = jnp.pad(v, (0, -v.size % _LONGEST_DOT)).reshape(-1, _LONGEST_DOT)
    return total(jnp.dot(blocks, jnp.ones(_LONGEST_DOT, v.dtype), precision="highest"))


@jax.custom_jvp
def largest_magnitude(v: Array) -> Array:
    """The largest absolute entry, or NaN. XLA reduces the bits, which keep the order, faster."""
    bits = lax.bitcast_convert_type(jnp.abs(v), jnp.dtype(f"int{8 * v.dtype.itemsize}"))
    return lax.bitcast_convert_type(jnp.max(bits), v.dtype)


largest_magnitude.defjvp(lambda *both: jax.jvp(lambda v: jnp.max(jnp.abs(v)), *both))


def unit_max(v: Array) -> Array:
    """Scale the largest entry to one. Zero stays zero."""
    largest = largest_magnitude(v)
    return v / jnp.where(largest > 0, largest, 1)


def unit_l2(v: Array) -> Array:
    """Scale to length one, however small `v` is. Zero stays zero."""
    v = unit_max(v)  # This keeps the squares from underflowing.
    return v / jnp.sqrt(jnp.maximum(total(v * v), 0.25))


def smallest_where(holds: Callable[[Array], Array], high: Array) -> Array:
    """The smallest float from 0 to `high` at which a monotone condition holds.

    Bisecting the bit pattern is exact, and far faster on a CPU than sorting the breakpoints.
    """
    bits = 8 * high.dtype.itemsize
    top = lax.bitcast_convert_type(high, jnp.dtype(f"int{bits}"))

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        below, above = ends
        middle = above - (above - below) // 2
        good = holds(lax.bitcast_convert_type(middle, high.dtype))
        return jnp.where(good, below, middle), jnp.where(good, middle, above)

    found = lax.fori_loop(0, bits - 1, halve, (jnp.full_like(top, -1), top))[1]
    return lax.bitcast_convert_type(found, high.dtype)
