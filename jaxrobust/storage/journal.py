"""The record of a run, from which it goes on after being stopped at any moment.

A run is a deterministic program around some costly calls. The journal holds each call's result,
and a resumed run takes them from there for as long as they last. It only grows, and each entry has
a checksum, so a write that was cut short is seen and dropped.
"""

import contextlib
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import safetensors.numpy

from jaxrobust.errors import InputError
from jaxrobust.storage import files, tensors
from jaxrobust.storage.claim import Claim, require_room

_SIZES = struct.Struct("<QI")
"""An entry begins with its length and its CRC-32, and then the CRC-32 of those two."""
_HEAD = _SIZES.size + 4


class Entry(NamedTuple):
    """What one call was, and what it gave."""

    label: str
    arrays: tensors.Arrays


class Journal:
    """Entries are read in order, and new ones are added once they have all been read.

    Args:
        file: The open journal, or `None` to keep nothing.
        share: Gives every host the bytes that the first one read.
        claim: The run's right to the folder that the journal is in.

    Attributes:
        entries: How many have been read or added.
        is_spent: Whether the run needs it no more, so that it is removed when it is closed.
    """

    def __init__(
        self,
        file: BinaryIO | None = None,
        share: Callable[[bytes], bytes] = bytes,
        claim: Claim | None = None,
    ) -> None:
        self.claim = claim
        self.entries = 0
        self.is_spent = False
        self._file = file
        self._share = share
        self._next: Entry | None = None
        self._offset = 0
        self._exhausted = False

    @property
    def is_kept(self) -> bool:
        """Whether entries are written, here or on the first host."""
        return self._file is not None or self._share is not bytes

    @property
    def is_replaying(self) -> bool:
        """Whether the earlier run got further than this one has."""
        return self.peek() is not None

    def forget(self) -> None:
        """Read no more. The next entry that is added takes the place of those left."""
        self._next = None
        self._exhausted = True

    def peek(self) -> Entry | None:
        """The next entry, if the earlier run got so far."""
        if self._next is None and not self._exhausted:
            payload = self._share(b"" if self._file is None else _read_entry(self._file))
            self._exhausted = not payload
            if payload:
                arrays = tensors.unpack(safetensors.numpy.load(payload))
                self._next = Entry(tensors.as_text(arrays.pop("label")), arrays)
        return self._next

    def take(self) -> Entry | None:
        """The next entry, which is then behind."""
        entry = self.peek()
        self._next = None
        self.entries += entry is not None
        if entry is not None and self._file is not None:
            self._offset = self._file.tell()
        return entry

    def append(self, label: str, arrays: Mapping[str, Any]) -> None:
        """Put an entry on disk, in place of any that are unread."""
        self.forget()
        self.entries += 1
        if self._file is None:
            return
        named = {**arrays, "label": tensors.as_bytes(label)}
        payload = safetensors.numpy.save(tensors.pack(named))
        sizes = _SIZES.pack(len(payload), zlib.crc32(payload))
        unwritten = memoryview(sizes + zlib.crc32(sizes).to_bytes(4, "little") + payload)
        try:
            self._file.truncate(self._file.seek(self._offset))
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            error.add_note(f"{self._file.name} holds the run so far. Call again to go on from it.")
            raise
        self._offset = self._file.tell()

    def remember(self, label: str, call: Callable[[], tensors.Arrays]) -> tensors.Arrays:
        """The result of `call`, from the journal if that is the call which it has next."""
        if (entry := self.peek()) is not None and entry.label == label:
            self.take()
            return entry.arrays
        arrays = call()
        self.append(label, arrays)
        return arrays


@contextlib.contextmanager
def open_journal(
    folder: str | Path | None,
    fingerprint: Mapping[str, str],
    share: Callable[[bytes], bytes] = bytes,
    oldest: int = 1,
    follows: Iterable[Mapping[str, str]] = (),
) -> Iterator[Journal]:
    """Begin a run in a folder, or go on with the same run, if its version is `oldest` or later.

    It may also follow a run whose fingerprint is among `follows`: see `Claim`.
    """
    if folder is None:
        yield Journal()
        return
    folder = Path(folder)
    require_room(folder)  # Not even a lock is left in a folder that is refused.
    with files.locked(folder):
        claim = Claim(folder, fingerprint, oldest, follows)
        claim.journal.touch()
        files.sync_folder(folder)
        file = claim.journal.open("r+b", buffering=0)
        journal = Journal(file, share, claim)
        try:
            yield journal
        finally:
            file.close()
            if journal.is_spent or not claim.journal.stat().st_size:
                claim.journal.unlink()


def _read_entry(file: BinaryIO) -> bytes:
    """The next entry's payload, or nothing if the file ends before it is whole."""
    head = file.read(_HEAD)
    left = os.fstat(file.fileno()).st_size - file.tell()
    if len(head) < _HEAD:
        return b""
    if zlib.crc32(head[: _SIZES.size]).to_bytes(4, "little") == head[_SIZES.size :]:
        size, checksum = _SIZES.unpack_from(head)
        payload = file.read(size) if size <= left else b""
        if payload and zlib.crc32(payload) == checksum:
            return payload
        if size >= left:
            return b""
    elif not any(head + file.read(1 << 16)):  # A power cut can leave zeros in place of data.
        return b""
    raise InputError(f"{file.name} is damaged before its end, so the run cannot go on.")
