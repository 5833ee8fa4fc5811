"""`metaprobe study NAME` and `train NAME`. Each one's flags are the keyword arguments of its `run`."""

from functools import partial
from typing import TYPE_CHECKING

import typer

from metaprobe.cli.flags import with_flags
from metaprobe.studies.options import StudyOptions, parameters

if TYPE_CHECKING:
    from metaprobe.studies.catalog import Catalog


def study(context: typer.Context) -> None:
    """Run a published protocol, or your own study in FILE.py; with no name, list the protocols."""
    from metaprobe.studies.catalog import STUDIES

    _dispatch(context, STUDIES)


def train(context: typer.Context) -> None:
    """Teach a copy of a model to assess itself, and measure what changed; with no name, list the ways."""
    from metaprobe.training.catalog import METHODS

    _dispatch(context, METHODS)


def _dispatch(context: typer.Context, catalog: "Catalog") -> None:
    if not context.args or context.args == ["--help"]:
        lines = [f"  {name:14}{summary}" for name, summary in catalog.summaries().items()]
        typer.echo("\n".join([f"Usage: metaprobe {catalog.command} NAME|FILE.py [OPTIONS]", "", *lines]))
        return
    name, *arguments = context.args
    definition = catalog.find(name)
    model, data, *shared = parameters(StudyOptions)
    flags = [model, data, *definition.flags, *shared]
    command = with_flags(definition.command.split()[-1], flags, partial(definition.run, ()))
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(help=definition.help)(command)
    app(arguments, prog_name=f"metaprobe {catalog.command} {name}", obj=context.obj)
