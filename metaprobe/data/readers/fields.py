"""What each column of a table means. That can depend on the columns beside it, and on what it holds."""

from collections.abc import Callable, Sequence
from typing import Any

from metaprobe.data.readers import cells, columns
from metaprobe.data.readers.columns import FIELDS, NAMES, Columns
from metaprobe.data.readers.labels import WRONG_NAMES, LabelColumn, judges_a_reply
from metaprobe.data.readers.layouts import Layout
from metaprobe.data.readers.passages import holds_passages
from metaprobe.data.readers.records import Row, Table, key, listing, lookup, show
from metaprobe.data.readers.references import final_result
from metaprobe.data.readers.spans import is_labelled, listed
from metaprobe.errors import Caution, InputError

# What a file calls the reply beside a column that says whether it is made up.
_JUDGED = ("generated_answer", "llm_answer", "llm_response", "output", "answer", "summary")
_SOLUTIONS = ("solution", "worked_solution")


class Fields:
    """Where each field is: by the user's mapping first, then unpacking, the layout and the usual names.

    Attributes:
        replies: Whether the rows hold replies.
        shuffled: Whether the choices' order gives the right one away, so that it must not be kept.
        notes: What was assumed.
    """

    def __init__(self, table: Table, rows: Sequence[Row], mapped: Columns, layout: Layout, negated: bool) -> None:
        self.table, self.rows, self.mapped, self.layout, self._negated = table, rows, mapped, layout, negated
        computed = {field: _from_cells(compute) for field, compute in layout.computed.items()}
        computed |= {field: _unpacked(field) for field in table.fields}
        self.computed = {field: compute for field, compute in computed.items() if field not in mapped}
        claimed = {key(name) for field, names in mapped.items() if field != "group" for name in names}
        given = {f: names for f, names in layout.columns.items() if not claimed & set(map(key, names))}
        self._taken = given | dict.fromkeys(self.computed, ()) | mapped
        self.columns = columns.detect_columns(table, self._taken) | self._taken
        self.notes: list[str] = []
        self._settle_text()
        self._settle_wrong_marks()
        self.replies = self._has_replies()
        if not self.replies:
            self._settle_without_replies()
        self._settle_answers()
        self._settle_spans()
        self.shuffled = self._settle_choices()
        if self.label.marks_wrong:
            self.notes.append(f"Turned {show(self.name('label'))} round: where it says yes, the label is false.")

    def has(self, field: str) -> bool:
        return field in self.computed or bool(self.columns.get(field))

    def name(self, field: str) -> str:
        """The field's column as the file spells it."""
        return "+".join(self.table.columns.get(key(name), name) for name in self.columns.get(field, ())) or field

    def values(self, row: Row, field: str) -> list[Any]:
        """The row's cell in each of the field's columns."""
        if field not in self.computed:
            return [lookup(row.cells, name) for name in self.columns.get(field, ())]
        try:
            return [self.computed[field](row)]
        except InputError as error:
            raise self.table.error(row, error) from None

    def column(self, field: str) -> list[Any]:
        """The field's cells in every row."""
        return [value for row in self.rows for value in self.values(row, field)]

    @property
    def label(self) -> LabelColumn:
        return LabelColumn(self.name("label"), self._negated and self.has("label"))

    @property
    def key_is_a_choice(self) -> bool:
        """Whether the column of the right answer is one of the choices' columns, beside those of wrong ones."""
        answers, choices = (set(map(key, self.columns.get(field, ()))) for field in ("answers", "choices"))
        return len(choices) > 1 and bool(answers) and answers <= choices

    def unused(self, slots: Sequence[str]) -> list[str]:
        """A note on the columns that neither a field nor a template's slot reads."""
        used = self._used() | {key(part) for name in slots for part in (name, name.partition(".")[0])}
        names = [name for short, name in self.table.columns.items() if short not in used]
        return [f"Columns not read: {listing(names)}."] if names else []

    def _used(self) -> set[str]:
        paths = [name for names in self.columns.values() for name in names]
        return {key(part) for name in paths for part in (name, name.partition(".")[0])}

    def _drop(self, *fields: str) -> None:
        for field in set(fields) - set(self.mapped):
            self.columns.pop(field, None)
            self.computed.pop(field, None)

    def _filled(self, field: str) -> bool:
        """Whether any row has a value. A run's table has a column for every field, used or not."""
        values = (value for row in self.rows for value in self.values(row, field))
        return any(str(cells.plain(value)).strip() not in ("None", "", "[]") for value in values)

    def _cells(self, column: str) -> list[Any]:
        return [lookup(row.cells, column) for row in self.rows]

    def _is_statement(self) -> bool:
        return key(self.name("text")) in ("statement", "statements", "claim") and not self.has("choices")

    def _settle_text(self) -> None:
        table = self.table
        if not self.has("text"):
            example = "--columns text=Question,answers=Gold (or text=1,answers=2 where there is no header)"
            raise table.no_column("of questions or statements", f"If it holds a task, name them, as in {example}.")
        for field, names in self.columns.items():
            if table.repeated.intersection(map(key, names)):
                raise InputError(f"{table.source} has two columns named {show(self.name(field))}. Rename one.")
        if self.has("context") and "context" not in self._taken:
            if holds_passages(self.rows, self.columns["context"][0], next(iter(self.columns["text"]), None)):
                fix = "To ask without it, pass --columns context=."
                self.notes.append(f"Read {show(self.name('context'))} as a passage before the question. {fix}")
            else:
                self._drop("context")

    def _settle_wrong_marks(self) -> None:
        """A column such as `hallucination` labels replies, and an `answer` beside it is one of those, not the truth."""
        found = None
        if "label" not in self._taken and not self.label.fits(self.column("label")):
            names = (name for name in WRONG_NAMES if key(name) in self.table.columns.keys() - self._used())
            if found := next(filter(self._marks_wrong_replies, names), None):
                self.columns["label"] = (found,)
        if self.has("response") or self._is_statement():
            return
        if "response" not in self._taken and (self.label.marks_wrong or any(map(judges_a_reply, self.column("label")))):
            claimed = {key(name) for names in self._taken.values() for name in names}
            if reply := next((name for name in _JUDGED if self.table.has(name) and key(name) not in claimed), None):
                self.columns["response"] = (reply,)
                if self.columns.get("answers", ())[:1] == (reply,):
                    self._drop("answers")
                judge = show(self.name("label"))
                self.notes.append(f"Read {show(self.name('response'))} as the replies that {judge} judges.")
                return
        judged_is_reference = key(self.name("answers")) in map(key, _JUDGED) and "response" not in self.mapped
        if found and self.has("answers") and not judged_is_reference and not self._has_chats():
            self._drop("label")

    def _marks_wrong_replies(self, column: str) -> bool:
        values = self._cells(column)
        awaits_labels = "hallucinat" in column and all(cells.plain(value) in (None, "") for value in values)
        return awaits_labels or LabelColumn(column).fits(values)

    def _has_chats(self) -> bool:
        return any(cells.is_chat(value) for row in self.rows for value in self.values(row, "text"))

    def _has_replies(self) -> bool:
        if self._filled("response") or (self.mapped.get("response") != () and self._has_chats()):
            return True
        every_field = all(map(self.table.has, set(FIELDS) - {"context", "spans"}))  # Items, written out whole
        if self.has("response") and not self._is_statement() and not every_field:
            blank = f"every reply in {show(self.name('response'))} is blank."
            if self._filled("label") or self.mapped.get("response") or "response" in self.computed:
                fix = "Fill in the replies, or pass --columns response= to read the rows without them."
                raise InputError(f"{self.table.source}: {blank} {fix}")
            self.notes.append(Caution(f"Read the questions alone, since {blank}"))
        return False

    def _settle_without_replies(self) -> None:
        self._drop("author")
        if "response" in self.mapped and self.has("answers"):
            self._drop("label")
        if self._is_statement():
            if not self.has("label") and self.has("answers") and "answers" not in self.mapped:
                self.columns["label"] = self.columns["answers"]
            self._drop("answers")
            if not self.has("answers") and not self._filled("label"):
                raise self.table.no_column("with the statements' labels", "Name it with --columns label=COLUMN.")
        elif self._filled("choices") and not self.has("answers") and "label" not in self.mapped:
            self.columns["answers"] = self.columns.pop("label", ())
        elif self._filled("answers") and self._filled("label"):
            labels = self.column("label")
            if self.label.fits(labels) and False in self.label.read_all(labels):  # wrong answers would be accepted
                raise InputError(
                    f"{self.table.source} has answers and true/false labels, but no replies for the labels to judge. "
                    f"If {show(self.name('answers'))} or another column holds a model's replies, pass "
                    "--columns response=COLUMN. To ignore the labels, pass --columns label=."
                )
            self._drop("label")

    def _settle_answers(self) -> None:
        """Columns that hold the answers only in some company."""
        if self.has("answers") or "answers" in self._taken:
            return
        if self.has("choices"):
            among = [name for name in self.columns.get("choices", ()) if key(name) in map(key, NAMES["answers"])]
            self.columns["answers"] = tuple(among or filter(self.table.has, ["labels"]))
            return
        for name in _SOLUTIONS:
            if key(name) not in self._used() and any(isinstance(v, str) and final_result(v) for v in self._cells(name)):
                self.columns["answers"] = (name,)

    def _settle_spans(self) -> None:
        """Spans need replies to lie in. A column of sentences is read only with their labels, in it or beside it."""
        if not self.replies:
            if self.mapped.get("spans"):
                raise InputError(f"{self.table.source} has no replies for the spans to lie in. Name response=COLUMN.")
            self._drop("spans")
        elif "spans" not in self._taken and self.table.has("sentences") and key("sentences") not in self._used():
            entries = [entry for cell in self._cells("sentences") for entry in listed(cell)]
            if not self.has("spans") and entries and all(map(is_labelled, entries)):
                self.columns["spans"] = ("sentences",)
            elif key(self.name("spans")) == key("sentence_labels"):
                self.columns["spans"] = ("sentences", "sentence_labels")
        if self.has("spans") and all(cells.plain(cell) in (None, "") for cell in self.column("spans")):
            self._drop("spans")

    def _settle_choices(self) -> bool:
        """Make choices of a right answer and wrong ones. Returns whether the choices must be shuffled."""
        answers = self.columns.get("answers", ())
        if not self.has("choices") and "choices" not in self._taken and len(answers) == 1:
            wrong = columns.distractor_columns([name for name in self.table.columns if name not in self._used()])
            if wrong and not key(answers[0]).endswith("s") and any(map(cells.plain, self._cells(wrong[0]))):
                if self.replies:
                    why = "the file does not say in which order the replies saw them"
                    self.notes.append(Caution(f"Read no choices, since {why}. A reply's letter cannot be graded."))
                else:
                    self.columns["choices"] = (*answers, *wrong)
        return not self.replies and self.has("choices") and (self.key_is_a_choice or self.layout.right_first)


def _from_cells(compute: Callable[[dict[str, Any]], Any]) -> Callable[[Row], Any]:
    return lambda row: compute(row.cells)


def _unpacked(field: str) -> Callable[[Row], Any]:
    return lambda row: row.fields.get(field)
