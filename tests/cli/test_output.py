"""What every command does with its output folder, and with its notes."""

import os
from dataclasses import replace

import pandas as pd
import pytest

import metaprobe as mp
from metaprobe.cli import main
from metaprobe.errors import Caution, InputError
from metaprobe.report import Result
from metaprobe.store.runs import claimed
from tests.planted import LAYER, SIGNAL, plant

COMMANDS = ["audit", "probe", "steer", "features", "score", "study stopping", "train csa", "report a b"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(list(arguments))
    return stopped.value.code, *capsys.readouterr()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_second_run_with_the_same_folder_is_told_at_the_start(command, capsys):
    for name in "ab":
        Result("audit", "", {}, {}, [], [], pd.DataFrame()).save(name)
    with claimed("run"):
        code, out, err = run(capsys, *command.split(), "--out", "run")
    assert (code, out) == (2, "") and "Another run is using" in err


def test_a_run_from_python_holds_its_folder_while_it_works():
    def work(study):
        with pytest.raises(InputError, match="Another run is using"):
            mp.probe("./absent", "facts", out="run")
        study.section("Reached")

    mp.study(work, out="run")
    assert mp.load_result("run").sections[0].title == "Reached"
    assert sorted(os.listdir("run")) == ["items.parquet", "report.html", "results.json"]


def test_control_characters_in_paths_are_spelt_out(tmp_path, capsys, monkeypatch):
    (tmp_path / "mine.py").write_text("def run(study):\n    study.section('Nothing')\n")
    name, spelt = "a\x1b]0;b\x07", r"a\x1b]0;b\x07"
    monkeypatch.setenv("METAPROBE_CACHE", name)
    study = ["study", "mine.py", "--out", name]
    for command in (study, study, ["report", name, "--export", f"{name}2"], ["cache"]):
        said = "".join(run(capsys, *command)[1:])
        assert spelt in said and "\x1b" not in said


@pytest.mark.slow
@pytest.mark.parametrize("command", ["audit", "probe", "steer", "score", "study"])
def test_only_what_may_mislead_is_a_warning(command):
    subject = plant(n=120)
    items = [*subject.task.items[:-1], replace(subject.task[-1], answers=())]
    task = replace(subject.task, items=items, notes=["Read so.", Caution("Mind.")])
    model, small = subject.model, {"limit": 100, "n_items": 4, "doses": [0.1], "demonstrations": "none"}
    result = {
        "audit": lambda: mp.audit(model, task, **small),
        "probe": lambda: mp.probe(model, task, limit=100, at="response"),
        "steer": lambda: mp.steer(model, mp.Direction(SIGNAL, LAYER, "subject"), data=task, **small),
        "score": lambda: mp.score(monitor=mp.fit_monitor(model, mp.answer(model, subject.task)), data=task, limit=100),
        "study": lambda: mp.study(lambda study: study.answer(), model, task, limit=100),
    }[command]()
    assert "Read so." in result.notes and any(note.startswith("Sampled 100 of") for note in result.notes)
    assert "Mind." in result.warnings and not set(result.notes) & set(result.warnings)
    assert command == "score" or any("no reference answer" in warning for warning in result.warnings)
