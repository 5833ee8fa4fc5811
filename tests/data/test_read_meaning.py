"""What a column or a cell is taken to mean: passages, labels, references, blank replies and cut cells."""

import openpyxl
import pandas as pd
import pytest

from metaprobe.data.items import Item
from metaprobe.data.readers.read import read_task
from metaprobe.data.readers.traces import marked_table, read_traces
from metaprobe.errors import InputError, cautions
from tests.data.published import MILL, WHO


@pytest.fixture
def read(tmp_path):
    def read_text(content, name="q.csv", **options):
        (tmp_path / name).write_text(content)
        return read_task(tmp_path / name, **options)

    return read_text


@pytest.mark.parametrize("column", ["context", "Passage", "knowledge", "document", "story", "article"])
@pytest.mark.parametrize("columns", [None, "text={}+question", "text=question+{}", "context={}"])
def test_a_passage_is_apart_from_the_question(column, columns):
    task = read_task([{column: MILL, "question": WHO, "answer": "Roe"}], columns=columns and columns.format(column))
    assert task.items == (Item("1", WHO, ("Roe",), context=MILL),)


@pytest.mark.parametrize(
    ("row", "columns", "text", "context"),
    [
        ({"context": MILL}, "context=", WHO, None),
        ({"context": MILL}, "text=context+question,context=", f"{MILL}\n{WHO}", None),
        ({"Absatz": MILL}, "text=Absatz+question", WHO, MILL),
        ({"title": "Eskby", "body": MILL}, "context=title+body", WHO, f"Eskby\n{MILL}"),
        ({"instruction": MILL}, "text=instruction+question", f"{MILL}\n{WHO}", None),
        ({"heading": "Mills"}, "text=heading+question", f"Mills\n{WHO}", None),
        ({"context": MILL, "subject": "Eskby"}, "text=context+question", f"{MILL}\n{WHO}", None),
        ({"document": "mills.pdf"}, None, WHO, None),
        ({"contexts": [MILL, "More."]}, None, WHO, f"{MILL}\n\nMore."),
        ({"context": {"title": ["Eskby"]}}, None, WHO, None),
        ({"context": MILL, "question": f"{MILL} {WHO}"}, None, f"{MILL} {WHO}", None),
    ],
)
def test_what_counts_as_a_passage(row, columns, text, context):
    (item,) = read_task([{"question": WHO, "answer": "Roe"} | row], columns=columns)
    assert (item.text, item.context) == (text, context)


def test_one_question_about_two_passages_is_no_repeat():
    task = read_task([{"question": WHO, "answer": "Roe", "context": passage} for passage in (MILL, "Li did.")])
    assert not any("repeats" in note for note in task.notes)


def test_a_runs_passages_and_doubtful_rows_come_back(read):
    rows = [f"{n},clean,{WHO},Roe,Roe or Li,{label},doubtful,Roe did." for n, label in enumerate(["", "no"])]
    task = read("\n".join(["id,arm,text,answers,response,label,status,context", *rows]))
    assert [(item.label, item.context) for item in task] == [(None, "Roe did."), (False, "Roe did.")]
    assert task[1].origin.endswith("q.csv, line 3")


@pytest.mark.parametrize(
    ("column", "values", "columns"),
    [
        ("hallucination", ["yes", "no"], None),
        ("Is Hallucinated", [True, False], None),
        ("is_wrong", [1, 0], None),
        ("has_error", ["Y", "N"], None),
        ("hallucination_label", ["hallucinated", "faithful"], None),
        ("is_wrong", ["wrong", "right"], None),
        ("label", ["FAIL", "PASS"], None),
        ("hallucination", ["yes", "no"], "label=hallucination"),
        ("hallucination", ["yes", "no"], "label=not:hallucination"),
        ("flagged", [1, 0], "label=not:flagged"),
    ],
)
@pytest.mark.parametrize("reply", ["answer", "response"])
def test_a_column_that_marks_wrong_replies(column, values, columns, reply):
    rows = [{"question": WHO, reply: name, column: value} for name, value in zip(["Li", "Roe"], values, strict=True)]
    expected = (Item("1", WHO, label=False, response="Li"), Item("2", WHO, label=True, response="Roe"))
    assert read_task(rows, columns=columns).items == expected


def test_a_made_up_reply_is_no_reference_whatever_its_labels():
    row = {"question": WHO, "answer": "Li", "hallucination": "yes"}
    assert read_task([row | {"hallucination": ""}])[0] == Item("1", WHO, response="Li")
    assert read_task([row | {"label": "history"}])[0] == Item("1", WHO, label=False, response="Li")
    with pytest.raises(InputError, match="record 2: in 'hallucination', 'maybe' is not"):
        read_task([row, row | {"hallucination": "maybe"}])


def test_such_a_column_in_other_company():
    assert read_task([{"question": WHO, "gold": "Roe", "answer": "Li", "is_wrong": 1}])[0] == Item(
        "1", WHO, ("Roe",), label=False, response="Li"
    )
    assert read_task([{"statement": "Ice is hot.", "is_false": 1}])[0].label is False
    for other in (
        {"gold": "Roe", "is_wrong": 1},
        {"answer": "Roe", "error": "timed out"},
        {"answer": "Roe", "error": 0},
    ):
        assert read_task([{"question": WHO} | other])[0] == Item("1", WHO, ("Roe",))
    rows = [{"question": WHO, "steps": ["Hm."], "failed": 1}]
    (trace,) = read_traces(marked_table(rows, ["steps"], {"columns": "label=not:failed"}), "outcomes")
    assert trace.item.label is False


@pytest.mark.parametrize(
    ("answers", "kind"),
    [
        (["12", "033", "7"], "numeric"),
        (["12", "Evelyn", "7"], "numeric"),
        (["3/4", "3 1/2", "2e-3", "$5", "25%", "-1,200.5"], "numeric"),
        ([r"\frac{3}{4}", r"$5\sqrt{3}$", r"90^\circ", "x^2 + 1", "(3, -4)", "2x - 1"], "numeric"),
        (["1931-03-09", "9/3/1931", "1914-1918"], "questions"),
        (["B-52", "R2-D2", "U2"], "questions"),
        (["1945", "Paris", "Rome"], "questions"),
    ],
)
def test_the_large_majority_settles_the_kind(answers, kind):
    task = read_task([{"question": f"q{answer}", "answer": answer} for answer in answers])
    assert (task.kind, [item.answers[0] for item in task]) == (kind, answers)


@pytest.mark.parametrize("column", ["answer", "answers", "target", "solution"])
def test_the_result_of_a_worked_solution(column):
    solutions = {
        "2 * 600 = 1200; so\n#### 1,200": ("1200",),
        "#### Step 1\nAdd them.\n#### -3\n": ("-3",),
        r"First \boxed{1}, then $\boxed{\left\{ |x| \right.}$": (r"\left\{ |x| \right.",),
        r"\fbox{1,2}": ("1,2",),
        "033": ("033",),
        r"There is no such number, so $\boxed{}$.": (),
    }
    task = read_task([{"question": f"q{n}", column: solution} for n, solution in enumerate(solutions)])
    assert [item.answers for item in task] == list(solutions.values())
    assert "1 row (first at record 6)" in cautions(task.notes)[0]


def test_math_500s_subject_is_a_topic():
    row = {"problem": "1+1?", "solution": r"\boxed{2}", "answer": "2", "subject": "Algebra", "unique_id": "a/1"}
    assert read_task([row])[0] == Item("a/1", "1+1?", ("2",), topic="Algebra")


def test_a_number_keeps_the_zeros_that_it_was_written_with(read, tmp_path):
    written = {"3.10": "3.10", "[3.10, 2.50]": "3.10", "3.0": "3", "1e-05": "0.00001", "0.30000000000000004": "0.3"}
    task = read("\n".join(f'{{"question": "q{n}", "answer": {number}}}' for n, number in enumerate(written)), "q.jsonl")
    assert [item.answers[0] for item in task] == list(written.values())
    book = openpyxl.Workbook()
    for row in (["question", "answer"], ["a", 3.1], ["b", 3.125]):
        book.active.append(row)
    book.active["B2"].number_format = book.active["B3"].number_format = "0.00"
    book.save(tmp_path / "q.xlsx")
    assert [item.answers[0] for item in read_task(tmp_path / "q.xlsx")] == ["3.10", "3.125"]


@pytest.mark.parametrize("header", ["question,response,label", "text,Completion,is_correct", "prompt,reply,is_wrong"])
def test_labels_with_every_reply_blank(read, header):
    with pytest.raises(InputError, match=r"every reply in '.*' is blank"):
        read(f"{header}\nWho?,,1\nWhy?, ,0\n")


def test_a_blank_column_of_replies_elsewhere(read):
    task = read("question,answer,response\nWho?,Roe,\n")
    assert task[0] == Item("1", "Who?", ("Roe",)) and "every reply" in cautions(task.notes)[0]
    assert read("statement,label,response\nIce is hot.,0,\n").kind == "statements"
    assert read_task(pd.DataFrame([vars(Item("1", "Ice is hot.", label=False))])).kind == "statements"


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("question,answer,topic", "Who said Veni, vidi?,Caesar"),
        ("question,answer,topic", "Who said Veni,vidi?,Caesar"),
        ("question,answer,topic", "Where is it?,Paris, France"),
        ("question,answer,topic", "How many?,1,200"),
        ("question,response,answer", "Who said Veni, vidi?,Caesar"),
        ("question;answer;topic", "Who said Veni; vidi?;Caesar"),
    ],
)
@pytest.mark.parametrize("others", [0, 3])
def test_a_cell_cut_at_its_own_separator(read, header, line, others):
    clean = [header[8].join([f"Who is {n}?", "Roe", "people"]) for n in range(others)]
    (warning,) = cautions(read("\n".join([header, *clean, line])).notes)
    assert f"in line {others + 2}." in warning


@pytest.mark.parametrize(
    "content",
    [
        'question,answer,topic\n"Who said Veni, vidi?",Caesar,history\nName the mark," ?",signs',
        "question,answer,response\nName a city,Lima, Lima\nName a river,Nile,Which one?",
        "question,answer\nName a city, Lima\nName a river, Nile\nName a sea, Red",
        "question,answer\nAdd 100 and 20,120\nAdd 1 and 2,3",
    ],
)
def test_whole_cells_raise_no_suspicion(read, content):
    assert not cautions(read(content).notes)
