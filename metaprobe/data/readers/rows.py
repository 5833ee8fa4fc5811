"""One row as an item, once it is settled what each column means."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from metaprobe.data.items import Item, Span
from metaprobe.data.readers import cells, columns
from metaprobe.data.readers.choices import Keyed
from metaprobe.data.readers.fields import Fields
from metaprobe.data.readers.records import ABSENT, Row, counted, key, show
from metaprobe.data.readers.references import final_result, is_mathematics
from metaprobe.data.readers.spans import SpanReader, holds_sentences
from metaprobe.errors import Caution, InputError


class RowReader:
    """Reads rows one at a time, and remembers which of them deserve a note."""

    def __init__(self, fields: Fields) -> None:
        self.fields, self.table = fields, fields.table
        self.keyed: list[Keyed] = []  # each row's choices and answer key, which only the whole file can interpret
        self._remarks: dict[str, list[Row]] = defaultdict(list)  # by note, in which {} stands for the rows
        self._spans = SpanReader()
        written = [value for value in fields.column("answers") if isinstance(value, str) and value.strip()]
        self._worked = 2 * sum(bool(final_result(value)) for value in written) > len(written)

    def notes(self) -> list[str]:
        places = {note: f"{counted(len(rows))} (first at {rows[0].place})" for note, rows in self._remarks.items()}
        return [type(note)(note.replace("{}", place)) for note, place in places.items()] + self._spans.notes()

    def item(self, row: Row) -> Item:
        fields = self.fields

        def one(field: str, parse: Callable[[Any], Any]) -> Any:
            return self._read(row, field, lambda values: parse(values[0])) if fields.has(field) else None

        def joined(field: str) -> str | None:
            return self._read(row, field, _joined) if fields.has(field) else None

        history, text, final = self._read(row, "text", _turns)
        response = one("response", _reply) if fields.replies else None
        if response is None and fields.replies:
            response = final
        label = one("label", fields.label.read)
        if response is None and fields.replies and (label is not None or "arm" in row.cells):
            response = ""  # it was judged or generated, so it is an empty reply and not a missing one
        subject = joined("subject")
        if subject and subject not in text and fields.layout.loose_subjects and "subject" not in fields.mapped:
            self._remarks["Left out the subject of {}, since the text does not hold it."].append(row)
            subject = None
        marked = self._read(row, "choices", self._choices)
        choices = tuple(choice for _, choice in marked)
        answers = self._read(row, "answers", _keys if choices else lambda values: self._answers(row, values))
        self.keyed.append(Keyed(row, answers, choices, [mark for mark, _ in marked]))
        ours = (fields.name("text"), fields.name("answers")) == ("text", "answers")  # `metaprobe data` omits blanks
        if not answers and response is None and not ours and ABSENT in fields.values(row, "answers")[:1]:
            name = show(fields.name("answers"))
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
            negated=one("negated", lambda value: cells.negation(value, key(fields.name("negated")) == "polarity")),
            context=self._read(row, "context", _passage),
            origin=f"{self.table.source}, {row.place}",
            spans=self._read_spans(row, response, label),
        )

    def _read_spans(self, row: Row, response: str | None, label: bool | None) -> tuple[Span, ...] | None:
        if response is None or not self.fields.has("spans"):
            return None
        sentences = holds_sentences(self.fields.name("spans")) or self.fields.layout.labels_sentences
        spans: tuple[Span, ...] = self._read(
            row, "spans", lambda values: self._spans.read(values, response, row.place, sentences)
        )
        if label is False and not spans and response:
            self._remarks["The reply is labelled wrong and has no span in {}, so its text is unlabelled."].append(row)
            return (Span(0, len(response), None),)
        return spans

    def _read(self, row: Row, field: str, parse: Callable[[list[Any]], Any]) -> Any:
        values = self.fields.values(row, field)
        try:
            return parse(values or [None])
        except InputError as error:
            may_be_answers = field == "label" and not self.fields.replies
            fix = " If the column holds answers, pass --columns answers=COLUMN." if may_be_answers else ""
            fix = " To read the file without spans, pass --columns spans=." if field == "spans" else fix
            raise self.table.error(row, f"in {show(self.fields.name(field))}, {error}{fix}") from None

    def _choices(self, values: list[Any]) -> list[tuple[str | None, str]]:
        """Each choice, with the file's own mark for it."""
        names = self.fields.columns.get("choices", ())
        if self.fields.key_is_a_choice:
            parts = (cells.answers(value, key(name).endswith("s")) for name, value in zip(names, values, strict=True))
            lists = [part[:1] if isinstance(v, bool) else part for part, v in zip(parts, values, strict=True)]
            return [(None, choice) for part in lists for choice in part]
        pairs = cells.choices(values[0]) if len(values) == 1 else []
        if len(values) > 1:
            pairs = list(zip(map(columns.choice_mark, names), map(cells.text, values), strict=True))
        while pairs and pairs[-1][1] is None:
            pairs.pop()
        if any(choice is None for _, choice in pairs):  # closing the gap would shift the letters
            raise InputError("a choice before the last one is blank.")
        return [(mark, str(choice)) for mark, choice in pairs]

    def _answers(self, row: Row, values: list[Any]) -> tuple[str, ...]:
        accepted = []
        for name, value in zip(self.fields.columns.get("answers") or ["answer"], values, strict=True):
            several = key(name).endswith("s")
            written = cells.written_answers(value, several)
            if isinstance(written, str) and (result := final_result(written)):
                self._remarks["Took the result of a worked solution, after '####' or in \\boxed, in {}."].append(row)
                accepted.append(result)
            elif isinstance(written, str) and self._worked and len(written.split()) > 3 and not _is_result(written):
                self._remarks[Caution("Found no result, after '####' or in \\boxed, in the solution of {}.")].append(
                    row
                )
            else:
                accepted += cells.answers(written, several)
                if (mark := cells.separator(written)) and several:
                    self._remarks[f"Split the answers at {mark!r} in {{}}."].append(row)
                elif mark:
                    fix = "If it parts several answers, name the column 'answers'."
                    self._remarks[Caution(f"Kept an answer with {mark!r} whole in {{}}. {fix}")].append(row)
        return tuple(dict.fromkeys(accepted))


def _is_result(text: str) -> bool:
    """Whether this is an expression alone, with no sentence round it."""
    return is_mathematics(text) and not any(word.isalpha() and len(word) > 2 for word in text.split())


def _keys(values: list[Any]) -> tuple[str, ...]:
    """An answer key as it is written, repeats included: it may be a flag for each choice."""
    parts = ([str(value)] if isinstance(value, bool) else cells.answers(value, several=False) for value in values)
    return tuple(entry for part in parts for entry in part)


def _joined(values: list[Any]) -> str | None:
    firsts = (next(iter(value), None) if isinstance(value, list) else value for value in map(cells.plain, values))
    return " ".join(filter(None, map(cells.text, firsts))) or None


def _passage(values: list[Any]) -> str | None:
    return "\n".join(filter(None, map(cells.passage, values))) or None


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
