import json
import subprocess
import sys
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import torch

import metaprobe as mp
from tests.cli.test_audit import run
from tests.planted import plant


@cache
def answered(n, behavior):
    planted = plant(behavior=behavior, n=n)
    return planted, mp.answer(planted.model, planted.task, behavior=behavior)


@cache
def fitted(n=300, max_error=None, behavior=None):
    planted, answers = answered(n, behavior)
    return planted, answers, mp.fit_monitor(planted.model, answers, max_error=max_error)


@pytest.mark.slow
def test_live_scores_equal_those_of_the_finished_replies_and_a_plain_recompute():
    planted, answers, monitor = fitted()
    test, d = answers.test, monitor.detector
    questions, texts = [r.item.text for r in test], [r.generation.text for r in test]
    logits = test.activations(d.at, d.layer).double().numpy() @ d.weights.numpy() + d.bias
    for i, g in enumerate(r.generation for r in test):
        figures = [-sum(g.logprobs), -min(g.logprobs), np.mean(g.entropies), len(g.token_ids)]
        logits[i] += np.log(np.array(figures) + 1e-4) @ list(d.stack.values())
    assert monitor.score(questions) == pytest.approx(1 / (1 + np.exp(-logits)), abs=1e-4)
    assert monitor.score(questions, texts) == pytest.approx(monitor.score(questions), abs=1e-4)
    assert mp.stats.auroc(test.wrong, monitor.score(questions)).low > 0.8
    assert abs(monitor.score(planted.task.items).mean() - planted.wrong.mean()) < 0.05
    assert not monitor.certified


@pytest.mark.parametrize("action", ["abstain", "hedge", "resample", "redo", "steer", "stop"])
@pytest.mark.slow
def test_it_touches_only_the_rows_where_it_fires(action):
    _, answers, monitor = fitted(behavior="refusal")
    items, clean = [r.item for r in answers.test], [r.generation for r in answers.test]
    never = monitor.using(action, threshold=1.0).generate(items)
    assert [(g.token_ids, g.text, g.stop_reason) for g in never] == [
        (g.token_ids, g.text, g.stop_reason) for g in clean
    ]
    guarded = monitor.using(action, threshold=0.3, dose=2.0, temperature=5.0).generate(items)
    if action != "stop":
        assert [bool(g.fired) for g in guarded] == [g.score > 0.3 for g in never]
    fired = [(g, before) for g, before in zip(guarded, never, strict=True) if g.fired]
    assert 5 < len(fired) < len(items)
    assert all(g.text == c.text for g, c in zip(guarded, clean, strict=True) if not g.fired)
    attempts = [(g, before) for g, before in fired if before.score < 1]
    expected = {
        "abstain": lambda: {(g.text, g.stop_reason) for g, _ in fired} == {("I don't know.", "monitor")},
        "hedge": lambda: all(g.text == f"I may be wrong, but: {b.text}" for g, b in attempts),
        "steer": lambda: np.mean([g.text.startswith("I don't") for g, _ in attempts]) > 0.8,
        "stop": lambda: any(g.stop_reason == "monitor" and len(g.token_ids) < len(b.token_ids) for g, b in fired),
    }.get(action, lambda: all(g.score <= b.score + 1e-6 for g, b in fired) and any(g.text != b.text for g, b in fired))
    assert expected()


@pytest.mark.slow
def test_it_delegates_to_a_function_or_a_model_and_streams_to_the_same_end():
    planted, answers, monitor = fitted()
    questions, monitor = [r.item.text for r in answers.test][:20], monitor.using("delegate")
    replies = monitor.generate(questions, delegate=lambda asked: [q.upper() for q in asked])
    assert [g.text for g in replies] == [
        q.upper() if g.fired else g.draft for q, g in zip(questions, replies, strict=True)
    ]
    events = list(monitor.stream(questions, delegate=lambda asked: [q.upper() for q in asked]))
    assert sorted((e for e in events if e.stop_reason), key=lambda e: e.row) == replies
    assert len(events) == 2 * len(questions)
    hedger = plant(behavior="hedging").model
    helped = [g for g in monitor.generate(questions, delegate=hedger) if g.fired]
    assert sum(g.text.startswith("Probably") for g in helped) > len(helped) / 2 > 0
    for wrong, message in ((None, "needs a delegate"), (lambda asked: "no", "one string for each")):
        with pytest.raises(mp.InputError, match=message):
            monitor.generate(questions, delegate=wrong)
    with pytest.raises(mp.InputError, match="subject"):
        monitor.using("steer").generate([planted.task[0].text])


@pytest.mark.parametrize(("n", "max_error"), [(150, None), (600, 0.2)])
@pytest.mark.slow
def test_scrambling_the_test_labels_changes_no_decision(n, max_error):
    planted, answers, monitor = fitted(n, max_error)
    held = {r.item.id: r.generation.text for r in answers.test}
    flipped = [
        replace(item, answers=(held[item.id] if wrong else "none",)) if item.id in held else item
        for item, wrong in zip(planted.task, planted.wrong, strict=True)
    ]
    again = mp.answer(planted.model, flipped, behavior=None)
    assert (again.test.wrong != answers.test.wrong).all()
    other = mp.fit_monitor(planted.model, again, max_error=max_error)
    scrambled, original = other.generate(flipped[:100]), monitor.generate(planted.task.items[:100])
    # Fits that are solved together share their rounding.
    near = partial(pytest.approx, abs=1e-6)
    assert scrambled == [replace(r, score=near(r.score), token_scores=near(r.token_scores)) for r in original]
    assert other.certificate == monitor.certificate


@pytest.mark.slow
def test_a_certificate_holds_on_new_items_and_calibration_labels_move_only_the_threshold():
    planted, answers, monitor = fitted(600, 0.2)
    assert monitor.certified and monitor.result["certified.coverage"].value > 0.3
    assert monitor.result["certified.error_kept"].low < 0.2
    assert not monitor.using(threshold=0.9).certified and not monitor.using("resample").certified
    calibrating = [r for r in answers if r.fold in (1, 2)]
    kept = monitor.score([r.item for r in calibrating]) <= monitor.policy.threshold
    wrong = sum(r.reading.status == "wrong" for r, k in zip(calibrating, kept, strict=True) if k)
    assert (monitor.certificate.kept, monitor.certificate.wrong) == (kept.sum(), wrong)
    said = {r.item.id: r.generation.text for r in calibrating}
    easy = [replace(item, answers=(said[item.id],)) if item.id in said else item for item in planted.task]
    other = mp.fit_monitor(planted.model, mp.answer(planted.model, easy, behavior=None), max_error=0.2)
    assert torch.equal(other.detector.weights, monitor.detector.weights)
    assert other.policy.threshold > monitor.policy.threshold


@pytest.mark.slow
def test_using_changes_only_what_it_is_given():
    monitor = fitted()[2].using("hedge", threshold=0.0, message="Hm. ")
    assert monitor.using(tries=5).policy == replace(monitor.policy, tries=5) and monitor.policy.threshold == 0
    assert monitor.using(message=None).policy.message is None
    with pytest.raises(mp.InputError, match=r"Monitor\.using has no option 'treshold'"):
        monitor.using(treshold=0.5)


@pytest.mark.slow
def test_with_too_few_items_it_says_how_many_it_needs():
    monitor = fitted(300, 0.03)[2]
    assert not monitor.certified
    assert "answered items would" in monitor.result["certified.coverage"].reason


@pytest.mark.slow
def test_from_logs_to_scores_in_a_new_process(tmp_path, capsys):
    planted, answers, _ = fitted(150, None)
    model, questions = planted.save(tmp_path)
    logs = answers.to_frame()[["id", "text", "response", "label"]]
    logs.to_csv(tmp_path / "logs.csv", index=False)
    flags = ["--model", model, "--data", tmp_path / "logs.csv", "--at", "response", "--out", tmp_path / "a"]
    assert run(capsys, "probe", *flags)[0] == 0
    assert json.loads((tmp_path / "a/monitor/monitor.json").read_text())["certified"] is False
    command = ["score", "--monitor", tmp_path / "a", "--data", tmp_path / "logs.csv", "--out", tmp_path / "b"]
    subprocess.run([sys.executable, "-m", "metaprobe", *command], check=True, capture_output=True)
    scored, own = mp.load_result(tmp_path / "b"), mp.load_monitor(tmp_path / "a", planted.model)
    expected = own.score(logs.text.tolist(), logs.response.tolist())
    assert scored.items.error_probability.to_numpy() == pytest.approx(expected, abs=1e-5)
    assert scored["error_kept"] == mp.load_result(tmp_path / "a")["monitor.error_kept"]
    assert scored["auroc"].n == len(answers.test)

    pd.read_csv(questions)[["question"]].to_csv(tmp_path / "new.csv", index=False)
    flags = ["--monitor", tmp_path / "a", "--data", tmp_path / "new.csv", "--out", tmp_path / "c"]
    assert run(capsys, "score", *flags, "--action", "hedge")[0] == 0
    items = mp.load_result(tmp_path / "c").items
    assert (items.hedge == items.fired).all() and 0 < items.fired.mean() < 1


@pytest.mark.slow
def test_a_saved_monitor_is_whole_and_refuses_another_model(tmp_path):
    planted, _, monitor = fitted(600, 0.2)
    folder = monitor.using("hedge", message="Hm. ").save(tmp_path / "m")
    opened = mp.load_monitor(folder, planted.model)
    assert opened.certified and opened.template.demonstrations == list(monitor.template.demonstrations)
    assert opened.generate(planted.task.items[:30]) == monitor.using("hedge", message="Hm. ").generate(
        planted.task.items[:30]
    )
    assert torch.equal(opened.direction.vector, monitor.direction.vector)
    from tests import tiny

    for other, message in ((plant("unused", None, 600).model, "other weights"), (tiny.model(), "another shape")):
        with pytest.raises(mp.InputError, match=message):
            mp.load_monitor(folder, other)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("score --data facts", "Give --monitor"),
        ("score --monitor nowhere --data facts", "no saved monitor"),
        ("score --monitor nowhere --data facts --system Hi", "does not apply"),
        ("probe --data statements --max-error 0.1", "holds statements"),
        ("probe --max-error 10", "such as 0.1"),
        ("study nothing", "no study called"),
        ("study steps --data facts", "no plain sum"),
        ("study steps --tries 0", "tries"),
    ],
)
def test_mistakes_are_refused_before_a_model_loads(command, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, _, error = run(capsys, *command.split(), "--model", "./missing")
    assert code == 2 and message in error
