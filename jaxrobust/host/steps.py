"""What a folder keeps of a run's steps, so that a later call can go on from where it stopped.

The journal has an entry for each step that has ended, with its result and the rows of the state
that it changed. The checkpoint has the position of the step under way, and is written over.
"""

import zlib
from collections.abc import Callable

import numpy as np
import safetensors.numpy

from jaxrobust.host.folder import Folder
from jaxrobust.runtime.monitor import Monitor, Timer
from jaxrobust.runtime.placement import Placement
from jaxrobust.runtime.position import Position
from jaxrobust.storage import tensors
from jaxrobust.storage.claim import CHECKPOINT
from jaxrobust.storage.tensors import Arrays


class SavedSteps:
    """Reads and writes a folder's steps. With no folder, it has none and keeps none."""

    def __init__(self, folder: Folder, monitor: Monitor) -> None:
        self._folder = folder
        self._monitor = monitor
        self._checkpoint = folder.read(CHECKPOINT)
        self._timer = Timer(monitor, at_once=False)
        self._under_way: Arrays = {}

    def ended(self, label: str) -> Arrays | None:
        """What was saved of a step, if it is the next that an earlier call got to the end of."""
        journal = self._folder.journal
        entry = journal.peek()
        if entry is None or entry.label != label:
            return None
        journal.take()
        return tensors.unpack(safetensors.numpy.load(zlib.decompress(entry.arrays["packed"].data)))

    def begin(self, label: str, placement: Placement) -> Placement:
        """Give the monitor the step's position, and give the placement to go on with.

        A position holds only for its own shards and tiles. If memory had narrowed the tile, the
        run goes on with that one.
        """
        journal = self._folder.journal
        if not journal.is_kept:
            return placement
        saved = self._checkpoint
        # A stronger preset has the same steps, and shares the checkpoint's file.
        step = [self._folder.fingerprint, label, journal.entries, placement.shards]
        name = tensors.as_bytes(tensors.digest(step))
        is_this_step = np.array_equal(saved.get("step", ()), name)
        if is_this_step and saved["tile"] < placement.tile:
            placement = placement.narrowed(int(saved["tile"]))
        self._under_way = {"step": name, "tile": np.asarray(placement.tile)}
        fits = is_this_step and saved["tile"] == placement.tile
        self._monitor.position = Position(saved if fits else {})
        return placement

    def begin_again(self, placement: Placement) -> None:
        """Begin the step under way again, in narrower tiles."""
        if self._under_way:
            self._under_way["tile"] = np.asarray(placement.tile)
            self._monitor.position = Position({})

    def save_position(self) -> None:
        """Save the step under way, if there is one."""
        if self._under_way and (position := self._monitor.position.arrays()):
            self._folder.write(CHECKPOINT, position | self._under_way)

    def save_position_if_due(self) -> None:
        """Save it now and then, in case the process is killed."""
        self._timer.run_if_due(self.save_position)

    def leave(self) -> None:
        """No step is under way any more."""
        self._under_way = {}
        self._monitor.position = Position()

    def end(self, label: str, arrays: Callable[[], Arrays]) -> None:
        """Save a step that has ended."""
        if self._folder.journal.is_kept:
            packed = zlib.compress(safetensors.numpy.save(tensors.pack(arrays())), level=1)
            self._folder.journal.append(label, {"packed": np.frombuffer(packed, np.uint8)})

    def forget(self) -> None:
        """Go on from nothing that an earlier call saved."""
        self._folder.journal.forget()
        self._checkpoint = {}
