"""The one way that a command runs: claim the folder, do the work, record the options, and save."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from metaprobe.data.prompts import read_demonstrations
from metaprobe.defaults import ARTIFACTS
from metaprobe.engine.cluster import launched
from metaprobe.engine.entailment import is_nli_model
from metaprobe.engine.load import load
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.grading.graders import resolve
from metaprobe.grading.judge import Judge
from metaprobe.report import Result
from metaprobe.report.calls import python_call
from metaprobe.report.text import visible
from metaprobe.store.runs import REPORT, check_run_folder, claimed
from metaprobe.studies.options import Loading, Options, build, document, parameters, recorded

P = ParamSpec("P")
T = TypeVar("T", bound="Saved")
U = TypeVar("U", bound=Options)


class Saved(Protocol):
    """The options of a command that saves a run."""

    @property
    def out(self) -> str | Path | None: ...
    @property
    def distributed(self) -> bool: ...


def command(options: Callable[P, T]) -> Callable[[Callable[[T], Result]], Callable[P, Result]]:
    """Turn a function of one options object into a public function, whose arguments are the fields of `options`."""

    def decorate(work: Callable[[T], Result]) -> Callable[P, Result]:
        @functools.wraps(work)
        def public(*arguments: P.args, **keywords: P.kwargs) -> Result:
            chosen = build(options, f"mp.{work.__name__}", arguments, keywords)
            return run(work, chosen, {"python_call": python_call(public, arguments, keywords)})

        document(public, parameters(options), returns=Result)
        return public

    return decorate


def constructor(options: Callable[P, U]) -> Callable[[Callable[[Any, U], None]], Callable[Concatenate[Any, P], None]]:
    """The same as `command`, for the `__init__` of a public class."""

    def decorate(start: Callable[[Any, U], None]) -> Callable[Concatenate[Any, P], None]:
        @functools.wraps(start)
        def public(self: Any, /, *arguments: P.args, **keywords: P.kwargs) -> None:
            start(self, build(options, f"mp.{type(self).__name__}", arguments, keywords))

        document(public, [inspect.signature(start).parameters["self"], *parameters(options)])
        return public

    return decorate


def run(
    work: Callable[[T], Result],
    options: T,
    origin: Mapping[str, str],
    further: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Result:
    """Do the work and save it in `options.out`, if any, with its options and a study's `further` ones on record.

    `origin` holds the "python_call" or the "command_line" that reproduces the run. For the latter it is also
    printed, unless `quiet`.
    """
    if options.out is None:
        return _recorded(work(options), options, origin, further)
    if _rank(options) > 0:
        check_run_folder(options.out, ARTIFACTS)  # so that it stops when the first process does
        return _recorded(work(options), options, origin, further)
    in_terminal = "command_line" in origin and not quiet
    with claimed(options.out, ARTIFACTS) as claim:
        result = _recorded(work(options), options, origin, further)
        if in_terminal:
            result.print()  # first, so that a failure to save does not lose the findings
        folder = result.save(claim)
    if in_terminal:
        print(f"\nReport: {visible(folder / REPORT)}")
    return result


def _recorded(result: Result, options: Saved, origin: Mapping[str, str], further: Mapping[str, Any] | None) -> Result:
    """The result, with its options and origin in its provenance."""
    chosen = {**vars(options), **(further or {})}
    given = {name: recorded(value) for name, value in chosen.items() if value is not None and name != "out"}
    result = replace(result, provenance=result.provenance | {"options": given} | dict(origin))
    if method := result.provenance.get("quantization"):  # the model's name alone would pass for the original
        result = replace(result, title=f"{result.title} (quantised: {result.provenance.get('quantize', method)})")
    return result


def _rank(options: Saved) -> int:
    """This process's place among those that share the run. Only the first saves."""
    if options.distributed:
        return launched()[0]
    model = getattr(options, "model", None)
    if model is None:
        model = getattr(getattr(options, "monitor", None), "model", None)
    return model.rank if isinstance(model, Model) else 0


def load_model(options: Loading, model: Any) -> Model:
    """The model under study."""
    if not isinstance(model, Model):
        own = {name: getattr(options, name) for name in ("revision", "quantize", "thinking", "chat")}
        return load(model, **own, **_placement(options))
    if any(getattr(options, name) != default for name, default in vars(Loading()).items()):
        raise InputError("A loaded model is left as it is. Give options such as device, dtype and thinking to mp.load.")
    return model


def load_other(options: Loading, model: Any, **quantization: Any) -> Model:
    """A judge, a delegate or a model to compare with. One that is given by name is placed like the one under study.

    --quantize does not reach it, so that runs under different schemes have the same judge.
    """
    if not isinstance(model, str | Path):
        return load(model)
    return load(model, thinking=False, **_placement(options), **quantization)


def _placement(options: Loading) -> dict[str, Any]:
    names = ("device", "device_map", "dtype", "trust_remote_code", "cache", "distributed")
    return {name: getattr(options, name) for name in names}


def _judge(options: Loading, model: Any, only_doubtful: bool = False) -> Judge:
    if is_nli_model(model):
        return Judge(model, only_doubtful=only_doubtful, device=options.device)
    return Judge(load_other(options, model), only_doubtful=only_doubtful)


def answer_options(options: Options) -> dict[str, Any]:
    """The arguments of `mp.answer` that the user set, with files read, functions imported and judges loaded."""
    chosen: dict[str, Any] = {"system": options.system, "max_new_tokens": options.max_new_tokens}
    if (source := options.demonstrations) is not None:
        chosen["demonstrations"] = [] if isinstance(source, str) and source == "none" else read_demonstrations(source)
    for role in ("grader", "classifier", "stop_measure"):
        function, judge = getattr(options, role, None), getattr(options, f"{role}_model", None)
        if judge is not None:
            chosen[role] = _judge(options, judge)
        else:
            chosen[role] = resolve(function) if isinstance(function, str) else function
    if (judge := getattr(options, "doubt_model", None)) is not None:
        chosen["grader"] = _judge(options, judge, only_doubtful=True)
    return {name: value for name, value in chosen.items() if value is not None}
