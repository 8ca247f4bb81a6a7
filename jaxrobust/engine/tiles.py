"""How many rows go through the model at once."""

from typing import NamedTuple

from jaxtyping import Array

from jaxrobust.gradients.survey import survey
from jaxrobust.models.model import Model

_CPU_BYTES = 6 << 20
_CPU_ROWS = (4, 64)
_ACCELERATOR_BYTES = 4 << 30
_ACCELERATOR_ROWS = (8, 2048)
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


def choose_tiling(model: Model, x: Array, tile: int | None) -> Tiling:
    """As many rows as stay in cache on a CPU, and in memory elsewhere, unless `tile` says."""
    if tile is not None or model.on_host:
        return Tiling(tile or _HOST_ROWS, tile or _HOST_ROWS)
    row = survey(model, x).activation_bytes
    return Tiling(
        _power_of_two(_CPU_BYTES // row, *_CPU_ROWS),
        _power_of_two(_ACCELERATOR_BYTES // row, *_ACCELERATOR_ROWS),
    )


def _power_of_two(limit: int, fewest: int, most: int) -> int:
    return min(1 << max(limit, fewest).bit_length() - 1, most)
