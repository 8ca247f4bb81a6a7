"""The saved format: a folder with versioned JSON and safetensors arrays, and no pickle."""

import contextlib
import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy

from jaxrobust.checks.check import Check
from jaxrobust.errors import InputError
from jaxrobust.storage import files, tensors
from jaxrobust.storage.claim import CLAIM, REPORT

FORMAT, VERSION = "jaxrobust.report", 2
MOST_BYTES = 64 << 30
_MOST_JSON_BYTES = 64 << 20
_WAIT_SECONDS = 5
"""How long a save waits for another writer of its folder."""
_ARRAYS = re.compile(r"arrays-[0-9a-f]{16}\.safetensors")
_USERS_TREE = re.compile(r"(reports/\d+/)?inputs/(y|context)")
_THREAT = re.compile(r"(reports/\d+/)?threat_model/(parts/\d+/)?(eps|bounds|levels)")


class Summary(NamedTuple):
    """What a saved report is, as far as its JSON says.

    Attributes:
        kind: Its kind.
        fingerprint: That of its provenance.
        is_finished: Whether its run came to an end.
        is_reportable: Whether it gives its figure.
    """

    kind: str
    fingerprint: dict[str, str]
    is_finished: bool
    is_reportable: bool


def save(path: str | Path, kind: str, report: Any, *, overwrite: bool) -> None:
    """`write`, with other writers kept out."""
    with files.locked(Path(path), _WAIT_SECONDS):
        write(Path(path), kind, report, overwrite=overwrite)


def write(folder: Path, kind: str, report: Any, *, overwrite: bool) -> None:
    """The arrays go first, under a new name. Replacing the JSON then switches to them.

    The folder must be locked.
    """
    arrays: dict[str, Any] = {}
    content = _encode(report, "", arrays)
    name = f"arrays-{tensors.digest([list(arrays), list(arrays.values())])[:16]}.safetensors"
    old_name = None
    is_same = False
    with contextlib.suppress(InputError), _faults_of(folder / REPORT):
        old = _read_body(folder / REPORT)
        old_name = old["arrays"]["file"]
        names = content["class_names"] or old["report"].get("class_names")
        is_same = old_name == name and _holds(content | {"class_names": names}, old["report"])
    if is_same:
        content["class_names"] = names
    elif (folder / REPORT).exists() and not overwrite:
        held = "another report" if old_name else f"a {REPORT} that jaxrobust cannot open"
        raise InputError(
            f"{folder} holds {held}. Name another folder, or pass overwrite=True to replace it."
        )
    body = {
        "format": FORMAT,
        "version": VERSION,
        "kind": kind,
        "arrays": _write_arrays(folder / name, arrays),
        "report": content,
    }
    try:
        files.write_text(folder / REPORT, json.dumps(body | {"sha256": _checksum(body)}, indent=1))
    finally:
        _remove_unused(folder, [name, old_name])


def read(path: str | Path, most_bytes: int) -> tuple[str, dict[str, Any]]:
    """A report's kind, and its fields as plain values and arrays."""
    manifest = Path(path) / REPORT if Path(path).is_dir() else Path(path)
    if not manifest.exists() and (Path(path) / CLAIM).is_file():
        raise InputError(
            f"{path} holds a run that stopped before it had a report. Make the same call again to "
            "go on with it."
        )
    if manifest.name != REPORT or not manifest.is_file():
        raise InputError(f"{path} is not a saved report, which is a folder with a {REPORT}.")
    while True:
        body = _read_body(manifest)
        try:
            with _faults_of(manifest):
                arrays = _read_arrays(manifest.parent, body["arrays"], most_bytes)
                return body["kind"], _decode(body["report"], arrays)
        except InputError:
            if _read_body(manifest) == body:  # If not, a save has replaced it meanwhile.
                raise


def summary(folder: Path) -> Summary | None:
    """That of the report in a folder, if there is one."""
    if not (manifest := folder / REPORT).exists():
        return None
    try:
        with _faults_of(manifest):
            body = _read_body(manifest)
            report = body["report"]
            is_finished = not report.get("unfinished")
            withheld = any(Check(**check).withholds for check in report["checks"].values())
            return Summary(
                kind=body["kind"],
                fingerprint=report["provenance"]["fingerprint"],
                is_finished=is_finished,
                is_reportable=is_finished and not withheld,
            )
    except InputError as error:
        raise InputError(
            f"{error} The run would overwrite it. Move it, or name a new folder."
        ) from error


def _holds(new: Any, old: Any) -> bool:
    """Whether a report's JSON has all that another's has, but for the time that it took."""
    if isinstance(new, dict) and isinstance(old, dict):
        return all(name == "seconds" or _holds(new.get(name), old[name]) for name in old)
    if isinstance(new, list) and isinstance(old, list):
        return len(new) == len(old) and all(map(_holds, new, old))
    return old is None or new == old


def _write_arrays(path: Path, arrays: dict[str, Any]) -> dict[str, Any]:
    with files.replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(tensors.pack(arrays), temporary)
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from error
    return {"file": path.name, "bytes": path.stat().st_size, "sha256": _sha256(path)}


def _remove_unused(folder: Path, names: list[str | None]) -> None:
    """Remove those of some files of arrays that the folder's report does not name."""
    used = None
    with contextlib.suppress(InputError), _faults_of(folder / REPORT):
        used = _read_body(folder / REPORT)["arrays"]["file"]
    for name in names:
        if name != used and name is not None and _ARRAYS.fullmatch(name):
            (folder / name).unlink(missing_ok=True)


def _read_body(manifest: Path) -> dict[str, Any]:
    with _faults_of(manifest):
        _require_at_most(manifest, _MOST_JSON_BYTES, "No report's is so large.")
        body = json.loads(manifest.read_bytes())
        if not isinstance(body, dict) or body.get("format") != FORMAT:
            raise InputError(f"{manifest} is not a jaxrobust report.")
        if body["version"] > VERSION:
            raise InputError(
                f"{manifest} has format version {body['version']}, which is newer than this "
                f"jaxrobust's {VERSION}. Upgrade to open it."
            )
        if body.pop("sha256") != _checksum(body):
            raise ValueError("it does not match its checksum")
        return body


@contextlib.contextmanager
def _faults_of(manifest: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        RecursionError,
        AttributeError,
        FileNotFoundError,
        safetensors.SafetensorError,
    ) as error:
        raise InputError(f"{manifest} is damaged, or was edited: {error}.") from error


def _read_arrays(folder: Path, described: dict[str, Any], most_bytes: int) -> tensors.Arrays:
    if (
        not _ARRAYS.fullmatch(described["file"])
        or not (stored := folder / described["file"]).is_file()
    ):
        raise InputError(f"{folder} is damaged: its arrays are missing. Copy the whole folder.")
    _require_at_most(stored, most_bytes, "If you trust it, raise max_bytes.")
    if stored.stat().st_size != described["bytes"] or _sha256(stored) != described["sha256"]:
        raise InputError(f"{stored} is damaged: it is not the file that was saved.")
    return tensors.unpack(safetensors.numpy.load_file(stored))


def _require_at_most(file: Path, most: int, advice: str) -> None:
    if (size := file.stat().st_size) > most:
        raise InputError(f"{file} is too large: {size:,} bytes, over a limit of {most:,}. {advice}")


def _encode(value: Any, name: str, arrays: dict[str, Any]) -> Any:
    """Strict JSON, in which what JSON lacks is an object of one key."""
    if isinstance(value, np.ndarray | jax.Array):
        arrays[name] = np.asarray(value)
        return {"$array": name}
    if _THREAT.match(name) and isinstance(value, list):  # Values for each feature.
        return {"$list": _encode(np.array(value), name, arrays)}
    if _USERS_TREE.match(name) and type(value) is tuple:
        return {"$tuple": _encode(list(value), name, arrays)}
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(k): _encode(v, f"{name}/{k}".lstrip("/"), arrays) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_encode(item, f"{name}/{i}", arrays) for i, item in enumerate(value)]
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    return _encode(jax.tree.leaves(value) if _USERS_TREE.match(name) else str(value), name, arrays)


def _decode(value: Any, arrays: tensors.Arrays) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if list(value) == ["$array"]:
        return arrays[value["$array"]]
    if list(value) == ["$list"]:
        return _decode(value["$list"], arrays).tolist()
    if list(value) == ["$tuple"]:
        return tuple(_decode(value["$tuple"], arrays))
    if list(value) == ["$float"]:
        return float(value["$float"])
    return {name: _decode(item, arrays) for name, item in value.items()}


def _checksum(body: dict[str, Any]) -> str:
    canonical = json.dumps(body, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(canonical.encode()).hexdigest()


def _sha256(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
