"""From flags to a model, a task and a saved run. Whatever is quick to check comes before the model loads."""

import inspect
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import typer

from metaprobe.cli import options as o
from metaprobe.defaults import ARTIFACTS, DEFAULT_MODEL
from metaprobe.errors import InputError
from metaprobe.store.runs import check_run_folder, new_run_folder

if TYPE_CHECKING:
    from metaprobe.data.items import Task
    from metaprobe.engine.model import Model
    from metaprobe.report import Result


def _shared_flags(
    context: typer.Context,
    model: o.Model = DEFAULT_MODEL,
    out: o.Out = None,
    seed: o.Seed = 0,
    columns: o.Columns = None,
    group: o.Group = None,
    encoding: o.Encoding = "utf-8",
    system: o.System = None,
    demonstrations: o.Demonstrations = None,
    thinking: o.Thinking = None,
    max_new_tokens: o.MaxNewTokens = None,
    grader: o.Grader = None,
    grader_model: o.GraderModel = None,
    classifier: o.Classifier = None,
    classifier_model: o.ClassifierModel = None,
    device: o.Device = None,
    device_map: o.DeviceMap = None,
    dtype: o.Dtype = None,
    revision: o.Revision = None,
    trust_remote_code: o.TrustRemoteCode = False,
    cache: o.Cache = True,
) -> None:
    """Only the signature matters."""


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of all that run a model. It gets them as a `Session`, its first argument."""
    shared, own = (list(inspect.signature(f).parameters.values()) for f in (_shared_flags, command))

    def run(context: typer.Context, **flags: Any) -> None:
        command(Session(context), **{parameter.name: flags[parameter.name] for parameter in own[1:]})

    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature([*shared[:3], *own[1:], *shared[3:]])  # type: ignore[attr-defined]
    run.__annotations__ = _shared_flags.__annotations__ | command.__annotations__
    return run


class Session:
    def __init__(self, context: typer.Context) -> None:
        self.flags: Mapping[str, Any] = context.params
        self.arguments = context.obj or []
        self.out = self.flags["out"] or new_run_folder(str(context.info_name).split()[-1])
        check_run_folder(self.out, ARTIFACTS)
        if self.flags["thinking"] not in (None, "on", "off"):
            raise InputError(f"--thinking is on or off, not {self.flags['thinking']!r}.")

    def task(self, source: str) -> "Task":
        from metaprobe.data.readers.read import read_task

        return read_task(source, **self._picked("columns", "group", "encoding"))

    def test_task(self, source: str, columns: str | None) -> "Task":
        """Read like the main data. Nothing is split here, so the column that groups the main data may be absent."""
        from metaprobe.data.readers.read import read_task

        options = self._picked("columns", "encoding")
        if columns is not None:
            options["columns"] = columns
        with suppress(InputError):
            return read_task(source, group=self.flags["group"], **options)
        return read_task(source, **options)

    def model(self, name: str | None = None) -> "Model":
        """The model under study, or another on the same device."""
        from metaprobe.engine.load import load

        options = self._picked("device", "device_map", "dtype", "trust_remote_code", "cache")
        if name is None:
            thinking = self.flags["thinking"] and self.flags["thinking"] == "on"
            options |= {"revision": self.flags["revision"], "thinking": thinking}
        else:
            options["thinking"] = False
        return load(name or self.flags["model"], distributed=True, **options)

    def asking(self) -> dict[str, Any]:
        """The options of `mp.answer`."""
        from metaprobe.data.prompts import read_demonstrations
        from metaprobe.grading.graders import resolve
        from metaprobe.grading.judge import Judge

        options = self._picked("system", "max_new_tokens")
        if (source := self.flags["demonstrations"]) is not None:
            options["demonstrations"] = [] if source == "none" else read_demonstrations(source)
        for role in ("grader", "classifier", "stop_measure"):
            function, judge = self.flags.get(role), self.flags.get(f"{role}_model")
            if function and judge:
                raise InputError(f"Give --{role} or --{role}-model, not both.")
            options[role] = Judge(self.model(judge)) if judge else function and resolve(function)
        return options

    def run(self, study: Callable[..., "Result"], *arguments: Any, **options: Any) -> None:
        asking, model = self.asking(), self.model()
        result = study(model, *arguments, **self._picked("seed"), **options, **asking)
        self.finish(result, model.rank)

    def finish(self, result: "Result", rank: int) -> None:
        if rank == 0:
            line = shlex.join(["metaprobe", *self.arguments])
            result = replace(result, provenance=result.provenance | {"command_line": line})
            result.print()
            typer.echo(f"\nReport: {result.save(self.out) / 'report.html'}")

    def given(self, flag: str) -> bool:
        return any(argument.partition("=")[0] == flag for argument in self.arguments)

    def _picked(self, *names: str) -> dict[str, Any]:
        return {name: self.flags[name] for name in names}
