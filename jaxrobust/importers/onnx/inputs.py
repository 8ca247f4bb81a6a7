"""The inputs of an ONNX graph, and which of them `x` and its context are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxrobust.errors import InputError
from jaxrobust.importers.onnx.dtypes import dtype_of, keeping
from jaxrobust.models.calls import as_arguments

if TYPE_CHECKING:
    import onnx

Shape = tuple[int | None, ...]
"""A declared shape, with `None` for an axis of any length."""


@dataclass(frozen=True)
class Input:
    """One input, as the file declares it."""

    name: str
    dtype: np.dtype
    shape: Shape | None

    @classmethod
    def of(cls, source: "onnx.ValueInfoProto") -> "Input":
        """Read a declaration."""
        try:
            dtype = dtype_of(source.type.tensor_type.elem_type)
        except ValueError as error:
            raise InputError(
                f"The model's input {source.name!r} cannot be used: {error}."
            ) from error
        return cls(source.name, dtype, _declared_shape(source))

    def batch_shape(self, row: tuple[int, ...], argument: str) -> tuple[int, ...]:
        """What the graph takes: a batch of rows, or one row if the file has no batch axis."""
        if self.shape is None:
            return (1, *row)
        if self.shape and fits(row, self.shape[1:]):
            return (self.shape[0] or 1, *row)
        if fits(row, self.shape):
            return row
        advice = f"Reshape {argument} to match."
        if fits((*row[-1:], *row[:-1]), self.shape[1:]):
            advice = f"It takes channels first: use np.moveaxis({argument}, -1, 1)."
        elif fits((*row[1:], *row[:1]), self.shape[1:]):
            advice = f"It takes channels last: use np.moveaxis({argument}, 1, -1)."
        raise InputError(
            f"Each row of {argument} has shape {row}, but the ONNX model's input {self.name!r} "
            f"has shape {self.shape}. {advice}"
        )

    @property
    def narrow_dtype(self) -> np.dtype:
        """What its values are held in outside the graph."""
        return jax.dtypes.canonicalize_dtype(self.dtype)

    def converted(self, x: Array) -> Array:
        """Attacks move floats, so a graph that takes bytes gets the nearest ones."""
        dtype = self.narrow_dtype
        if jnp.issubdtype(dtype, jnp.integer) and jnp.issubdtype(x.dtype, jnp.floating):
            x = jnp.rint(jnp.clip(x, float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)))
        return x.astype(dtype)

    def widened(self, x: Array) -> Array:
        """From `narrow_dtype` to the graph's own."""
        with keeping([self.dtype]):
            return x.astype(self.dtype)


def attackable(inputs: Sequence[Input]) -> Input:
    """The first input that can be `x`."""
    for each in inputs:
        if jnp.issubdtype(each.dtype, jnp.floating) or each.dtype in (np.uint8, np.int8):
            return each
    held = ", ".join(f"{each.name!r} holds {each.dtype}" for each in inputs) or "there is none"
    raise InputError(
        f"The input that is attacked must hold floats or bytes, but {held}. If those are tokens, "
        "cut the graph after the embedding, with onnx.utils.extract_model."
    )


def assigned(inputs: Sequence[Input], x: Array, context: PyTree) -> dict[Input, Any]:
    """Each input's array, with `x` first.

    A dict names every input but `x`. Otherwise they are taken in the file's order.
    """
    args, named = as_arguments(context)
    names, rest = [each.name for each in inputs], [e for e in inputs if e.name not in named]
    if len(rest) != 1 + len(args) or not named.keys() <= set(names):
        given = list(named) or f"{len(args)} arrays"
        raise InputError(
            f"The ONNX model has the inputs {names}, and context gives {given}. Pass one of them "
            "as x, and each of the others by its name, in a dict as context=."
        )
    attackable(rest[:1])
    found = dict(zip(rest, (x, *args), strict=True))
    return found | {each: named[each.name] for each in inputs if each.name in named}


def fits(shape: tuple[int, ...], declared: Shape) -> bool:
    """Whether a shape is one of those that a declaration allows."""
    return len(shape) == len(declared) and all(
        wanted in (None, size) for size, wanted in zip(shape, declared, strict=True)
    )


def _declared_shape(source: "onnx.ValueInfoProto") -> Shape | None:
    if not (declared := source.type.tensor_type).HasField("shape"):
        return None
    return tuple(axis.dim_value if axis.dim_value > 0 else None for axis in declared.shape.dim)
