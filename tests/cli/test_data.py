import json
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from metaprobe.cli.data import data
from metaprobe.tasks import bundled
from metaprobe.tasks.read import read_task, sample
from metaprobe.tasks.subjects import find_subjects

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
