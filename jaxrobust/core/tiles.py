"""How many rows go through the model at once."""

from typing import NamedTuple

import jax
from jaxtyping import Array

from jaxrobust.models.model import Model
from jaxrobust.transforms.survey import survey

_CPU_BYTES = 6 << 20
_CPU_ROWS = (4, 64)
_USUAL_MEMORY = 16 << 30
"""What an accelerator is taken to have under a trace, where the device is not known."""
_MEMORY_SHARE = 4
_ACCELERATOR_ROWS = (1, 2048)
_HOST_ROWS = 64


class Tiling(NamedTuple):
    """The rows in a tile, for each kind of device."""

    cpu: int
    accelerator: int


class Backend(NamedTuple):
    """What one compiled program is tuned for."""

    on_cpu: bool
    tile: int
    fast_gradient: bool


def memory_of(device: jax.Device) -> int:
    """The bytes that JAX may use on a device."""
    return (device.memory_stats() or {}).get("bytes_limit", _USUAL_MEMORY)


def choose_tiling(model: Model, x: Array, tile: int | None, memory: int = _USUAL_MEMORY) -> Tiling:
    """As many rows as stay in cache on a CPU, and in memory elsewhere, unless `tile` says."""
    if tile is not None or model.on_host:
        return Tiling(tile or _HOST_ROWS, tile or _HOST_ROWS)
    row = survey(model, x).activation_bytes
    return Tiling(
        _power_of_two(_CPU_BYTES // row, *_CPU_ROWS),
        _power_of_two(memory // _MEMORY_SHARE // row, *_ACCELERATOR_ROWS),
    )


def _power_of_two(limit: int, fewest: int, most: int) -> int:
    return min(1 << max(limit, fewest).bit_length() - 1, most)
