"""A document as HTML: a fragment for a notebook, or one page that needs no other file."""

from collections.abc import Sequence
from typing import NamedTuple

import jinja2
import numpy as np

from jaxrobust.arrays import AnyArray
from jaxrobust.attacks.query import channel_axis
from jaxrobust.reports import figures
from jaxrobust.reports.document import Document, Field, listed, printable

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("jaxrobust.reports"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters |= {"printable": printable, "listed": lambda d: listed(d.items())}


class Example(NamedTuple):
    """One row to show."""

    caption: str
    clean: np.ndarray
    adversarial: AnyArray


def fragment(document: Document) -> str:
    """The text and the tables."""
    return _TEMPLATES.get_template("report.html").render(
        document=document, plots=[], gallery=[], provenance=[]
    )


def whole(document: Document, examples: Sequence[Example], provenance: Sequence[Field]) -> str:
    """The page, with its plots and images inside it."""
    return _TEMPLATES.get_template("page.html").render(
        document=document,
        plots=[figures.plot_as_png(plot) for plot in document.plots],
        gallery=[(example.caption, _panels(example)) for example in examples],
        provenance=provenance,
    )


def _panels(example: Example) -> list[tuple[str, str]]:
    clean, adversarial = (_as_image(x) for x in (example.clean, example.adversarial))
    low, high = min(clean.min(), adversarial.min()), max(clean.max(), adversarial.max())
    low, high = (0, 1) if 0 <= low <= high <= 1 else (low, high)
    change, span = adversarial - clean, (high - low) or 1
    largest = float(np.abs(change).max())
    panels = {
        "clean": (clean - low) / span,
        f"perturbation ±{largest:.2g}": 0.5 + change / (2 * largest or 1),
        "adversarial": (adversarial - low) / span,
    }
    return [(name, figures.image_as_png(image)) for name, image in panels.items()]


def _as_image(x: AnyArray) -> np.ndarray:
    """Height, width and 1 or 3 channels. Anything but an image is folded into a square."""
    x = np.asarray(x, np.float32)
    if x.ndim == 3 and (axis := channel_axis(x.shape)) is not None:
        x = np.moveaxis(x, axis, -1)
        return x[..., :3] if x.shape[-1] >= 3 else x[..., :1]
    if x.ndim != 2:
        side = int(np.ceil(x.size**0.5))
        x = np.pad(x.ravel(), (0, -x.size % side)).reshape(-1, side)
    return x[..., None]
