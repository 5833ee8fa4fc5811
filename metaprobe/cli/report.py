"""`metaprobe report`: redraw, export and compare saved runs, with no model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from metaprobe.errors import InputError
from metaprobe.store.runs import REPORT, check_run_folder, new_run_folder, writing_to

if TYPE_CHECKING:
    from rich.console import Console

    from metaprobe.report import Result


def report(
    folders: Annotated[list[Path], typer.Argument(help="One or more run folders.", show_default=False)],
    out: Annotated[Path | None, typer.Option(help="Where a comparison or scorecard goes. By default, runs/.")] = None,
    scorecard: Annotated[
        bool | None,
        typer.Option("--scorecard/--compare", help="One model's different studies get a scorecard."),
    ] = None,
    export: Annotated[
        Path | None, typer.Option(help="A new folder for the figures as SVG and PDF, and the tables as CSV and Excel.")
    ] = None,
) -> None:
    """Redraw runs and print their findings. Compare several, or draw their scorecard. Loads no model."""
    from rich.console import Console

    from metaprobe.report import load_result
    from metaprobe.report.export import check_export_folder

    # All is read and checked first, so that a mistake stops the command before it changes anything.
    results = {folder: load_result(folder) for folder in map(Path.expanduser, folders)}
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
    card = _scorecard(list(results), out) if out and scorecard else None
    for folder, result in results.items():
        _redraw(folder, result, Console(quiet=True) if card else console)
    if out and card:
        result = card
        result.print(console)
        _say(console, "Scorecard", out / REPORT)
    elif out:
        result = _compare(list(results), out, console)
    if export:
        _say(console, "Exported", result.export(export))


def _redraw(folder: Path, result: "Result", console: "Console") -> None:
    from metaprobe.report.page import render_page
    from metaprobe.store.atomic import atomic_path

    result.print(console)
    with writing_to(folder), atomic_path(folder / REPORT) as path:
        path.write_text(render_page(result), encoding="utf-8")
    _say(console, "Report", folder / REPORT)


def _scorecard(folders: list[Path], out: Path) -> "Result":
    from metaprobe.commands.scorecard import scorecard

    return scorecard(folders, out)


def _compare(folders: list[Path], out: Path, console: "Console") -> "Result":
    from metaprobe.explore.compare import compare
    from metaprobe.report.terminal import print_table

    result = compare(*folders, out=out)
    result.print(console)
    for table in (section.tables[-1] for section in result.sections):
        if table.rows:
            print_table(table, console)
    _say(console, "Comparison", out / REPORT)
    return result


def _say(console: "Console", label: str, path: Path) -> None:
    from metaprobe.report.text import visible

    console.out(f"\n{label}: {visible(path)}\n", highlight=False)
