"""`metaprobe report`: redraw, export and compare saved runs, with no model."""

from pathlib import Path
from typing import Annotated

import typer

import metaprobe as mp
from metaprobe.errors import InputError
from metaprobe.store.atomic import atomic_path
from metaprobe.store.runs import REPORT, check_run_folder, new_run_folder


def report(
    folders: Annotated[list[Path], typer.Argument(help="One or more run folders.", show_default=False)],
    out: Annotated[Path | None, typer.Option(help="Where a comparison or scorecard goes. By default, runs/.")] = None,
    scorecard: Annotated[
        bool | None, typer.Option("--scorecard/--compare", help="One model's different studies get a scorecard.")
    ] = None,
    export: Annotated[
        Path | None, typer.Option(help="A new folder for the figures as SVG and PDF, and the tables as CSV and LaTeX.")
    ] = None,
) -> None:
    """Redraw runs and print their findings. Compare several, or draw their scorecard. Loads no model."""
    from rich.console import Console

    from metaprobe.report.export import check_export_folder, relabelling_advice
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

    def say(label: str, text: object) -> None:
        console.out(f"\n{label}: {visible(text)}\n", highlight=False)

    joint = None
    if out:
        joint = mp.scorecard(list(results), out) if scorecard else mp.compare(*results, out=out)
    for folder, result in results.items():
        if not scorecard:
            result.print(console)
        try:
            with atomic_path(folder / REPORT) as path:
                path.write_text(render_page(result), encoding="utf-8")
        except OSError as error:  # another's run may be read-only, and nothing else here needs its page
            say("Note", f"{folder / REPORT} was not redrawn: {error.strerror}.")
        if not scorecard and (folder / REPORT).is_file():
            say("Report", folder / REPORT)
    if out and joint is not None:
        from metaprobe.explore.compare import DIFFERENCES  # its statistics would slow the redrawing of one run

        result = joint
        result.print(console)
        for section in result.sections:
            if section.title == DIFFERENCES and section.tables[-1].rows:
                print_table(section.tables[-1], console)
        say("Scorecard" if scorecard else "Comparison", out / REPORT)
    if export:
        folder = result.export(export)
        say("Exported", folder)
        if advice := relabelling_advice(result, folder):
            say("Note", advice)
