"""Facts about a model that can be read off its jaxpr, without running it."""

import functools
import math
from typing import Any, NamedTuple

import jax
from jaxtyping import Array

from jaxrobust.models.model import Model
from jaxrobust.program.interpreter import equations, trace
from jaxrobust.transforms.bpda import is_declared

_ROWS = 13
"""A prime batch size tells activations from weights."""


class Survey(NamedTuple):
    """The size of all that one row's forward pass computes, its BPDA stages, and any callback."""

    activation_bytes: int
    bpda_stages: int
    has_callback: bool


def survey(model: Model, x: Array) -> Survey:
    """Trace the model, once for each architecture and shape of example."""
    leaves, structure = jax.tree.flatten(model)
    weights = tuple(jax.ShapeDtypeStruct(jax.numpy.shape(w), jax.typeof(w).dtype) for w in leaves)
    return _survey(structure, weights, jax.ShapeDtypeStruct((_ROWS, *x.shape[1:]), x.dtype))


@functools.lru_cache(maxsize=64)
def _survey(structure: Any, weights: Any, x: jax.ShapeDtypeStruct) -> Survey:
    def forward(weights: Any, x: Array) -> Array:
        return jax.tree.unflatten(structure, weights)(x, jax.random.key(0))

    found = list(equations(trace(forward, weights, x)[0]))
    shapes = [
        getattr(var.aval, "shape", ())
        for eqn in found
        if eqn.primitive.name not in ("jit", "custom_jvp_call", "reshape")
        for var in eqn.outvars
    ]
    values = sum(math.prod(shape) for shape in shapes if any(n % _ROWS == 0 for n in shape[:2]))
    callback = any(eqn.primitive.name.endswith("_callback") for eqn in found)
    return Survey(4 * max(values, x.size) // _ROWS, sum(map(is_declared, found)), callback)
