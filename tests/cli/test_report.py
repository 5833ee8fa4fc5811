import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

from metaprobe.cli.report import report
from metaprobe.errors import InputError
from metaprobe.report import Result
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
    assert "0.250" in output and "Side by side" not in output


def test_several_runs_show_the_findings_they_share():
    save("a", gain=0.25, own=0.1)
    save("[red]", gain=0.75)
    save("c", other=0.5)
    lines = [" ".join(line.split()) for line in run("a", "[red]").partition("Side by side")[2].splitlines()]
    assert "finding a [red]" in lines
    assert lines[-1] == "gain 0.250 (n = 10) 0.750 (n = 10)"
    assert "share no headline finding" in run("a", "c")


def test_a_bad_folder_stops_the_command_before_it_writes():
    page = save("a", gain=0.25) / "report.html"
    page.write_text("old")
    with pytest.raises(InputError, match="no such folder"):
        run("a", "absent")
    assert page.read_text() == "old"
