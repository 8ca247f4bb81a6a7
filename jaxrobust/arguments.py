"""Reading the command line's numbers, models and data files."""

import argparse
import inspect
import pkgutil
import re
import runpy
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.importers.hub import load_pretrained
from jaxrobust.importers.onnx.inputs import Shape, fits
from jaxrobust.importers.onnx.model import declared_shape, from_onnx
from jaxrobust.importers.wrappers import from_torch
from jaxrobust.models.model import Model, Output, require_model

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CHECKPOINT_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth", ".py", ".safetensors")
_NPY = b"\x93NUMPY"
_NPZ = b"PK"
_SAVE = 'np.savez("data.npz", x=x, y=y)'


class Loaded(NamedTuple):
    """A model, and the shape of the batch that it takes, if its file says."""

    model: Model
    shape: Shape | None = None

    def arranged(self, x: np.ndarray) -> np.ndarray:
        """Images with their channels where the model has them, if they fit it only so."""
        if x.ndim != 4 or self.shape is None or len(self.shape) != 4:
            return x
        for source, target in ((1, 1), (3, 1), (1, 3)):
            if fits((moved := np.moveaxis(x, source, target)).shape[1:], self.shape[1:]):
                if source != target:
                    print(f"jaxrobust: transposed x to {moved.shape}.", file=sys.stderr)
                return moved
        raise InputError(
            f"x has shape {x.shape}, but the model takes rows of shape {self.shape[1:]}, and "
            "moving the channels does not make them fit."
        )


def number(text: str) -> float:
    """A number, or a fraction such as 8/255."""
    above, slash, below = text.partition("/")
    try:
        return float(above) / float(below) if slash else float(above)
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 0.3 or 8/255") from None


def model(name: str, output: Output | None = None) -> Loaded:
    """An ONNX file, a timm or Hugging Face model by its name or folder, or a function's result."""
    path = Path(name)
    if is_onnx(name):
        translated = from_onnx(path, output=output or "logits")
        return Loaded(translated, declared_shape(translated))
    if output is not None:
        raise InputError(f"--output is only for an .onnx file, and {name} is not one.")
    is_file = path.is_file() or path.suffix in _CHECKPOINT_SUFFIXES
    if (path / "config.json").is_file() or (_HUB_NAME.fullmatch(name) and not is_file):
        module, mean, std = load_pretrained(name)
        return Loaded(from_torch(module, mean=mean, std=std), (None, len(mean), None, None))
    return Loaded(_called(name))


def is_onnx(name: str) -> bool:
    """Whether a model's name is that of an ONNX file."""
    path = Path(name)
    return path.suffix.lower() == ".onnx" and ":" not in path.name


def _called(name: str) -> Model:
    """Call `module:function`, or `file.py:function`. Modules in the working folder are found."""
    where, _, function = name.rpartition(":")
    if not (where and function):
        raise InputError(
            "Name the model as module:function, as an .onnx file, or as a timm or Hugging Face "
            f"model such as timm/resnet18.a1_in1k: got {name!r}."
        )
    sys.path.insert(0, str(Path(where).parent.resolve() if where.endswith(".py") else Path.cwd()))
    try:
        found = (
            runpy.run_path(where)[function] if where.endswith(".py") else pkgutil.resolve_name(name)
        )
    except (ImportError, OSError, AttributeError, KeyError, ValueError) as error:
        raise InputError(f"{name} cannot be loaded: {error!r}") from error
    if callable(found) and not isinstance(found, Model):
        try:
            inspect.signature(found).bind()
        except TypeError:
            raise InputError(
                f"{name} takes arguments. Name a function that takes none, and returns a model "
                "such as jrb.from_function(apply, params)."
            ) from None
        found = found()
    return require_model(found, f"What {name} gives")


def data(
    path: Path, labels: Path | None, divisor: float | None, rows: int | None
) -> tuple[Any, Any]:
    """The inputs and their labels. An .npy file is mapped, and not read into memory."""
    x = _array(path, "x")
    if labels is None and _start(path).startswith(_NPY):
        raise InputError(f"{path} holds x alone. Name an .npy file of the labels after it.")
    y = _array(labels or path, "y")
    if rows is not None and rows < 1:
        raise InputError(f"--rows must be at least 1: got {rows}.")
    if not x.ndim or x.shape[:1] != y.shape[:1]:
        raise InputError(f"x has shape {x.shape} and y {y.shape}, but they need the same rows.")
    if divisor is None and x.dtype.kind in "iub":
        raise InputError(
            f"x has dtype {x.dtype}. Pass --divide 255 for images of bytes, or --divide 1."
        )
    if divisor is not None and not 0 < divisor < np.inf:
        raise InputError(f"--divide must be above zero: got {divisor:g}.")
    if divisor is None:
        return x[:rows], y[:rows]
    return np.divide(x[:rows], divisor, dtype=np.promote_types(x.dtype, np.float32)), y[:rows]


def _start(path: Path) -> bytes:
    """A file's first bytes, which tell its format."""
    try:
        with path.open("rb") as file:
            return file.read(len(_NPY))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def _array(path: Path, name: str) -> np.ndarray:
    start = _start(path)
    if not start.startswith((_NPY, _NPZ)):
        raise InputError(
            f"{path} is not an .npy or .npz file. Read it in Python, and save its arrays with "
            f'{_SAVE}. For a CSV file with a column "label": x = pd.read_csv(path), then '
            'y = x.pop("label").'
        )
    try:
        stored = np.load(path, mmap_mode="r") if start == _NPY else _member(path, name)
    except InputError:
        raise
    except Exception as error:  # Damage surfaces in zipfile, in zlib or in Python's own parser.
        raise InputError(
            f"{path} cannot be read: it is damaged or cut short, or holds Python objects. Copy it "
            f"again, or save arrays of numbers with {_SAVE}."
        ) from error
    if stored.dtype.kind not in "fiub":
        raise InputError(f"{name} in {path} has dtype {stored.dtype}, but must hold numbers.")
    return stored if stored.dtype.isnative else stored.astype(stored.dtype.newbyteorder("="))


def _member(path: Path, name: str) -> np.ndarray:
    with path.open("rb") as file, np.load(file) as archive:
        names = {key.lower(): key for key in archive.files}
        if name not in names:
            raise InputError(
                f"{path} holds {archive.files[:10]}, and no array named {name!r}. Save the inputs "
                f"and their labels with {_SAVE}."
            )
        return np.asarray(archive[names[name]])
