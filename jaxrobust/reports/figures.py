"""What plots share. Matplotlib is imported only when one is drawn."""

import base64
import importlib
import io
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.reports.document import printable

CLEAN, ATTACKED = "#3b76af", "#d9622b"
_INCHES = (5.4, 3.8)


def axes_or_new(axes: Any) -> Any:
    """The given Matplotlib axes, or those of a new figure."""
    return _matplotlib("pyplot").subplots(layout="constrained")[1] if axes is None else axes


def literal(text: Any, most: int | None = None) -> str:
    """A label that Matplotlib will not read as mathematics, or leave out of a legend."""
    text = printable(text)
    text = text if most is None or len(text) <= most else text[: most - 3] + "..."
    return " " * text.startswith("_") + text.replace("$", r"\$")


def legend(axes: Any) -> Any:
    """Put the legend above the axes, where it hides nothing, with the title at its left."""
    title = axes.get_title()
    axes.set_title("")
    axes.set_title(title, loc="left", pad=24, fontweight="bold", fontsize="medium")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, borderpad=0)
    return axes


def plot_as_png(plot: Callable[[Any], Any], inches: tuple[float, float] = _INCHES) -> str:
    """Draw on a figure that no window shows, and give it in base 64."""
    return described_png(plot, inches)[1]


def described_png(
    plot: Callable[[Any], Any], inches: tuple[float, float] = _INCHES
) -> tuple[str, str]:
    """Words for a reader who cannot see the plot, and the plot in base 64."""
    figure = _matplotlib("figure").Figure(inches, dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    plot(axes)
    labels = axes.get_title("left"), axes.get_title(), axes.get_ylabel(), axes.get_xlabel()
    with warnings.catch_warnings():  # The tables have a name that the plot's font cannot draw.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        image = _encoded(lambda file: figure.savefig(file, format="png"))
    return ". ".join(filter(None, labels)), image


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
