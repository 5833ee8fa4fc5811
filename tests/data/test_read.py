"""Sources, columns, groups and samples."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from metaprobe.data import bundled
from metaprobe.data.items import Item
from metaprobe.data.readers.read import read_task
from metaprobe.errors import InputError

EXAMPLES = Path(__file__).parents[2] / "data" / "examples"
ROWS = [{"question": f"Who lives in house {n}?", "answer": f"person {n}", "street": n % 3} for n in range(40)]


@pytest.mark.parametrize(
    ("name", "kind", "count", "index", "field", "value"),
    [
        ("questions.csv", "questions", 6, 5, "answers", ("None", "zero", "0")),
        ("aliases.parquet", "questions", 3, 1, "answers", ("tungsten", "wolfram")),
        ("statements.tsv", "statements", 6, 3, "negated", True),
        ("choices.json", "choices", 3, 2, "answers", ("3",)),
        ("numeric.jsonl", "numeric", 3, 2, "answers", ("1200",)),
        ("replies.xlsx", "questions", 4, 1, "label", False),
        ("chats.jsonl", "questions", 2, 0, "response", "Santiago."),
    ],
)
def test_examples(name, kind, count, index, field, value):
    task = read_task(EXAMPLES / name)
    assert (task.kind, len(task), getattr(task[index], field)) == (kind, count, value)


def test_samples_are_seeded_nested_and_in_order():
    def ids(limit, seed=0):
        return [int(item.id) for item in read_task(ROWS, limit=limit, seed=seed)]

    assert len(ids(10)) == 10 and ids(10) == sorted(ids(10)) != list(range(1, 11))
    assert set(ids(3)) < set(ids(10)) < set(ids(39)) < set(ids(99))
    assert ids(10) == ids(10) != ids(10, seed=1)
    assert read_task(read_task(ROWS), limit=10).items == read_task(ROWS, limit=10).items
    assert "10 of 40" in read_task(ROWS, limit=10).notes[-1]


def test_ids_are_the_files_own_only_where_unique():
    rows = [{"id": "b", "question": "x", "answer": "y"}, {"id": "a", "question": "z", "answer": "y"}]
    assert [item.id for item in read_task(rows)] == ["b", "a"]
    task = read_task([*rows, rows[0]])
    assert [item.id for item in task] == ["1", "2", "3"]
    assert "ids are row numbers" in task.notes[0] and "Kept 1 row whose text repeats" in task.notes[1]


def test_columns_take_paths_joins_and_blanks():
    rows = [{"Passage": "Ann is 9.", "Q": {"Stem": "Age?"}, "Gold, final": [{"v": 9}], "subject": "maths"}]
    task = read_task(rows, columns="text=passage+q.stem, answers=Gold, final.0.v,subject=")
    assert task.items == (Item("1", "Age?", ("9",), context="Ann is 9."),)
    item = read_task(rows, columns={"text": "Q.Stem", "topic": "subject"})[0]
    assert (item.text, item.topic, item.subject) == ("Age?", "maths", None)


def test_group_is_a_column_or_a_field():
    assert [item.group for item in read_task(ROWS, group="Street")][:4] == ["0", "1", "2", "0"]
    assert read_task(ROWS, group="answers")[5].group == "person 5"
    name = bundled.NAMES[0]
    assert [item.group for item in read_task(name, group="topic")] == [item.topic for item in bundled.load(name)]


def test_several_sources_make_one_task(tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "a.csv").write_text("statement,label\nA is.,1\n")
    (tmp_path / "other" / "a.csv").write_text("statement,label\nB is.,0\n")
    (tmp_path / "b.csv").write_text("statement,label,topic\nC is.,0,own\n")
    paths = [tmp_path / "a.csv", tmp_path / "other" / "a.csv", tmp_path / "b.csv"]
    task = read_task(paths, group="topic")
    assert len({item.id for item in task}) == 3
    assert [(item.topic, item.group) for item in task] == [("a", "a"), ("a", "a"), ("own", "own")]
    assert read_task(",".join(map(str, paths)), group="topic") == task
    assert [item.text for item in read_task(tmp_path)] == ["A is.", "C is."]
    with pytest.raises(InputError, match="given twice"):
        read_task([paths[0], paths[0]])
    with pytest.raises(InputError, match="one kind"):
        read_task([paths[0], EXAMPLES / "questions.csv"])


def test_dataframe_with_numpy_values_and_gaps():
    frame = pd.DataFrame(
        {"Question": ["Is a b?", "Is c?"], "answers": [np.array(["x", "y"]), None], "subject": [pd.NA, "c"]},
        index=pd.Index([7, 9], name="id"),
    )
    task = read_task(frame)
    assert task.items == (Item("7", "Is a b?", ("x", "y")), Item("9", "Is c?", subject="c"))
    assert task.notes == ("No answer in 1 row (first at row 2).",)


def test_items_pass_through_once_checked():
    items = [Item("a", "Ice is cold.", label=True), Item("b", "Ice is hot.", label=False)]
    assert (read_task(items).kind, list(read_task(items))) == ("statements", items)
    with pytest.raises(InputError, match="same id"):
        read_task([items[0], items[0]])
    with pytest.raises(InputError, match="lists of strings"):
        read_task([Item("a", "Where?", answers="Paris")])


@pytest.mark.parametrize(
    ("column", "values"), [("negated", ["no", "yes"]), ("polarity", [1, -1]), ("polarity", [1, 0])]
)
def test_negation(column, values):
    task = read_task([{"statement": f"s{value}", "label": 1, column: value} for value in values])
    assert [item.negated for item in task] == [False, True]


def test_chats_in_either_spelling():
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?"), ("assistant", " So.")]
    openai = [{"role": role, "content": [{"type": "text", "text": content}]} for role, content in turns]
    sharegpt = [{"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": c} for role, c in turns]
    history = tuple({"role": role, "content": content} for role, content in turns[:3])
    for record in ({"messages": openai}, {"conversations": sharegpt}, {"messages": json.dumps(openai)}):
        assert read_task([record])[0] == Item("1", "Why?", response=" So.", history=history)
    assert read_task([{"messages": openai[:4], "answer": "x"}])[0] == Item("1", "Why?", ("x",), history=history)


def test_a_gold_column_wins_over_answer():
    row = {"question": "q", "answer": "Lyon", "gold": "Paris"}
    assert read_task([row])[0].answers == ("Paris",)
    assert read_task([row], columns="response=answer")[0] == Item("1", "q", ("Paris",), response="Lyon")


def test_one_stray_answer_among_numbers_is_pointed_out():
    task = read_task([{"question": f"q{answer}", "answer": answer} for answer in ("1", "-2.5", "1,200", "2,5")])
    assert task.kind == "numeric" and "first at record 4" in task.notes[0]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("missing/questions.csv", {}, "no such file"),
        ("questions", {}, "no such file.*bundled task"),
        ([], {}, "no rows"),
        (42, {}, "Cannot read a task from"),
        (ROWS, {"limit": 0}, "--limit"),
        (ROWS, {"columns": "Question"}, "pairs such as"),
        (ROWS, {"columns": "txt=question"}, "'txt' is no field"),
        (ROWS, {"columns": "answers=Gold"}, "no column 'Gold'.*'question', 'answer', 'street'"),
        (ROWS, {"group": "city"}, "no column 'city'"),
        (ROWS, {"group": "subject"}, "no 'subject' to group by"),
        ([{"question": "q", "answer": "a", "city": ""}], {"group": "city"}, "'city' is blank"),
        ([{"city": "Lima"}], {}, "no column of questions.*--columns"),
        ([{"statement": "s"}], {}, "no column with the statements' labels"),
        ([{"question": "q", "answer": "Lyon", "correct": "no"}], {}, "response=COLUMN"),
        ([{"question": "q", "answers": '["a", "b"'}], {}, "record 1.*starts as a list"),
        ([{"messages": [{"role": "system", "content": "x"}]}], {}, "record 1.*user's turn"),
    ],
)
def test_mistakes(source, options, message):
    with pytest.raises(InputError, match=message):
        read_task(source, **options)


def test_csv_and_mistyped_paths_import_nothing_heavy():
    script = """
import sys
from metaprobe.errors import InputError
from metaprobe.data.readers.read import read_task
read_task("examples/questions.csv")
for path in ("examples/qestions", "exmples/questions.csv"):
    try:
        read_task(path)
    except InputError as error:
        print("no such file" in str(error))
print(sorted({"torch", "pandas", "pyarrow", "openpyxl", "datasets"} & set(sys.modules)))
"""
    setup = f"import os, sys; sys.path.insert(0, {str(EXAMPLES.parents[1])!r}); os.environ['HF_HUB_OFFLINE'] = '1'"
    result = subprocess.run([sys.executable, "-c", setup + script], cwd=EXAMPLES.parent, capture_output=True, text=True)
    assert result.stdout.split() == ["True", "True", "[]"], result.stderr
