"""`mp.study`: a published protocol by its name, or a user's own study. Listing the protocols loads no torch."""

import ast
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, Protocol, overload

from metaprobe.errors import InputError, TooLittleData
from metaprobe.report import Check, Result
from metaprobe.report.calls import python_call
from metaprobe.studies.options import (
    OptionGroup,
    StudyInputs,
    StudyOptions,
    build,
    check_known,
    document,
    flag,
    parameters,
)

if TYPE_CHECKING:
    from metaprobe.studies.context import Study

P = ParamSpec("P")
Source = str | os.PathLike[str] | Callable[..., Any]


@dataclass(frozen=True)
class Definition:
    """One study: a function of an `mp.Study`, whose further parameters are the study's own options."""

    command: str  # such as "study pressure"
    title: str
    function: Callable[..., Any]
    checks: Mapping[str, Check | str]
    help: str

    @property
    def declared(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function, eval_str=True).parameters.values())[1:]

    @property
    def flags(self) -> list[inspect.Parameter]:
        """Its own options, with each group's fields in place of the group."""
        return [each for p in self.declared for each in (parameters(p.annotation) if _is_group(p) else [p])]

    def run(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any], origin: Mapping[str, str], quiet: bool = False
    ) -> Result:
        """Run it, given the `StudyOptions` and its own options together."""
        from metaprobe.studies import runner

        family, _, name = self.command.partition(" ")
        caller = f"mp.{family}({name!r})"
        defaults = {parameter.name: parameter.default for parameter in self.flags}
        check_known(caller, keywords, [*defaults, *(parameter.name for parameter in parameters(StudyOptions))])
        chosen = {name: keywords.get(name, default) for name, default in defaults.items()}
        if missing := [name for name, value in chosen.items() if value is inspect.Parameter.empty]:
            raise InputError(f"{caller} needs the option {missing[0]!r}.")
        shared = {name: value for name, value in keywords.items() if name not in chosen}
        options = build(StudyOptions, caller, arguments, shared)
        return runner.run(lambda options: self._work(options, chosen), options, origin, further=chosen, quiet=quiet)

    def _work(self, options: StudyOptions, chosen: Mapping[str, Any]) -> Result:
        """With `skip_long`, start again without any items that prove too long. The cache keeps what was computed.

        A study's later prompts grow with its replies, so nothing can tell beforehand which items will fit.
        """
        from metaprobe.engine.prompts import TooLong
        from metaprobe.studies.context import Study

        # A study pairs answers with its task's items, so `Study.answer` must not leave any out by itself.
        inputs = vars(_filled(StudyInputs, vars(options))) | {"skip_long": False}
        study = Study(**inputs)
        while True:
            try:
                return self._attempt(study, chosen)
            except TooLong as error:
                too_long = study.too_long | set(filter(None, error.names))
                if not options.skip_long or too_long == study.too_long:
                    raise
            model, study = study.model, Study(**inputs)
            study.model, study.too_long = model, too_long

    def _attempt(self, study: "Study", chosen: Mapping[str, Any]) -> Result:
        given = {p.name: _filled(p.annotation, chosen) if _is_group(p) else chosen[p.name] for p in self.declared}
        with study, study.checking(*self.checks):
            try:
                self.function(study, **given)
            except TooLittleData as shortage:
                if self.checks:
                    raise
                study.warnings.append(f"The study stopped short. {shortage}")
        if not study.findings and not study.sections:
            study.warnings.append("The study recorded no finding. Have it call study.claim or study.table.")
        return study.result(self.command, f"{self.title} of {study.subject}", checks=self.checks)


@dataclass(frozen=True)
class Catalog:
    """A command whose subcommands are the files of `package`."""

    command: str
    noun: str
    package: str

    def _files(self) -> dict[str, Path]:
        return {path.stem: path for path in sorted(Path(import_module(self.package).__path__[0]).glob("[!_]*.py"))}

    def summaries(self) -> dict[str, str]:
        """By name, the first line of each file's docstring."""
        docstrings = {name: ast.get_docstring(ast.parse(path.read_bytes())) for name, path in self._files().items()}
        return {name: (text or "").partition("\n")[0] for name, text in docstrings.items()}

    def module(self, name: str) -> ModuleType:
        if name not in self._files():
            listed = ", ".join(self._files())
            raise InputError(f"There is no {self.noun} called {name!r}. Choose one of: {listed}; or give your FILE.py.")
        return import_module(f"{self.package}.{name}")

    def find(self, source: Source) -> Definition:
        """By a protocol's name, by FILE.py or FILE.py:FUNCTION, or from a function."""
        if callable(source):
            name, function = getattr(source, "__name__", "own"), source
        elif not isinstance(source, str | os.PathLike):
            raise InputError(f"Give a {self.noun}'s name, its FILE.py or a function, and then the model.")
        elif (text := os.fspath(source)).endswith(".py") or ".py:" in text:
            name, function = _from_file(text)
        else:
            name, function = text, self.module(text).run
        # A file's docstring and CHECKS belong to its `run`, and not to whatever else a file or a notebook defines.
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        beside = namespace if namespace.get("run") is function else {}
        definition = Definition(
            command=f"{self.command} {name}",
            title=f"The {name} {self.noun}",
            function=function,
            checks=beside.get("CHECKS", {}),
            help=beside.get("__doc__") or inspect.getdoc(function) or "",
        )
        _check(definition)
        return definition

    def call(self, public: Any, source: Source, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Result:
        """Carry out a user's call of the function `public`."""
        origin = {"python_call": python_call(public, [source, *arguments], keywords)}
        return self.find(source).run(arguments, keywords, origin)


def _is_group(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.annotation, type) and issubclass(parameter.annotation, OptionGroup)


def _filled(options: type, values: Mapping[str, Any]) -> Any:
    return options(**{parameter.name: values[parameter.name] for parameter in parameters(options)})


def _from_file(text: str) -> tuple[str, Callable[..., Any]]:
    path, _, name = (text + ":run" if text.endswith(".py") else text).rpartition(":")
    if not Path(path).expanduser().is_file():
        raise InputError(f"{path}: no such file.")
    from metaprobe.grading.graders import resolve

    try:
        function = resolve(f"{path}:{name}")
    except InputError as error:
        if not (isinstance(error.__cause__, AttributeError) and error.__cause__.name == name):
            raise
        function = None
    if not callable(function):
        raise InputError(f"{path} defines no function {name!r}. A study is written as `def {name}(study): ...`.")
    return Path(path).stem if name == "run" else name, function


def _check(definition: Definition) -> None:
    """Refuse a function that cannot be a study, before anything slow."""
    title, checks = definition.title, definition.checks
    try:
        flags = definition.flags
        inspect.signature(definition.function).bind_partial("study")
    except TypeError:
        raise InputError(f"{title} must take an mp.Study as its first argument.") from None
    except NameError as error:
        raise InputError(f"{title} has an annotation that cannot be read: {error}.") from None
    shared = {parameter.name for parameter in parameters(StudyOptions)} | {"name", "help"}
    for parameter in flags:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InputError(f"{title} takes {parameter}, which cannot be a flag. Give each option a name.")
        if parameter.name in shared:
            raise InputError(f"{title} has an option {flag(parameter.name)}, which every study has. Rename or drop it.")
    pairs = checks.items() if isinstance(checks, Mapping) else [(None, None)]
    if not all(isinstance(name, str) and isinstance(check, str | Check) for name, check in pairs):
        raise InputError(f"{title} has CHECKS that are not a dict from each claim's name to its question or mp.Check.")


class ByName(Protocol[P]):
    """For editors: a function of a study's name, the options `P` of all studies, and that study's own."""

    @overload
    def __call__(self, name: Source, *arguments: P.args, **options: P.kwargs) -> Result: ...
    @overload
    def __call__(self, name: Source, *arguments: Any, **options: Any) -> Result: ...


def by_name(options: Callable[P, StudyOptions]) -> Callable[[Callable[..., Result]], ByName[P]]:
    """Show the fields of `options` between a function's first parameter and its `**options`."""

    def decorate(function: Any) -> ByName[P]:
        name, _, further = inspect.signature(function).parameters.values()
        document(function, [name, *parameters(options), further], returns=Result)
        return function

    return decorate


Name = Annotated[Source, "A protocol's name, such as 'pressure'; or your own: FILE.py, FILE.py:FUNCTION or a function."]
Further = Annotated[Any, "The further keyword arguments of its `run`, which `--help` after its name lists."]
STUDIES = Catalog("study", "study", "metaprobe.protocols")


@by_name(StudyOptions)
def study(name: Name, *arguments: Any, **options: Further) -> Result:
    """Run a published protocol or a study of your own, on the data that it brings or on yours."""
    return STUDIES.call(study, name, arguments, options)
