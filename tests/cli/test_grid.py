import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest

import metaprobe as mp
from metaprobe.report.methods import reproduction
from tests.cli.test_audit import run
from tests.planted import plant

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figures")]
STUDY = """
import os
import metaprobe as mp
CHECKS = {"right": mp.Check("Is it ever right?", "of its answers", "never", "get some right")}
def run(study):
    assert str(study.seed) != os.environ.get("BREAK_AT_SEED")
    with open("log", "a") as log:
        print(study.model.name, study.seed, file=log)
    answers = study.answer(study.task("facts", 30))
    study.claim("right", mp.stats.decide(mp.stats.rate(answers.right), "rate"))
"""
GRID = ["study", "own.py", "--model", "first,second", "--seed", "0,1", "--data", "a.csv", "--limit", "30", "--out", "g"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model, data = plant(n=60).save(tmp_path)
    for name in ("first", "second"):
        shutil.copytree(model, name)
    for name in ("a.csv", "b.csv", "b;c.csv"):
        shutil.copy(data, name)
    Path("own.py").write_text(STUDY)


def test_a_grid_that_broke_goes_on_from_its_finished_runs_and_exports_its_tables(capsys, monkeypatch):
    monkeypatch.setenv("BREAK_AT_SEED", "1")
    with pytest.raises(AssertionError):
        run(capsys, *GRID)
    monkeypatch.delenv("BREAK_AT_SEED")
    code, _, error = run(capsys, *GRID, "--max-new-tokens", "3")
    assert code == 2 and "differs in its --max-new-tokens" in error
    for _ in range(2):  # the second time it is finished, and only prints
        code, printed, _ = run(capsys, *GRID)
        assert code == 0 and "Is it ever right? Yes for first and second." in printed
    assert Path("log").read_text().split("\n") == ["first 0", "first 1", "second 0", "second 1", ""]

    grid, cells = mp.load_result("g"), [mp.load_result(f"g/runs/second_seed{seed}") for seed in (0, 1)]
    assert grid["pooled.second.right"].value == pytest.approx(sum(cell["right"].value for cell in cells) / 2)
    assert "second" in Path("g/export/table-1.tex").read_text() and Path("g/export/figure-1.svg").exists()
    assert run(capsys, *shlex.split(reproduction(cells[1]))[1:], "--out", "again")[0] == 0
    assert mp.load_result("again").findings == cells[1].findings

    Path("a.csv").write_text(Path("a.csv").read_text() + "\n\n")
    assert "differs in its data files" in run(capsys, *GRID)[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model first,./missing", "no such folder"),
        ("--data a.csv;missing.csv", "no such file"),
        ("--seed 0,x", "whole number"),
        ("--seed 0,-1", "0 or more"),
        ("--seed 1,1", "twice"),
        ("--revision a,b", "not both"),
        ("--model first --revision a,b", "has no revisions"),
        (f"--seed {','.join(map(str, range(101)))}", "2 to 200 runs"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_grid_is_refused_before_any_run(capsys, flags, message):
    code, _, error = run(capsys, *GRID, *flags.split())
    assert code == 2 and message in error and not Path("log").exists() and not Path("g").exists()


def test_a_comma_still_merges_data_and_a_file_may_have_a_semicolon_in_its_name(capsys):
    for number, data in enumerate(["a.csv,b.csv", "b;c.csv"]):
        assert run(capsys, "study", "own.py", "--model", "first", "--data", data, "--out", number)[0] == 0
        assert mp.load_result(str(number)).command == "study own"


def test_in_python_over_datasets():
    result = mp.grid(partial(mp.study, "own.py"), "g", model="first", data=["a.csv", "b;c.csv"])
    assert result.tables[0].columns == ["Finding", "first, a", "first, b;c"]
    assert mp.load_result("g").findings == result.findings
