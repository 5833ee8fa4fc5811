"""Records as items: settle what each column means, read every row, and say what was assumed."""

from collections.abc import Sequence
from dataclasses import replace

from metaprobe.data.items import Item, Kind, Task
from metaprobe.data.readers import cells, columns
from metaprobe.data.readers.choices import right_choices, shuffled
from metaprobe.data.readers.columns import Columns
from metaprobe.data.readers.fields import Fields
from metaprobe.data.readers.labels import label_column
from metaprobe.data.readers.layouts import Layout, find_layout
from metaprobe.data.readers.passages import part_passage
from metaprobe.data.readers.records import Row, Table, counted, key, show
from metaprobe.data.readers.references import is_numeric, kind_of
from metaprobe.data.readers.rows import RowReader
from metaprobe.errors import Caution, InputError


def understand(table: Table, mapped: Columns, seed: int) -> Task:
    """The table's items. `seed` orders the choices, where the file's own order gives the right one away."""
    if not table.rows:
        raise InputError(f"{table.source} has no rows.")
    label = label_column(table, mapped["label"][0]) if mapped.get("label") else None
    mapped = columns.check_columns(table, mapped | {"label": (label.name,)} if label else mapped)
    templates = columns.templates_in(table, mapped)
    slots = [column for template in templates for column in columns.placeholders(template)]
    notes = list(table.notes)
    if slots and "subject" not in mapped:
        mapped = mapped | {"subject": (slots[-1],)}
        if len(set(map(key, slots))) > 1:
            notes.append(f"The subject is the template's last column, {show(slots[-1])}. subject=COLUMN names another.")
    layout = find_layout(table, mapped) or Layout("")
    rows = [row for row in table.rows if layout.keep(row.cells) and not cells.is_blank(row)]
    if not rows:
        raise InputError(f"{table.source} has no rows with anything to read.")
    mapped = {field: names for field, names in mapped.items() if field not in layout.replaces}
    if (parted := part_passage(table, rows, mapped)) != mapped:
        notes.append(f"Read {show('+'.join(parted['context']))} as a passage before the question, not as part of it.")
    fields = Fields(table, rows, parted, layout, negated=bool(label and label.negated))
    for row in rows:
        row.cells.update({key(template): columns.fill_template(table, row, template) for template in templates})
    reader = RowReader(fields)
    items = [reader.item(row) for row in rows]
    notes += [layout.note] if layout.note else [] if table.fields else fields.unused(slots)
    notes += fields.notes

    if any(item.choices for item in items):
        answers, more = right_choices(table, reader.keyed, _key_type(fields))
        items = [replace(item, answers=right) for item, right in zip(items, answers, strict=True)]
        notes += more
    if len({item.id for item in items} - {""}) < len(items):
        items = [replace(item, id=str(row.number)) for row, item in zip(rows, items, strict=True)]
        if fields.has("id"):
            notes.append("The file's ids repeat or have gaps, so ids are row numbers.")
    if mapped.get("group") and not any(item.group for item in items):
        raise InputError(f"{table.source}: the column {show(mapped['group'][0])} is blank, so it cannot be the group.")
    kind = kind_of(items)
    for row, item in zip(rows, items, strict=True):
        if problem := flaw(item, kind):
            raise table.error(row, problem)
    notes += [*reader.notes(), *_gaps(rows, items, kind)]
    if fields.shuffled and kind == "choices":
        items = [shuffled(item, seed) for item in items]
        notes.append(f"Shuffled the choices with seed {seed}, since the file gives the right one a fixed position.")
    return Task(table.name, kind, tuple(items), tuple(notes))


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


def _key_type(fields: Fields) -> type:
    """The type that the answer keys have in the source. Keys in a list are the choices' own text."""
    if fields.key_is_a_choice:
        return list
    types = {type(cells.written_list(value)) for value in fields.column("answers")} - {type(None)}
    return types.pop() if len(types) == 1 else str


def _is_graded(item: Item) -> bool:
    return bool(item.answers) or item.label is not None or item.spans is not None


def _gaps(rows: Sequence[Row], items: Sequence[Item], kind: Kind) -> list[str]:
    notes = []
    nouns = {"answers": "answer", "response": "reply", "label": "label", "group": "group", "context": "passage"}
    for field, noun in nouns.items():
        lacking = [row for row, item in zip(rows, items, strict=True) if getattr(item, field) in (None, ())]
        if 0 < len(lacking) < len(rows):
            notes.append(f"No {noun} in {counted(len(lacking))} (first at {lacking[0].place}).")
    if kind != "statements" and not any(map(_is_graded, items)):
        fix = "If a column holds the answers, pass --columns answers=COLUMN."
        notes.append(Caution(f"No answers or labels to grade by. {fix}"))
    if kind == "numeric" and (odd := [row for row, item in zip(rows, items, strict=True) if not is_numeric(item)]):
        where = f"{counted(len(odd))} (first at {odd[0].place})"
        notes.append(f"Read as numeric problems, though the answer is no number or expression in {where}.")
    distinct = {(item.text, item.context, tuple(item.choices), item.response, str(item.history)) for item in items}
    if repeats := len(items) - len(distinct):
        notes.append(f"Kept {counted(repeats)} whose text repeats an earlier row's.")
    return notes
