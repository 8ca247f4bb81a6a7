"""Facts about a model that can be read off its jaxpr, without running it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.sharding import Mesh
from jaxtyping import Array

from jaxrobust.arrays import AnyArray, batch_shapes
from jaxrobust.models.model import Model, shape_and_dtype
from jaxrobust.models.snapshot import ROWS
from jaxrobust.program.compat import open_jaxpr, scan_arity
from jaxrobust.program.interpreter import equations, trace
from jaxrobust.transforms.bpda import is_declared
from jaxrobust.transforms.checkpointing import carries_kept, is_long_scan

HALF_PRECISION = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16)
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
        has_loop: Whether it has a `scan` or a `while_loop`.
        half_precision: Whether any of its values is bfloat16 or float16.
        shards_itself: Whether it says how its values are to be sharded.
        mesh: The devices that it names for that, if any.
        outputs: The shape and dtype of a batch's outputs.
    """

    activation_bytes: int
    kept_bytes: int
    bpda_stages: int
    has_callback: bool
    rounds: bool
    has_loop: bool
    half_precision: bool
    shards_itself: bool
    mesh: Mesh | None
    outputs: jax.ShapeDtypeStruct

    @property
    def is_small(self) -> bool:
        """Whether the model is sure to take no more than a moment to compile and to run."""
        return self.activation_bytes < _SMALL_BYTES and not (self.has_callback or self.has_loop)


def survey(model: Model, x: AnyArray) -> Survey:
    """Trace the model, once for each architecture and shape of example."""
    return _survey(*without_values(model, x, ROWS))


def without_values(model: Model, x: AnyArray, rows: int) -> tuple[Any, Any, jax.ShapeDtypeStruct]:
    """All that a trace on so many rows depends on: the structure, its leaves' types, and x's."""
    leaves, structure = jax.tree.flatten(model.given(batch_shapes(model.context, rows)))
    return structure, tuple(map(shape_and_dtype, leaves)), batch_shapes(x, rows)


@functools.lru_cache(maxsize=64)
def _survey(structure: Any, weights: Any, x: jax.ShapeDtypeStruct) -> Survey:
    def forward(weights: Any, x: Array) -> Array:
        return jax.tree.unflatten(structure, weights)(x, jax.random.key(0, impl="threefry2x32"))

    jaxpr = trace(forward, weights, x)[0]
    found = list(equations(jaxpr))
    names = {eqn.primitive.name for eqn in found}
    computed = (e for e in found if e.primitive.name not in ("jit", "custom_jvp_call", "reshape"))
    dtypes = {getattr(var.aval, "dtype", None) for e in found for var in (*e.invars, *e.outvars)}
    meshes = (getattr(eqn.params.get("sharding"), "mesh", None) for eqn in found)
    return Survey(
        activation_bytes=4 * max(sum(_row_values(e.outvars) for e in computed), x.size // ROWS),
        kept_bytes=8 * (_kept_values(jaxpr) + x.size // ROWS),
        bpda_stages=sum(map(is_declared, found)),
        has_callback=any(name.endswith("_callback") for name in names),
        rounds="reduce_precision" in names,
        has_loop=not names.isdisjoint(("scan", "while")),
        half_precision=not dtypes.isdisjoint(HALF_PRECISION),
        shards_itself=not names.isdisjoint(("sharding_constraint", "reshard")),
        mesh=next((mesh for mesh in meshes if isinstance(mesh, Mesh)), None),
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
