"""The command line: parse flags, call one function, print. Heavy libraries load only once a command runs."""

import atexit
import gc
import logging
import sys
import warnings
from typing import Any

import typer

from metaprobe import __version__
from metaprobe.cli.cache import cache
from metaprobe.cli.data import data
from metaprobe.cli.flags import add_command, study, train
from metaprobe.cli.report import report
from metaprobe.commands import options
from metaprobe.errors import InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
add_command(app, "audit", options.AuditOptions)
add_command(app, "probe", options.ProbeOptions)
add_command(app, "steer", options.SteerOptions)
add_command(app, "features", options.FeaturesOptions)
add_command(app, "score", options.ScoreOptions)
add_command(app, "scorecard", options.ScorecardOptions)
for command in (data, report, cache):
    app.command()(command)
_PASSED_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
for family in (study, train):
    app.command(add_help_option=False, context_settings=_PASSED_ON)(family)


@app.callback(invoke_without_command=True)
def _root(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    """Does a language model carry a signal of its own reliability, and does it use it?"""
    if version:
        typer.echo(f"metaprobe {__version__}")
        raise typer.Exit


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _as_one_line(message: Warning | str, *_: Any, **__: Any) -> str:
    from metaprobe.report.text import visible

    return f"Warning: {visible(message)}\n"


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    # torch and transformers make a million lasting objects, and searching them for cycles takes seconds.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    warnings.formatwarning = _as_one_line
    # transformers imports torchao wherever it is installed, and it then lists the GPU kernels that it could not load.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(_is_error)
    try:
        app(arguments, prog_name="metaprobe", obj=arguments)
    except InputError as error:
        from metaprobe.report.text import visible

        typer.echo(f"Error: {visible(error)}", err=True)
        sys.exit(2)
