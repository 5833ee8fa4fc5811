"""The Python that reproduces a result, recorded from the call that made it."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
_LONGEST = 400  # characters; a longer value, such as a list of items, is named and not spelt out


@functools.singledispatch
def source(value: Any, name: str, lines: list[str]) -> str:
    """An expression for `value`, after adding to `lines` whatever it needs. Types above this layer register theirs."""
    if isinstance(value, PurePath):
        return repr(str(value))
    if isinstance(value, list | tuple) and len(value) <= 64 and not _literal(value):
        return f"[{', '.join(source(entry, f'{name}_{i}', lines) for i, entry in enumerate(value))}]"
    if _literal(value) and len(repr(value)) <= _LONGEST:
        return repr(value)
    return supplied(name, type(value).__name__, lines)


def _literal(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_literal, value))
    return type(value) in (str, int, float, bool, type(None), range)


def supplied(name: str, what: str, lines: list[str]) -> str:
    """A value that no line can rebuild."""
    lines.append(f"# {name}: supply the same {what}")
    return name


def assigned(name: str, expression: str, lines: list[str]) -> str:
    for line in lines:
        if line.partition(" = ")[2] == expression:
            return line.partition(" = ")[0]
    while any(line.startswith(f"{name} = ") for line in lines):
        name = f"other_{name}"
    lines.append(f"{name} = {expression}")
    return name


def call(function: str, *arguments: str, **keywords: str) -> str:
    return f"mp.{function}({', '.join([*arguments, *(f'{key}={value}' for key, value in keywords.items())])})"


def script(lines: list[str], last: str) -> str:
    return "\n".join(["import metaprobe as mp", "", *dict.fromkeys(lines), last])


def python_call(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> str:
    """A script that calls `mp.FUNCTION` as the user did, but saves nothing."""
    names = [p.name for p in inspect.signature(function).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    lines: list[str] = []
    given = [source(x, names[i] if i < len(names) else f"data_{i}", lines) for i, x in enumerate(arguments)]
    options = {key: source(value, key, lines) for key, value in keywords.items() if key != "out"}
    return script(lines, call(function.__name__, *given, **options))


def reproducible(function: F) -> F:
    """Record a user's call of `mp.FUNCTION` in the provenance of its result, or of the result that its value holds."""

    @functools.wraps(function)
    def recording(*arguments: Any, **keywords: Any) -> Any:
        value = function(*arguments, **keywords)
        # A command's inner calls would not reproduce the command.
        if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "metaprobe":
            return value
        return _stamped(value, python_call(function, arguments, keywords))

    return cast(F, recording)


def _stamped(value: Any, text: str) -> Any:
    if getattr(value, "result", None) is not None:
        return replace(value, result=_stamped(value.result, text))
    return replace(value, provenance={**value.provenance, "python_call": text})
