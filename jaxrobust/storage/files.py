"""Writing files so that a crash or a full disk leaves the old content or the new, never a mix."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import filelock

from jaxrobust.errors import InputError

_LOCK = ".jaxrobust.lock"


@contextlib.contextmanager
def locked(folder: Path, seconds: float = 0) -> Iterator[None]:
    """Keep every other writer out of a folder, after waiting so long for one that is in it."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but reports and runs are kept in folders.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / _LOCK, timeout=seconds)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another run or save is using {folder}. Wait for it, or name another."
        ) from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def replacing(path: str | Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Give a temporary file to write, which then takes the place of `path` in one step.

    Raises:
        FileExistsError: If by then there is a file at `path`, and `overwrite` is false.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        temporary.touch()
        mode = temporary.stat().st_mode
        yield temporary
        # safetensors makes its files private. Some mounted file systems have no modes to set.
        with contextlib.suppress(OSError):
            temporary.chmod(mode)
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        if overwrite:
            temporary.replace(path)
        else:
            _create(path, temporary)
        sync_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def _create(path: Path, temporary: Path) -> None:
    """Of two writers, only one gets the name."""
    try:
        path.hardlink_to(temporary)
    except OSError:  # The name is taken, or the file system has no links.
        path.touch(exist_ok=False)
        temporary.replace(path)


def write_text(path: str | Path, text: str) -> None:
    """Replace a UTF-8 file atomically."""
    with replacing(path) as temporary:
        temporary.write_bytes(text.encode(errors="backslashreplace"))


def export_text(path: str | Path, text: str, *, overwrite: bool) -> None:
    """Write a UTF-8 file that the user named. Only `overwrite` replaces other content."""
    path = Path(path)
    content = text.encode(errors="backslashreplace")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file in it.")
    if path.exists() and not path.is_file():  # A pipe or a terminal, such as /dev/stdout.
        path.write_bytes(content)
        return
    if path.is_file() and path.stat().st_size in (0, len(content)):
        overwrite = overwrite or path.read_bytes() in (b"", content)
    try:
        with replacing(path.resolve(), overwrite=overwrite) as temporary:
            temporary.write_bytes(content)
    except FileExistsError as error:
        raise InputError(
            f"{error.filename} exists, and has other content. Name another file, or pass "
            "overwrite=True to replace it."
        ) from None


def sync_folder(folder: Path) -> None:
    """Make a new name in a folder outlast a power cut, on the systems that allow it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def scratch(folder: str | Path | None) -> IO[bytes]:
    """A nameless file in a folder, or else among the temporary ones. A map of it outlives it."""
    if folder is not None and not Path(folder).exists():
        Path(folder).mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=folder if folder is None or Path(folder).is_dir() else None)
