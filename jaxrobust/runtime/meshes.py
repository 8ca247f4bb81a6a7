"""The caller's mesh: finding it, choosing its axes for the rows, and making its axes Auto.

The search gathers and sorts, which Explicit axes would each have to be told how to shard. So it
runs with Auto axes, and a call's arrays are converted on the way in and out. No data moves.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.errors import InputError
from jaxrobust.models.callback import with_own_errors
from jaxrobust.models.model import Model, Static
from jaxrobust.program.compat import needs_explicit_axes, under_transformation

P = ParamSpec("P")
T = TypeVar("T")

_USUAL_NAMES = ("data", "batch", "rows", "dp", "replica", "fsdp")


def callers_mesh(x: Any, weights: Any) -> Any:
    """The mesh of the rows, of the weights or of the context, with Auto axes, or else `None`."""
    if under_transformation() and jax.typeof(x).manual_axis_type.varying:
        raise InputError(
            "Inside shard_map, pass it check_vma=False. Or leave shard_map out: under jit, the "
            "search follows the sharding of x."
        )
    meshes = [
        sharding.mesh for sharding in map(_sharding, jax.tree.leaves((x, weights))) if sharding
    ]
    for mesh in (*meshes, _context()):
        if not mesh.empty and mesh.size > 1 and not mesh.are_all_axes_manual:
            return _automatic(mesh)
    return None


def row_axes(mesh: Any, x: Any, weights: Any) -> tuple[str, ...]:
    """The axes that `x` is cut along, or else any that the weights leave free.

    Under a trace, Auto axes hide how arrays are cut. One with a usual name for data is then taken.
    """
    taken = {axis for leaf in jax.tree.leaves(weights) for axis in _axes(_spec(leaf))}
    if not (axes := _axes(_spec(x)[:1])):
        axes = [axis for axis in mesh.auto_axes if axis not in taken]
        if under_transformation():
            axes = [axis for axis in axes if axis in _USUAL_NAMES] or axes[:1]
    return tuple(axis for axis in axes if axis not in taken)


def on_the_host(counterpart: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`on_auto_axes`, for an entry point that refuses a trace, and names what to use under one."""

    def decorate(entry_point: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(entry_point)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if under_transformation():
                raise InputError(
                    f"{entry_point.__name__} runs on the host, outside jit, vmap and grad. Under "
                    f"those, use {counterpart}."
                )
            return entry_point(*args, **kwargs)

        return on_auto_axes(call)

    return decorate


def on_auto_axes(entry_point: Callable[P, T]) -> Callable[P, T]:
    """Give an entry point Auto axes in its context and arguments, or under a trace prepare to."""

    @functools.wraps(entry_point)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        context, given = _context(), [*args, *kwargs.values()]
        meshes = [context, *(s.mesh for s in map(_sharding, _leaves(given)) if s)]
        explicit = {_automatic(mesh): mesh for mesh in meshes if mesh.explicit_axes}

        def result(given: list[Any]) -> T:
            named = dict(zip(kwargs, given[len(args) :], strict=True))
            with with_own_errors():
                return entry_point(*given[: len(args)], **named)

        if explicit:
            given = list(map(_portable, given))
        if under_transformation() or (context.empty and not explicit):
            return result(given)
        left_out = context.empty or kwargs.get("devices") is not None
        with jax.set_mesh(None if left_out else _automatic(context)):
            found = result([_converted(argument, _automatic) for argument in given])
            return _converted(found, lambda mesh: explicit.get(mesh, mesh))

    return call


def _portable(model: Any) -> Any:
    """A model that runs on Auto axes, even if it names Explicit ones, as in `out_sharding`."""
    if not isinstance(model, Model) or model.on_host:
        return model
    specs = Static([_spec(leaf) for leaf in jax.tree.leaves(model.weights)])
    return model.wrapped(_on_any_axes, specs, output=model.output)


def _on_any_axes(params: tuple[Model, Static], x: Array, key: PRNGKeyArray | None = None) -> Any:
    (model, specs), mesh = params, jax.sharding.get_abstract_mesh()
    try:
        return model.raw(x, key)
    except ValueError as error:
        if mesh.empty or not needs_explicit_axes(error):
            raise
    taken = _axes(specs.value)
    parts = math.prod(size for axis, size in mesh.shape.items() if axis not in taken)
    rows, batch, model = -(-len(x) // parts) * parts, (x, model.context), model.given(None)
    padded = jax.tree.map(lambda leaf: jnp.resize(leaf, (rows, *leaf.shape[1:])), batch)
    weights = jax.tree.unflatten(
        jax.tree.structure(model), [PartitionSpec(*s) for s in specs.value]
    )

    def apply(model: Model, batch: tuple[Array, Any], key: PRNGKeyArray | None) -> Any:
        return jax.reshard(model.given(batch[1]).raw(batch[0], key), PartitionSpec())

    whole = PartitionSpec()
    explicit = jax.sharding.explicit_axes(apply, in_sharding=(weights, whole, whole))
    return explicit(model, padded, key)[: len(x)]


def with_auto_axes(fn: Callable[..., tuple[T, Any]], x: Any, *args: Any) -> tuple[T, Any]:
    """The same under a trace, for a function whose first result is then cut as `x`'s rows are."""
    arrays, rest = eqx.partition(args, eqx.is_array)
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays)]
    mesh = next((m for m in (*meshes, jax.sharding.get_abstract_mesh()) if m.explicit_axes), None)
    if mesh is None:
        return fn(*args)
    specs = PartitionSpec(*_spec(x)[:1]), PartitionSpec()
    automatic = jax.sharding.auto_axes(lambda a: fn(*eqx.combine(a, rest)), out_sharding=specs)
    with jax.sharding.use_abstract_mesh(mesh):
        return automatic(arrays)


def _context() -> Any:
    return jax.sharding.get_abstract_mesh() if under_transformation() else jax.sharding.get_mesh()


def _automatic(mesh: Any) -> Any:
    if not mesh.explicit_axes:
        return mesh
    if isinstance(mesh, Mesh):
        return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))


def _converted(tree: T, convert: Callable[[Any], Any]) -> T:
    def one(leaf: Any) -> Any:
        if (sharding := _sharding(leaf)) is None or convert(sharding.mesh) == sharding.mesh:
            return leaf
        return jax.device_put(leaf, sharding.update(mesh=convert(sharding.mesh)))

    return jax.tree.map(one, tree) if any(map(_sharding, _leaves(tree))) else tree


def _leaves(tree: Any) -> list[Any]:
    """An iterable of batches is a leaf, and is not read."""
    return jax.tree.leaves(
        tree,
        is_leaf=lambda node: (
            isinstance(node, Iterable) and not isinstance(node, list | tuple | dict)
        ),
    )


def _sharding(leaf: Any) -> NamedSharding | None:
    if not isinstance(leaf, jax.Array):
        return None
    sharding = jax.typeof(leaf).sharding if under_transformation() else leaf.sharding
    return sharding if isinstance(sharding, NamedSharding) else None


def _spec(leaf: Any) -> tuple[Any, ...]:
    return tuple(sharding.spec) if (sharding := _sharding(leaf)) else ()


def _axes(spec: Sequence[Any]) -> list[str]:
    return jax.tree.leaves(list(spec))
