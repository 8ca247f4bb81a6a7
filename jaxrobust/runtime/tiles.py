"""How many rows go through the model at once."""

from typing import NamedTuple

import jax

from jaxrobust.arrays import AnyArray
from jaxrobust.models.direct import batch_of
from jaxrobust.models.model import Model
from jaxrobust.transforms.survey import survey

_CPU_BYTES = 6 << 20
_CPU_ROWS = (4, 64)
_USUAL_MEMORY = 16 << 30
"""What an accelerator is taken to have under a trace, where the device is not known."""
_MEMORY_SHARE = 3
_ACCELERATOR_ROWS = (1, 2048)
_WITH_CALLBACK = 8
_BUCKET_STEP = 1024
"""Buckets double up to here, and then grow by so much, since padding takes memory."""


class Tiling(NamedTuple):
    """The rows in a tile, for each kind of device."""

    cpu: int
    accelerator: int

    def at_most(self, cpu: int, accelerator: int) -> "Tiling":
        """No wider than these, rounded down to a power of two."""
        return Tiling(
            _power_of_two(cpu, 1, self.cpu), _power_of_two(accelerator, 1, self.accelerator)
        )


def memory_of(device: jax.Device) -> int:
    """The bytes that JAX may use on a device."""
    return (device.memory_stats() or {}).get("bytes_limit", _USUAL_MEMORY)


def choose_tiling(model: Model, x: AnyArray, memory: int = _USUAL_MEMORY) -> Tiling:
    """As many rows as stay in cache on a CPU, and by a first estimate in memory elsewhere."""
    if model.on_host:
        rows = _power_of_two(batch_of(model, x).most, *_ACCELERATOR_ROWS)
        return Tiling(rows, rows)
    row = survey(model, x)
    return Tiling(
        _power_of_two(_CPU_BYTES // row.activation_bytes, *_CPU_ROWS),
        _power_of_two(memory // _MEMORY_SHARE // row.kept_bytes, *_ACCELERATOR_ROWS),
    )


def fewest_rows(model: Model, x: AnyArray) -> int:
    """The narrowest tile that repays the fixed cost of each call of the host."""
    if model.on_host:
        return batch_of(model, x).fewest
    return _WITH_CALLBACK if survey(model, x).has_callback else 1


def bucket(rows: int) -> int:
    """What a device's rows are padded to, so that few sizes are compiled."""
    return min(1 << (rows - 1).bit_length(), rows + -rows % _BUCKET_STEP)


def _power_of_two(limit: int, fewest: int, most: int) -> int:
    return min(1 << max(limit, fewest).bit_length() - 1, most)
