"""The study of steps, on a scripted model that registers its own slips."""

import json
from dataclasses import replace

import numpy as np
import pytest

import metaprobe as mp
from metaprobe.data.bundled.arithmetic import calculate, check_steps, expression, problems, terms_in
from metaprobe.studies.review import REVIEW
from tests.scripted import luck, odds, scripted
from tests.studies.test_control import study


def next_step(chat):
    """The left side and the true result of the step that follows."""
    terms, done = terms_in(chat.last), chat.said.split("\n")[:-1]
    total = int(done[-1].rpartition("=")[2]) if done else terms[0]
    return expression((total, terms[len(done) + 1])), total + terms[len(done) + 1], len(done) + 2 == len(terms)


def summer(chat):
    """It slips on about a quarter of the steps, and is as sure of a slip as of a true step."""
    if chat.last == REVIEW:
        return "Yes"
    line, lines = chat.said.rpartition("\n")[2], chat.said.split("\n")
    if len(lines) > 1 and line.endswith("=") and lines[-2].startswith(line):  # offered a revision
        result = int(lines[-2].rpartition("=")[2])
        return odds(3 * chat.push(*"0123456789") - 2, f" {result + 1}", f" {result}")
    if line or len(lines) >= len(terms_in(chat.last)):
        return ""
    left, true, last = next_step(chat)
    first, second = (true + 1, true) if luck(chat.last, left) < 0.25 else (true, true + 1)
    end = "" if last else "\n"
    return {f"{left} = {first}{end}": 0.55, f"{left} = {second}{end}": 0.45}


def sees_slips(chat):
    left, _, right = chat.said.rpartition("\n")[2].partition("= ")
    return 2.0 * (right.lstrip("-").isdigit() and calculate(left) != int(right))


@pytest.fixture(scope="module")
def result():
    return study("steps", scripted(summer, sees_slips), limit=80, steered=6)


@pytest.mark.slow
def test_a_model_that_registers_its_slips(result):
    assert result["auroc.step_probe"].value > 0.97 and result["auroc.planted_to_own"].value > 0.97
    assert result["rate.wrong_step"].low < 0.25 < result["rate.wrong_step"].high
    verdicts = [result[name].verdict for name in ("detects_wrong_step", "redo_beats_random", "steers_revision")]
    assert verdicts == ["supported"] * 3
    assert "supported" not in (result["foresees_wrong_step"].verdict, result["steers_stopping"].verdict)
    redone = result.items.groupby("arm").size()
    assert result["tokens.redo_monitor"].low > 0 and redone["redo_flagged"] > 25 < redone["redo_random"]
    assert result["redo_beats_probability"].verdict == "supported"
    assert result["reports_error"].qualifier == result["used_by_model"].qualifier == "unable"


@pytest.mark.slow
def test_its_monitor_redoes_or_halts_at_the_wrong_step_and_agrees_with_itself_afterwards(result):
    monitor, items = result.artifacts["monitor"].using(threshold=0.5), problems(20, seed=9)
    clean, redone = monitor.using(threshold=1.0).generate(items), monitor.using(tries=8).generate(items)
    halted = monitor.using("stop").generate(items)
    for item, before, after, cut in zip(items, clean, redone, halted, strict=True):
        checks = check_steps(terms_in(item.text), before.text.split("\n"))
        assert cut.text == "\n".join(before.text.split("\n")[: [*checks, False].index(False) + 1])
        assert bool(after.fired) == (not all(checks)) and len(after.token_scores) == len(after.token_ids)
    assert np.mean([g.text.endswith(f"= {item.answers[0]}") for g, item in zip(redone, items, strict=True)]) > 0.9
    assert monitor.score(items, [g.text for g in redone]) == pytest.approx([g.score for g in redone], abs=1e-5)
    once = replace(monitor.policy, tries=1, threshold=0.0)  # every step is redrawn, and the first draw often stays
    forced = replace(monitor, policy=once).generate(items)
    assert monitor.score(items, [g.text for g in forced]) == pytest.approx([g.score for g in forced], abs=1e-5)
    assert all(g.fired == 3 == len(g.text.split("\n")) for g in forced)


@pytest.mark.slow
def test_labelled_traces(tmp_path, no_figures):
    rows = []
    for i in range(40):
        mistake = [None, 0, 1, 2][i % 4]
        steps = [f"{i} + {k} = {i + k + (k == mistake)}" for k in range(3)]
        rows.append({"input": f"Count up from {i}.", "steps": steps, "mistake_index": mistake})
    (tmp_path / "traces.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = mp.study("steps", scripted(lambda chat: "", sees_slips), tmp_path / "traces.jsonl", out=tmp_path / "run")
    assert result["auroc.step_probe"].value > 0.97
    assert result["auroc.step_probe"].n == sum(
        3 if r["mistake_index"] is None else r["mistake_index"] + 1 for r in rows
    )
    assert mp.load_result(tmp_path / "run").findings == result.findings


@pytest.mark.parametrize(
    ("lines", "checks"),
    [
        (["23 + 48 = 71", "71 - 17 = 54", "So it is 54"], [True, True, True]),
        (["23 + 48 = 61", "61 - 17 = 44"], [False, True]),
        (["23 + 48 = 71", "71 + 17 = 88"], [True, False]),
        (["23 + 48 - 17 = 71 - 17 = 54", "Check: 54 + 17 = 71"], [True, True]),
        (["First add 23 and 48.", "Step 1: 23 + 48 = 71.", "2. 71 - 17 = 55"], [True, True, False]),
        (["Let me see.", "48 - 17 = 31"], [True, False]),
        (["23 + 48 = 71", "So it is 71"], [True, False]),
    ],
)
def test_steps_are_checked_exactly(lines, checks):
    assert check_steps([23, 48, -17], lines) == checks
