"""Compiling a program over rows, and spreading the rows over devices."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxrobust.arrays import count
from jaxrobust.core import hosts
from jaxrobust.core.task import Task
from jaxrobust.core.tiles import Backend, Tiling, choose_tiling, memory_of
from jaxrobust.errors import InputError
from jaxrobust.models.captured import Captured
from jaxrobust.program.compat import under_transformation
from jaxrobust.transforms.survey import survey

T = TypeVar("T")

Program = Callable[[Backend, Task, Any, Any], T]
"""Takes the task, further shared arguments and per-row ones. Each output has a row axis first."""

_FEWEST_ROWS = 16


def use_cpu_cores(cores: int | None = None) -> int:
    """Make one CPU device for each core, and return how many there are.

    Small tiles cannot keep several cores busy from one device, so this is often the largest gain on
    a CPU. Call it before anything that makes JAX start, such as creating an array.

    Raises:
        InputError: If JAX has already started with another number of CPU devices.
    """
    if cores is None:
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    cores = int(count(cores, "cores"))
    try:
        jax.config.update("jax_num_cpu_devices", cores)
    except RuntimeError as error:
        if (running := len(jax.local_devices(backend="cpu"))) != cores:
            raise InputError(
                f"JAX has already started with {running} CPU device(s). Call use_cpu_cores() "
                "straight after the imports, or set JAX_NUM_CPU_DEVICES."
            ) from error
    return cores


@dataclass(frozen=True)
class Launcher:
    """Runs programs on chosen devices, or within the caller's trace.

    Attributes:
        mesh: The devices, or `None` under a trace whose inputs are not sharded.
        axes: The axes of the mesh that rows are spread over.
        on_cpu: `None` under a trace, where only the lowering knows the platform.
    """

    mesh: Any
    axes: tuple[str, ...]
    on_cpu: bool | None
    tiling: Tiling
    fast_gradient: bool
    captured: Captured

    @property
    def traced(self) -> bool:
        """Whether results are tracers."""
        return self.on_cpu is None

    @property
    def shards(self) -> int:
        """How many parts the rows are cut into."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def spans_hosts(self) -> bool:
        """Whether other processes take part."""
        return not self.traced and hosts.spans_hosts(list(self.mesh.devices.flat))

    @property
    def tile(self) -> int:
        """The rows in a tile, outside a trace."""
        return self.tiling.cpu if self.on_cpu else self.tiling.accelerator

    def narrowed(self, rows: int) -> "Launcher":
        """The same, with tiles of no more than `rows`, rounded down to a power of two."""
        tile = min(self.tile, 1 << rows.bit_length() - 1)
        return replace(self, tiling=Tiling(tile, tile))

    def halved(self, error: Exception) -> "Launcher":
        """The same with half the tile, if `error` says that memory ran out. Otherwise raise it."""
        exhausted = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
        # One host that backed off alone would leave the others waiting for it.
        if not exhausted or self.tile == 1 or self.spans_hosts:
            raise error
        return self.narrowed(self.tile // 2)

    def chunk(self, rows: int) -> int:
        """How many of `rows` to send in one plain forward pass over all devices."""
        # Without a backward pass, several times a CPU's tile stays in cache.
        tile = 4 * self.tile if self.on_cpu else self.tile
        return self.shards * min(tile, -(-rows // self.shards))

    def __call__(self, program: Program[T], task: Task, shared: PyTree, rows: PyTree) -> T:
        """Run `program` on each shard. The number of rows must be a multiple of `shards`."""
        if not self.traced:
            task, shared = self._place((task, shared), PartitionSpec())
            rows = self._place(rows, PartitionSpec(self.axes))
        return _compiled(self, program, task, shared, rows)

    def fetch(self, result: T) -> T:
        """Bring a program's result to the host, or to every host."""
        return hosts.gather(result) if self.spans_hosts else jax.device_get(result)

    def pad(self, rows: T) -> T:
        """Repeat the last row up to a multiple of `shards`."""

        def extend(leaf: Array) -> Array:
            extra = [(0, -len(leaf) % self.shards)] + [(0, 0)] * (leaf.ndim - 1)
            xp: Any = jnp if self.traced else np
            return xp.pad(leaf, extra, mode="edge") if extra[0][1] else leaf

        return jax.tree.map(extend, rows)

    def _place(self, tree: T, spec: PartitionSpec) -> T:
        if self.shards == 1:
            return jax.device_put(tree, self.mesh.devices.item())
        place = hosts.scatter if self.spans_hosts else jax.device_put
        return place(tree, NamedSharding(self.mesh, spec))


def make_launcher(
    task: Task,
    x: Array,
    devices: Sequence[jax.Device] | int | None,
    tile: int | None,
    fast_gradient: bool,
) -> Launcher:
    """Choose where the programs for this task run."""
    tile = None if tile is None else int(count(tile, "tile"))
    guide, captured = task.search_model or task.model, Captured(task.functions())
    if under_transformation():
        mesh, axes = _callers_mesh(x)
        return Launcher(mesh, axes, None, choose_tiling(guide, x, tile), fast_gradient, captured)
    chosen = read_devices(devices)
    local = [device for device in chosen if not hosts.spans_hosts([device])]
    if not local:
        raise InputError("devices has none that belongs to this process. Pass jax.devices().")
    # Callbacks on every core at once can leave JAX no thread to copy their arguments with.
    if any(model.on_host or survey(model, x).has_callback for model in (task.model, guide)):
        chosen = local[:1]
    elif len(x) < len(chosen):
        chosen = local
    tiling = choose_tiling(guide, x, tile, memory_of(local[0]))
    mesh = Mesh(np.array(chosen[: len(x)]), ("rows",), axis_types=(AxisType.Auto,))
    on_cpu = chosen[0].platform == "cpu"
    launch = Launcher(mesh, ("rows",), on_cpu, tiling, fast_gradient, captured)
    if tile or not on_cpu:
        return launch
    # The last tile of each device runs part empty, so give each a few.
    return launch.narrowed(max(len(x) // (4 * mesh.size), _FEWEST_ROWS))


def read_devices(devices: Any) -> list[jax.Device]:
    """Accept a list of devices, one device, how many, or `None` for all local ones."""
    local = jax.local_devices()
    if devices is None:
        return local
    if isinstance(devices, int) and 1 <= devices <= len(local):
        return local[:devices]
    chosen = list(devices) if isinstance(devices, Sequence | np.ndarray) else [devices]
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise InputError(
            f"devices must be a list of JAX devices, or a number from 1 to {len(local)}: "
            f"got {devices!r}."
        )
    return list(dict.fromkeys(chosen))


def _callers_mesh(x: Array) -> tuple[Any, tuple[str, ...]]:
    """The mesh of a traced input, and the axes that its rows are, or may be, spread over."""
    if jax.typeof(x).manual_axis_type.varying:
        raise InputError(
            "Inside shard_map, pass it check_vma=False. Or leave shard_map out: under jit, run "
            "follows the sharding of x."
        )
    sharding = jax.typeof(x).sharding
    mesh = sharding.mesh
    if mesh.empty or mesh.size == 1:
        return None, ()
    if explicit := sharding.spec[0]:
        return mesh, (explicit,) if isinstance(explicit, str) else tuple(explicit)
    return mesh, tuple(mesh.auto_axes[:1])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(launcher: Launcher, program: Program[T], task: Task, shared: Any, rows: Any) -> T:
    def tuned(on_cpu: bool) -> Callable[..., T]:
        tile = launcher.tiling.cpu if on_cpu else launcher.tiling.accelerator
        return functools.partial(program, Backend(on_cpu, tile, launcher.fast_gradient))

    def local(*args: Any) -> T:
        if launcher.on_cpu is None:
            return lax.platform_dependent(*args, cpu=tuned(True), default=tuned(False))
        return tuned(launcher.on_cpu)(*args)

    if launcher.shards == 1:
        return local(task, shared, rows)
    whole, split = PartitionSpec(), PartitionSpec(launcher.axes)
    if set(launcher.axes) <= set(launcher.mesh.explicit_axes):
        rows = jax.sharding.reshard(rows, NamedSharding(launcher.mesh, split))
    return jax.shard_map(
        local,
        mesh=launcher.mesh,
        in_specs=(whole, whole, split),
        out_specs=split,
        axis_names=frozenset(launcher.axes),
        check_vma=False,
    )(task, shared, rows)
