"""Reading a context: what the model takes for each row beside `x`, and no attack may change."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxrobust.arrays import AnyArray, as_array, is_traced
from jaxrobust.errors import InputError
from jaxrobust.frames import column_names
from jaxrobust.narrowing import narrowed_rows


def read_context(context: Any, rows: int) -> PyTree:
    """The same pytree, of arrays that have `rows` entries and a dtype that JAX keeps."""
    # A tokenizer's output and a frame map names to columns, but are no pytrees.
    if isinstance(context, Mapping) or column_names(context):
        context = dict(context.items())
    leaves, structure = jax.tree.flatten_with_path(context, is_leaf=_is_list_of_numbers)
    named = {f"context{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}
    arrays = {name: _read_array(leaf, name, rows) for name, leaf in named.items()}
    return jax.tree.unflatten(structure, narrowed_rows(arrays))


def first_row(context: PyTree) -> PyTree:
    """One row's context, to trace a model with. Where values are not known yet, zeros stand in."""
    return jax.tree.map(
        lambda leaf: np.zeros((1, *leaf.shape[1:]), leaf.dtype) if is_traced(leaf) else leaf[:1],
        context,
    )


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))


def _read_array(value: Any, name: str, rows: int) -> AnyArray:
    array = as_array(value, name)
    if array.shape[:1] != (rows,):
        raise InputError(
            f"{name} has shape {array.shape}, but needs one entry for each of the {rows} rows of "
            "x. Put what all rows share in the model's params. Pad rows of different lengths to "
            "one array, and pass their lengths or a padding mask in context."
        )
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise InputError(f"{name} holds random keys. Pass their jax.random.key_data.")
    return array
