"""Which devices hold which rows, and the ways to run a function on them."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxrobust.arrays import AnyArray, count, is_sharded
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model
from jaxrobust.program.compat import Jitted, on_device, under_transformation
from jaxrobust.runtime import hosts
from jaxrobust.runtime.devices import Devices, read_devices
from jaxrobust.runtime.meshes import callers_mesh, row_axes
from jaxrobust.runtime.monitor import current_monitor
from jaxrobust.runtime.tiles import Tiling, bucket, choose_tiling, fewest_rows, memory_of
from jaxrobust.transforms.survey import survey

T = TypeVar("T")

OnShard = Callable[["Placement", Any, Any], T]
"""Takes what all rows share, and a shard of per-row arrays. Each output has a row axis first."""


class Narrowing(NamedTuple):
    """A tile holds at most one in `parts` of a device's bucket, but need not go under `fewest`."""

    parts: int
    fewest: int


ONE_ATTACK = Narrowing(4, 16), Narrowing(1, 2048)
"""For a CPU and an accelerator. The last tile of each device runs part empty."""
MANY_STAGES = Narrowing(16, 2), Narrowing(32, 32)
"""Late stages have few jobs, and would leave wide tiles mostly idle."""


class Where(NamedTuple):
    """The caller's say in where a run goes. None of it changes the result, beyond rounding."""

    devices: Devices = None
    tile: int | None = None
    fast_gradient: bool = True
    narrowing: tuple[Narrowing, Narrowing] = MANY_STAGES
    whole: bool = False


@dataclass(frozen=True)
class Placement:
    """Chosen devices, those of the caller's trace, or within a program, one of them.

    Attributes:
        mesh: The devices, or `None` under a trace whose inputs are not sharded.
        axes: The axes of the mesh that rows are spread over.
        on_cpu: `None` under the caller's trace, where only the lowering knows the platform.
        tiling: The rows that a device takes at once.
        widest: The rows that suit a device, or that the caller allows, if all are at work.
        most_rows: The most that it has of them, if they would not fill a tile.
        fast_gradient: Whether a CPU's convolutions are rewritten for the search.
        whole: Whether the rows stay one array, with no more padding than the devices need.
    """

    mesh: Any
    axes: tuple[str, ...]
    on_cpu: bool | None
    tiling: Tiling
    widest: int
    most_rows: int
    fast_gradient: bool
    whole: bool

    @property
    def shards(self) -> int:
        """How many parts the rows are cut into."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @functools.cached_property
    def spans_hosts(self) -> bool:
        """Whether other processes take part."""
        return isinstance(self.mesh, Mesh) and hosts.spans_hosts(list(self.mesh.devices.flat))

    @property
    def tile(self) -> int:
        """The rows that a device searches at once. Until the platform is known, a CPU's."""
        return self.tiling.accelerator if self.on_cpu is False else self.tiling.cpu

    @property
    def width(self) -> int:
        """The rows that it scores at once. One alone would hide a model that mixes its rows."""
        return max(min(self.tile, self.most_rows), 2)

    def narrowed(self, rows: int) -> "Placement":
        """The same, with tiles of no more than `rows`."""
        return replace(self, tiling=self.tiling.at_most(rows, rows), widest=min(self.widest, rows))

    def unspread(self, rows: int) -> "Placement":
        """The same devices, which each take all of a tile of so many rows."""
        return replace(self, axes=(), tiling=Tiling(rows, rows), most_rows=rows)

    def capped(self, rows: int) -> "Placement":
        """The same on a CPU, and with tiles of no more than `rows` elsewhere."""
        narrow = Tiling(self.tiling.cpu, min(self.tiling.accelerator, rows))
        return self if self.on_cpu else replace(self, tiling=narrow)

    def compute(self, fn: Callable[..., T], *args: PyTree) -> T:
        """Run a function that may compare rows, and whose results all have a row axis first."""
        return self._run(_over_all_rows, self.axes, self.mesh, self.axes, fn, *args)

    def compute_whole(self, fn: Callable[..., T], *args: PyTree) -> T:
        """Run a function whose results are small, and give every device all of them."""
        return self._run(_over_all_rows, (), self.mesh, (), fn, *args)

    def launch(self, fn: OnShard[T], shared: PyTree, rows: PyTree, *, hot: bool = False) -> T:
        """Compile `fn` and run it on each shard. It is optimised only if it is `hot`."""
        return self._run(_optimised if hot else _unoptimised, self.axes, self, fn, shared, rows)

    def launch_large(self, fn: OnShard[T], shared: PyTree, rows: PyTree, *, hot: bool = True) -> T:
        """`launch`, for a program that may take seconds, and must not hold up a stop."""
        if under_transformation():
            return self.launch(fn, shared, rows)
        shared = self.put_whole(shared)
        rows = self.put_rows(rows)
        monitor = current_monitor()
        begun = monitor.elapsed
        traced = (_optimised if hot else _unoptimised).outermost.trace(self, fn, shared, rows)
        if monitor.is_dry:
            monitor.skip_if_compiled(traced)
            return self.launch(fn, shared, rows, hot=hot)
        compiled = monitor.wait(monitor.compile(traced))
        monitor.compiling += monitor.elapsed - begun
        return monitor.run(lambda: jax.block_until_ready(compiled(shared, rows)))

    def call(self, fn: Callable[..., T], *args: PyTree) -> T:
        """Call a function from Python, with nothing compiled. Its results have a row axis first."""
        if current_monitor().is_dry:
            return jax.tree.map(
                lambda like: self._zeros(like, self.axes), jax.eval_shape(fn, *args)
            )
        return self.put_rows(fn(*args))

    def update(self, fn: OnShard[T], target: T, rows: PyTree) -> T:
        """`launch`, for `fn(placement, (), (target, rows))`, which writes over `target`."""
        return self._run(_in_place, self.axes, self, fn, target, rows)

    def on_each_shard(self, fn: OnShard[T], shared: PyTree, rows: PyTree) -> T:
        """Call a function that has loops, and that launches programs of its own.

        Under a trace each shard has its own loops, and needs no collective. On the host they are
        Python's, and `fn` is given all shards at once.
        """
        return self.launch(fn, shared, rows) if under_transformation() else fn(self, shared, rows)

    def put_rows(self, tree: T) -> T:
        """Send each device its rows. Those that are there already stay."""
        return self._put(tree, _by_rows(self.axes))

    def put_whole(self, tree: T) -> T:
        """Send each device whole arrays. Weights that are sharded stay as they are."""
        return self._put(tree, PartitionSpec())

    def fetch(self, tree: T) -> T:
        """Bring arrays to the host, or to every host."""
        return hosts.gather(tree) if self.spans_hosts else jax.device_get(tree)

    def _run(self, program: Jitted[T], axes: tuple[str, ...], *args: Any) -> T:
        """Run a program whose results are spread over `axes`."""
        if under_transformation():
            return program(*args)
        if (monitor := current_monitor()).is_dry:
            traced = program.outermost.trace(*args)
            monitor.compile(traced)
            return jax.tree.map(lambda like: self._zeros(like, axes), traced.out_info)
        result = program.outermost(*args)
        # CPU devices share their threads, so two programs at once can deadlock in a collective.
        if self.on_cpu and self.mesh.size > 1:
            jax.block_until_ready(jax.tree.leaves(result)[:1])
        return result

    def _zeros(self, like: jax.ShapeDtypeStruct, axes: tuple[str, ...]) -> jax.Array:
        """A dry run's answer. Each shape is sent to the devices once."""
        zeros = current_monitor().zeros
        if (kind := (like.shape, like.dtype, axes)) not in zeros:
            zeros[kind] = self._put(_zeros_like(like), _by_rows(axes))
        return zeros[kind]

    def _put(self, tree: T, spec: PartitionSpec) -> T:
        if under_transformation():
            return tree
        sharding: Any = NamedSharding(self.mesh, spec)
        if self.mesh.size == 1:
            sharding = on_device(self.mesh.devices.item())
        place = hosts.scatter if self.spans_hosts else jax.device_put

        def one(leaf: Any) -> Any:
            is_there = isinstance(leaf, jax.Array) and leaf.committed and leaf.sharding == sharding
            is_weight = not spec and is_sharded(leaf) and leaf.sharding.mesh == self.mesh
            return leaf if is_there or is_weight else place(leaf, sharding)

        return jax.tree.map(one, tree)


def choose_placement(models: Sequence[Model], x: AnyArray, where: Where) -> Placement:
    """Choose the devices and the tile. The first model is the one that gives the gradients."""
    mesh, axes = _mesh_and_axes(models, x, where.devices)
    if under_transformation():
        on_cpu = None
        tiling = choose_tiling(models[0], x)
    else:
        on_cpu = mesh.local_devices[0].platform == "cpu"
        tiling = choose_tiling(models[0], x, memory_of(mesh.local_devices[0]))
    rows = bucket(-(-len(x) // math.prod(mesh.shape[axis] for axis in axes)))
    if where.tile is None:
        widest = min(tiling.accelerator if on_cpu is False else tiling.cpu, rows)
        least = fewest_rows(models[0], x)
        widths = (max(rows // parts, fewest, least) for parts, fewest in where.narrowing)
        tiling = tiling.at_most(*widths)
    else:
        widest = int(count(where.tile, "tile"))
        tiling = Tiling(widest, widest)
    most_rows = min(rows, max(tiling))
    return Placement(
        mesh, axes, on_cpu, tiling, widest, most_rows, where.fast_gradient, where.whole
    )


def _mesh_and_axes(
    models: Sequence[Model], x: AnyArray, devices: Devices
) -> tuple[Any, tuple[str, ...]]:
    surveys = [survey(model, x) for model in models]
    # Callbacks on every core at once can leave JAX no thread to copy their arguments with.
    calls_host = any(seen.has_callback for seen in surveys)
    weights = [model.weights for model in models]
    if (devices is None or under_transformation()) and (mesh := callers_mesh(x, weights)):
        # Such a model spreads each tile over the devices by itself.
        whole = calls_host or any(seen.shards_itself for seen in surveys)
        return mesh, () if whole else row_axes(mesh, x, weights)
    if under_transformation():
        return None, ()
    if own_mesh := next((seen.mesh for seen in surveys if seen.mesh), None):
        return own_mesh, ()
    chosen = read_devices(devices)
    local = [device for device in chosen if not hosts.spans_hosts([device])]
    if not local:
        raise InputError("devices has none that belongs to this process. Pass jax.devices().")
    if calls_host:
        chosen = local[:1]
    elif len(x) < len(chosen):
        chosen = local[: len(x)]
    return Mesh(np.array(chosen), ("rows",), (AxisType.Auto,)), ("rows",)


def _on_each_shard(placement: Placement, fn: OnShard[T], shared: PyTree, rows: PyTree) -> T:
    def tuned(on_cpu: bool) -> Callable[..., T]:
        return functools.partial(fn, replace(placement, mesh=None, axes=(), on_cpu=on_cpu))

    def local(*args: PyTree) -> T:
        if placement.on_cpu is None:
            return lax.platform_dependent(*args, cpu=tuned(True), default=tuned(False))
        return tuned(placement.on_cpu)(*args)

    if placement.shards == 1:
        return _sharded(placement.mesh, (), local(shared, rows))
    split = PartitionSpec(placement.axes)
    return jax.shard_map(
        local,
        mesh=placement.mesh,
        in_specs=(PartitionSpec(), split),
        out_specs=split,
        axis_names=frozenset(placement.axes),
        check_vma=False,
    )(shared, rows)


_optimised = Jitted(_on_each_shard, (0, 1), optimised=True)
_unoptimised = Jitted(_on_each_shard, (0, 1))


@functools.partial(Jitted, static=(0, 1), donated=(2,))
def _in_place(placement: Placement, fn: OnShard[T], target: T, rows: PyTree) -> T:
    return _on_each_shard(placement, fn, (), (target, rows))


@functools.partial(Jitted, static=(0, 1, 2))
def _over_all_rows(mesh: Any, axes: tuple[str, ...], fn: Callable[..., T], *args: PyTree) -> T:
    return _sharded(mesh, axes, fn(*args))


def _by_rows(axes: tuple[str, ...]) -> PartitionSpec:
    return PartitionSpec(axes) if axes else PartitionSpec()


def _sharded(mesh: Any, axes: tuple[str, ...], tree: T) -> T:
    if mesh is None or mesh.size == 1:
        return tree
    return lax.with_sharding_constraint(tree, NamedSharding(mesh, _by_rows(axes)))


def _zeros_like(like: jax.ShapeDtypeStruct) -> Any:
    if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        bits = jax.device_put(np.zeros((*like.shape, 2), np.uint32))
        return jax.random.wrap_key_data(bits, impl="threefry2x32")
    return np.zeros(like.shape, like.dtype)
