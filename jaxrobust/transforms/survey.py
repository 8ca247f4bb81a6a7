"""Facts about a model that can be read off its jaxpr, without running it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jaxtyping import Array

from jaxrobust.models.model import Model, shape_and_dtype
from jaxrobust.models.snapshot import ROWS
from jaxrobust.program.compat import open_jaxpr, scan_arity
from jaxrobust.program.interpreter import equations, trace
from jaxrobust.transforms.bpda import is_declared
from jaxrobust.transforms.checkpointing import carries_kept, is_long_scan

_SMALL_BYTES = 2 << 20
_KEPT = ("conv_general", "dot_general", "reduce_window")


class Survey(NamedTuple):
    """What a trace shows.

    Attributes:
        activation_bytes: The size of all that one row's forward pass computes.
        kept_bytes: About what its backward pass needs: the results of products and pools, and what
            loops carry, twice over, for every round that is not computed again.
        bpda_stages: How many stages were declared.
        has_callback: Whether it calls the host.
        rounds: Whether it rounds values to fewer bits, as an emulation of an accelerator does.
        shards_itself: Whether it says how its values are to be sharded.
        outputs: The shape and dtype of a batch's outputs.
    """

    activation_bytes: int
    kept_bytes: int
    bpda_stages: int
    has_callback: bool
    rounds: bool
    shards_itself: bool
    outputs: jax.ShapeDtypeStruct


def survey(model: Model, x: Array) -> Survey:
    """Trace the model, once for each architecture and shape of example."""
    return _survey(*without_values(model, x, ROWS))


def without_values(model: Model, x: Array, rows: int) -> tuple[Any, Any, jax.ShapeDtypeStruct]:
    """All that a trace on so many rows depends on: the structure, its leaves' types, and x's."""

    def batch(like: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *like.shape[1:]), like.dtype)

    leaves, structure = jax.tree.flatten(model.given(jax.tree.map(batch, model.context)))
    return structure, tuple(map(shape_and_dtype, leaves)), batch(x)


def is_small(model: Model, x: Array) -> bool:
    """Whether a few hundred passes of unoptimised code take less time than optimising it."""
    return model.on_host or survey(model, x).activation_bytes < _SMALL_BYTES


@functools.lru_cache(maxsize=64)
def _survey(structure: Any, weights: Any, x: jax.ShapeDtypeStruct) -> Survey:
    def forward(weights: Any, x: Array) -> Array:
        return jax.tree.unflatten(structure, weights)(x, jax.random.key(0, impl="threefry2x32"))

    jaxpr = trace(forward, weights, x)[0]
    found = list(equations(jaxpr))
    names = {eqn.primitive.name for eqn in found}
    computed = (e for e in found if e.primitive.name not in ("jit", "custom_jvp_call", "reshape"))
    return Survey(
        activation_bytes=4 * max(sum(_row_values(e.outvars) for e in computed), x.size // ROWS),
        kept_bytes=8 * (_kept_values(jaxpr) + x.size // ROWS),
        bpda_stages=sum(map(is_declared, found)),
        has_callback=any(name.endswith("_callback") for name in names),
        rounds="reduce_precision" in names,
        shards_itself=not names.isdisjoint(("sharding_constraint", "reshard")),
        outputs=jax.ShapeDtypeStruct(jaxpr.out_avals[0].shape, jaxpr.out_avals[0].dtype),
    )


def _row_values(variables: Sequence[Any]) -> int:
    shapes = (getattr(var.aval, "shape", ()) for var in variables)
    return sum(math.prod(s) for s in shapes if any(n % ROWS == 0 for n in s[:2])) // ROWS


def _kept_values(jaxpr: Any) -> int:
    total = 0
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        name, inner = eqn.primitive.name, sum(map(_kept_values, core.jaxprs_in_params(eqn.params)))
        if name == "scan":
            carried = eqn.outvars[: scan_arity(eqn.params)[1]]
            length = eqn.params["length"]
            rounds, carries = (1, carries_kept(length)) if is_long_scan(eqn) else (length, length)
            total += rounds * inner + carries * _row_values(carried)
        else:
            total += inner + _row_values(eqn.outvars) * name.startswith(_KEPT)
    return total
