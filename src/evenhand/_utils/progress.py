"""Progress bars for interactive terminals."""

import sys
from collections.abc import Iterable, Iterator

lazy from rich.console import Console
lazy from rich.progress import Progress


def track_progress[T](steps: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `steps`, and show a progress bar if stderr is a terminal and there is more than one step."""
    if total == 1 or sys.stderr is None or not sys.stderr.isatty():
        yield from steps
        return
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(steps, total=total, description=description)
