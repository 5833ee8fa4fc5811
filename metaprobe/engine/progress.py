"""Estimates and progress bars, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

BAR_SECONDS, ESTIMATE_SECONDS = 3, 30  # shorter work runs silently
_quiet = ContextVar("quiet", default=False)


def announce(label: str, seconds: float, size: int, at_most: bool = False) -> None:
    if seconds >= ESTIMATE_SECONDS:
        time = f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"
        time += " if every reply runs to its cap" if at_most else ""
        disk = f", and {decimal(size)} of disk" if size else ""
        Console(stderr=True).print(f"{label}: about {time}{disk}.", markup=False, highlight=False)


@contextmanager
def bar(
    label: str, total: float, seconds: float, size: int = 0, at_most: bool = False
) -> Iterator[Callable[[float], None]]:
    if seconds < BAR_SECONDS or _quiet.get():
        yield lambda _: None
        return
    announce(label, seconds, size, at_most)
    name = TextColumn("{task.description:<28}", markup=False)
    times = (TimeElapsedColumn(), TextColumn("left"), TimeRemainingColumn())
    columns = (name, BarColumn(24), TaskProgressColumn(), *times)
    # Batches can be a minute apart, which the default window for the speed estimate would forget.
    with Progress(*columns, console=Console(stderr=True), speed_estimate_period=3600, refresh_per_second=2) as shown:
        task = shown.add_task(label, total=total)
        shown.advance(task, 0)
        yield lambda amount: shown.advance(task, amount)
        shown.update(task, completed=total)


@contextmanager
def quiet() -> Iterator[None]:
    """No bar opens inside, since one for the whole of the work is showing."""
    before = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(before)
