"""The formats of anything that has a `Document`."""

import abc
from pathlib import Path

from jaxrobust.reports import markup, page
from jaxrobust.reports.document import Document


class Documented(abc.ABC):
    """Prints itself, shows itself in a notebook, and exports itself.

    An export refuses a path that has other content, unless it is given `overwrite=True`.
    """

    @abc.abstractmethod
    def document(self) -> Document:
        """The content that every format shows."""

    def to_markdown(self, path: str | Path | None = None, *, overwrite: bool = False) -> str:
        """Give Markdown, and write it too if there is a path."""
        return markup.written(path, markup.markdown(self.document()), overwrite)

    def to_latex(self, path: str | Path | None = None, *, overwrite: bool = False) -> str:
        """Give LaTeX tables, which need no package, and write them too if there is a path."""
        return markup.written(path, markup.latex(self.document()), overwrite)

    def __str__(self) -> str:
        return markup.plain(self.document())

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return page.fragment(self.document())
