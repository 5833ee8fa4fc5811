import json

import pandas as pd
import pytest

import metaprobe as mp
from metaprobe.data.sentences import sentence_ranges
from metaprobe.errors import cautions
from tests.cli.test_data import run

REPLY = "Ilse was born in Ulm. She didn’t marry until 1902."
ULM, YEAR, WHOLE = mp.Span(17, 20), mp.Span(45, 49), mp.Span(0, len(REPLY), None)
FIRST, SECOND = REPLY[:21], REPLY[22:]


def read(**cells):
    return mp.read_task([{"question": "Who is Ilse?", "response": REPLY} | cells])


@pytest.mark.parametrize(
    "cell",
    [
        [[17, 20], [45, 49]],
        "[(17, 20), (45, 49)]",
        "17-20; 45-49",
        ["Ulm", "1902"],
        "ulm | 1902",
        [{"Start": 17, "End": 20, "label": "Hallucinated"}, {"span": "1902", "correct": "no"}],
        [{"start": 17, "end": 20, "text": "Ulm"}, {"start": 47, "end": 51, "text": "1902"}],  # counted in bytes
    ],
)
def test_every_spelling_gives_the_same_spans(cell):
    task = read(spans=cell)
    assert (task[0].spans, cautions(task.notes)) == ((ULM, YEAR), [])


@pytest.mark.parametrize(
    "cells",
    [
        {"sentences": [{"text": FIRST, "label": "supported"}, {"text": SECOND.replace("’", "'"), "label": 0}]},
        {"sentences": [FIRST, SECOND], "sentence_labels": [True, False]},
        {"sentence_labels": "accurate; major_inaccurate"},
        {"labelled_sentences": [[FIRST, "yes"], [SECOND, "no"]]},
    ],
)
def test_labelled_sentences(cells):
    assert read(**cells)[0].spans == (mp.Span(0, 21, False), mp.Span(22, 50, True))


def test_sentences_without_labels_are_no_spans():
    assert read(sentences=[FIRST, SECOND], label=1)[0].spans is None


def test_spans_that_cannot_be_found_are_named_and_leave_the_rest_unlabelled():
    task = read(spans=["Ulm", "Bonn", [60, 70]])
    assert set(task[0].spans) == {ULM, WHOLE}
    (warning,) = cautions(task.notes)
    assert "2 of 3 spans" in warning and "'Bonn' (record 1), characters 60 to 70 (record 1)" in warning
    assert read(sentence_labels=[1, 0, 1])[0].spans == (WHOLE,)
    assert read(spans=[], label=False)[0].spans == (WHOLE,)


def test_a_repeated_substring_labels_only_as_many_as_are_listed():
    def spans(*marked):
        return read(response="In 12 or 1, or 1.", spans=list(marked))[0].spans

    assert spans("1") == (mp.Span(9, 10), mp.Span(15, 16, None))
    assert spans("1", "1") == (mp.Span(9, 10), mp.Span(15, 16))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"spans": [{"start": 17, "end": 20, "label": 1}]}, "may mean that it is right or that it is wrong"),
        ({"spans": [{"from": 17}]}, "neither a 'start'"),
        ({"spans": [[1.5, 3]]}, "not a character's index"),
        ({"sentences": [FIRST], "sentence_labels": [1, 0]}, "1 sentences and 2 labels"),
    ],
)
def test_what_is_ambiguous_or_malformed_is_refused(cells, message):
    with pytest.raises(mp.InputError, match=f"record 1.*{message}"):
        read(**cells)


def test_items_made_in_python_take_ranges_and_substrings():
    item = mp.Item("a", "Who is Ilse?", response=REPLY, spans=[(17, 20), "1902"])
    assert mp.read_task([item])[0].spans == (ULM, YEAR)
    with pytest.raises(mp.InputError, match="no response"):
        mp.read_task([mp.Item("a", "Who?", spans=["x"])])


NOTE = {"summary_start": 17, "summary_end": 20, "summary_span": "Ulm"}
PUBLISHED = {
    "mushroom": (
        {"id": "a", "model_input": "Who?", "model_output_text": REPLY, "model_id": "m", "hard_labels": [[17, 20]]},
        (ULM,),
    ),
    "halueval": (
        {"user_query": "Who?", "chatgpt_response": REPLY, "hallucination": "yes", "hallucination_spans": ["Ulm"]},
        (ULM,),
    ),
    "faithbench": (
        {
            "sample_id": 0,
            "source": "Ilse was born in Bonn.",
            "summary": REPLY,
            "annotations": [
                NOTE | {"label": ["Unwanted", "Unwanted.Intrinsic"]},
                {"summary_start": 45, "summary_end": 49, "summary_span": "1902", "label": ["Benign"]},
            ],
            "metadata": {"summarizer": "m"},
        },
        (ULM,),
    ),
    "factcheck": (
        {
            "prompt": "Who?",
            "response": REPLY,
            "response_factuality": False,
            "sentences": {
                "sentence1": {"text": FIRST, "sentence_factuality_label": False},
                "sentence2": {"text": SECOND, "sentence_factuality_label": "NA"},
            },
        },
        (mp.Span(0, 21), mp.Span(22, 50, None)),
    ),
    "ragtruth": (
        {"source_id": "1", "prompt": "Who?", "response": REPLY, "labels": [{"start": 17, "end": 20, "text": "Ulm"}]},
        (ULM,),
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_layouts_as_json_as_csv_and_as_printed(name, tmp_path):
    record, spans = PUBLISHED[name]
    (tmp_path / "a.json").write_text(json.dumps({"samples": [record]} if name == "faithbench" else record))
    pd.DataFrame([record]).rename(columns=str.upper).to_csv(tmp_path / "a.csv", sep=";", index=False)
    (tmp_path / "b.jsonl").write_bytes(run(tmp_path / "a.json").stdout_bytes)
    for file in ("a.json", "a.csv", "b.jsonl"):
        (item,) = mp.read_task(tmp_path / file)
        assert (item.response, item.spans) == (REPLY, spans)


def test_sentences():
    text = ' Dr. J. Ulm left, e.g. by boat. He said "Go." 3.5 is odd!\n\n1. One\n2. Two. 好。Its sign is W. Its end'
    assert [text[a:b] for a, b in sentence_ranges(text)] == [
        "Dr. J. Ulm left, e.g. by boat.",
        'He said "Go."',
        "3.5 is odd!",
        "1. One",
        "2. Two.",
        "好。",
        "Its sign is W.",
        "Its end",
    ]
