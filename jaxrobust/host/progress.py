"""A progress bar on a terminal or in a notebook, and silence elsewhere."""

import contextlib
from collections.abc import Iterator
from typing import Any

from rich import progress
from rich.console import Console

from jaxrobust.runtime.driver import Progress


@contextlib.contextmanager
def progress_bar(show: bool | None = None) -> Iterator[Progress]:
    """Give a function that updates the bar. `show=None` shows it where a person is watching."""
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter if show is None else show):
        yield lambda stage, done, total: None
        return
    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    options: dict[str, Any] = {"transient": True, "redirect_stdout": False, "refresh_per_second": 4}
    with progress.Progress(*columns, console=console, **options) as bar:
        task = bar.add_task("clean pass", total=None)
        yield lambda stage, done, total: bar.update(
            task, description=stage, completed=done, total=total
        )
