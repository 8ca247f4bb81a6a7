"""The saved format: a folder with versioned JSON and safetensors arrays, and no pickle."""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from jaxrobust.errors import InputError
from jaxrobust.storage import files, tensors

FORMAT, VERSION = "jaxrobust.report", 2
MOST_BYTES = 64 << 30
_MANIFEST, _MOST_JSON_BYTES = "report.json", 64 << 20
_JOURNAL = "run.json"
_ARRAYS = re.compile(r"arrays-[0-9a-f]{16}\.safetensors")
_USERS_TREE = re.compile(r"(reports/\d+/)?inputs/(y|context)")
_THREAT = re.compile(r"(reports/\d+/)?threat_model/(parts/\d+/)?(eps|bounds|levels)")


def write(path: str | Path, kind: str, report: Any) -> None:
    """The arrays go first, under a new name. Replacing the JSON then switches to them."""
    folder = Path(path)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but a report is saved as a folder.")
    arrays: dict[str, Any] = {}
    content = _encode(report, "", arrays)
    stored = (
        folder / f"arrays-{tensors.digest([list(arrays), list(arrays.values())])[:16]}.safetensors"
    )
    with files.replacing(stored) as temporary:
        try:
            safetensors.numpy.save_file(tensors.pack(arrays), temporary)
        except safetensors.SafetensorError as error:
            raise OSError(f"{stored} could not be written: {error}") from error
    described = {"file": stored.name, "bytes": stored.stat().st_size, "sha256": _sha256(stored)}
    body = {
        "format": FORMAT,
        "version": VERSION,
        "kind": kind,
        "arrays": described,
        "report": content,
    }
    files.write_text(folder / _MANIFEST, json.dumps(body | {"sha256": _checksum(body)}, indent=1))
    for old in folder.iterdir():
        if _ARRAYS.fullmatch(old.name) and old != stored:
            old.unlink()


def read(path: str | Path, most_bytes: int) -> tuple[str, dict[str, Any]]:
    """A report's kind, and its fields as plain values and arrays."""
    manifest = Path(path) / _MANIFEST if Path(path).is_dir() else Path(path)
    if not manifest.exists() and (Path(path) / _JOURNAL).is_file():
        raise InputError(
            f"{path} holds a run that stopped before it had a report. Make the same call again to "
            "go on with it."
        )
    if manifest.name != _MANIFEST or not manifest.is_file():
        raise InputError(f"{path} is not a saved report, which is a folder with a {_MANIFEST}.")
    _require_at_most(manifest, _MOST_JSON_BYTES, "No report's is so large.")
    try:
        body = json.loads(manifest.read_bytes())
        if body["format"] != FORMAT:
            raise InputError(f"{manifest} is not a jaxrobust report.")
        if body["version"] > VERSION:
            raise InputError(
                f"{manifest} has format version {body['version']}, which is newer than this "
                f"jaxrobust's {VERSION}. Upgrade to open it."
            )
        if body.pop("sha256") != _checksum(body):
            raise ValueError("it does not match its checksum")
        return body["kind"], _decode(
            body["report"], _read_arrays(manifest.parent, body["arrays"], most_bytes)
        )
    except InputError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        RecursionError,
        AttributeError,
        safetensors.SafetensorError,
    ) as error:
        raise InputError(f"{manifest} is damaged, or was edited: {error}") from error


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
