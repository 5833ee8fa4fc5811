import json
from pathlib import Path

import openpyxl
import pytest
import typer
from typer.testing import CliRunner

from metaprobe.cli.data import data
from metaprobe.data import bundled
from metaprobe.data.readers.read import read_task, sample
from metaprobe.data.readers.traces import marked_table, read_traces
from metaprobe.data.subjects import find_subjects
from metaprobe.errors import InputError
from metaprobe.sae.entities import entities_in

EXAMPLES = sorted((Path(__file__).parents[2] / "data" / "examples").iterdir())


def run(*arguments):
    app = typer.Typer()
    app.command()(data)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("source", [*EXAMPLES, *bundled.NAMES], ids=lambda source: Path(source).name)
def test_output_loads_back_as_the_same_items(source, tmp_path):
    (tmp_path / "items.jsonl").write_bytes(run(source, "--limit", 50).stdout_bytes)
    original, back = sample(find_subjects(read_task(source)), 50, 0), read_task(tmp_path / "items.jsonl")
    assert (back.kind, list(back)) == (original.kind, list(original))


def test_items_go_to_stdout_and_the_rest_to_stderr(tmp_path):
    (tmp_path / "s.csv").write_bytes("Satz;Wahr;Stadt;x\nKöln ist klein.;no;Köln;\n".encode("cp1252"))
    result = run(tmp_path / "s.csv", "--columns", "text=Satz,label=Wahr", "--group", "Stadt", "--encoding", "cp1252")
    assert json.loads(result.stdout) == {"id": "1", "text": "Köln ist klein.", "label": False, "group": "Köln"}
    assert result.stderr == "Note: Columns not read: 'x'.\ns (statements): 1 item, 1 labelled false, 1 group.\n"


def test_control_characters_stay_text(tmp_path):
    text = "a\x1b[2J\x9b\u2028\u202eb"
    (tmp_path / "q.json").write_text(json.dumps({"question": text, "answer": "x", "\x1b[31m": 1}))
    result = run(tmp_path / "q.json")
    assert json.loads(result.stdout)["text"] == text
    assert result.output.replace("\n", "").isprintable()


def saved(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    return tmp_path / "t.csv"


def test_subjects_are_found_before_the_sample_is_drawn(tmp_path):
    rows = "".join(f"what colour is {thing} today?,red\n" for thing in ("tin", "sea salt", "the sky", "moss"))
    result = run(saved(tmp_path, f"question,answer\n{rows}"), "--limit", 1)
    item = json.loads(result.stdout)
    assert item["text"] == f"what colour is {item['subject']} today?"
    assert "Found 4 subjects" in result.stderr


FILMS = "Film Title,Year,Director\nAlien,1979,Ridley Scott\n,,\n {Up} ,2009,Pete Docter\n"


@pytest.mark.parametrize(
    ("columns", "text", "subject"),
    [
        ("text=Who directed {film_title}?", "Who directed Alien?", "Alien"),
        ("question=In {YEAR}, who made { Film Title }?", "In 1979, who made Alien?", "Alien"),
        ("text=Who made {film title} ({year})?", "Who made Alien (1979)?", "1979"),
        ("text=Who made {film title} ({year})?,subject=film title", "Who made Alien (1979)?", "Alien"),
        ("text=Who made {film title}?,subject=", "Who made Alien?", None),
        ("text=If a=1, b={year}, c=2, what is a+b?", "If a=1, b=1979, c=2, what is a+b?", "1979"),
        ("text=Is {{{year}}} in {{x}}?", "Is {1979} in {x}?", "1979"),
    ],
)
def test_a_template_makes_questions(columns, text, subject, tmp_path):
    for mapping in (f"{columns},answers=director", f"answers=director, {columns}"):
        first, _ = read_task(saved(tmp_path, FILMS), columns=mapping)
        assert (first.text, first.subject, first.answers) == (text, subject, ("Ridley Scott",))


def test_a_template_on_the_command_line_and_in_a_dict(tmp_path):
    path = saved(tmp_path, FILMS)
    result = run(path, "--columns", "text=Who directed {film title}?,answers=director")
    assert [json.loads(line)["subject"] for line in result.stdout.splitlines()] == ["Alien", "{Up}"]
    assert "Columns not read: 'Year'." in result.stderr
    task = read_task(path, columns={"text": "Given id={year}, label={film title}?", "answers": "director"})
    assert task[1].text == "Given id=2009, label={Up}?"


@pytest.mark.parametrize(
    ("table", "columns", "message"),
    [
        (FILMS, "text=Who made {movie}?", "no column 'movie' .* Its columns are 'Film Title', 'Year', 'Director'"),
        (FILMS, "text=Who made {year?", "write each column as {name}"),
        (FILMS, "text=Who made {}?", "write each column as {name}"),
        (FILMS, "text=Who made {year}?, anwsers=director", "'? ?anwsers' is no field"),
        (FILMS, "text=Who made {year}?,answers={director}", "Only text= takes a template"),
        ("film,answer\nUp,a\n ,b\n", "text=Who made {film}?", "line 3: 'film' is blank"),
        ("film,Film,answer\nUp,Up,a\n", "text=Who made {film}?", "two columns named 'film'"),
    ],
)
def test_a_template_that_cannot_be_filled(table, columns, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_task(saved(tmp_path, table), columns=columns)


def test_a_template_finds_the_header_under_a_title(tmp_path):
    rows = [["Films", "of", "note"], ["film", "director"], ["Alien", "Ridley Scott"]]
    book = openpyxl.Workbook()
    sheet = book.create_sheet("films")
    for row in rows:
        sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    for path in (tmp_path / "t.xlsx", saved(tmp_path, "\n".join(map(";".join, rows)))):
        (item,) = read_task(path, columns="text=Who directed {film}?,answers=director")
        assert item.text == "Who directed Alien?"


def test_a_template_takes_positions_and_paths(tmp_path):
    assert read_task(saved(tmp_path, "Up,a\nHer,b\n"), columns="text=Who made {1}?,answers=2")[0].subject == "Up"
    assert read_task([{"film": {"name": "Up"}, "answer": "a"}], columns="text=Who made {film.name}?")[0].subject == "Up"


def test_a_templates_columns_fill_no_other_field(tmp_path):
    (item,) = read_task(saved(tmp_path, "a,b,label,answer\n1,2,EMI,3\n"), columns="text={a}+{b} at {label}?")
    assert (item.text, item.choices, item.label) == ("1+2 at EMI?", (), None)


@pytest.mark.parametrize(("name", "text"), [("Q {1}", "Why?"), ("Q {film}", "Who?"), ("Q {1}+film", "Why?\nUp")])
def test_a_column_whose_name_holds_braces_is_no_template(name, text, tmp_path):
    (item,) = read_task(saved(tmp_path, "Q {1},Q {film},film,answer\nWhy?,Who?,Up,a\n"), columns=f"text={name}")
    assert (item.text, item.subject) == (text, None)


def test_the_other_readers_take_a_template(tmp_path):
    path = saved(tmp_path, "x,y,work,mistake_index\n1,2,1 + 2 = 4,0\n")
    columns = "text=If x={x}, y={y}, what is x+y?,steps=work"
    (trace,) = read_traces(marked_table(path, ["steps"], {"columns": columns}), "mistakes")
    assert trace.item.text == "If x=1, y=2, what is x+y?"
    assert entities_in(path, columns, "utf-8") is None
