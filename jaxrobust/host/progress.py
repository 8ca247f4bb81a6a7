"""One bar for a whole run on a terminal or in a notebook, and plain lines in a log."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich import progress
from rich.console import Console
from rich.table import Column

from jaxrobust.queries.driver import Progress
from jaxrobust.reports.document import duration

_LINE_SECONDS, _UNASKED_LINE_SECONDS = 5, 30


class Standing(NamedTuple):
    """Where a run is.

    Attributes:
        stage: The work under way.
        share: How much of the run is done, if that is known.
        seconds_left: About how long the rest will take, if that is known.
        figure: The result so far, in words.
    """

    stage: str
    share: float | None = None
    seconds_left: float | None = None
    figure: str = ""


class Display:
    """Shows how one run stands, or several that follow each other.

    Args:
        console: Where, or `None` to show nothing.
        bar: The bar, or `None` for lines.
        quiet: The seconds before the first line.
        parts: How many runs there are. Each is taken to be as long as the one under way.
    """

    def __init__(
        self,
        console: Console | None = None,
        bar: progress.Progress | None = None,
        quiet: float = 0,
        parts: int = 1,
    ) -> None:
        self._console, self._bar, self._parts = console, bar, parts
        self._start, self._between = time.monotonic(), quiet or _LINE_SECONDS
        self._due, self._written, self._part, self._share = quiet, False, 0, 0.0
        self._task = bar.add_task("", total=None) if bar else None

    @property
    def is_due(self) -> bool:
        """Whether an update would be shown."""
        return self._console is not None and (self._bar is not None or self._elapsed >= self._due)

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._start

    def update(self, standing: Standing) -> None:
        """Move the bar, which never goes back, or write a line if one is due."""
        if self.is_due:
            self._show(standing)

    def end_part(self, outcome: str, figure: str = "") -> None:
        """Go on to the next run. A log that has lines is told how this one ended."""
        if self._written:
            self._show(Standing(outcome, 1 if outcome == "finished" else None, None, figure))
        self._part += 1

    def _show(self, standing: Standing) -> None:
        stage, share, left, figure = standing
        if share is not None:
            self._share = max(self._share, (self._part + share) / self._parts)
            if left is not None and share < 1:
                left += left / (1 - share) * (self._parts - self._part - 1)
        words = [f"{duration(self._elapsed)} gone"]
        words += [] if left is None else [f"about {duration(math.ceil(left))} left"]
        words += [figure] * bool(figure)
        stage = f"threat {self._part + 1} of {self._parts}, " * (self._parts > 1) + stage
        text = f"{math.floor(100 * self._share):3d}% {', '.join(words)} ({stage})"
        if self._bar is not None and self._task is not None:
            total = 1 if self._share else None
            self._bar.update(self._task, description=text, completed=self._share, total=total)
        elif self._console is not None:
            print(f"jaxrobust: {text}", file=self._console.file, flush=True)
            self._due, self._written = self._elapsed + self._between, True


@contextlib.contextmanager
def open_display(show: bool | Display | None = None, parts: int = 1) -> Iterator[Display]:
    """With `show=None`, a log gets lines only once a run has lasted a while."""
    console = Console(stderr=True)
    if isinstance(show, Display):
        yield show
    elif show is not None and not show:
        yield Display()
    elif not (console.is_terminal or console.is_jupyter):
        yield Display(console, None, 0 if show else _UNASKED_LINE_SECONDS, parts)
    else:
        one_line = Column(no_wrap=True, overflow="ellipsis", ratio=1)
        columns = (
            progress.SpinnerColumn(),
            progress.BarColumn(bar_width=12),
            progress.TextColumn("{task.description}", markup=False, table_column=one_line),
        )
        options: dict[str, Any] = {"transient": True, "redirect_stdout": False, "expand": True}
        with progress.Progress(*columns, console=console, refresh_per_second=4, **options) as bar:
            display = Display(console, bar, 0, parts)
            display.update(Standing("reading the model"))
            yield display


@contextlib.contextmanager
def progress_bar(show: bool | None = None) -> Iterator[Progress]:
    """A display for work whose steps are counted, and take about as long as each other."""
    start = time.monotonic()

    def update(stage: str, done: int, total: int) -> None:
        left = (time.monotonic() - start) * (total - done) / done if done else None
        display.update(Standing(stage, done / max(total, 1), left))

    with open_display(show) as display:
        yield update
