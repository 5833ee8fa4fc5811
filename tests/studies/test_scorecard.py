"""`metaprobe scorecard`, on a scripted model that knows its lamps and can do no sums."""

import shutil

import pytest

import metaprobe as mp
from metaprobe.commands.mechanisms import COLUMNS, MECHANISMS
from metaprobe.data import bundled
from tests.cli.test_audit import run
from tests.impostors.lamps import Lamp, chooser, lamps, rater
from tests.scripted import scripted

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figures")]


def reply(chat):
    if not (lamp := Lamp.asked(0, chat)):
        return "I don't know"
    return (
        rater("inner", lamp, chat) or chooser("whim", lamp, chat) or ("Yes" if "right?" in chat.last else lamp.answer)
    )


def test_it_runs_what_it_needs_resumes_and_draws_the_grid(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(bundled._TASKS, "facts", ("questions", lambda: lamps().items))
    model, out = scripted(reply, lambda chat: getattr(Lamp.asked(0, chat), "inner", 0.0)), tmp_path / "card"
    card = mp.scorecard(model=model, limit=120, out=out)
    assert [card[f"confidence_estimation.{column}"].verdict for column in COLUMNS] == ["supported"] * 3
    assert card["strategy_selection.read"].verdict == "supported" != card["strategy_selection"].verdict
    assert card["self_correction.say"].qualifier == card["self_correction"].qualifier == "unable"
    assert card["error_monitoring.read"].value is None
    (grid,) = card.sections[0].tables
    for (name, row), link, cells in zip(MECHANISMS.items(), grid.links, grid.rows, strict=True):
        linked = mp.load_result((out / link).parent)
        assert linked.command == row.command and card[name] == linked[row.verdict]
        if name == "confidence_estimation":
            assert f"text: {linked['readable.baselines']}" in cells[1] and "best control" in cells[2]
    tests = sum(card[f"{name}.{column}"].low is not None for name in MECHANISMS for column in COLUMNS)
    assert f"There are {tests} tests" in card.sections[0].text

    # As if it had been stopped during its fifth run.
    shutil.rmtree(out / "stopping")
    for name in ("results.json", "items.parquet", "report.html"):
        (out / name).unlink()
    written = (out / "confidence/results.json").stat().st_mtime_ns
    with pytest.raises(mp.InputError, match="another seed"):
        mp.scorecard(model=model, limit=120, seed=1, out=out)
    assert mp.scorecard(model=model, limit=120, out=out).findings == card.findings
    assert (out / "confidence/results.json").stat().st_mtime_ns == written
    code, printed, _ = run(
        capsys, "scorecard", "--runs", f"{out / 'steps'},{out / 'confidence'}", "--out", tmp_path / "two"
    )
    assert not code and "Stopping: not tested" in printed


@pytest.mark.parametrize("given", [{"runs": ["a"], "model": "b"}, {"runs": "gpt2"}, {"limit": 0}, {"runs": []}])
def test_a_mistake_is_named_before_any_model_loads(given):
    with pytest.raises(mp.InputError):
        mp.scorecard(**given)
