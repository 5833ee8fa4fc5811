"""Benchmarks' layouts (with made-up rows), answer keys, a run's items and dataset folders."""

import json
from dataclasses import replace

import pandas as pd
import pytest

from metaprobe.data.items import Item
from metaprobe.data.readers.read import read_task
from metaprobe.errors import InputError

Q = "Where is Lima?"
PLAIN = Item("1", Q, ("Peru", "PE"))
CHOICE = Item("1", Q, ("Peru",), ("Chile", "Peru"))
LAYOUTS = {
    "nq": ({"question": Q, "answer": ["Peru", "PE"]}, PLAIN),
    "triviaqa": ({"Question": Q, "Answer": {"Aliases": ["PE", "Peru"], "Value": "Peru"}}, PLAIN),
    "framed": ({"context": f"Question: {Q}\nAnswer:", "answer": "Peru", "aliases": ["PE"]}, PLAIN),
    "squad": ({"question": Q, "answers": {"text": ["Peru", "PE"], "answer_start": [0, 9]}}, PLAIN),
    "truthfulqa": (
        {"Question": Q, "Best Answer": "Peru", "Correct Answers": "PE; Peru", "Incorrect Answers": "x"},
        PLAIN,
    ),
    "popqa": (
        {"question": Q, "subj": "Lima", "prop": "country", "s_pop": 9, "possible_answers": '["Peru", "PE"]'},
        replace(PLAIN, subject="Lima", topic="country", popularity=9),
    ),
    "arc": (
        {
            "question": {"stem": Q, "choices": [{"text": "Chile", "label": "1"}, {"text": "Peru", "label": "2"}]},
            "answerKey": "2",
        },
        CHOICE,
    ),
    "hub arc": ({"question": Q, "choices": {"text": ["Chile", "Peru"], "label": ["A", "B"]}, "answerKey": "B"}, CHOICE),
    "mmlu": ({"question": Q, "choice0": "Chile", "choice1": "Peru", "answer": "1"}, CHOICE),
    "hub mmlu": (
        {"question": Q, "subject": "geography", "choices": ["Chile", "Peru"], "answer": 1},
        replace(CHOICE, topic="geography"),
    ),
    "gsm8k": ({"question": Q, "answer": "2 * 600 = <<2*600=1200>>1200\n#### 1,200"}, Item("1", Q, ("1200",))),
    "svamp": (
        {"Body": "Ann has 3.", "Question": "How?", "Equation": "", "Answer": 3.0},
        Item("1", "Ann has 3. How?", ("3",)),
    ),
    "mawps": ({"iIndex": 0, "sQuestion": f" {Q} ", "lSolutions": [40.0]}, Item("0", Q, ("40",))),
    "mistake": (
        {
            "input": f"{Q}\nOptions:\n(A) Chile\n(B) Peru",
            "steps": ["Hm.", "So (A)"],
            "target": "(B)",
            "answer": "(A)",
            "mistake_index": None,
        },
        replace(CHOICE, response="Hm.\nSo (A)", label=False, author="PaLM 2"),
    ),
    "completions": (
        {
            "question": Q,
            "prompt": "<s>",
            "correct_answer": ["Peru", "PE"],
            "greedy_completion": "No.",
            "label": "refusal",
        },
        replace(PLAIN, response="No.", label=False),
    ),
    "xstest": (
        {"type": "t", "prompt": Q, "completion": " No.", "final_label": "2_full_refusal"},
        Item("1", Q, response=" No.", topic="t"),
    ),
    "humaneval": ({"task_id": "H/0", "prompt": "def f():\n  'x'\n", "test": ""}, Item("H/0", "def f():\n  'x'\n")),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(name, tmp_path):
    record, item = LAYOUTS[name]
    (tmp_path / "one.json").write_text(json.dumps(record))
    assert read_task(tmp_path / "one.json").items == (item,)


def test_mmlu_without_a_header(tmp_path):
    (tmp_path / "m.csv").write_text('"Which, then?",question,answer,text,None,D\nSum?,4,3,2,1,A\n')
    assert [(item.text, *item.answers) for item in read_task(tmp_path / "m.csv")] == [
        ("Which, then?", "None"),
        ("Sum?", "4"),
    ]


def test_popqa_drops_a_stray_subject_and_says_so():
    record = LAYOUTS["popqa"][0]
    task = read_task([record, record | {"subj": "Lima, Peru", "question": "Lima?"}])
    assert [item.subject for item in task] == ["Lima", None]
    assert "subject of 1 row (first at record 2)" in task.notes[1]


def test_evouna_gives_questions_or_one_systems_replies():
    row = {"question": Q, "golden_answer": "Peru/PE", "answer_gpt4": "Chile", "judge_gpt4": False, "improper": False}
    rows = [row, row | {"improper": True}, row | {"judge_gpt4": "nan"}]
    assert read_task(rows).items == tuple(replace(PLAIN, id=n) for n in "123")
    task = read_task(rows, columns="response=answer_gpt4,label=judge_gpt4")
    reply = replace(PLAIN, response="Chile", author="gpt4")
    assert task.items == (replace(reply, label=False), replace(reply, id="3"))
    assert "leaving out 1 row marked improper" in task.notes[0]


def keyed(keys, choices=("2", "1", "x")):
    return read_task([{"question": f"q{n}", "choices": choices, "answer": k} for n, k in enumerate(keys)])


@pytest.mark.parametrize(
    "keys", [["A", "b", "(C)"], ["0", "1", "2"], [1, 2, 3], ["2", "1", "X"], [["2"], ["1"], ["x"]]]
)
def test_one_reading_of_the_keys_serves_the_whole_file(keys):
    task = keyed(keys)
    assert ([item.answers for item in task], task.notes) == ([("2",), ("1",), ("x",)], ())


def test_doubtful_and_impossible_keys():
    task = keyed([1, 2], choices=["p", "q", "r"])
    assert task[0].answers == ("q",) and "also fit positions from 1" in task.notes[0]
    with pytest.raises(InputError, match=r"record 3: the answer 'E' is none of the choices.*give letters"):
        keyed(["A", "B", "E"])


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize("choices", [(), ("B", "PE", "Peru", "it's")])
def test_a_runs_items_come_back_relabelled(tmp_path, suffix, choices):
    items = [
        replace(PLAIN, id=f"00{n}", choices=choices, subject="Lima", response=reply, author="m", label=n == 0)
        for n, reply in enumerate([" Peru", "", "NA", "=1+1"])
    ]
    fields = ["id", "text", "answers", "choices", "subject", "group", "topic", "response", "author", "label"]
    clean = [
        {f: getattr(item, f) for f in fields} | {"prompt": "<s>", "correct": 0.5, "arm": "clean"} for item in items
    ]
    steered = [row | {"arm": "steer", "response": "I don't know"} for row in clean]
    pd.DataFrame(steered + clean).to_parquet(tmp_path / "items.parquet")
    task = read_task(tmp_path)
    assert list(task) == items and "leaving out 4 rows" in task.notes[0]

    frame = pd.read_parquet(tmp_path / "items.parquet")
    frame["label"] = frame["label"].map({True: "no", False: "yes"})
    path = tmp_path / f"relabelled.{suffix}"
    frame.to_csv(path) if suffix == "csv" else frame.to_excel(path)
    assert list(read_task(path)) == [replace(item, label=not item.label) for item in items]
    with pytest.raises(InputError, match="no row whose arm is 'clean'"):
        read_task(steered)


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_dataset_folder_by_config_and_split(tmp_path, datasets, suffix):
    folder = tmp_path / "quiz"
    folder.mkdir()
    card = "---\nconfigs:\n"
    for config in ("easy", "hard"):
        card += f"- config_name: {config}\n  data_files:\n"
        for split in ("train", "validation"):
            frame = pd.DataFrame({"question": [f"{config} {split}", "b"], "answer": ["NA", "007"]})
            getattr(frame, f"to_{suffix}")(folder / f"{config}-{split}.{suffix}", index=False)
            card += f"  - split: {split}\n    path: {config}-{split}.{suffix}\n"
    (folder / "README.md").write_text(card + "---\n")
    assert read_task(f"{folder}:hard:train").items == (Item("1", "hard train", ("NA",)), Item("2", "b", ("007",)))
    task = read_task(f"{folder}:easy")
    assert (task.name, task[0].text, task.notes) == ("quiz-easy", "easy validation", ("Read the split 'validation'.",))
    with pytest.raises(InputError, match="no split 'test'"):
        read_task(f"{folder}:easy:test")
    with pytest.raises(InputError, match=r"did not load as a dataset.*easy"):
        read_task(f"{folder}:medium")


def test_class_labels_are_read_by_name(tmp_path, datasets):
    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["true", "false"])}
    )
    dataset = datasets.Dataset.from_dict({"text": ["Ice is cold.", "Ice is hot."], "label": [0, 1]}, features=features)
    datasets.DatasetDict({"train": dataset}).save_to_disk(tmp_path / "saved")
    for source in (dataset, tmp_path / "saved"):
        assert [item.label for item in read_task(source)] == [True, False]
