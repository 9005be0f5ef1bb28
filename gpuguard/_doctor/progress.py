"""Progress on standard error: a bar at a terminal, and lines elsewhere."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def showing_progress(total: int, things: str) -> Iterator[Callable[[int, str], None]]:
    """It yields the function that takes the number done, and what runs now."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    if not (console := Console(stderr=True)).is_terminal:
        yield lambda done, doing: print(f"{done} of {total} {things} done; now {doing}", file=sys.stderr, flush=True)
        return
    columns = (SpinnerColumn("line"), MofNCompleteColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, doing: bar.update(task, completed=done, description=doing)
