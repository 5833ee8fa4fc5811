"""`metaprobe report`: redraw saved runs, with no model."""

from pathlib import Path
from typing import Annotated

import typer


def report(folders: Annotated[list[Path], typer.Argument(help="One or more run folders.", show_default=False)]) -> None:
    """Redraw each run's report.html and print its findings, side by side for several runs. Loads no model."""
    from rich.console import Console

    from metaprobe.report import load_result
    from metaprobe.report.page import render_page
    from metaprobe.report.terminal import print_side_by_side
    from metaprobe.report.text import visible
    from metaprobe.store.atomic import atomic_path
    from metaprobe.store.runs import REPORT, writing_to

    # All are read first, so that a bad folder stops the command before it changes anything.
    results = {folder: load_result(folder) for folder in map(Path.expanduser, folders)}
    console = Console()
    for folder, result in results.items():
        result.print(console)
        with writing_to(folder), atomic_path(folder / REPORT) as path:
            path.write_text(render_page(result), encoding="utf-8")
        console.out(f"\nReport: {visible(folder / REPORT)}\n", highlight=False)
    if len(results) > 1:
        print_side_by_side({str(folder): result for folder, result in results.items()}, console)
