import errno
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

import metaprobe as mp
from metaprobe.cli import main
from metaprobe.cli.report import report
from metaprobe.errors import InputError
from metaprobe.report import Result, load_result
from metaprobe.stats.estimate import Estimate


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")


def save(folder, **values):
    findings = {name: Estimate(value, n=10) for name, value in values.items()}
    return Result("audit", "Title", {}, findings, [], [], pd.DataFrame(), headline=list(values)).save(folder)


def run(*folders):
    app = typer.Typer()
    app.command()(report)
    return CliRunner().invoke(app, folders, catch_exceptions=False).output


def test_a_lost_report_is_redrawn_from_the_stored_files():
    page = save("a", gain=0.25) / "report.html"
    original = page.read_bytes()
    page.unlink()
    output = run("a")
    assert page.read_bytes() == original
    assert "0.250" in output and "Comparison" not in output


def test_several_runs_are_compared_and_the_comparison_is_saved():
    save("a", swing=0.25, own=0.1)
    save("[red]", swing=0.75)
    lines = [" ".join(line.split()) for line in run("a", "[red]", "--out", "both", "--export", "paper").splitlines()]
    assert {
        "Report: [red]/report.html",
        "Steering effect 0.250 0.750",
        "own 0.100 –",
        "Comparison: both/report.html",
    } <= set(lines)
    compared = load_result("both")
    assert compared["B.swing"].value == 0.5 and compared.provenance["command_line"] == "metaprobe report a '[red]'"
    assert pd.read_csv("paper/findings.csv").name.tolist() == ["B.swing"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--out", "b"], "two or more"), (["b", "--out", "b"], "already holds a run"), (["--export", "b"], "not empty")],
)
def test_a_bad_destination_stops_the_command_before_it_writes(arguments, message):
    page = save("a", gain=0.25) / "report.html"
    page.write_text("old")
    save("b", gain=0.5)
    with pytest.raises(InputError, match=message):
        run("a", *arguments)
    assert page.read_text() == "old"


def test_a_bad_folder_stops_the_command_before_it_writes():
    page = save("a", gain=0.25) / "report.html"
    page.write_text("old")
    with pytest.raises(InputError, match="no such folder"):
        run("a", "absent")
    assert page.read_text() == "old"


def test_different_studies_of_one_model_make_a_scorecard(tmp_path, capsys):
    def save(name, command, check, verdict, model="m"):
        found = {check: Estimate(0.1, 0.05, 0.2, 9, verdict=verdict)}
        about = {"model": model, "data": "d"}
        return Result(command, name, about, found, [f"From {name}."], [], pd.DataFrame(), (), [check]).save(
            tmp_path / name
        )

    runs = [
        save("a", "study correction", "self_corrects", "not_supported"),
        save("b", "study stopping", "stops_by_signal", "supported"),
        save("c", "study stopping", "stops_by_signal", "not_supported"),
        save("d", "study progress", "improves_with_progress", "supported"),
    ]
    with pytest.raises(SystemExit) as stop:
        main(["report", *map(str, runs), "--out", str(tmp_path / "card")])
    card = load_result(tmp_path / "card")
    assert not stop.value.code and len(card.headline) == 6
    assert [card[name].verdict for name in ("self_correction", "stopping", "error_monitoring")] == [
        "not_supported",
        "inconclusive",
        None,
    ]
    assert "Error monitoring: not tested. Run: metaprobe study steps --model m" in card.summary
    assert 'href="../d/report.html"' in (tmp_path / "card/report.html").read_text()
    with pytest.raises(InputError, match="one model"):
        mp.scorecard([runs[0], save("e", "audit", "self_report_agrees", "supported", "other")])


def test_a_read_only_run_is_exported_and_compared(monkeypatch):
    locked, write = {save("a", swing=0.25), save("b", swing=0.5)}, Path.write_text

    def refuse(path, *arguments, **keywords):  # permission bits do not stop root
        if path.parent in locked:
            raise PermissionError(errno.EACCES, "Permission denied")
        return write(path, *arguments, **keywords)

    monkeypatch.setattr(Path, "write_text", refuse)
    assert "a/report.html was not redrawn: Permission denied" in run("a", "--export", "paper")
    run("a", "b", "--out", "both", "--export", "more")
    assert [pd.read_csv(f"{name}/findings.csv").value.tolist() for name in ("paper", "more")] == [[0.25], [0.25]]


def test_notes_stay_apart_from_warnings_in_every_view():
    first = replace(load_result(save("bare")), warnings=["Mind <b>."], notes=["Sampled.", "Read \x1b[31m."])
    first.save("a")
    replace(first, warnings=[], notes=["Sampled."]).save("b")
    lines = {" ".join(line.split()) for line in run("a", "--export", "paper").splitlines()}
    said = {"Warning: Mind <b>.", "Note: Sampled.", r"Note: Read \x1b[31m."}
    assert said <= lines and said <= set(Path("paper/methods.txt").read_text().splitlines())
    for page in (Path("a/report.html").read_text(), first._repr_html_()):
        assert page.count("<b>Warning.</b>") == 1 and "<b>Note.</b> Sampled." in page
    for joint, a, b in ((mp.compare("a", "b"), "A", "B"), (mp.scorecard(["a", "b"]), "a", "b")):
        assert joint.warnings == [f"{a}: Mind <b>."]
        assert joint.notes[-2:] == [f"{a} and {b}: Sampled.", f"{a}: Read \x1b[31m."]
