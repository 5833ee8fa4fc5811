"""OpenAI's batch files. The output holds replies alone, so it is joined to the requests or questions by `custom_id`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from metaprobe.data.readers import cells
from metaprobe.data.readers.columns import NAMES, Columns
from metaprobe.data.readers.nested import at, by_id, cell, holds, objects, unpacked
from metaprobe.data.readers.records import Row, Table, counted, key, listing, show
from metaprobe.errors import Caution, InputError

_ID = "custom_id"


def is_output(table: Table) -> bool:
    def is_envelope(row: Row) -> bool:
        return at(cell(row, "response"), "body", "status_code") is not None or isinstance(cell(row, "error"), dict)

    return holds(table, _ID) and any(map(is_envelope, table.rows))


def unpack_requests(table: Table, mapped: Columns) -> Table | None:
    """A batch's input, as chats."""
    if not _is_requests(table):
        return None

    def chat(row: Row) -> Iterator[Row]:
        body = cell(row, "body")
        asked = at(body, "messages", "input", "prompt")
        turns = [{"role": "user", "content": asked}] if isinstance(asked, str) else cells.messages(asked)
        if not turns:
            raise InputError("the request's 'body' has no 'messages', 'input' or 'prompt'.")
        if system := at(body, "instructions"):
            turns.insert(0, {"role": "system", "content": system})
        yield replace(row, fields={"id": row.cells.get(key(_ID)), "text": turns})

    return unpacked(table, chat, "Read the questions from an OpenAI batch's requests.")


def with_questions(outputs: Sequence[Table], others: Sequence[Table], mapped: Columns) -> list[Table]:
    """A table for each output file that has replies: its questions' rows in their own order, with those replies."""
    requests = [table for table in others if _is_requests(table)]
    files = [table for table in others if not _is_requests(table)]
    if len(files) > 1:
        sources = listing([table.source for table in files])
        raise InputError(f"A batch's output is joined to one file of questions, and there are several: {sources}.")
    answered = [(output, replies) for output in outputs if (replies := _replies(output))]
    if not answered:
        first = next(row for row in outputs[0].rows if not cells.is_blank(row))
        raise outputs[0].error(first, f"this request failed ({_failure(first)}), as did all the others.")
    tables = []
    for output, replies in answered:
        asked = by_id(requests, lambda table: _ID)
        questions = files[0] if files else _questions_of(output, requests, replies, mapped)
        tables.append(_joined(output, replies, questions, asked if files else {}, mapped))
    replied = {name for _, replies in answered for name in replies}
    failed = [(table, row) for table in outputs for row in table.rows if not cells.is_blank(row) and _failure(row)]
    failed = [(table, row) for table, row in failed if table.read(row, _ID, cells.text) not in replied]
    if failed:
        table, row = failed[0]
        where = f"first at {table.source}, {row.place}: {_failure(row)}"
        tables[0].notes.append(Caution(f"Left out {counted(len(failed), 'failed request')} ({where})."))
    return tables


def _is_requests(table: Table) -> bool:
    return holds(table, _ID, "body") and any(isinstance(cell(row, "body"), dict) for row in table.rows)


def _questions_of(output: Table, requests: Sequence[Table], replies: dict[str, Row], mapped: Columns) -> Table:
    """The requests that this output answers, or the output itself where the questions were merged into it."""
    if requests:
        parts = [table for table in requests if replies.keys() & by_id([table], lambda table: _ID).keys()] or requests
        return replace(parts[0], rows=[row for table in parts for row in table.rows])
    if _has_text(output, mapped):
        return replace(output, rows=list(replies.values()))
    raise InputError(
        f"{output.source} is an OpenAI batch's output, which holds replies and no questions. Name the batch's input "
        f"file with it, as in {output.source},input.jsonl, or a file of questions and answers whose 'custom_id' or "
        "'id' column matches."
    )


def _has_text(table: Table, mapped: Columns) -> bool:
    return "text" in mapped or "text" in table.fields or any(map(table.has, NAMES["text"]))


def _replies(output: Table) -> dict[str, Row]:
    """The lines that have a reply, by their id."""
    return by_id([replace(output, rows=[row for row in output.rows if not _failure(row)])], lambda table: _ID)


def _failure(row: Row) -> str | None:
    """Why this line has no reply, if it has none."""
    response, error = cell(row, "response"), cell(row, "error")
    status = (cells.text(at(response, "status_code")) or "200").removesuffix(".0")
    if error := error or at(response, "body.error"):
        return show(at(error, "message", "code") or error)
    if status != "200":
        return f"status {show(status)}"
    return None if _reply(at(response, "body")) is not None else "no text in its reply"


def _reply(body: Any) -> str | None:
    """The reply's text, from the chat, completions or responses endpoint."""
    if not isinstance(output := at(body, "output"), list):
        return at(body, "choices.0.message.content", "choices.0.message.refusal", "choices.0.text")
    messages = [part for part in output if at(part, "type") == "message"]
    pieces = [at(piece, "text", "refusal") for part in messages for piece in objects(at(part, "content"), "content")]
    return "".join(piece or "" for piece in pieces) if pieces else None


def _joined(output: Table, replies: dict[str, Row], questions: Table, asked: dict[str, Row], mapped: Columns) -> Table:
    """The `questions` that have a reply. `asked` holds the requests, where those are in a file of their own."""
    column = next(filter(questions.has, (*mapped.get("id", ()), _ID, *NAMES["id"])), None)
    if column is None:
        fix = "Name it 'custom_id', or pass --columns id=COLUMN."
        raise questions.no_column(f"with the ids of {output.source}", fix)
    known = by_id([questions], lambda table: column)
    if strays := [name for name in replies if name not in known]:
        ids = f"{questions.source} has {listing(list(known), most=3)}"
        raise output.error(replies[strays[0]], f"no question has the custom_id {show(strays[0])}; {ids}.")
    _check_labels(questions, mapped)
    bodies = {name: at(cell(row, "response"), "body") for name, row in replies.items()}
    has_text = _has_text(questions, mapped)

    def replied(row: Row) -> Iterator[Row]:
        if (name := questions.read(row, column, cells.text)) not in bodies:
            return
        fields = {"id": name, "response": _reply(bodies[name]), "author": at(bodies[name], "model")}
        if name in asked:
            turns = asked[name].fields["text"]
            fields |= {"history": turns[:-1]} if has_text else {"text": turns}
        yield replace(row, fields=row.fields | fields)

    notes = [f"Read as an OpenAI batch's output, with each reply's question found by {_ID}."]
    listed = {output.read(row, _ID, cells.text) for row in output.rows}
    if unasked := [row for name, row in known.items() if name not in listed]:
        notes.append(f"No reply to {counted(len(unasked), 'question')} (first at {unasked[0].place}), so left out.")
    if several := sum(at(body, "choices.1") is not None for body in bodies.values()):
        notes.append(f"Read the first of several replies to {counted(several, 'request')}.")
    ends = [at(body, "choices.0.finish_reason", "incomplete_details.reason") for body in bodies.values()]
    if cut := sum(end in ("length", "max_output_tokens") for end in ends):
        notes.append(Caution(f"The token limit cut the reply to {counted(cut, 'request')}."))
    return replace(unpacked(questions, replied, *notes), name=output.name)


def _check_labels(questions: Table, mapped: Columns) -> None:
    """Beside a reply, a label says whether that reply is right. A question file's seldom does."""
    named = {key(name) for names in mapped.values() for name in names}
    label = next((name for name in NAMES["label"] if questions.has(name) and key(name) not in named), None)
    if label and "label" not in mapped and not holds(questions, _ID, "response"):
        raise InputError(
            f"{questions.source} has a column {label!r}. Pass --columns label={label} if it says whether the batch's "
            f"replies are right, answers={label} if it holds the right answers, or label= to ignore it."
        )
