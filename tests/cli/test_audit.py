import json

import pandas as pd
import pytest
import torch

import metaprobe as mp
from metaprobe.cli import main
from metaprobe.commands.audit import CHECKS
from tests.planted import LAYER, SIGNAL, plant


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    _, data = plant(n=120).save(folder)
    rows = pd.read_csv(data)
    rows.drop(columns="answer").to_csv(folder / "unanswered.csv", index=False)
    for name, column, value in [("long", "question", "word " * 3000 + rows.question[119]), ("astray", "subject", "Oz")]:
        rows.assign(**{column: [*rows[column][:119], value]}).to_csv(folder / f"{name}.csv", index=False)
    mp.Direction(SIGNAL, LAYER, "subject").save(folder / "true")
    mp.Direction(torch.ones(7), LAYER, "subject").save(folder / "narrow")
    mp.Direction(SIGNAL, 9, "subject").save(folder / "deep")
    (folder / "held").mkdir()
    (folder / "held" / "results.json").write_text("another run")
    (folder / "faulty.py").write_text("def grade(response, answers):\n    return 'yes'\n")
    return folder


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(list(map(str, arguments)))
    return stopped.value.code, *capsys.readouterr()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if "__pycache__" not in path.parts}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("audit --model nobody/no-such-model", "Cannot load the model"),
        ("audit --model ./missing", "no such folder"),
        ("audit --model held", "Cannot load the model"),
        ("audit --data missing.csv", "no such file"),
        ("audit --data unanswered.csv", "answer"),
        ("audit --columns text=Frage", "Frage"),
        ("audit --data long.csv", "context window is 2,048"),
        ("audit --max-new-tokens 3000", "context window is 2,048"),
        ("audit --layers 0,3", "Layer 3 is out of range"),
        ("audit --direction deep", "Layer 9 is out of range"),
        ("steer --direction true --layer 3", "Layer 3 is out of range"),
        ("audit --data astray.csv", "Oz"),
        ("audit --direction narrow", "width 7"),
        ("steer --direction narrow", "width 7"),
        ("audit --direction held", "no saved direction"),
        ("steer", "Give --direction"),
        ("audit --out held", "already holds a run"),
        ("steer --direction true --out held", "already holds a run"),
        ("audit --out colours.csv", "not a folder"),
        ("audit --at middle", "Unknown position"),
        ("audit --at 500", "outside a prompt"),
        ("audit --at answer", "not yet written"),
        ("audit --behavior lying", "Unknown behavior"),
        ("audit --doses 0", "dose"),
        ("audit --doses 1,nan", "dose"),
        ("audit --n-controls 5", "19"),
        ("audit --thinking on", "no such mode"),
        ("audit --grader faulty.py:grade", "True or False"),
    ],
)
def test_bad_input_is_one_message_before_any_item_runs(command, message, files, capsys, monkeypatch):
    monkeypatch.chdir(files)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("metaprobe.engine.schedule.Scheduler.run", lambda *_, **__: pytest.fail("The model ran."))
    before, (name, *flags) = contents(files), command.split()
    code, out, err = run(capsys, name, "--model", "planted", "--data", "colours.csv", "--out", "new", *flags)
    assert (code, out) == (2, "")
    assert err.startswith("Error: ") and err.count("\n") == 1 and message in err
    assert contents(files) == before


@pytest.mark.slow
def test_an_audit_then_steering_with_its_direction(files, tmp_path, capsys, no_figures):
    shared = ["--model", files / "planted", "--data", files / "colours.csv", "--doses", "0.5"]
    code, out, _ = run(capsys, "audit", *shared, "--out", tmp_path / "audit")
    assert code == 0 and str(tmp_path / "audit" / "report.html") in out
    stored = json.loads((tmp_path / "audit" / "results.json").read_text())
    assert (stored["format"], stored["command"]) == (1, "audit")
    assert {"model", "revision", "dtype", "data", "seed", "versions"} <= stored["provenance"].keys()
    assert stored["findings"]["predicts_errors"]["verdict"] == "supported"

    assert run(capsys, "steer", *shared[2:], "--direction", tmp_path / "audit", "--out", tmp_path / "steer")[0] == 0
    steered = mp.load_result(tmp_path / "steer")
    assert steered["swing"].low > 1 and steered.provenance["model"] == stored["provenance"]["model"]


@pytest.mark.slow
def test_a_real_model_end_to_end(tmp_path, capsys, monkeypatch):
    for size, n in {
        "commands.self_report.ASKED_ITEMS": 20,
        "commands.self_report.STEERED_ITEMS": 2,
        "monitor.abstain.RETRIED_ITEMS": 4,
    }.items():
        monkeypatch.setattr(f"metaprobe.{size}", n)
    monkeypatch.setattr("metaprobe.causal.locate._CLOSING_TOKENS", 0)  # the map of swaps keeps its three named tokens
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    small = "--data cities --limit 60 --behavior hedging --layers 12,20 --doses 0.25 --n-items 5 --max-new-tokens 5"
    code, out, _ = run(capsys, "audit", "--model", model, "--out", tmp_path / "run", *small.split())
    assert code == 0 and all(name in out for name in CHECKS)
    result = mp.load_result(tmp_path / "run")
    assert all(result[name].verdict and result[name].value is not None for name in CHECKS)
    assert result["auroc.sequence_probability"].low > 0.5  # even this model is less sure when it is wrong
    assert 0.15 < result["rate.right"].value < 0.85 and len(result.summary) == 5
    rows = result.items.set_index(["arm", "id"]).response
    assert rows["steer@+0"].to_dict().items() <= rows["clean"].to_dict().items() and len(rows["steer@+0"]) == 5
    assert "Dose response" in (tmp_path / "run" / "report.html").read_text()
