"""Labelled parts of a reply, from character ranges, marked substrings or labelled sentences."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rapidfuzz import fuzz

from metaprobe.data.items import Item, Span
from metaprobe.data.readers import cells
from metaprobe.data.readers.records import counted, key, listing, show
from metaprobe.data.sentences import sentence_ranges, trimmed
from metaprobe.errors import Caution, InputError

_STARTS = ("start", "begin", "startchar", "charstart", "startindex", "startoffset")
_ENDS = ("end", "stop", "endchar", "charend", "endindex", "endoffset")
_TEXTS = ("text", "span", "sentence", "substring", "quote")
_SAYS_WRONG = ("wrong", "hallucinated", "hallucination", "ishallucinated", "ishallucination", "iswrong", "error")
_SAYS_RIGHT = ("correct", "iscorrect", "right", "supported", "issupported", "factual", "isfactual")
_RIGHT = {"supported", "correct", "right", "accurate", "factual", "faithful", "grounded", "ok", "nothallucinated"}
_WRONG = re.compile("halluc|wrong|incorrect|inaccurate|unsupported|notsupported|unfaithful|error|refuted|contradict")
_UNKNOWN = {"", "na", "n/a", "nan", "none", "null", "unknown", "unclear", "unverifiable", "insufficientinformation"}
_RANGE = re.compile(r"\(?\s*(\d{1,9})\s*[-–:,]\s*(\d{1,9})\s*\)?")
_LOOKALIKES = {mark: f"[{marks}]" for marks in ("'‘’", '"“”', "-–—") for mark in marks}
_NEARLY_LENGTHS = (30, 2000)  # characters. A shorter text matches by chance, and a longer one slowly
_NAMED = 3  # spans in a warning


@dataclass(frozen=True)
class Mark:
    """A span as a file gives it: by its characters, by its text, or by both."""

    characters: tuple[int, int] | None = None
    text: str | None = None
    wrong: bool | None = True
    number: tuple[int, int] | None = None  # with neither: which of how many sentences it is


@dataclass
class SpanReader:
    """Finds each reply's spans, and remembers what deserves a note."""

    unfound: list[str] = field(default_factory=list)
    total: int = 0
    repeated: int = 0
    reworded: int = 0
    other_labels: Counter[str] = field(default_factory=Counter)
    read_flags: bool = False

    def read(self, values: Sequence[Any], reply: str, where: str, sentences: bool = False) -> tuple[Span, ...]:
        """The spans of `reply` in a cell, or in one of sentences and one of their labels. `where` names the row."""
        marks = self._sentences(values) if sentences else [m for value in values for m in self._marks(value, reply)]
        spans: list[Span] = []
        whole_reply = Span(0, len(reply), None)
        times_listed = Counter(mark.text for mark in marks)
        for mark in marks:
            self.total += 1
            ranges = _place(mark, reply, spans)
            if not ranges and sentences and (ranges := _nearly(mark.text or "", reply)):
                self.reworded += 1
            if not ranges:
                self.unfound.append(f"{_name(mark)} ({where})")
                spans += [] if mark.wrong is False or sentences else [whole_reply]  # it may be anywhere
            spans += [Span(start, end, mark.wrong) for start, end in ranges]
            if len(ranges) == 1 and not (mark.characters or sentences) and times_listed[mark.text] == 1:
                later = [at for at in _occurrences(mark.text or "", reply) if at not in ranges]
                self.repeated += bool(later)
                spans += [Span(start, end, None) for start, end in later]
        if sentences and not spans:
            spans = [whole_reply]
        return tuple(sorted({span for span in spans if span.start < span.end}, key=lambda s: (s[:2], str(s.wrong))))

    def notes(self) -> list[str]:
        notes: list[str] = []
        if self.unfound:
            more = f", and {len(self.unfound) - _NAMED:,} more" if len(self.unfound) > _NAMED else ""
            notes.append(
                Caution(
                    f"Could not find {len(self.unfound):,} of {counted(self.total, 'span')} in the replies: "
                    f"{', '.join(self.unfound[:_NAMED])}{more}. Text that such a span may cover counts as unlabelled."
                )
            )
        if self.repeated:
            notes.append(
                f"The text of {counted(self.repeated, 'span')} occurs more than once in its reply. The first "
                "occurrence has the label, and the others count as unlabelled. Character ranges would settle it."
            )
        if self.reworded:
            notes.append(
                f"Found {counted(self.reworded, 'labelled sentence')} only nearly, with a few characters changed."
            )
        if self.other_labels:
            notes.append(Caution(f"Read these labels as kinds of error: {listing(sorted(self.other_labels))}."))
        if self.read_flags:
            notes.append("Read a sentence labelled true or 1 as right, and one labelled false or 0 as wrong.")
        return notes

    def _marks(self, value: Any, reply: str) -> list[Mark]:
        if isinstance(value, str) and value.strip() and value.strip() in reply:
            return [Mark(text=value)]
        value = cells.structure(value)
        if isinstance(value, Mapping):
            value = [value]
        if not isinstance(value, list):
            if isinstance(value, bool):
                raise InputError("expected the wrong parts of the reply, not true or false.")
            parts = [part.strip() for part in re.split(r"[|;]", cells.text(value) or "") if part.strip()]
            if parts and all(_RANGE.fullmatch(part) and part not in reply for part in parts):
                value = [[int(n) for n in re.findall(r"\d+", part)] for part in parts]
            else:
                value = [] if [*map(key, parts)] in (["none"], ["na"], ["n/a"], ["nan"], ["null"]) else parts
        elif len(value) == 2 and all(type(number) is int for number in value):
            value = [value]
        return [self._mark(entry, in_sentences=False) for entry in value if cells.plain(entry) not in (None, "")]

    def _sentences(self, values: Sequence[Any]) -> list[Mark]:
        columns = [listed(value) for value in values]
        if len({len(column) for column in columns}) > 1:
            raise InputError(f"there are {len(columns[0])} sentences and {len(columns[1])} labels.")
        entries = columns[0] if len(columns) == 1 else [list(pair) for pair in zip(*columns, strict=True)]
        return [
            self._mark(entry, in_sentences=True)
            if isinstance(entry, Mapping | list)
            else Mark(wrong=self._is_wrong(entry, in_sentences=True), number=(i, len(entries)))
            for i, entry in enumerate(entries)
        ]

    def _mark(self, entry: Any, in_sentences: bool) -> Mark:
        if not isinstance(entry, Mapping | list):
            return Mark(text=cells.text(entry))
        if isinstance(entry, list):
            names = ("text", "label") if entry and isinstance(entry[0], str) else ("start", "end", "label")
            if not 2 <= len(entry) <= len(names):
                raise InputError(f"{show(entry)} is no span. Write [start, end], or the span's text.")
            entry = dict(zip(names, entry, strict=False))
        parts = {key(name): part for name, part in entry.items()}
        start, end, text = (_first(parts, names) for names in (_STARTS, _ENDS, _TEXTS))
        characters = None if start is None or end is None else (_index(start), _index(end))
        if characters is None and not cells.text(text):
            raise InputError(f"{show(entry)} has neither a 'start' and an 'end', nor a 'text'.")
        return Mark(characters, cells.text(text), self._label(parts, in_sentences))

    def _label(self, parts: Mapping[str, Any], in_sentences: bool) -> bool | None:
        for name in (*_SAYS_WRONG, *_SAYS_RIGHT):
            if name in parts:
                said = cells.flag(parts[name])
                return None if said is None else said == (name in _SAYS_WRONG)
        if "label" in parts and (in_sentences or parts["label"] is not None):
            return self._is_wrong(parts["label"], in_sentences)
        if in_sentences:
            raise InputError("a sentence has no 'label'.")
        return True

    def _is_wrong(self, label: Any, in_sentences: bool) -> bool | None:
        word = key(cells.text(label) or "")
        if word in _UNKNOWN:
            return None
        if word in _RIGHT:
            return False
        if word in ("0", "1", "true", "false", "yes", "no"):
            if not in_sentences:
                raise InputError(
                    f"a span's label {show(label)} may mean that it is right or that it is wrong. Name the field "
                    "'wrong' or 'correct'."
                )
            self.read_flags = True
            return not cells.flag(word)
        if not _WRONG.search(word):
            self.other_labels[str(label)] += 1
        return True


def locate_spans(items: Sequence[Item]) -> tuple[list[Item], list[str]]:
    """Items made in Python, with their ranges and substrings as `Span`s; and the notes on finding those."""
    reader, settled = SpanReader(), []
    for item in items:
        if item.spans is not None:
            if item.response is None:
                raise InputError(f"Item {show(item.id)} has spans, and no response for them to lie in.")
            given: Any = [item.spans] if isinstance(item.spans, str) else item.spans
            cell = [span._asdict() if isinstance(span, Span) else span for span in given]
            try:
                item = replace(item, spans=reader.read([cell], item.response, f"item {show(item.id)}"))
            except InputError as error:
                raise InputError(f"Item {show(item.id)}: in its spans, {error}") from None
        settled.append(item)
    return settled, reader.notes()


def holds_sentences(column: str) -> bool:
    """Whether a column of this name labels every sentence, and does not only list what is wrong."""
    return "sentence" in key(column) and not re.search("halluc|wrong|error", key(column))


def is_labelled(sentence: Any) -> bool:
    """Whether an entry in a list of sentences carries its label."""
    if isinstance(sentence, Mapping):
        return not {"label", *_SAYS_WRONG, *_SAYS_RIGHT}.isdisjoint(map(key, sentence))
    return isinstance(sentence, list) and len(sentence) == 2


def listed(value: Any) -> list[Any]:
    """The entries of a cell of sentences or of their labels."""
    value = cells.structure(value)
    if isinstance(value, Mapping):
        return list(value.values())
    return value if isinstance(value, list) else [part for part in re.split("[|;]", cells.text(value) or "") if part]


def _first(parts: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((parts[name] for name in names if parts.get(name) is not None), None)


def _index(value: Any) -> int:
    number = cells.number(value)
    if number is None or number % 1:
        raise InputError(f"{show(value)} is not a character's index.")
    return int(number)


def _name(mark: Mark) -> str:
    if mark.number:
        return f"the label of sentence {mark.number[0] + 1} of {mark.number[1]}"
    return show(mark.text) if mark.text else "characters {} to {}".format(*mark.characters or ())


def _place(mark: Mark, reply: str, taken: Sequence[Span]) -> list[tuple[int, int]]:
    """The ranges that a mark covers: none if it cannot be found, and several for lines that stand apart."""
    if mark.number:
        ranges = sentence_ranges(reply)
        return [ranges[mark.number[0]]] if len(ranges) == mark.number[1] else []
    if mark.characters:
        start, end = mark.characters
        if 0 <= start <= end <= len(reply) and mark.text in (None, reply[start:end].strip()):
            return [(start, end)]
    if not mark.text:
        return []
    if places := _occurrences(mark.text, reply):
        if mark.characters:  # its offsets count something else, such as bytes
            return [min(places, key=lambda place: abs(place[0] - start))]
        used = {span[:2] for span in taken}
        return [next((place for place in places if place not in used), places[0])]
    lines = [_occurrences(line, reply) for line in mark.text.splitlines() if line.strip()]
    return [places[0] for places in lines] if all(lines) else []


def _nearly(sentence: str, reply: str) -> list[tuple[int, int]]:
    """Those who part a reply into sentences often mend their ends."""
    long_enough = _NEARLY_LENGTHS[0] <= len(sentence) <= _NEARLY_LENGTHS[1]
    match = fuzz.partial_ratio_alignment(sentence, reply, score_cutoff=90) if long_enough else None
    return [trimmed(reply, match.dest_start, match.dest_end)] if match else []


def _occurrences(text: str, reply: str) -> list[tuple[int, int]]:
    """As whole words if it occurs so; and failing an exact match, under any spacing, case or kind of quote."""
    exact = re.escape(text.strip())
    loose = r"\s*".join(_LOOKALIKES.get(mark) or re.escape(mark) for mark in "".join(text.split()))
    for pattern in (rf"(?<!\w){exact}(?!\w)", exact, rf"(?i)(?<!\w){loose}(?!\w)"):
        if text.strip() and (places := [match.span() for match in re.finditer(pattern, reply)]):
            return places
    return []
