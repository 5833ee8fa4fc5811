"""`metaprobe study NAME` and `train NAME`. Each one's flags are the keyword arguments of its `run`."""

import inspect
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from metaprobe.cli import options as o
from metaprobe.cli.session import Session, with_shared_flags

if TYPE_CHECKING:
    from metaprobe.studies.catalog import Catalog


def study(context: typer.Context) -> None:
    """Run one published protocol; with no name, list them."""
    from metaprobe.studies.catalog import STUDIES

    _dispatch(context, STUDIES)


def train(context: typer.Context) -> None:
    """Teach a copy of a model to assess itself, and measure what changed; with no name, list the ways."""
    from metaprobe.training.catalog import METHODS

    _dispatch(context, METHODS)


def _dispatch(context: typer.Context, catalog: "Catalog") -> None:
    if not context.args or context.args == ["--help"]:
        lines = [f"  {name:14}{summary}" for name, summary in catalog.summaries().items()]
        typer.echo("\n".join([f"Usage: metaprobe {catalog.command} NAME [OPTIONS]", "", *lines]))
        return
    name, *arguments = context.args
    module = catalog.module(name)

    def command(session: Session, data: o.Data = None, limit: o.Limit = None, **options: Any) -> None:
        from metaprobe.engine.cluster import launched
        from metaprobe.studies.context import Study

        reading = {flag: session.flags[flag] for flag in ("columns", "group", "encoding")}
        request = Study(
            load=session.model,
            data=data,
            limit=limit,
            seed=session.flags["seed"],
            reading=reading,
            asking=session.asking(),
        )
        session.finish(catalog.carry_out(name, request, options), launched()[0])

    own = [_flag(p) for p in catalog.flags(name)]
    common = list(inspect.signature(command).parameters.values())[:-1]
    command.__signature__ = inspect.Signature([*common, *own])  # type: ignore[attr-defined]
    command.__annotations__ |= {parameter.name: parameter.annotation for parameter in own}
    command.__doc__ = module.__doc__
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(with_shared_flags(command))
    app(arguments, prog_name=f"metaprobe {catalog.command} {name}", obj=context.obj)


def _flag(parameter: inspect.Parameter) -> inspect.Parameter:
    """What Python takes as a name or an object, the command line takes as a name."""
    kind, text = get_args(parameter.annotation)
    annotation = Annotated[str | None if kind is Any else kind, typer.Option(help=text)]  # type: ignore[valid-type]
    return parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD, annotation=annotation)
