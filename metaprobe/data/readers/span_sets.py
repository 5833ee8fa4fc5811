"""Where the public sets of replies with marked errors keep their spans."""

from collections.abc import Mapping
from typing import Any

from metaprobe.data.readers import cells
from metaprobe.data.readers.nested import at, cell, objects
from metaprobe.data.readers.records import Row, key

Cells = dict[str, Any]


def _nested(row: Cells, column: str) -> Any:
    return cell(Row(0, "", row), column)


def _unlabelled(row: Cells, reply_column: str) -> list[dict[str, Any]]:
    return [{"start": 0, "end": len(cells.verbatim(row.get(key(reply_column))) or ""), "wrong": None}]


def halueval(row: Cells) -> Any:
    """A few replies are flagged with no span."""
    spans = _nested(row, "hallucination_spans")
    return spans or (_unlabelled(row, "chatgpt_response") if cells.flag(row.get("hallucination")) else [])


def ragtruth(row: Cells) -> list[dict[str, Any]]:
    labels = objects(_nested(row, "labels"), "labels")
    return [{name: at(label, name) for name in ("start", "end", "text")} for label in labels]


def faithbench(row: Cells) -> list[dict[str, Any]]:
    """An error is what any annotator called "Unwanted"."""
    return [
        {"start": at(note, "summary_start"), "end": at(note, "summary_end"), "text": at(note, "summary_span")}
        for note in objects(_nested(row, "annotations") or [], "annotations")
        if "unwanted" in str(at(note, "label")).lower() and at(note, "summary_start", "summary_span") is not None
    ]


def factcheck(row: Cells) -> list[dict[str, Any]]:
    """A sentence that states no fact is labelled "NA"."""
    sentences = _nested(row, "sentences") or []
    listed = [part for part in sentences.values() if part] if isinstance(sentences, Mapping) else sentences
    return [
        {"text": at(sentence, "text"), "correct": at(sentence, "sentence_factuality_label")}
        for sentence in objects(listed, "sentences")
    ]
