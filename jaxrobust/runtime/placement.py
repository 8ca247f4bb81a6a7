"""Which devices hold which rows, and how a program is compiled for them."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxrobust.arrays import count, is_sharded
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model
from jaxrobust.program.compat import Jitted, under_transformation
from jaxrobust.runtime import hosts
from jaxrobust.runtime.devices import Devices, read_devices
from jaxrobust.runtime.meshes import callers_mesh, row_axes
from jaxrobust.runtime.tiles import Backend, Tiling, bucket, choose_tiling, memory_of
from jaxrobust.transforms.survey import survey

T = TypeVar("T")

Program = Callable[[Backend, Any, Any], T]
"""Takes what all rows share, and a shard of per-row arrays. Each output has a row axis first."""


class Narrowing(NamedTuple):
    """A tile holds at most one in `parts` of a device's bucket, but need not go under `fewest`."""

    parts: int
    fewest: int


ONE_ATTACK = Narrowing(4, 16), Narrowing(1, 2048)
"""For a CPU and an accelerator. The last tile of each device runs part empty."""
MANY_STAGES = Narrowing(16, 2), Narrowing(32, 32)
"""Late stages have few jobs, and would leave wide tiles mostly idle."""
_FEWEST_ON_HOST = 16
"""Each call of a model on the host has a fixed cost, which a few rows would not repay."""


class Where(NamedTuple):
    """The caller's say in where a run goes. None of it changes the result, beyond rounding."""

    devices: Devices = None
    tile: int | None = None
    fast_gradient: bool = True
    narrowing: tuple[Narrowing, Narrowing] = MANY_STAGES
    whole: bool = False


@dataclass(frozen=True)
class Placement:
    """Chosen devices, or those of the caller's trace.

    Attributes:
        mesh: The devices, or `None` under a trace whose inputs are not sharded.
        axes: The axes of the mesh that rows are spread over.
        on_cpu: `None` under a trace, where only the lowering knows the platform.
        whole: Whether the rows stay one array, with no more padding than the devices need.
    """

    mesh: Any
    axes: tuple[str, ...]
    on_cpu: bool | None
    tiling: Tiling
    fast_gradient: bool
    whole: bool

    @property
    def shards(self) -> int:
        """How many parts the rows are cut into."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def spans_hosts(self) -> bool:
        """Whether other processes take part."""
        return self.on_cpu is not None and hosts.spans_hosts(list(self.mesh.devices.flat))

    @property
    def tile(self) -> int:
        """The rows in a tile, outside a trace."""
        return self.tiling.cpu if self.on_cpu else self.tiling.accelerator

    def narrowed(self, rows: int) -> "Placement":
        """The same, with tiles of no more than `rows`."""
        return replace(self, tiling=self.tiling.at_most(rows, rows))

    def capped(self, rows: int) -> "Placement":
        """The same on a CPU, and with tiles of no more than `rows` elsewhere."""
        narrow = Tiling(self.tiling.cpu, min(self.tiling.accelerator, rows))
        return self if self.on_cpu else replace(self, tiling=narrow)

    def put(self, tree: T, *, by_rows: bool) -> T:
        """Send each device its rows, or else whole arrays. Sharded weights stay as they are."""
        if self.mesh.size == 1:
            return jax.device_put(tree, self.mesh.devices.item())
        spec = PartitionSpec(self.axes) if by_rows and self.axes else PartitionSpec()
        place = hosts.scatter if self.spans_hosts else jax.device_put

        def one(leaf: Any) -> Any:
            stays = not by_rows and is_sharded(leaf) and leaf.sharding.mesh == self.mesh
            return leaf if stays else place(leaf, NamedSharding(self.mesh, spec))

        return jax.tree.map(one, tree)

    def fetch(self, tree: T) -> T:
        """Bring arrays to the host, or to every host."""
        return hosts.gather(tree) if self.spans_hosts else jax.device_get(tree)


def choose_placement(models: Sequence[Model], x: Any, where: Where) -> Placement:
    """Choose the devices and the tile. The first model is the one that gives the gradients."""
    mesh, axes = _mesh_and_axes(models, x, where.devices)
    on_cpu, tiling = None, choose_tiling(models[0], x)
    if not under_transformation():
        on_cpu = mesh.local_devices[0].platform == "cpu"
        tiling = choose_tiling(models[0], x, memory_of(mesh.local_devices[0]))
    placement = Placement(mesh, axes, on_cpu, tiling, where.fast_gradient, where.whole)
    if where.tile is not None:
        return replace(placement, tiling=Tiling(*[int(count(where.tile, "tile"))] * 2))
    rows = bucket(-(-len(x) // placement.shards))
    least = _FEWEST_ON_HOST * models[0].on_host
    widths = (max(rows // parts, fewest, least) for parts, fewest in where.narrowing)
    return replace(placement, tiling=tiling.at_most(*widths))


def _mesh_and_axes(
    models: Sequence[Model], x: Any, devices: Devices
) -> tuple[Any, tuple[str, ...]]:
    # Callbacks on every core at once can leave JAX no thread to copy their arguments with.
    calls_host = any(model.on_host or survey(model, x).has_callback for model in models)
    weights = [model.weights for model in models]
    if (devices is None or under_transformation()) and (mesh := callers_mesh(x, weights)):
        # Such a model spreads each tile over the devices by itself.
        whole = calls_host or any(survey(model, x).shards_itself for model in models)
        return mesh, () if whole else row_axes(mesh, x, weights)
    if under_transformation():
        return None, ()
    chosen = read_devices(devices)
    local = [device for device in chosen if not hosts.spans_hosts([device])]
    if not local:
        raise InputError("devices has none that belongs to this process. Pass jax.devices().")
    chosen = local[:1] if calls_host else local if len(x) < len(chosen) else chosen
    return Mesh(np.array(chosen[: len(x)]), ("rows",), (AxisType.Auto,)), ("rows",)


def _on_each_shard(
    placement: Placement, goal_id: Hashable, program: Program[T], shared: Any, rows: Any
) -> T:
    """Run a program with no collective. `goal_id` keeps it from using a stale goal."""

    def tuned(on_cpu: bool) -> Callable[..., T]:
        tile = placement.tiling.cpu if on_cpu else placement.tiling.accelerator
        return functools.partial(program, Backend(on_cpu, tile, placement.fast_gradient))

    def local(*args: Any) -> T:
        if placement.on_cpu is None:
            return lax.platform_dependent(*args, cpu=tuned(True), default=tuned(False))
        return tuned(placement.on_cpu)(*args)

    if placement.shards == 1:
        return local(shared, rows)
    whole, split = PartitionSpec(), PartitionSpec(placement.axes)
    return jax.shard_map(
        local,
        mesh=placement.mesh,
        in_specs=(whole, split),
        out_specs=split,
        axis_names=frozenset(placement.axes),
        check_vma=False,
    )(shared, rows)


on_each_shard = Jitted(_on_each_shard, (0, 1, 2), optimised=True)
briefly_on_each_shard = Jitted(_on_each_shard, (0, 1, 2))


@functools.partial(Jitted, static=(0, 1, 2))
def over_all_rows(mesh: Any, axes: tuple[str, ...], fn: Callable[..., T], *args: Any) -> T:
    """Run a function that may compare rows, and keep each result with its row."""
    if mesh is None or mesh.size == 1:
        return fn(*args)
    return lax.with_sharding_constraint(fn(*args), NamedSharding(mesh, PartitionSpec(axes or None)))
