"""Estimates and progress bars, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

BAR_SECONDS, ESTIMATE_SECONDS = 3, 30  # shorter work runs silently
_quiet = ContextVar("quiet", default=False)


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"


def announce(label: str, seconds: float, size: int, at_most: bool = False) -> None:
    if seconds >= ESTIMATE_SECONDS:
        duration = _duration(seconds) + (" if every reply runs to its cap" if at_most else "")
        disk = f", and {decimal(size)} of disk" if size else ""
        Console(stderr=True).print(f"{label}: about {duration}{disk}.", markup=False, highlight=False)


@contextmanager
def bar(
    label: str, total: float, seconds: float, size: int = 0, at_most: bool = False
) -> Iterator[Callable[[float], None]]:
    if seconds < BAR_SECONDS or _quiet.get():
        yield lambda _: None
        return
    announce(label, seconds, size, at_most)
    if Console().is_jupyter:
        with _in_notebook(label, total) as advance:
            yield advance
        return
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
def _in_notebook(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """A line of text that is rewritten. Rich's bar is a widget there, which a saved notebook cannot show."""
    from IPython.display import display

    start, done, percent = time.monotonic(), 0.0, 0
    line = display({"text/plain": f"{label}: 0%"}, raw=True, display_id=True)

    def advance(amount: float) -> None:
        nonlocal done, percent
        done += amount
        if total and (reached := min(int(100 * done / total), 99)) > percent:
            percent, left = reached, (time.monotonic() - start) * max(total - done, 0) / done
            line.update({"text/plain": f"{label}: {percent}%, about {_duration(left)} left"}, raw=True)

    yield advance
    line.update({"text/plain": f"{label}: done in {_duration(time.monotonic() - start)}"}, raw=True)


@contextmanager
def quiet() -> Iterator[None]:
    """No bar opens inside, since one for the whole of the work is showing."""
    before = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(before)
