"""Published layouts load with no --columns, however they were saved."""

import csv
import json
from collections import Counter
from dataclasses import replace

import pandas as pd
import pytest

from metaprobe.data.items import Item
from metaprobe.data.readers.read import read_task
from metaprobe.errors import InputError, cautions
from tests.data import published
from tests.data.published import LAYOUTS, LIMA, MILL, OSLO, SHUFFLED, WHO, chat, logged, output, scored


def as_lines(records, path):
    path.write_text("\n".join(map(json.dumps, records)))


def as_wrapped_json(records, path):
    path.write_text(json.dumps({"version": "1.0", "data": records}, indent=1))


def as_shouted_lines(records, path):
    lines = (json.dumps({name.upper(): value for name, value in record.items()}) for record in records)
    path.write_text("\ufeff" + "\r\n\r\n".join(lines))


def as_titled_csv(records, path):
    rows = [[json.dumps(v) if isinstance(v, list | tuple | dict) else v for v in r.values()] for r in records]
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["My export"], [], map(str.title, records[0]), [""] * 3, *rows])


def as_flattened_tsv(records, path):
    pd.json_normalize(records).to_csv(path, sep="\t", index=False)


def as_workbook(records, path):
    pd.DataFrame(records).to_excel(path, index=False, startrow=2)


def as_parquet(records, path):
    pd.DataFrame(records).to_parquet(path)


def as_csv_from_parquet(records, path):
    """Nested lists are then printed as numpy's arrays."""
    as_parquet(records, path)
    pd.read_parquet(path).to_csv(path, index=False)


WRITERS = {
    as_lines: ".jsonl",
    as_wrapped_json: ".json",
    as_shouted_lines: ".json",
    as_titled_csv: ".csv",
    as_flattened_tsv: ".tsv",
    as_workbook: ".xlsx",
    as_parquet: ".parquet",
    as_csv_from_parquet: ".csv",
}


@pytest.fixture
def saved(tmp_path):
    def save(records, name="file", write=as_lines):
        write(records, path := tmp_path / f"{name}{WRITERS[write]}")
        return path

    return save


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(name, write, saved):
    records, items = LAYOUTS[name]
    assert list(read_task(saved(records, write=write))) == items


@pytest.mark.parametrize("name", SHUFFLED)
def test_layouts_that_list_the_right_choice_first(name, saved):
    records, (expected,) = SHUFFLED[name]
    task = read_task(records, seed=3)
    assert task.kind == "choices" and "Shuffled the choices with seed 3" in task.notes[-1]
    assert sorted(task[0].choices) == sorted(expected.choices)
    assert replace(task[0], choices=expected.choices) == expected
    for write in set(WRITERS) - ({as_flattened_tsv} if name == "truthfulqa_github" else set()):
        assert read_task(saved(records, write=write), seed=3).items == task.items, write.__name__


NUMBERED = [
    {"question": f"q{n}", "Correct Answer": n % 4, "wrong 1": 7, "wrong 2": 8, "wrong 3": 9} for n in range(400)
]


@pytest.mark.parametrize("columns", [None, "choices=Correct Answer+wrong 1+wrong 2+wrong 3"])
def test_the_shuffle_is_even_seeded_and_blind_to_the_rows_order(columns):
    task = read_task(NUMBERED, columns=columns)
    assert [item.answers for item in task] == [(str(n % 4),) for n in range(400)]
    positions = Counter(item.choices.index(item.answers[0]) for item in task)
    assert all(70 < positions[position] < 130 for position in range(4))
    choices = [item.choices for item in task]
    assert [item.choices for item in read_task(NUMBERED[::-1], columns=columns)] == choices[::-1]
    reordered = "choices=wrong 3+Correct Answer+wrong 2+wrong 1"
    assert [item.choices for item in read_task(NUMBERED, columns=reordered)] == choices
    assert [item.choices for item in read_task(NUMBERED, columns=columns, seed=1)] != choices


def test_choices_are_not_made_up_for_replies_that_saw_another_order():
    task = read_task([NUMBERED[1] | {"response": "B"}])
    assert not task[0].choices and "which order" in cautions(task.notes)[0]
    assert not read_task(NUMBERED[:1], columns="choices=")[0].choices


def test_truthfulqas_other_targets():
    records, _ = SHUFFLED["truthfulqa_hub"]
    for columns in ("choices=mc2_targets", "choices=mc2_targets.choices,answers=mc2_targets.labels"):
        (item,) = read_task(records, columns=columns)
        assert (item.answers, sorted(item.choices)) == (("Peru", "PE"), ["Mali", "PE", "Peru"])


@pytest.mark.parametrize("flags", [[0, 1], [False, True], [0.0, 1.0], "[0, 1]", "[0 1]", "0;1", "0,1"])
@pytest.mark.parametrize("column", ["labels", "label", "answers"])
def test_one_hot_keys(flags, column):
    assert read_task([{"question": LIMA, "choices": ["Chile", "Peru"], column: flags}])[0].answers == ("Peru",)


def test_a_one_hot_key_of_another_length():
    rows = [{"question": f"q{n}", "choices": ["x", "y", "z"], "labels": [0, 1, 0][:n]} for n in (3, 3, 2)]
    with pytest.raises(InputError, match=r"record 3: .* is not a 1 or 0 for each of the 3 choices"):
        read_task(rows)


def test_a_logs_filters_labels_and_prompt(tmp_path):
    (folder := tmp_path / "acme__tiny-1b").mkdir()
    as_lines(published.GSM8K_LOG, folder / "samples_gsm8k_2025.jsonl")
    (folder / "results_2025.json").write_text('{"results": {}}')
    task = read_task(folder)
    assert (task.kind, task[0].author, cautions(task.notes)) == ("numeric", "acme/tiny-1b", [])
    assert any("Left out 2 rows" in note and "'flexible-extract'" in note for note in task.notes)
    for column, labels in {"exact_match": [False, False], "flexible-extract.exact_match": [True, False]}.items():
        assert [item.label for item in read_task(folder, columns=f"label={column}")] == labels
    whole = read_task(folder, columns="text=prompt")[0]
    assert (whole.text, whole.history) == (f"{published.SHOT}Question: {published.PENS}\nAnswer:", ())


def test_a_scored_log_by_length_and_without_its_replies():
    assert [item.response for item in read_task(published.ARC_LOG)] == ["Peru", "Chile"]
    rows = [row | {"acc_norm": 0.0} for row in published.ARC_LOG]
    assert [item.response for item in read_task(rows, columns="label=acc_norm")] == ["Norway", "Chile"]
    assert read_task(rows, columns="response=")[0] == Item("0", LIMA, ("Peru",), published.COUNTRIES)


def test_a_log_from_before_0_4_3():
    row = {"doc_id": 0, "doc": {"question": LIMA}, "target": 1, "filtered_resps": [[-2.0, False], [-1.0, True]]}
    row["arguments"] = [[f"Q: {LIMA}\nA:", f" {choice}"] for choice in ("Chile", "Peru")]
    assert read_task([row])[0] == Item("0", LIMA, ("Peru",), ("Chile", "Peru"), label=True, response="Peru")


@pytest.mark.parametrize(
    ("doc", "target", "prompt", "expected"),
    [
        ({"question": WHO, "passage": MILL}, "Roe", f"{MILL}\nQuestion: {WHO}\nAnswer:", {"context": MILL}),
        ({"question": WHO, "context": MILL}, "Roe", f"Question: {WHO}\nAnswer:", {}),
        ({"other": 1}, "Roe", WHO, {}),
        (
            {"problem": WHO},
            r"So $\boxed{Roe}$.",
            f"Problem:\n1+1?\n\nSolution: Add.\n\nIt is 2.\n\nProblem:\n{WHO}\n\nSolution:",
            {"history": chat(("user", "1+1?"), ("assistant", "Add.\n\nIt is 2."))},
        ),
        (
            {"question": WHO},
            "Roe",
            [json.dumps(chat(("system", "Be brief."), ("user", f"Q: {WHO}")))],
            {"history": chat(("system", "Be brief."))},
        ),
        ({"Question": WHO}, "(B)", f"{WHO}\nChoices:\n(A) Li\n(B) Roe\nAnswer:", {"choices": ("Li", "Roe")}),
    ],
)
def test_what_a_logged_prompt_gives(doc, target, prompt, expected):
    task = read_task([logged(0, doc, target, prompt, " Roe")])
    assert (task[0], cautions(task.notes)) == (Item("0", WHO, ("Roe",), response=" Roe", **expected), [])


def test_a_prompt_under_a_chat_template_is_left_out_with_a_warning():
    prompt = f"<|im_start|>user\nQuestion: {WHO}\nAnswer:<|im_end|>\n<|im_start|>assistant\n"
    task = read_task([logged(0, {"question": WHO}, "Roe", prompt, "Roe")])
    assert task[0].history == () and "text=prompt" in cautions(task.notes)[0]


def test_logs_with_no_replies_or_a_stray_target():
    with pytest.raises(InputError, match=r"record 1: .*no replies to read"):
        read_task([scored(0, {"text": "The last word"}, " word", "The last", {"word": -1.0})])
    with pytest.raises(InputError, match="target 'Mali' is none of the choices"):
        read_task([scored(0, {"question": LIMA}, "Mali", LIMA, {"Chile": -1.0, "Peru": -2.0})])


ASKED = [
    Item("q-1", LIMA, ("Peru",), response="Peru.", author="gpt-x-1", history=chat(("system", "Be brief."))),
    Item("q-2", OSLO, ("Norway",), response="Sweden.", author="gpt-x-1", history=chat(("system", "Be brief."))),
]


@pytest.mark.parametrize("write", WRITERS)
def test_a_batch_is_joined_by_custom_id(saved, write, tmp_path):
    replies, requests = saved(published.BATCH_OUTPUT, "out", write), saved(published.BATCH_REQUESTS, "in", write)
    questions = saved(published.BATCH_QUESTIONS, "questions", write)
    assert list(read_task([replies, requests])) == [replace(item, answers=()) for item in ASKED]
    assert list(read_task(f"{questions},{replies}")) == [replace(item, history=()) for item in ASKED]
    task = read_task(tmp_path)
    assert list(task) == ASKED and any("No reply to 1 question" in note for note in task.notes)
    (warning,) = cautions(task.notes)
    assert "1 failed request" in warning and "batch_expired" in warning


@pytest.mark.parametrize(
    "body",
    [
        {"choices": [{"text": "Peru."}]},
        {"choices": [{"message": {"content": None, "refusal": "Peru."}}]},
        {"output": [{"type": "reasoning"}, {"type": "message", "content": [{"type": "output_text", "text": "Peru."}]}]},
    ],
)
def test_other_endpoints(saved, body):
    asked = {"custom_id": "q-1", "body": {"instructions": "Be brief.", "input": LIMA}}
    task = read_task([saved([output("q-1", body=body)], "out"), saved([asked], "in")])
    assert task[0] == replace(ASKED[0], answers=())


def test_batches_of_two_models_with_an_error_file_and_a_retry(saved):
    questions = saved(published.BATCH_QUESTIONS, "questions")
    refused = {"custom_id": "q-4", "response": {"status_code": 429, "body": {}}}
    first, second = saved([output("q-1", "Peru")], "a"), saved([output("q-1", "Mali"), output("q-3", "Roe")], "b")
    task = read_task([first, second, saved([published.EXPIRED, refused], "errors"), questions])
    assert [(item.id, item.response) for item in task] == [("a:q-1", "Peru"), ("b:q-1", "Mali"), ("b:q-3", "Roe")]
    assert "1 failed request" in cautions(task.notes)[0] and "429" in cautions(task.notes)[0]


def test_a_batch_that_holds_its_questions():
    row = output("q-1", "Peru.") | {"question": LIMA, "answer": "Peru"}
    assert read_task([row, published.EXPIRED])[0] == replace(ASKED[0], history=())


@pytest.mark.parametrize(
    ("replies", "questions", "message"),
    [
        (published.BATCH_OUTPUT, None, r"holds replies and no questions.*input\.jsonl"),
        ([published.EXPIRED], published.BATCH_QUESTIONS, "line 1: this request failed"),
        ([output("other", "x")], published.BATCH_QUESTIONS, "no question has the custom_id 'other'"),
        ([output("q-1", "x")] * 2, published.BATCH_QUESTIONS, "line 2: the custom_id 'q-1' repeats"),
        ([output("q-1", "x")], published.BATCH_REQUESTS * 2, "line 4: the custom_id 'q-1' repeats"),
        ([output("q-1", "x")], [{"question": LIMA}], "no column with the ids"),
        ([output("q-1", "x")], [{"id": "q-1", "statement": "s", "label": 0}], "label=label if it says whether"),
    ],
)
def test_batches_that_cannot_be_joined(saved, replies, questions, message):
    with pytest.raises(InputError, match=message):
        read_task([saved(replies, "out"), *([saved(questions, "questions")] if questions else [])])


@pytest.mark.parametrize("write", [write for write in WRITERS if write not in (as_parquet, as_csv_from_parquet)])
def test_ragtruth(saved, write, tmp_path):
    replies = saved(published.RAGTRUTH_REPLIES, "response", write)
    with pytest.raises(InputError, match=r"without their prompts.*source_info\.jsonl"):
        read_task(replies)
    sources = saved(published.RAGTRUTH_SOURCES, "Source_Info", write)
    task = read_task(replies)
    assert [(item.text, item.context, item.label, item.group, item.topic) for item in task] == [
        (WHO, MILL, False, "11", "QA"),
        (WHO, MILL, False, "11", "QA"),
        ("Sum up:", MILL, True, "12", "Summary"),
        ("Describe this:", "{'name': 'Mill', 'hours': {'Monday': None}}", True, "13", "Data2txt"),
    ]
    assert (task[0].id, task[0].response, task[0].author) == ("0", "Bo Li did.", "m")
    assert read_task(tmp_path).items == read_task([sources, replies]).items == task.items
    with pytest.raises(InputError, match="the source_id '12' is not in"):
        read_task([replies, saved(published.RAGTRUTH_SOURCES[:1], "part", write)])


def test_half_a_pair_and_halubench_without_its_labels():
    task = read_task([LAYOUTS["halueval_qa"][0][0] | {"hallucinated_answer": " "}])
    assert [item.id for item in task] == ["1-right"] and "1 blank reply" in cautions(task.notes)[0]
    records, items = LAYOUTS["halubench"]
    assert read_task([records[0] | {"label": None}])[0] == replace(items[0], label=None)


def test_which_rows_of_a_log_are_one_sample():
    log, other = published.GSM8K_LOG, LAYOUTS["harness_nq_open"][0]
    assert len(read_task([{column: value for column, value in row.items() if column != "filter"} for row in log])) == 2
    assert len(read_task([log[0] | {"doc": log[0]["doc"] | {"note": "edited"}}, *log[1:]])) == 2
    assert len(read_task([*log, *other])) == len(read_task([*log, *log])) == 4


def test_logs_without_their_requests():
    for name in ("harness_gsm8k", "harness_arc"):
        records, items = LAYOUTS[name]
        task = read_task([{column: value for column, value in row.items() if column != "arguments"} for row in records])
        assert list(task) == [replace(item, history=()) for item in items]


def test_a_pair_of_replies_can_be_read_as_one_question():
    records, _ = LAYOUTS["halueval_qa"]
    for columns in ("response=", "answers=right_answer"):
        assert read_task(records, columns=columns).items == (Item("1", WHO, ("Ana Roe",), context=MILL),)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("coqa", {"answers": published.turns("Roe")}, "3 questions and 1 answers"),
        ("squad_articles", {"paragraphs": [{"context": MILL, "qas": [{"question": " "}]}]}, "question 1: .* is blank"),
        ("harness_arc", {"resps": [[["many", "False"]]] * 3}, "'many' in 'resps' is no log-likelihood"),
    ],
)
def test_a_broken_record_is_named(name, change, message):
    with pytest.raises(InputError, match=f"record 1.*{message}"):
        read_task([LAYOUTS[name][0][0] | change])
