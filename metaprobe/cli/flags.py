"""Commands made from options: each field, and each keyword argument of a study's `run`, becomes a flag."""

import inspect
import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Union, get_args, get_origin

import typer

import metaprobe
from metaprobe.cli import grid
from metaprobe.defaults import ARTIFACTS
from metaprobe.errors import InputError
from metaprobe.store.runs import Claim, check_run_folder, claimed, new_run_folder
from metaprobe.studies.options import StudyOptions, flag, parameters, unpack

if TYPE_CHECKING:
    from metaprobe.studies.catalog import Catalog

_SCALARS = (bool, int, float, str, Path)


def _with_flags(name: str, shown: Sequence[inspect.Parameter], act: Callable[..., Any]) -> Callable[..., None]:
    """A function for typer, with a flag for each parameter. It calls `act(values, origin)`, which runs and saves."""
    flags = [parameter for parameter in shown if parameter.name != "distributed"]

    def command(_context: typer.Context, **given: Any) -> None:
        lists, words = grid.listed_values(given), ["metaprobe", *(_context.obj or [])]
        values = {p.name: _parsed(p, given[p.name]) for p in flags if given[p.name] is not None}
        values |= {option: listed[0] for option, listed in lists.items()}
        if axes := {option: listed for option, listed in lists.items() if len(listed) > 1}:
            return grid.run_as_grid(name, act, values, axes, words)
        origin = {"command_line": shlex.join(words)}
        with _output_folder(name, values.get("out")) as out:  # before the wait for torch
            act(values | {"out": out, "distributed": True}, origin)

    context = inspect.signature(command).parameters["_context"]
    command.__signature__ = inspect.Signature([context, *map(_declared, flags)])  # type: ignore[attr-defined]
    command.__annotations__ = {p.name: p.annotation for p in inspect.signature(command).parameters.values()}
    return command


def _output_folder(name: str, out: str | None) -> AbstractContextManager[Claim]:
    """The user's folder is claimed by the process that saves. A default one is unique, and is made only to save."""
    if out and not int(os.environ.get("RANK", 0)):
        return claimed(out, ARTIFACTS)
    folder = Path(out or new_run_folder(name))
    check_run_folder(folder, ARTIFACTS)
    return nullcontext(Claim(folder))


def add_command(app: typer.Typer, name: str, options: type) -> None:
    """Give the command line `mp.NAME`, whose options are the fields of this class."""

    def act(values: dict[str, Any], origin: dict[str, str], quiet: bool = False) -> None:
        chosen = options(**values)
        from metaprobe.studies.runner import run

        run(getattr(metaprobe, name).__wrapped__, chosen, origin, quiet=quiet)

    app.command(name, help=options.__doc__)(_with_flags(name, parameters(options), act))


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
    command = _with_flags(definition.command.split()[-1], flags, partial(definition.run, ()))
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(help=definition.help)(command)
    app(arguments, prog_name=f"metaprobe {catalog.command} {name}", obj=context.obj)


def _declared(parameter: inspect.Parameter) -> inspect.Parameter:
    """The flag as typer wants it. What Python takes as an object or a list, the command line takes as text."""
    kind, text, parser = unpack(parameter)
    kind, default = _required_type(kind), parameter.default
    shown: str | bool = True
    if parameter.name == "seed":  # it may list several
        kind, default = str, str(default)
    text = f"{text} {grid.HELP.get(parameter.name, '')}".strip()
    if parser or kind not in _SCALARS:
        kind = str
        if default is not parameter.empty and not isinstance(default, str):
            shown = ",".join(map(str, default)) if isinstance(default, list | tuple) else False
            default = None
    option = typer.Option(help=text.replace("`", ""), show_default=shown)
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(parameter.name, parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _required_type(kind: Any) -> Any:
    """`int` for `int | None`."""
    members = [member for member in get_args(kind) if member is not NoneType]
    return members[0] if get_origin(kind) in (Union, UnionType) and len(members) == 1 else kind


def _parsed(parameter: inspect.Parameter, value: Any) -> Any:
    """A parser raises ValueError with what it takes. A list of numbers or strings needs no parser of its own."""
    kind, _, parser = unpack(parameter)
    try:
        return parser(value) if parser else _split(value, _required_type(kind), parameter.default)
    except ValueError as error:
        raise InputError(f"{flag(parameter.name)} takes {error}, not {value!r}.") from None


def _split(value: Any, kind: Any, default: Any) -> Any:
    if (get_origin(kind) or kind) not in (list, tuple, Sequence):
        return value
    examples = default if isinstance(default, list | tuple) else ()
    entry = next(iter([*get_args(kind), *map(type, examples)]), str)
    try:
        return [entry(part) if entry in (int, float) else part.strip() for part in value.split(",")]
    except ValueError:
        raise ValueError("numbers joined by commas") from None
