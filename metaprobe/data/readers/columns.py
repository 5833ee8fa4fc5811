"""Which column holds which field of an item, and how a template makes its text from several."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import takewhile
from typing import Any

from metaprobe.data.items import Item
from metaprobe.data.readers import cells
from metaprobe.data.readers.records import Row, Table, key, show
from metaprobe.errors import InputError

FIELDS = tuple(field.name for field in fields(Item) if field.name != "origin")

# The names that need no --columns, best first. "answer" comes late: beside a gold column it is a model's answer.
_NAMES = {
    "id": "id question_id task_id item_id qid uid",
    "text": "messages conversation conversations question.stem question statement claim text prompt problem query "
    "instruction input sentence questions statements user_query model_input",
    "answers": "answers correct_answers possible_answers gold_answers golden_answers references correct_answer "
    "gold_answer golden_answer reference_answer expected_answer answer_key gold ground_truth reference expected "
    "right_answer target answer answers.text aliases",
    "choices": "choices options question.choices",
    "label": "label is_correct correct is_true truth",
    "subject": "subject entity",
    "group": "group",
    "response": "response reply completion model_response model_answer model_output generation prediction "
    "chatgpt_response",
    "author": "author model model_name",
    "history": "history",
    "topic": "topic category entity_type",
    "popularity": "popularity",
    "negated": "negated is_negated polarity",
    "context": "context passage knowledge document story paragraph article contexts passages documents",
    "spans": "spans hallucination_spans hallucinated_spans error_spans wrong_spans hard_labels sentence_labels "
    "labelled_sentences labeled_sentences",
}
NAMES = {field: names.split() for field, names in _NAMES.items()}
_SYNONYMS = {"question": "text", "statement": "text", "answer": "answers", "options": "choices", "reply": "response"}
_SYNONYMS |= {"passage": "context", "span": "spans"}
# Columns that show a row to be a record of a known layout, though it has no column of questions.
_RECORD_MARKS = "custom_id resps filtered_resps paragraphs qas source_id dialogue_history right_summary hallucination"
_DISTRACTOR = re.compile(r"(?:distractor|(?:incorrect|wrong|false)(?:answer|choice|option)?)(s|\d{1,2}|[a-h])?")
_CHOICE = re.compile(r"(?:choice|option|answer|ending)(\d{1,2}|[a-z])|([a-z])")
_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")  # a doubled brace, or a placeholder

Columns = dict[str, tuple[str, ...]]  # field -> its columns; none means that the field is not read


def column_pairs(columns: Mapping[str, str | Sequence[str] | None] | str | None) -> list[tuple[str, Any]]:
    """The user's mapping, from a dict or from "text=Question,choices=A+B+C,label="."""
    if not isinstance(columns, str):
        return list((columns or {}).items())
    # A comma inside a column's name is not followed by "field=".
    parts = [part for part in re.split(r",(?=\s*\w+\s*=)", columns.strip(", ")) if part]
    pairs = [part.partition("=") for part in _with_whole_template(parts)]
    if not all(equals for _, equals, _ in pairs):
        raise InputError(f"--columns takes pairs such as text=Question,answers=Gold, not {show(columns)}.")
    return [(field, column) for field, _, column in pairs]


def _field(written: str) -> str:
    return _SYNONYMS.get(key(written), key(written))


def _with_whole_template(parts: list[str]) -> list[str]:
    """Join again what was cut at a template's own ", y=", as in "text=If x={x}, y={y}, what is x+y?"."""
    fields_named = [_field(part.partition("=")[0]) for part in parts]
    if "text" not in fields_named:
        return parts
    start = end = fields_named.index("text")
    for index in range(start + 1, len(parts)):
        if fields_named[index] in FIELDS:
            break
        # Anything else is taken for a misspelt field, which must not slip into the questions.
        if re.search(r"[{}]|[?.:]\s*$", parts[index]):
            end = index
    whole = ",".join(parts[start : end + 1])
    return [*parts[:start], whole, *parts[end + 1 :]] if placeholders(whole) else parts


def parse_columns(columns: Mapping[str, str | Sequence[str] | None] | str | None) -> Columns:
    parsed: Columns = {}
    for written, names in column_pairs(columns):
        field = _field(written)
        if field not in FIELDS:
            raise InputError(f"--columns takes field=column, and {show(written)} is no field: use {', '.join(FIELDS)}.")
        if field in parsed:
            raise InputError(f"--columns gives {field} twice. Join several columns with +, as in {field}=A+B.")
        several = names if isinstance(names, list | tuple) else [] if names is None else [names]
        parsed[field] = tuple(str(name).strip() for name in several if str(name).strip())
    return parsed


def header_names(mapped: Columns) -> tuple[set[str], set[str]]:
    """The keys that a header may hold: those that mark a record, such as a text column's, and those of any field."""

    def keys(field: str) -> set[str]:
        names = [*NAMES[field], *mapped.get(field, ())]
        names += [column for name in names for column in placeholders(name)]
        return {key(part) for name in names for part in (name, *name.split("+"), name.partition(".")[0])}

    marks = set(map(key, _RECORD_MARKS.split()))
    return keys("text") | marks, marks.union(*map(keys, FIELDS))


def check_columns(table: Table, mapped: Columns) -> Columns:
    """The user's mapping with "A+B" taken apart, once every column in it is known to exist."""
    checked, templates = {}, templates_in(table, mapped)
    for field, names in mapped.items():
        whole = [name for name in names if table.has(name) or (field == "text" and name in templates)]
        checked[field] = tuple(part for name in names for part in ([name] if name in whole else name.split("+")))
        for name in checked[field]:
            if name not in whole and not table.has(name):
                fix = "Only text= takes a template: name the column without braces." if placeholders(name) else ""
                raise table.no_column(f"{show(name)} (--columns {field}=)", fix)
    return checked


def placeholders(template: str) -> list[str]:
    """The columns that a template names, in order."""
    return [match[1].strip() for match in _BRACES.finditer(template) if match[1]]


def templates_in(table: Table, mapped: Columns) -> list[str]:
    """The templates given for the text, once their columns are known to exist. A real column's name is none."""
    names = [name for name in mapped.get("text", ()) if not table.has(name)]
    templates = [name for name in names if re.search("[{}]", name) and not all(map(table.has, name.split("+")))]
    for template in templates:
        if re.search("[{}]", _BRACES.sub("", template)) or not placeholders(template):
            fix = "If it is a template, write each column as {name}, and a brace that is text as {{ or }}."
            raise table.no_column(f"{show(template)} (--columns text=)", fix)
        for column in placeholders(template):
            if not table.has(column):
                raise table.no_column(f"{show(column)} (in the template {show(template)})")
            if key(column) in table.repeated:
                raise InputError(f"{table.source} has two columns named {show(column)}. Rename one.")
    return templates


def fill_template(table: Table, row: Row, template: str) -> str:
    """The row's text."""

    def value(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0][0]
        column = match[1].strip()
        if (text := table.read(row, column, cells.text)) is None:
            raise table.error(row, f"{show(column)} is blank, and the template needs it. Fill it or remove the row.")
        return text

    return _BRACES.sub(value, template)


def detect_columns(table: Table, taken: Columns) -> Columns:
    """Columns with a usual name, for the fields that `taken` leaves open."""
    used = {key(name) for field, names in taken.items() if field != "group" for name in names}
    # In "What is {a} + {b}?" the columns are no choices, and in "Who founded {label}?" no label.
    used |= {key(column) for template in templates_in(table, taken) for column in placeholders(template)} - {"group"}
    detected: Columns = {}
    for field in FIELDS:
        names = [name for name in NAMES[field] if key(name) not in used and table.has(name)]
        if names and field not in taken:
            detected[field] = (names[0], "aliases") if "aliases" in names[1:] else (names[0],)
    if "choices" not in detected | taken and (spread := _choice_columns([c for c in table.columns if c not in used])):
        detected["choices"] = spread
    return detected


def _choice_columns(columns: Sequence[str]) -> tuple[str, ...]:
    """One column a choice: A, B, C; option_a, option_b; choice0, choice1."""
    matches = [(match[1] or match[2], column) for column in columns if (match := _CHOICE.fullmatch(column))]
    # answer1 and answer2 are more often two accepted answers than two choices.
    marks = {mark: column for mark, column in matches if not (column.startswith("answer") and mark.isdigit())}
    for sequence in ("abcdefghijklmnopqr", map(str, range(100)), map(str, range(1, 100))):
        if len(run := tuple(marks[mark] for mark in takewhile(marks.__contains__, sequence))) > 1:
            return run
    return ()


def distractor_columns(columns: Sequence[str]) -> tuple[str, ...]:
    """Those that hold wrong choices: a list of them, or one each, as in `Incorrect Answer 1` and `distractor2`."""
    endings = {column: match[1] for column in columns if (match := _DISTRACTOR.fullmatch(column))}
    # A lone `wrong_answer` is more often a reply to contrast than the other of two choices.
    return tuple(sorted(column for column, ending in endings.items() if ending or column == "distractor"))


def choice_mark(column: str) -> str:
    """What an answer key would call the choice in this column: "b" for option_b, else the column's own name."""
    match = _CHOICE.fullmatch(key(column))
    return match[1] or match[2] if match else key(column)
