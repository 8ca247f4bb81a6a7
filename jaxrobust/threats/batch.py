"""Reading `x` as one array of floats, and saying what to do if it is something else."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import jax.numpy as jnp

from jaxrobust.arrays import AnyArray, as_array
from jaxrobust.errors import InputError

_CONTEXT = (
    "Pass the input to attack as x, and the others, such as an attention mask, as context=. The "
    "model's function then takes the context after x."
)
_PADDING = (
    "Pad every row to one length. Give the model the padding mask or the lengths as context=, and "
    "keep the attack off the padding with mask=jrb.PerRow(...) in the threat."
)


def read_batch(x: Any, any_numbers: bool) -> AnyArray:
    """Integers are read only as a table, since bytes of an image are usually on the wrong scale.

    Doubles stay doubles.
    """
    _check_one_array(x)
    x = as_array(x, "x")
    if x.ndim < 2 or 0 in x.shape:
        raise InputError(
            f"x must be a batch of shape (rows, *features), with at least one row: got {x.shape}. "
            "For one example pass x[None], and for one feature x[:, None]."
        )
    if any_numbers and x.dtype.kind in "biu":
        x = x.astype(float)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise InputError(
            f"x has dtype {x.dtype}, but attacks need floats. For images on the 0-255 scale pass "
            "x / 255, and give eps on the same scale, such as 8 / 255. For tokens, attack their "
            "embeddings. For a table, give the threat levels for each feature."
        )
    return x


def _check_one_array(x: Any) -> None:
    """Tell several inputs of `context`, and rows of different lengths of padding."""
    objects = str(getattr(x, "dtype", "")) == "object" and x.ndim == 1
    listed = objects or isinstance(x, list | tuple)
    shapes = [_shape(row) for row in x] if listed else []
    # A tuple of equal vectors is a batch of rows. One of batches is more likely inputs and a mask.
    batches = isinstance(x, tuple) and all(hasattr(v, "shape") and len(v.shape) > 1 for v in x)
    unlike = len(set(shapes)) > 1
    if isinstance(x, Mapping) or (batches and (unlike or len({v.dtype for v in x}) > 1)):
        raise InputError(f"x must be one array, but is a {type(x).__name__} of several. {_CONTEXT}")
    if _gives_parts(x):
        raise InputError(
            f"x must be one array here, but is a {type(x).__name__}. Stack its rows, or call "
            "jrb.evaluate, which reads datasets and batches."
        )
    if unlike:
        other = next(row for row, shape in enumerate(shapes) if shape != shapes[0])
        separate = f" If they are separate inputs: {_CONTEXT}" if isinstance(x, tuple) else ""
        raise InputError(
            f"The rows of x differ in shape: row 0 has {shapes[0]}, and row {other} has "
            f"{shapes[other]}. {_PADDING}{separate}"
        )


def _gives_parts(x: Any) -> bool:
    """Whether it is a dataset or a loader, as opposed to an array or a sequence of rows."""
    whole = isinstance(x, Sequence) or hasattr(x, "shape") or hasattr(x, "__array__")
    return not whole and (isinstance(x, Iterable) or hasattr(x, "__getitem__"))


def _shape(row: Any) -> tuple[int, ...]:
    return tuple(getattr(row, "shape", (len(row),) if isinstance(row, Sized) else ()))
