"""The logs that lm-evaluation-harness writes with `--log_samples`."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from metaprobe.data.readers import cells
from metaprobe.data.readers.columns import NAMES, Columns
from metaprobe.data.readers.nested import at, cell, holds, unpacked
from metaprobe.data.readers.records import Row, Table, counted, key, listing, show
from metaprobe.errors import Caution, InputError

_LETTER = re.compile(r"\(?([A-Z])\)?")
_LETTERED = re.compile(r"^\(?([A-Z])[.):] +(.*\S)", re.MULTILINE)
_HEADING = r"\w[\w ]{0,20}:"  # "Question:", "A:"


@dataclass(frozen=True)
class _Sample:
    doc: Any
    target: Any
    prompt: Any  # text, or a chat
    continuations: list[str]  # what was scored after the prompt; none where the model wrote
    outputs: list[Any]  # for each continuation its log-likelihood, or else the replies


def unpack_log(table: Table, mapped: Columns) -> Table | None:
    if not holds(table, "doc", "target") or not (table.has("resps") or table.has("filtered_resps")):
        return None
    rows_of = {rows[0].number: rows for rows in _by_sample(table)}
    folder = Path(table.source).parent.name
    author = {"author": folder.replace("__", "/")} if "__" in folder.strip("_") else {}  # the harness names it so
    by_length = "accnorm" in map(key, mapped.get("label", ()))
    samples, unparted = [], []

    def item(row: Row) -> Iterator[Row]:
        if row.number not in rows_of:
            return
        samples.append(sample := _sample(row))
        fields = _question(sample)
        if fields["history"] is None:
            unparted.append(row)
        if "text" in mapped:
            fields |= {"history": None, "context": None}
        fields |= _scored(sample, by_length) if sample.continuations else _written(sample)
        by_filter = {
            key(str(each.cells["filter"])): each.cells for each in rows_of[row.number] if "filter" in each.cells
        }
        more = {"doc": sample.doc, "prompt": sample.prompt}
        yield Row(0, row.place, by_filter | row.cells | more, fields | author | {"id": row.cells.get("docid")})

    result = unpacked(table, item)
    if any(sample.continuations for sample in samples):
        result.notes.append(
            "Read as an lm-evaluation-harness log: the reply is the choice with the highest likelihood."
        )
    else:
        result.notes.append("Read as an lm-evaluation-harness log: the replies are unfiltered, and are graded anew.")
    if extra := sum(len(rows) - 1 for rows in rows_of.values()):
        filters = listing(list(dict.fromkeys(filter(None, (cells.text(r.cells.get("filter")) for r in table.rows)))))
        result.notes.append(f"Left out {counted(extra)} whose sample repeats under another filter ({filters or '?'}).")
    if repeats := sum(not sample.continuations and len(sample.outputs) > 1 for sample in samples):
        result.notes.append(f"Read the first of several replies in {counted(repeats)}.")
    if unparted and "text" not in mapped:
        where = f"{counted(len(unparted))} (first at {unparted[0].place})"
        fix = "To keep the logged prompt whole, pass --columns text=prompt."
        result.notes.append(Caution(f"Read the question without the rest of its logged prompt in {where}. {fix}"))
    return result


def _by_sample(table: Table) -> list[list[Row]]:
    """Each sample's rows, one for each filter. Older logs do not name the filter, and only repeat the sample."""
    named = table.has("filter") and table.has("doc_id")
    shared = ("docid", "dochash", "target") if named else ("docid", "doc", "resps")
    samples: dict[tuple[str, int], list[Row]] = {}
    seen: Counter[tuple[str, str]] = Counter()  # logs that were joined end to end use an id again
    for row in table.rows:
        if not cells.is_blank(row):
            sample = repr([row.cells[column] for column in sorted(row.cells) if column.partition(".")[0] in shared])
            under_filter = sample, str(row.cells.get("filter"))
            samples.setdefault((sample, seen[under_filter]), []).append(row)
            seen[under_filter] += named
    return list(samples.values())


def _entries(value: Any) -> list[Any]:
    """A list, which newer versions write as an object: {"arg_0": …, "arg_1": …}."""
    if isinstance(value, Mapping):
        names = sorted(value, key=lambda name: (len(name), name))
        return [value[name] for name in names if value[name] is not None]
    return value if isinstance(value, list) else []


def _sample(row: Row) -> _Sample:
    doc, results = cell(row, "doc"), cell(row, "resps") or cell(row, "filtered_resps")
    requests = [_entries(request) for request in _entries(cell(row, "arguments"))]
    if not isinstance(doc, Mapping) or not isinstance(results, list) or not results:
        raise InputError("a logged sample needs an object in 'doc' and a list in 'resps'.")
    prompt = at(requests, "0.0")
    if isinstance(prompt, list) and len(prompt) == 1:  # an API model's chat, as JSON
        prompt = prompt[0]
    prompt = cells.messages(prompt) if cells.is_chat(prompt) else cells.verbatim(prompt) or ""
    first = (results[0] if isinstance(results[0], list) else [results[0]]) or [""]
    is_scored = isinstance(first[0], list) or (len(first) == 2 and str(first[1]) in ("True", "False"))
    if not is_scored and key("word_perplexity") not in row.cells:
        return _Sample(doc, row.cells.get("target"), prompt, [], first)
    choices = at(doc, "choices.text", "choices", "options")
    if not requests and isinstance(choices, list) and len(choices) == len(results):
        requests = [[prompt, choice] for choice in choices]
    # The requests of acc_mutual_info score the choices again, after no prompt.
    scored = [(r, out) for r, out in zip(requests, results, strict=False) if at(r, "0") == at(requests, "0.0")]
    if len(scored) < 2:
        raise InputError(
            "this task scores texts and does not choose between answers to one prompt, so it has no replies to read. "
            "Logs of generate_until and multiple_choice tasks have."
        )
    continuations = [cells.text(at(request, "1")) or "" for request, _ in scored]
    return _Sample(doc, row.cells.get("target"), prompt, continuations, [_likelihood(out) for _, out in scored])


def _likelihood(result: Any) -> float:
    while isinstance(result, list) and result:
        result = result[0]
    try:
        return float(result)
    except (TypeError, ValueError):
        raise InputError(f"{show(result)} in 'resps' is no log-likelihood.") from None


def _doc_text(doc: Any, *names: str) -> str | None:
    return next((text.strip() for name in names if isinstance(text := at(doc, name), str) and text.strip()), None)


def _question(sample: _Sample) -> dict[str, Any]:
    """The text, its passage and the history. The history is None where the prompt cannot be parted into turns."""
    question = _doc_text(sample.doc, *NAMES["text"], "goal", "ctx")
    if question is None:
        return {"text": sample.prompt, "history": []}
    passage = _doc_text(sample.doc, *NAMES["context"], "support")
    is_chat = isinstance(sample.prompt, list)
    prompt = sample.prompt[-1]["content"] if is_chat else sample.prompt
    if passage and (passage in question or (prompt and passage not in prompt)):
        passage = None
    start = min(prompt.rfind(part) for part in (question, passage) if part)
    history = sample.prompt[:-1] if is_chat else [] if not prompt else None if start < 0 else _turns(prompt, start)
    return {"text": question, "context": passage, "history": history}


def _turns(prompt: str, start: int) -> list[dict[str, str]] | None:
    """The description and demonstrations before `start`, told apart by the headings that frame the question."""
    asks = re.search(rf"^{_HEADING}\s*\Z", prompt[:start], re.MULTILINE)
    before = prompt[: asks.start() if asks else start]
    answers = re.search(rf"\n{_HEADING}(?= *\Z)", prompt[start:])
    if not before.strip():
        return []
    if not answers or not before.endswith("\n"):  # as under a chat template
        return None
    opening = f"\n{asks[0].strip()}" if asks else "\n\n"
    *pieces, last = f"\n\n{before}".split(answers[0])
    turns = []
    for index, piece in enumerate(pieces):
        earlier, found, asked = piece.partition(opening) if index else piece.rpartition(opening)
        if not found:
            return None
        turns += [("assistant" if index else "system", earlier), ("user", asked)]
    turns.append(("assistant" if pieces else "system", last))
    return [{"role": role, "content": text.strip()} for role, text in turns if text.strip() or role != "system"]


def _lettered_choices(sample: _Sample) -> list[str]:
    """What the letters stand for: the prompt's last list from A on, as the document spells it if it has the list."""
    prompt = sample.prompt[-1]["content"] if isinstance(sample.prompt, list) else sample.prompt
    question = _doc_text(sample.doc, *NAMES["text"])
    shown: list[str] = []
    for letter, choice in _LETTERED.findall(prompt.rpartition(question)[2] if question else ""):
        if ascii_uppercase.index(letter) == len(shown):
            shown.append(choice)
    given = at(sample.doc, "choices.text", "choices", "options")
    texts = [cells.text(choice) or "" for choice in given] if isinstance(given, list) and _are_texts(given) else []
    are_letters = all(map(_LETTER.fullmatch, texts))
    if len(shown) > 1 and (are_letters or len(texts) != len(shown) or not all(map(str.startswith, texts, shown))):
        return shown
    return [] if are_letters else texts


def _are_texts(values: list[Any]) -> bool:
    return not any(isinstance(value, list | Mapping) for value in values)


def _written(sample: _Sample) -> dict[str, Any]:
    target = cells.structure(sample.target)
    target = target if isinstance(target, list) and all(isinstance(part, str) for part in target) else sample.target
    if at(sample.doc, "instruction_id_list") is not None:  # IFEval has no answers, and logs a target of 0
        target = None
    fields = {"response": cells.verbatim(at(sample.outputs, "0")) or "", "answers": target}
    letter = _LETTER.fullmatch(target.strip()) if isinstance(target, str) else None
    if letter and ascii_uppercase.index(letter[1]) < len(choices := _lettered_choices(sample)):
        return fields | {"choices": choices, "answers": [choices[ascii_uppercase.index(letter[1])]]}
    return fields


def _scored(sample: _Sample, by_length: bool) -> dict[str, Any]:
    """A multiple-choice sample. With `by_length`, likelihoods are divided by the choice's length, as for acc_norm."""
    options = sample.continuations
    lengths = [max(len(option), 1) if by_length else 1 for option in options]
    scores = [score / length for score, length in zip(sample.outputs, lengths, strict=True)]
    picked, right = scores.index(max(scores)), _right_options(sample)
    choices = options
    if [_LETTER.sub(r"\1", option) for option in options] == list(ascii_uppercase[: len(options)]):
        choices = lettered if len(lettered := _lettered_choices(sample)) == len(options) else options
    return {
        "choices": [choice for choice in choices if choice],  # TruthfulQA has a few that are blank
        "answers": [choices[index] for index in right],
        "response": options[picked],
        "label": picked in right,
    }


def _right_options(sample: _Sample) -> list[int]:
    options = sample.continuations
    flags = at(sample.doc, "mc2_targets.labels")
    if [cells.text(choice) or "" for choice in at(sample.doc, "mc2_targets.choices") or ()] == options:
        return [index for index, flag in enumerate(flags or ()) if cells.flag(flag)]  # its target is always 0
    target = cells.structure(sample.target)
    right = []
    for each in map(cells.text, target if isinstance(target, list) else [sample.target]):
        # The harness takes digits for a position, even where the choices are numbers.
        readings = (list(map(str, range(len(options)))), options, list(ascii_uppercase[: len(options)]))
        index = next((names.index(each) for names in readings if each in names), None)
        if index is None:
            raise InputError(f"the target {show(each)} is none of the choices {listing(options)}.")
        right.append(index)
    return right
