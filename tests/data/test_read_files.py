"""Files as people save them, bad rows and limits."""

import gzip
import json
import random

import openpyxl
import pandas as pd
import pytest

from metaprobe.data.items import Item
from metaprobe.data.readers import records
from metaprobe.data.readers.read import read_task
from metaprobe.errors import InputError


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


ITEMS = (Item("1", "Code, of Namibia?", ("NA",)), Item("2", "Zürich's spy?", ("007",)), Item("3", "Moons?", ("None",)))
RECORDS = [{"question": item.text, "answer": item.answers[0]} for item in ITEMS]
CSV = 'question,answer\n"Code, of Namibia?",NA\nZürich\'s spy?,007\nMoons?,None\n'
SEMICOLONS = "QUESTION;Answer\r\nCode, of Namibia?;NA\r\n;\r\n\r\nZürich's spy?;007\r\nMoons?;None"
LINES = "\n".join(map(json.dumps, RECORDS))
FORMS = {
    "plain.csv": CSV,
    "bom.CSV": "\ufeff" + SEMICOLONS,
    "title.csv": "Question\nExported on 3 May, by hand, unsorted\n\n" + SEMICOLONS,
    "mac.csv": CSV.replace("\n", "\r"),
    "padded.csv": ' answer , question\nNA , "Code, of Namibia?"\n007, Zürich\'s spy? \nNone, Moons?\n',
    "joined.csv": CSV.replace("Moons", "question,answer\nMoons"),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "tabs.txt": SEMICOLONS.replace(";", "\t"),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "lines.json": LINES,
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"authors": [{"name": "x"}], "data": {"rows": RECORDS}}),
    "by_id.json": json.dumps(dict(enumerate(RECORDS, 1))),
    "pandas.json": pd.DataFrame(RECORDS).to_json(),
    "columns.json": json.dumps(pd.DataFrame(RECORDS).to_dict("list")),
    "table.parquet": pd.DataFrame(RECORDS).to_parquet(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_items(saved, name):
    assert read_task(saved(name, FORMS[name])).items == ITEMS


def test_awkward_text_survives_what_pandas_writes(tmp_path):
    rng = random.Random(0)
    pieces = ["a", "é", " b", ",", ";", "|", '"', "'", "\n", "\t", "\\", "NA", "[", "]", "\u2028", "=1"]

    def words():
        return f"{rng.choice(['x', '=', '[', '0'])}{''.join(rng.choices(pieces, k=5))}y"

    rows = [{"text": f"q{words()}", "answers": [words(), f"z{words()}"], "response": f" {words()}"} for _ in range(60)]
    expected = tuple(
        Item(str(n), r["text"], tuple(r["answers"]), response=r["response"]) for n, r in enumerate(rows, 1)
    )
    pd.DataFrame(rows).to_parquet(tmp_path / "t.parquet")
    for frame in (pd.DataFrame(rows), pd.read_parquet(tmp_path / "t.parquet")):  # lists, then numpy arrays
        for separator in ",;\t":
            frame.to_csv(tmp_path / "t.csv", sep=separator)
            assert read_task(tmp_path / "t.csv").items == expected
        frame.to_excel(tmp_path / "t.xlsx")
        assert read_task(tmp_path / "t.xlsx").items == expected


def test_label_spellings(saved):
    words = ["1", "0", "TRUE", "false", "Yes", "no", "1.0", "0,00"]
    task = read_task(saved("s.csv", "Statement;Label\n" + "".join(f"s{word};{word}\n" for word in words)))
    assert (task.kind, [item.label for item in task]) == ("statements", [True, False] * 4)


def test_only_a_plural_column_is_split(saved):
    assert read_task(saved("a.csv", "question,answers\nq,P(A|B)"))[0].answers == ("P(A", "B)")
    task = read_task(saved("b.csv", 'question,answer\nq,P(A|B)\nr,"[1, 2]"'))
    assert [item.answers for item in task] == [("P(A|B)",), ("[1, 2]",)]
    assert "whole in 1 row (first at line 2)" in task.notes[0]


def test_tsv_without_quoting_and_csv_without_header(saved):
    assert read_task(saved("a.tsv", 'question\tanswer\n"Jaws" is by?\tSpielberg'))[0].text == '"Jaws" is by?'
    assert read_task(saved("a.csv", CSV.partition("\n")[2]), columns="text=1,answers=2").items == ITEMS


def test_workbook_cells_read_as_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet("Data")
    for row in (["Quiz"], [], ["Question", "Answer"], ["a", 7], ["b", 0.25], ["c", 0.1 + 0.2], ["d", "=A1"]):
        sheet.append(row)
    sheet["B4"].number_format, sheet["B5"].number_format = "000", "0%"
    book.save(tmp_path / "q.xlsx")
    task = read_task(tmp_path / "q.xlsx")
    assert [item.answers[0] for item in task] == ["007", "25%", "0.3", "=A1"]
    assert "starts at row 3" in task.notes[0] and "sheet 'Data'" in task.notes[1]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_must_be_named(saved, encoding):
    path = saved("q.csv", CSV.encode(encoding))
    with pytest.raises(InputError, match=r"q\.csv, line \d.*--encoding"):
        read_task(path)
    assert read_task(path, encoding=encoding).items == ITEMS
    with pytest.raises(InputError, match="not a text encoding"):
        read_task(path, encoding="klingon")


MISTAKES = [
    ("q.csv", 'Title\n\nquestion,answer\n"two\nlines",a\nq, with a comma,a\n', "line 6: 3 cells under 2 columns"),
    ("q.csv", "question,answer\nq,a\nr\n", "line 3: 'answer' is missing"),
    ("q.csv", 'question,answer\nq,a\n"open,a\nr,b\n', "line 3: a quotation mark"),
    ("q.csv", "question,answer\nq,a\n,b\n", "line 3: the question or statement is blank"),
    ("q.csv", "question,answer,subject\nIs Lima big?,y,\nIs Oslo?,y,Rome\n", "line 3: the subject 'Rome' is not in"),
    ("q.csv", "question,answer,Answer\nq,a,b\n", "two columns named"),
    ("q.csv", "statement,label\ns,1\nt,maybe\n", "line 3: in 'label', 'maybe' is not"),
    ("q.csv", "statement,label\ns,1\nt,\n", "line 3: the statement has no label"),
    ("q.csv", "question,A,B,C,answer\nq,x,,z,C\n", "line 2: .*a choice before the last one is blank"),
    ("q.csv", "question,answer\n", "no rows"),
    ("q.csv", "", "no rows"),
    ("q.jsonl", LINES + '\n\n{"question": "cut\n' + LINES, "line 5: not valid JSON"),
    ("q.jsonl", LINES + '\n{"question": "q"}', "line 4: 'answer' is missing"),
    ("q.jsonl", "My export\n" + LINES, "line 1: .*'My export' is no record; remove any title"),
    ("q.jsonl", LINES + "\n7", "line 4: expected a record"),
    ("q.jsonl", '{"question": "\\ud800", "answer": 1}', "line 1: .*half of a Unicode character"),
    ("q.json", json.dumps(RECORDS)[:-1], "ends before its closing bracket"),
    ("q.json", json.dumps({"train": RECORDS, "test": RECORDS}), "under each of 'train', 'test'"),
    ("q.json", "[" * 100_000, "more than 64 levels"),
    ("q.json", '{"question": "q", "x": ' + "[" * 70 + "]" * 70 + "}", "more than 64 levels"),
    ("q.csv", "question\n" + "x" * 1_000_001, "line 2: a cell is past the limit"),
    ("q.json", json.dumps({"question": "x" * 1_000_001}), "the limit is 1,000,000"),
    ("q.csv", "question" + "," * 20_000, "16,384 columns"),
    ("q.csv.gz", gzip.compress(CSV.encode())[:-9], "Cannot read"),
    ("q.parquet", CSV, "not a readable Parquet"),
    ("q.xlsx", CSV, "not a readable workbook"),
    ("q.pkl", "", "cannot read .pkl"),
]


@pytest.mark.parametrize(("name", "content", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_mistakes_name_the_file_and_line(saved, name, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read_task(saved(name, content))
    assert name in str(caught.value)


@pytest.mark.parametrize("name", ["plain.csv", "lines.jsonl", "pandas.json", "table.parquet"])
def test_row_limit(saved, monkeypatch, name):
    monkeypatch.setattr(records, "MAX_ROWS", 3)
    assert len(read_task(saved(name, FORMS[name]))) == 3
    monkeypatch.setattr(records, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="more than 2 rows"):
        read_task(saved(name, FORMS[name]))


def test_size_limit_counts_what_is_compressed(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_BYTES", 2**16)
    frame = pd.DataFrame({"question": ["x" * 200] * 1000, "answer": "a"})
    frame.to_csv(tmp_path / "q.csv.gz")
    frame.to_parquet(tmp_path / "q.parquet")
    frame.to_excel(tmp_path / "q.xlsx")
    for name in ("q.csv.gz", "q.parquet", "q.xlsx"):
        assert (tmp_path / name).stat().st_size < 2**16
        with pytest.raises(InputError, match="MiB of data, the limit"):
            read_task(tmp_path / name)
