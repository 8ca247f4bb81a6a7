"""A document as HTML: a fragment for a notebook, or one page that needs no other file."""

from collections.abc import Sequence

import jinja2

from jaxrobust.reports import figures
from jaxrobust.reports.document import Document, Field, listed, printable
from jaxrobust.reports.gallery import Exhibit

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("jaxrobust.reports"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters |= {"printable": printable, "listed": lambda d: listed(d.items())}


def fragment(document: Document, *, folded: bool = False) -> str:
    """The text and the tables. If `folded`, the checks and the tables open at a click."""
    return _TEMPLATES.get_template("report.html").render(
        document=document, plots=[], gallery=[], provenance=[], folded=folded
    )


def whole(document: Document, gallery: Sequence[Exhibit], provenance: Sequence[Field]) -> str:
    """The page, with its plots and images inside it."""
    plots = [figures.described_png(plot) for plot in document.plots]
    return _TEMPLATES.get_template("page.html").render(
        document=document, plots=plots, gallery=gallery, provenance=provenance, folded=False
    )
