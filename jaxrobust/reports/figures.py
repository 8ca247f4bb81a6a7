"""What plots share. Matplotlib is imported only when one is drawn."""

import base64
import importlib
import io
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.reports.document import printable


def axes_or_new(axes: Any) -> Any:
    """The given Matplotlib axes, or those of a new figure."""
    return _matplotlib("pyplot").subplots(layout="constrained")[1] if axes is None else axes


def literal(text: Any) -> str:
    """A label that Matplotlib will not read as mathematics, or leave out of a legend."""
    text = printable(text).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def plot_as_png(plot: Callable[[Any], Any]) -> str:
    """Draw on a figure that no window shows, and give it in base 64."""
    figure = _matplotlib("figure").Figure((6, 4), dpi=110, layout="constrained")
    plot(figure.subplots())
    return _encoded(lambda file: figure.savefig(file, format="png"))


def image_as_png(image: np.ndarray) -> str:
    """An image of values from 0 to 1, with 1 or 3 channels last, in base 64."""
    pixels = np.broadcast_to(np.clip(np.nan_to_num(image), 0, 1), (*image.shape[:2], 3))
    colours = np.round(255 * pixels).astype(np.uint8)
    return _encoded(lambda file: _matplotlib("image").imsave(file, colours, format="png"))


def _encoded(write: Callable[[io.BytesIO], Any]) -> str:
    file = io.BytesIO()
    write(file)
    return base64.b64encode(file.getvalue()).decode()


def _matplotlib(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"matplotlib.{name}")
    except ImportError as error:
        raise InputError("Plots and pages need Matplotlib: pip install matplotlib") from error
