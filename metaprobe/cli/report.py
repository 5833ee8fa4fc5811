"""`metaprobe report`: redraw, export and compare saved runs, with no model."""

from pathlib import Path
from typing import Annotated

import typer

import metaprobe as mp
from metaprobe.errors import InputError
from metaprobe.store.atomic import atomic_path
from metaprobe.store.runs import REPORT, check_run_folder, new_run_folder, writing_to


def report(
    folders: Annotated[list[Path], typer.Argument(help="One or more run folders.", show_default=False)],
    out: Annotated[Path | None, typer.Option(help="Where a comparison or scorecard goes. By default, runs/.")] = None,
    scorecard: Annotated[
        bool | None, typer.Option("--scorecard/--compare", help="One model's different studies get a scorecard.")
    ] = None,
    export: Annotated[
        Path | None, typer.Option(help="A new folder for the figures as SVG and PDF, and the tables as CSV and Excel.")
    ] = None,
) -> None:
    """Redraw runs and print their findings. Compare several, or draw their scorecard. Loads no model."""
    from rich.console import Console

    from metaprobe.report.export import check_export_folder
    from metaprobe.report.page import render_page
    from metaprobe.report.terminal import print_table
    from metaprobe.report.text import visible

    # All is read and checked first, so that a mistake stops the command before it changes anything.
    results = {folder: mp.load_result(folder) for folder in map(Path.expanduser, folders)}
    if scorecard is None:
        commands = {result.command for result in results.values()}
        one_model = len({result.provenance.get("model") for result in results.values()}) == 1
        scorecard = one_model and len(commands) > 1 and any(command.startswith("study ") for command in commands)
    if out and len(results) == 1 and not scorecard:
        raise InputError("--out is where a comparison goes. Give two or more different run folders.")
    if len(results) > 1 or scorecard:
        out = out or new_run_folder("scorecard" if scorecard else "compare")
        check_run_folder(out)
    if export:
        check_export_folder(export.expanduser())
    console = Console()

    def say(label: str, path: Path) -> None:
        console.out(f"\n{label}: {visible(path)}\n", highlight=False)

    card = mp.scorecard(list(results), out) if scorecard else None
    for folder, result in results.items():
        if not card:
            result.print(console)
        with writing_to(folder), atomic_path(folder / REPORT) as path:
            path.write_text(render_page(result), encoding="utf-8")
        if not card:
            say("Report", folder / REPORT)
    if out and card:
        result = card
        result.print(console)
        say("Scorecard", out / REPORT)
    elif out:
        result = mp.compare(*results, out=out)
        result.print(console)
        for section in result.sections:
            if section.tables[-1].rows:
                print_table(section.tables[-1], console)
        say("Comparison", out / REPORT)
    if export:
        say("Exported", result.export(export))
