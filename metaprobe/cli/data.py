"""`metaprobe data`: print the items as understood."""

import json
import re
from typing import Annotated

import typer

# JSON escapes the ASCII controls itself. A terminal or a line splitter would act on these too.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLUMNS = "Each field's column, as in text=Question,answers=Gold, or its template, as in 'text=Who directed {film}?'."


def data(
    source: Annotated[str, typer.Argument(help="A bundled task, a file or a hub dataset; several, joined by commas.")],
    columns: Annotated[str | None, typer.Option(help=_COLUMNS)] = None,
    group: Annotated[str | None, typer.Option(help="The column whose equal values never straddle a split.")] = None,
    encoding: Annotated[str, typer.Option(help="The encoding of text files.")] = "utf-8",
    limit: Annotated[int | None, typer.Option(help="Keep a random sample of this many items.")] = None,
    seed: Annotated[int, typer.Option(help="The seed of that sample, and of choices that are shuffled.")] = 0,
) -> None:
    """Print the items as understood, one JSON object a line, with the subjects an audit would use. Loads no model."""
    from metaprobe.data.readers.columns import FIELDS
    from metaprobe.data.readers.read import read_task, sample
    from metaprobe.data.readers.records import counted
    from metaprobe.data.subjects import find_subjects
    from metaprobe.errors import Caution

    whole = read_task(source, columns=columns, group=group, encoding=encoding, seed=seed)
    task = sample(find_subjects(whole), limit, seed)
    for item in task:
        record = {name: value for name in FIELDS if (value := getattr(item, name)) not in (None, (), [])}
        if item.spans is not None:
            record["spans"] = [span._asdict() for span in item.spans]
        # Bytes, so that redirected output is UTF-8 whatever the locale.
        typer.echo(_escaped(json.dumps(record, ensure_ascii=False)).encode())
    counts = {
        "with answers": sum(bool(item.answers) for item in task),
        "with a passage": sum(item.context is not None for item in task),
        "with a reply": sum(item.response is not None for item in task),
        "labelled true": sum(item.label is True for item in task),
        "labelled false": sum(item.label is False for item in task),
        "with a wrong span": sum(any(span.wrong for span in item.spans or ()) for item in task),
        "with a subject": sum(item.subject is not None for item in task),
    }
    details = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
    if groups := len({item.group for item in task} - {None}):
        details += f", {counted(groups, 'group')}"
    summary = f"{task.name} ({task.kind}): {counted(len(task), 'item')}{details}."
    for line in (*(f"{'Warning' if isinstance(note, Caution) else 'Note'}: {note}" for note in task.notes), summary):
        typer.echo(_escaped(line), err=True)


def _escaped(line: str) -> str:
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", line)
