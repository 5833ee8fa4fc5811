"""The options that commands share. One dataclass a command gives its arguments, flags, help and provenance.

A field is `Annotated[type, "help"]`. A third entry, if there is one, is a function that parses the flag's text. The
command line reads this module before any heavy library loads.
"""

import dataclasses
import difflib
import inspect
import math
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, ClassVar, get_args, get_origin

from metaprobe.defaults import DEFAULT_MODEL
from metaprobe.errors import InputError

Function = Callable[..., Any] | str | None
AXES = ("model", "revision", "data", "seed")  # the options that a grid can vary
_LONGEST_LIST = 64  # a longer one is data, which the provenance records by its hash


class UnknownOption(InputError, TypeError):
    """A keyword that a command does not take. It is a TypeError too, as it would be for any other function."""


class OptionGroup:
    """Marks a dataclass of options that studies share. Where a study's `run` takes one, each field is an option."""


def on_or_off(text: str) -> bool:
    if text not in ("on", "off"):
        raise ValueError("on or off")
    return text == "on"


def position(text: str) -> str | int:
    return int(text) if text.removeprefix("-").isdecimal() else text


def positions(text: str) -> list[str | int]:
    return [position(part.strip()) for part in text.split(",")]


def layer_list(text: str) -> list[int]:
    layers: list[int] = []
    for part in text.replace(" ", "").split(","):
        first, dash, last = part.partition("-") if not part.startswith("-") else (part, "", "")
        if not (first.removeprefix("-").isdecimal() and (not dash or last.isdecimal())) or len(last) > 4:
            raise ValueError("numbers and ranges, as in 8,12,16 or 8-20")
        layers += range(int(first), int(last or first) + 1)
    return list(dict.fromkeys(layers))


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def recorded(value: Any) -> Any:
    """An option as it is recorded. An object goes by its name, or else by its type."""
    if isinstance(value, str | Real | None):
        return value
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, list | tuple | range) and len(value) <= _LONGEST_LIST:
        return [recorded(entry) for entry in value]
    if isinstance(value, dict) and len(value) <= _LONGEST_LIST:
        return {str(key): recorded(entry) for key, entry in value.items()}
    names = (getattr(value, attribute, None) for attribute in ("name", "__name__"))
    return next((name for name in names if isinstance(name, str)), type(value).__name__)


def at_least(least: int, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not least <= value < math.inf:
            raise InputError(f"{flag(name)} must be {least} or more, not {value}.")


def one_of(name: str, given: str, known: Sequence[str]) -> None:
    if given not in known:
        raise InputError(f"{flag(name)} is {' or '.join(known)}, not {given!r}.")


def picked(name: str, given: str, known: Sequence[str]) -> list[str]:
    parts = [part.strip() for part in given.split(",")]
    if not set(parts) <= set(known):
        raise InputError(f"{flag(name)} takes {' or '.join(known)}, or several joined by commas, not {given!r}.")
    return list(dict.fromkeys(parts))


ModelName = Annotated[Any, "A causal language model's hub name, folder or GGUF file, or in Python a loaded one."]
Data = Annotated[Any, "A bundled task, a file or a hub dataset, or several; in Python, whatever `mp.read_task` reads."]
Execute = Annotated[bool, "Grade MBPP or HumanEval by running the model's programs on this machine."]
Secondary = Annotated[bool, "Also steer, and test our own monitor or router. The scorecard leaves those out."]
LargerModel = Annotated[Any, "The model to route to, or 'none'. For a SmolLM2 chat model, by default the next size."]
Unanswerable = Annotated[Any, "Questions with a column 'answerable', such as SelfAware. By default, bundled ones."]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How data is read and sampled."""

    limit: Annotated[int | None, "Use a random sample of this many items."] = None
    seed: Annotated[int, "The seed of samples, splits and controls."] = 0
    columns: Annotated[Mapping | str | None, "Which column holds which field, as in text=Question,answers=Gold."] = None
    group: Annotated[str | None, "The column whose equal values never straddle a split."] = None
    encoding: Annotated[str, "The encoding of text files."] = "utf-8"

    @property
    def reading(self) -> dict[str, Any]:
        """The arguments with which `mp.read_task` reads all the items."""
        return {"columns": self.columns, "group": self.group, "encoding": self.encoding}


@dataclass(frozen=True, kw_only=True)
class Asking:
    """How the model is prompted, and who grades and labels its replies."""

    system: Annotated[str | None, "Your own system line."] = None
    demonstrations: Annotated[Any, "Your own questions and replies to show first: a file, pairs, or 'none'."] = None
    max_new_tokens: Annotated[int | None, "The cap on a reply. By default, set by the kind of task."] = None
    skip_long: Annotated[bool, "Leave out the items that do not fit in the context window, and count them."] = False
    grader: Annotated[Function, "Your f(response, answers) -> bool, or its MODULE:FUNCTION."] = None
    grader_model: Annotated[Any, "A judge model that compares replies with the reference answer."] = None
    doubt_model: Annotated[Any, "A judge model for only the replies that the rules cannot grade."] = None
    classifier: Annotated[Function, "Your function like `mp.classify_behavior`, or its MODULE:FUNCTION."] = None
    classifier_model: Annotated[Any, "A judge model that labels refusals and hedges."] = None


@dataclass(frozen=True, kw_only=True)
class Loading:
    """How a model that is given by name is loaded."""

    thinking: Annotated[bool | None, "on or off (True or False), for models that reason first.", on_or_off] = None
    chat: Annotated[bool | None, "Ask through the chat template, or in plain text. By default, as suits the model."] = (
        None
    )
    device: Annotated[str | None, "cpu, cuda, cuda:N or mps. By default, the best there is."] = None
    device_map: Annotated[Any, "'auto' spreads the model over several GPUs."] = None
    dtype: Annotated[Any, "float32, bfloat16 or float16. By default float32 on a CPU, else as saved."] = None
    quantize: Annotated[str | None, "nf4 or int8: round the model's weights as they load, to save memory."] = None
    revision: Annotated[str | None, "The model's branch, tag or commit on the hub."] = None
    trust_remote_code: Annotated[bool, "Run the code that comes with the model."] = False
    cache: Annotated[bool, "Keep finished batches on disk, to resume and reuse."] = True
    distributed: Annotated[bool, "Share the batches among the processes of torchrun or accelerate launch."] = False


@dataclass(frozen=True, kw_only=True)
class Options(Reading, Asking, Loading):
    """What everything that runs a model takes."""

    IGNORED: ClassVar[Sequence[str]] = ()  # keywords that release 0.1.0 accepted, and that never changed a finding

    def __post_init__(self) -> None:
        at_least(0, seed=self.seed)
        at_least(1, max_new_tokens=self.max_new_tokens)
        for role in ("grader", "classifier"):
            if getattr(self, role) is not None and getattr(self, f"{role}_model") is not None:
                raise InputError(f"Give --{role} or --{role}-model, not both.")
        if self.doubt_model is not None and (self.grader is not None or self.grader_model is not None):
            raise InputError(
                "--doubt-model settles the doubts of metaprobe's own rules. Give it without --grader or --grader-model."
            )


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """What every command that saves a run takes."""

    out: Annotated[str | Path | None, "The folder to save the run in. The command line picks one under runs/."] = None


@dataclass(frozen=True)
class StudyInputs(Options):
    model: ModelName = DEFAULT_MODEL
    data: Data = None


@dataclass(frozen=True)
class StudyOptions(RunOptions, StudyInputs):
    """What every study and training method takes, besides the keyword arguments of its own `run`."""


def parameters(options: Any) -> list[inspect.Parameter]:
    """The fields of an options class: the positional ones, then the command's own, then the shared groups."""
    by_name = inspect.signature(options).parameters
    names = [field.name for field in dataclasses.fields(options) if not field.kw_only]
    names += [name for base in options.__mro__ for name in inspect.get_annotations(base) if name in by_name]
    return [by_name[name] for name in dict.fromkeys(names)]


def unpack(parameter: inspect.Parameter) -> tuple[Any, str, Callable[[str], Any] | None]:
    """An option's type, help and parser. With no annotation, its type is that of its default."""
    kind, extras = parameter.annotation, []
    if kind is parameter.empty:
        kind = Any if parameter.default is None or parameter.default is parameter.empty else type(parameter.default)
    elif get_origin(kind) is Annotated:
        kind, *extras = get_args(kind)
    return kind, next((text for text in extras if isinstance(text, str)), ""), next(filter(callable, extras), None)


def document(function: Any, shown: Sequence[inspect.Parameter], returns: Any = None) -> None:
    """Make `inspect.signature` and `help` show these as the function's parameters, each with its help."""
    typed = [parameter.replace(annotation=unpack(parameter)[0]) for parameter in shown]
    function.__signature__ = inspect.Signature(typed, return_annotation=returns)
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in typed} | {"return": returns}
    entries = [f"{parameter.name}: {text}" for parameter in shown if (text := unpack(parameter)[1])]
    lines = [textwrap.fill(entry, 100, initial_indent=" " * 4, subsequent_indent=" " * 8) for entry in entries]
    function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Args:", *lines])


def check_known(caller: str, given: Iterable[str], known: Sequence[str]) -> None:
    """Refuse a keyword that `caller`, such as "mp.audit", does not take, and suggest the nearest."""
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Its options are: {', '.join(known)}."
            raise UnknownOption(f"{caller} has no option {name!r}. {advice}")


def build(options: Any, caller: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """An instance of the class `options`, from a user's call of `caller`."""
    keywords = {name: value for name, value in keywords.items() if name not in options.IGNORED}
    signature = inspect.signature(options)
    check_known(caller, keywords, list(signature.parameters))
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise TypeError(f"{caller}: {error}") from None
    return options(*arguments, **keywords)
