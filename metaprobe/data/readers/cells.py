"""One cell as text, a list, a label or a chat. Text is never reinterpreted: "NA" and "007" stay as they are."""

import ast
import datetime
import json
import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from metaprobe.data.readers.records import ABSENT, MAX_CELL, Row, key, show
from metaprobe.errors import InputError

_TRUE = {"1", "true", "t", "yes", "y", "correct", "right"}
_FALSE = {"0", "false", "f", "no", "n", "incorrect", "wrong"}
_MISSING = {"", "nan", "na", "n/a", "none", "null", "<na>"}
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMBER = r"-?\d++(?:\.\d*+)?+"
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_OBJECTS = re.compile(r"""\s*(?:\[\s*)?\{\s*['"]""")


class WrittenNumber(float):
    """A number in JSON whose spelling says more than its value, as in version 3.10."""

    written: str


def json_number(written: str) -> float:
    """A JSON number with a fraction. A program's 3.0 or 1e-05 is only a value, and any other spelling is kept."""
    if repr(value := float(written)) == written or "e" in written.lower():
        return value
    number = WrittenNumber(value)
    number.written = written
    return number


def is_blank(row: Row) -> bool:
    values = map(plain, row.cells.values())
    return all(value is None or (isinstance(value, str) and not value.strip()) for value in values)


def plain(value: Any) -> Any:
    """Python's own types for numpy's, and None for a missing value."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is ABSENT or (isinstance(value, float) and math.isnan(value)):
        return None
    return list(value) if isinstance(value, tuple | set) else value


def verbatim(value: Any) -> str | None:
    """A cell's text with its outer spaces, which matter in a reply that will be tokenised again."""
    value = plain(value)
    if value is None:
        return None
    if isinstance(value, list | Mapping | bytes):
        raise InputError(f"expected text, not {show(value)}. --columns takes dotted paths, as in text=question.stem.")
    if isinstance(value, WrittenNumber):
        value = value.written
    if isinstance(value, float) and math.isfinite(value):
        # Spreadsheets show 15 digits, and hide the noise in 0.1 + 0.2.
        return format(Decimal(f"{value:.15g}" if value % 1 else repr(value)).normalize(), "f")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    result = str(value)
    if len(result) > MAX_CELL:
        raise InputError(f"a value has {len(result):,} characters, and the limit is {MAX_CELL:,}.")
    if not result.isascii() and re.search("[\ud800-\udfff]", result):
        raise InputError(f"{show(result)} holds half of a Unicode character. Remove it.")
    return result


def text(value: Any) -> str | None:
    return (verbatim(value) or "").strip() or None


def passage(value: Any) -> str | None:
    """A passage, or a list of them with a blank line after each but the last."""
    value = written_list(value)
    return "\n\n".join(_entries(value)) or None if isinstance(value, list) else text(value)


def flag(value: Any) -> bool | None:
    word = (text(value) or "").casefold()
    word = re.sub(r"^([01])(?:[.,]0+)?(?:e\+?0+)?$", r"\1", word)  # 1.0, 1,00 and 1E+00
    if word in _TRUE or word in _FALSE:
        return word in _TRUE
    if word in _MISSING:
        return None
    raise InputError(f"{show(value)} is not 1/0, true/false or yes/no.")


def negation(value: Any, polarity: bool) -> bool | None:
    """A `negated` flag, or a polarity, in which 1 is the affirmative."""
    word = (text(value) or "").casefold()
    if word in ("negated", "negative", "neg", "-1", "-1.0"):
        return True
    if word in ("affirmative", "positive", "pos", "+1"):
        return False
    result = flag(value)
    return None if result is None else result != polarity


def number(value: Any) -> float | None:
    word = (text(value) or "").casefold()
    if word in _MISSING:
        return None
    try:
        if math.isfinite(result := float(word)):
            return result
    except ValueError:
        pass
    raise InputError(f"{show(value)} is not a number such as 1200 or 0.5.")


def written_list(value: Any, several: bool = False) -> Any:
    """The list that a cell spells out as JSON, Python or numpy writes it; any other value unchanged.

    numpy leaves the commas out, so Python's own parser would silently read ['a' 'b'] as ['ab'].
    "[1, 2]" may be one answer, so it is a list only in a column that holds `several` values.
    """
    value = plain(value)
    cell = (text(value) or "") if isinstance(value, str) else ""
    if re.fullmatch(rf"\((?:(?:{_QUOTED}), ?)++(?:{_QUOTED})?\)", cell):  # a tuple
        cell = f"[{cell[1:-1]}]"
    if not cell.startswith("["):
        return value
    element = f"{_QUOTED}|{_NUMBER}" if several else _QUOTED
    if not re.fullmatch(rf"\[\s*+(?:(?:{element})(?=[\s,\]])\s*+,?+\s*+)*+\]", cell, re.DOTALL):
        if several and re.match(r"""\[\s*['"]""", cell):
            raise InputError(f'{show(cell)} starts as a list but is not one. Write ["a", "b"].')
        return value
    try:
        return json.loads(cell, parse_int=str, parse_float=str)
    except ValueError:
        return [_literal(part) if part[0] in "'\"" else part for part in re.findall(element, cell, re.DOTALL)]


class _Arrays(ast.NodeTransformer):
    """Takes `array([1, 2], dtype=int32)`, as pandas prints a nested list, for the list."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node


def _literal(source: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # about a backslash that escapes nothing
            return ast.literal_eval(_Arrays().visit(ast.parse(source.strip(), mode="eval")))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(f"{show(source)} is not valid in a list. Write the list as JSON.") from None


def separator(value: Any) -> str | None:
    """What parts the entries of a cell that is not a written list."""
    value = written_list(value)
    return next((mark for mark in "|;" if mark in value), None) if isinstance(value, str) else None


def written_answers(value: Any, several: bool) -> Any:
    """The list or object of answers that a cell spells out; any other value unchanged."""
    if isinstance(value, str) and re.match(rf"{_OBJECTS.pattern}(?:text|answer_start|value|aliases)\b", value, re.I):
        return _structure(value)
    return written_list(value, several)


def answers(value: Any, several: bool) -> list[str]:
    """The accepted answers in a cell. Only a column that holds `several` is split at | or ;."""
    value = written_answers(value, several)
    if isinstance(value, Mapping):  # TriviaQA's {value, aliases} and SQuAD's {text}
        parts = {key(str(name)): part for name, part in value.items()}
        if not (known := [parts[name] for name in ("value", "text", "aliases") if name in parts]):
            raise InputError("the answer is an object. Name its part with a dotted path: --columns answers=answer.x.")
        return [entry for part in known for entry in _entries(part)]
    if isinstance(value, bool):
        return ["yes", "true"] if value else ["no", "false"]
    if several and (mark := separator(value)):
        value = value.split(mark)
    return _entries(value)


def _entries(value: Any) -> list[str]:
    values = value if isinstance(value := plain(value), list) else [value]
    return [answer for entry in values if (answer := text(_part(entry, "text")))]


def _part(value: Any, name: str) -> Any:
    return (
        next((part for its, part in value.items() if key(str(its)) == name), value)
        if isinstance(value, Mapping)
        else value
    )


def choices(value: Any) -> list[tuple[str | None, str | None]]:
    """The choices in one cell, each with the mark that the file gives it, if any."""
    value = written_list(value, several=True)
    if isinstance(value, str) and _OBJECTS.match(value):
        value = _structure(value)
    elif mark := separator(value):
        value = value.split(mark)
    if isinstance(value, Mapping):
        if isinstance(texts := plain(value.get("text")), list):
            marks = plain(value.get("label")) or [None] * len(texts)
            return [(text(mark), text(choice)) for mark, choice in zip(marks, texts, strict=False)]
        return [(text(mark), text(choice)) for mark, choice in value.items()]
    if isinstance(value, list):
        return [(text(c.get("label")) if isinstance(c, Mapping) else None, text(_part(c, "text"))) for c in value]
    if text(value):
        raise InputError(f'{show(value)} is not a list of choices. Write ["a", "b"] or a|b.')
    return []


def _structure(cell: str) -> Any:
    cell = text(cell) or ""
    try:
        return json.loads(cell, parse_float=json_number)
    except (ValueError, RecursionError):
        # Python's spelling, or numpy's, which has no comma between objects or arrays.
        return _literal(re.sub(rf"({_QUOTED})|(?<=[}})])\s+(?={{|array\()", lambda match: match[1] or ", ", cell))


def structure(value: Any) -> Any:
    """A cell as Python's own lists and dicts, also where it spells them out as JSON or Python does."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(InputError):  # text that merely starts with a bracket
            listed = written_list(value, several=True) if "," not in value else value  # numpy's has no commas
            return _builtin(listed if isinstance(listed, list) else _structure(value))
    return _builtin(value)


def _builtin(value: Any) -> Any:
    value = plain(value)
    if isinstance(value, Mapping):
        return {str(name): _builtin(part) for name, part in value.items()}
    return [_builtin(part) for part in value] if isinstance(value, list) else value


def is_chat(value: Any) -> bool:
    value = plain(value)
    if isinstance(value, str):
        return bool(re.match(r"""\s*\[\s*\{\s*['"](role|content|from)['"]\s*:""", value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def messages(value: Any) -> list[dict[str, str]]:
    """Chat turns as {role, content}, from OpenAI's or ShareGPT's spelling."""
    value = plain(value)
    if isinstance(value, str):
        value = _structure(value) if value.lstrip().startswith("[") else text(value)
    if value is None:
        return []
    if not isinstance(value, list) or not all(isinstance(turn, Mapping) for turn in value):
        raise InputError('expected chat messages such as [{"role": "user", "content": "..."}].')
    turns = []
    for turn in value:
        parts = {key(str(name)): plain(part) for name, part in turn.items()}
        role, content = text(parts.get("role", parts.get("from"))), parts.get("content", parts.get("value"))
        if isinstance(content, list):
            pieces = [_part(piece, "text") for piece in content]
            content = "".join(pieces) if all(isinstance(piece, str) for piece in pieces) else None
        if role is None or (content := verbatim(content)) is None:
            raise InputError("every chat message needs a role and text content; images and tool calls are not read.")
        turns.append({"role": _ROLES.get(role.lower(), role.lower()), "content": content})
    return turns
