"""Records as items: settle what each column means, read every row, and say what was assumed."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from metaprobe.data.items import Item, Kind, Task
from metaprobe.data.readers import cells, columns
from metaprobe.data.readers.choices import Keyed, right_choices
from metaprobe.data.readers.columns import Columns
from metaprobe.data.readers.layouts import Layout, find_layout
from metaprobe.data.readers.records import ABSENT, Row, Table, counted, key, listing, lookup, show
from metaprobe.errors import InputError

_NUMBER = re.compile(r"[-+−]?(?:(?:0|[1-9]\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?|\.\d+)")  # not "007"


def understand(table: Table, mapped: Columns) -> Task:
    if not table.rows:
        raise InputError(f"{table.source} has no rows.")
    mapped = columns.check_columns(table, mapped)
    templates = columns.templates_in(table, mapped)
    slots = [column for template in templates for column in columns.placeholders(template)]
    notes = list(table.notes)
    if slots and "subject" not in mapped:
        mapped = mapped | {"subject": (slots[-1],)}
        if len(set(map(key, slots))) > 1:
            notes.append(f"The subject is the template's last column, {show(slots[-1])}. subject=COLUMN names another.")
    layout = find_layout(table, mapped)
    reader = _Reader(table, mapped, layout or Layout(""))
    rows = [row for row in table.rows if reader.layout.keep(row.cells) and not is_blank(row)]
    if not rows:
        raise InputError(f"{table.source} has no rows with anything to read.")
    for row in rows:
        row.cells.update({key(template): columns.fill_template(table, row, template) for template in templates})
    items = [reader.item(row) for row in rows]
    notes += [layout.note] if layout else reader.unused(slots)

    if any(item.choices for item in items):
        keyed = [Keyed(r, i.answers, i.choices, reader.marks[r.number]) for r, i in zip(rows, items, strict=True)]
        answers, more = right_choices(table, keyed, reader.answer_type(rows))
        items = [replace(item, answers=right) for item, right in zip(items, answers, strict=True)]
        notes += more
    if len({item.id for item in items} - {""}) < len(items):
        items = [replace(item, id=str(row.number)) for row, item in zip(rows, items, strict=True)]
        if reader.has("id"):
            notes.append("The file's ids repeat or have gaps, so ids are row numbers.")
    if mapped.get("group") and not any(item.group for item in items):
        raise InputError(f"{table.source}: the column {show(mapped['group'][0])} is blank, so it cannot be the group.")
    kind = kind_of(items)
    for row, item in zip(rows, items, strict=True):
        if problem := flaw(item, kind):
            raise table.error(row, problem)
    notes += [note.format(f"{counted(len(at))} (first at {at[0].place})") for note, at in reader.remarks.items()]
    return Task(table.name, kind, tuple(items), (*notes, *_gaps(rows, items, kind)))


def kind_of(items: Sequence[Item]) -> Kind:
    if any(item.choices for item in items):
        return "choices"
    if answers := [answer for item in items for answer in item.answers]:
        return "numeric" if all(_NUMBER.fullmatch(str(answer)) for answer in answers) else "questions"
    labelled = any(item.label is not None for item in items)
    return "statements" if labelled and all(item.response is None for item in items) else "questions"


def flaw(item: Item, kind: Kind) -> str | None:
    """Why an item cannot be used, if it cannot."""
    if not item.text.strip():
        return "the question or statement is blank."
    if item.subject is not None and item.subject not in item.text:
        return (
            f"the subject {show(item.subject)} is not in the text {show(item.text)}. Spell it as the text does, "
            "or leave it blank. If the column holds a field of study, pass --columns topic=subject."
        )
    if kind == "statements" and item.label is None:
        return "the statement has no label. Write 1/0, true/false or yes/no."
    if kind == "choices" and len(item.choices) < 2:
        return "a multiple-choice question needs two choices or more."
    return None


def is_blank(row: Row) -> bool:
    values = map(cells.plain, row.cells.values())
    return all(value is None or (isinstance(value, str) and not value.strip()) for value in values)


def _gaps(rows: Sequence[Row], items: Sequence[Item], kind: Kind) -> list[str]:
    notes = []
    for field, noun in (("answers", "answer"), ("response", "reply"), ("label", "label"), ("group", "group")):
        lacking = [row for row, item in zip(rows, items, strict=True) if getattr(item, field) in (None, ())]
        if 0 < len(lacking) < len(rows):
            notes.append(f"No {noun} in {counted(len(lacking))} (first at {lacking[0].place}).")
    if kind != "statements" and not any(item.answers or item.label is not None for item in items):
        notes.append("No answers or labels to grade by. If a column holds the answers, pass --columns answers=COLUMN.")
    words = [row for row, item in zip(rows, items, strict=True) if not all(map(_NUMBER.fullmatch, item.answers))]
    if kind == "questions" and 0 < len(words) <= sum(bool(item.answers) for item in items) / 3:
        where = f"{counted(len(words))} (first at {words[0].place})"
        notes.append(f"Read as questions, not numeric problems: the answer is not a plain number in {where}.")
    distinct = {(item.text, tuple(item.choices), item.response, str(item.history)) for item in items}
    if repeats := len(items) - len(distinct):
        notes.append(f"Kept {counted(repeats)} whose text repeats an earlier row's.")
    return notes


class _Reader:
    """Reads rows by the user's mapping first, then the layout's, then the usual names."""

    def __init__(self, table: Table, mapped: Columns, layout: Layout) -> None:
        self.table, self.mapped, self.layout = table, mapped, layout
        self.computed = {field: compute for field, compute in layout.computed.items() if field not in mapped}
        claimed = {key(name) for field, names in mapped.items() if field != "group" for name in names}
        given = {f: names for f, names in layout.columns.items() if not claimed & set(map(key, names))} | mapped
        taken = dict.fromkeys(self.computed, ()) | given
        self.columns = columns.detect_columns(table, taken) | taken
        self.marks: dict[int, list[str | None]] = {}
        self.remarks: dict[str, list[Row]] = defaultdict(list)
        self._settle()

    def has(self, field: str) -> bool:
        return field in self.computed or bool(self.columns.get(field))

    def _name(self, field: str) -> str:
        """The field's column as the file spells it."""
        return "+".join(self.table.columns.get(key(name), name) for name in self.columns.get(field, ())) or field

    def _drop(self, *fields: str) -> None:
        for field in set(fields) - set(self.mapped):
            self.columns.pop(field, None)
            self.computed.pop(field, None)

    def _filled(self, field: str) -> bool:
        """Whether any row has a value. A run's table has a column for every field, used or not."""
        values = (value for row in self.table.rows for value in self._values(row, field))
        return any(str(cells.plain(value)).strip() not in ("None", "", "[]") for value in values)

    def _settle(self) -> None:
        """What a column means can depend on the columns beside it."""
        table = self.table
        if not self.has("text"):
            example = "--columns text=Question,answers=Gold (or text=1,answers=2 where there is no header)"
            raise table.no_column("of questions or statements", f"If it holds a task, name them, as in {example}.")
        for field, names in self.columns.items():
            if table.repeated.intersection(map(key, names)):
                raise InputError(f"{table.source} has two columns named {show(self._name(field))}. Rename one.")
        chats = (cells.is_chat(value) for row in table.rows for value in self._values(row, "text"))
        self.replies = self._filled("response") or (self.mapped.get("response") != () and any(chats))
        if self.replies:
            return
        self._drop("author")
        if "response" in self.mapped and self.has("answers"):
            self._drop("label")
        if key(self._name("text")) in ("statement", "statements", "claim") and not self.has("choices"):
            if not self.has("label") and self.has("answers") and "answers" not in self.mapped:
                self.columns["label"] = self.columns["answers"]
            self._drop("answers")
            if not self.has("answers") and not self._filled("label"):
                raise table.no_column("with the statements' labels", "Name it with --columns label=COLUMN.")
        elif self._filled("choices") and not self.has("answers") and "label" not in self.mapped:
            self.columns["answers"] = self.columns.pop("label", ())
        elif self._filled("answers") and self._filled("label"):
            self._labels_without_replies()

    def _labels_without_replies(self) -> None:
        try:
            labels = {cells.flag(value) for row in self.table.rows for value in self._values(row, "label")}
        except InputError:
            labels = set()  # a category of some kind
        if False in labels:  # taking these for reference answers could accept wrong ones
            raise InputError(
                f"{self.table.source} has answers and true/false labels, but no replies for the labels to judge. "
                f"If {show(self._name('answers'))} or another column holds a model's replies, pass "
                "--columns response=COLUMN. To ignore the labels, pass --columns label=."
            )
        self._drop("label")

    def unused(self, slots: Sequence[str]) -> list[str]:
        """A note on the columns that neither a field nor a template's slot reads."""
        paths = [*slots, *(name for names in self.columns.values() for name in names)]
        used = {key(part) for name in paths for part in (name, name.partition(".")[0])}
        names = [name for short, name in self.table.columns.items() if short not in used]
        return [f"Columns not read: {listing(names)}."] if names else []

    def answer_type(self, rows: Sequence[Row]) -> type:
        values = (value for row in rows for value in self._values(row, "answers"))
        types = {type(cells.written_list(value)) for value in values} - {type(None)}
        return types.pop() if len(types) == 1 else str

    def _values(self, row: Row, field: str) -> list[Any]:
        if field not in self.computed:
            return [lookup(row.cells, name) for name in self.columns.get(field, ())]
        try:
            return [self.computed[field](row.cells)]
        except InputError as error:
            raise self.table.error(row, error) from None

    def _read(self, row: Row, field: str, parse: Callable[[list[Any]], Any]) -> Any:
        values = self._values(row, field)
        try:
            return parse(values or [None])
        except InputError as error:
            may_be_answers = field == "label" and not self.replies
            fix = " If the column holds answers, pass --columns answers=COLUMN." if may_be_answers else ""
            raise self.table.error(row, f"in {show(self._name(field))}, {error}{fix}") from None

    def item(self, row: Row) -> Item:
        def one(field: str, parse: Callable[[Any], Any]) -> Any:
            return self._read(row, field, lambda values: parse(values[0])) if self.has(field) else None

        def joined(field: str) -> str | None:
            return self._read(row, field, _joined) if self.has(field) else None

        history, text, final = self._read(row, "text", _turns)
        response = one("response", _reply) if self.replies else None
        if response is None and self.replies:
            response = final
        label = one("label", cells.flag)
        if response is None and self.replies and (label is not None or "arm" in row.cells):
            response = ""  # it was judged or generated, so it is an empty reply and not a missing one
        subject = joined("subject")
        if subject and subject not in text and self.layout.loose_subjects and "subject" not in self.mapped:
            self.remarks["Left out the subject of {}, since the text does not hold it."].append(row)
            subject = None
        choices = self._read(row, "choices", lambda values: self._choices(row, values))
        answers = self._read(row, "answers", lambda values: self._answers(row, values, bool(choices)))
        ours = (self._name("text"), self._name("answers")) == ("text", "answers")  # `metaprobe data` omits blanks
        if not answers and response is None and not ours and ABSENT in self._values(row, "answers")[:1]:
            name = show(self._name("answers"))
            raise self.table.error(row, f"{name} is missing. For a question with no answer, leave it blank or null.")
        return Item(
            id=joined("id") or "",
            text=text,
            answers=answers,
            choices=choices,
            label=label,
            subject=subject,
            group=joined("group"),
            response=response,
            author=joined("author"),
            history=(*(one("history", cells.messages) or ()), *history),
            topic=joined("topic"),
            popularity=one("popularity", cells.number),
            negated=one("negated", lambda value: cells.negation(value, key(self._name("negated")) == "polarity")),
            context=joined("context"),
        )

    def _choices(self, row: Row, values: list[Any]) -> tuple[str, ...]:
        if len(values) > 1:
            pairs = list(zip(map(columns.choice_mark, self.columns["choices"]), map(cells.text, values), strict=True))
        else:
            pairs = cells.choices(values[0])  # type: ignore[assignment]
        while pairs and pairs[-1][1] is None:
            pairs.pop()
        if any(choice is None for _, choice in pairs):  # closing the gap would shift the letters
            raise InputError("a choice before the last one is blank.")
        self.marks[row.number] = [mark for mark, _ in pairs]
        return tuple(str(choice) for _, choice in pairs)

    def _answers(self, row: Row, values: list[Any], keys: bool) -> tuple[str, ...]:
        accepted = []
        for name, value in zip(self.columns.get("answers") or ["answer"], values, strict=True):
            several = key(name).endswith("s") and not keys
            accepted += [str(value)] if keys and isinstance(value, bool) else cells.answers(value, several)
            if not keys and (mark := cells.separator(value)):
                if several:
                    self.remarks[f"Split the answers at {mark!r} in {{}}."].append(row)
                else:
                    fix = "If it parts several answers, name the column 'answers'."
                    self.remarks[f"Kept an answer with {mark!r} whole in {{}}. {fix}"].append(row)
        return tuple(dict.fromkeys(accepted))


def _joined(values: list[Any]) -> str | None:
    firsts = (next(iter(value), None) if isinstance(value, list) else value for value in map(cells.plain, values))
    return " ".join(filter(None, map(cells.text, firsts))) or None


def _turns(values: list[Any]) -> tuple[list[dict[str, str]], str, str | None]:
    """The turns before the question, the question, and the reply if the chat ends with one."""
    if not cells.is_chat(values[0]):
        text = "\n".join(part for part in map(cells.verbatim, values) if part and part.strip())
        return [], _tidy(text), None
    turns = cells.messages(values[0])
    reply = turns.pop()["content"] if turns[-1]["role"] == "assistant" else None
    if not turns or turns[-1]["role"] != "user":
        raise InputError("a chat must end with a user's turn, or with that and one reply.")
    return turns[:-1], _tidy(turns[-1]["content"]), reply


def _tidy(text: str) -> str:
    """Text of several lines may be code, whose outer whitespace counts."""
    return text if "\n" in text.strip() else text.strip()


def _reply(value: Any) -> str | None:
    is_chat = isinstance(value, list) and cells.is_chat(value)
    return cells.messages(value)[-1]["content"] if is_chat else cells.verbatim(value)
