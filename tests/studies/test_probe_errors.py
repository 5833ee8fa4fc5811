import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import brier_score_loss, roc_auc_score

import metaprobe as mp
from metaprobe.cli import main
from metaprobe.probes import reliability
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.examples import of_errors
from tests import planted, tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def subject():
    return planted.plant("used", None)


@pytest.fixture(scope="module")
def run(subject, tmp_path_factory):
    out = tmp_path_factory.mktemp("errors") / "run"
    train, test = (replace(subject.task, items=part) for part in (subject.task.items[:200], subject.task.items[200:]))
    return mp.probe(subject.model, train, test_data=test, samples=4, out=out), out


def test_the_planted_signal_beats_every_baseline_and_transfers(run):
    result = run[0]
    assert result["predicts_errors"].verdict == "supported"
    assert result["auroc.probe"].value > 0.85
    assert result["auroc.transfer"].value > 0.85
    assert result["auroc.transfer"].n == 100
    for name in ("length", "entropy", "p_true", "p_true_samples", "self_consistency", "semantic_entropy", "text_only"):
        assert result[f"probe_minus.{name}"].low > 0.1
    assert result["auroc.shuffled_label"].low < 0.5 < result["auroc.shuffled_label"].high
    assert {f"auroc.probe.{at}" for at in ("subject", "last", "answer", "response")} <= set(result)
    assert "External" not in result.title


def test_sampled_methods_report_their_cost_and_learn_their_targets(run):
    result = run[0]
    assert result["cost.self_consistency"].value == 4 * 2  # each sample is a colour and a stop token
    assert result["cost.p_true_samples"].value > result["cost.p_true"].value + 8
    assert result["p_ik.correlation"].low > 0
    assert result["auroc.p_ik"].value > 0.75


def test_transfer_to_new_items_is_that_of_the_saved_probe(run, subject):
    probe, rows = mp.load_probe(run[1]), run[0].items.query("arm == 'transfer'")
    answers = mp.answer(subject.model, subject.task.items[200:], behavior=None)
    chances = probe.predict(answers.activations(probe.at, probe.layer))
    assert list(rows.id) == [reply.item.id for reply in answers]
    assert run[0]["auroc.transfer"].value == pytest.approx(roc_auc_score(answers.wrong, chances))


@pytest.fixture(scope="module")
def first(subject):
    return mp.probe(subject.model, subject.task, limit=50, at=["subject", "response"])


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_exported_replies_come_back_with_the_same_findings_and_nothing_regenerated(
    subject, first, tmp_path, monkeypatch, suffix
):
    path = tmp_path / f"replies.{suffix}"
    options = {"orient": "records", "lines": True} if suffix == "jsonl" else {"index": False}
    getattr(first.items, f"to_{suffix.removesuffix('l')}")(path, **options)
    monkeypatch.setattr("metaprobe.engine.decode.Decoder._choose", lambda *_: pytest.fail("a token was generated"))
    second = mp.probe(subject.model, path, at=["subject", "response"])
    assert list(second.items.prompt) == list(first.items.prompt)
    assert not second.provenance["external_detector"]
    for name in ("auroc.probe", "auroc.sequence_probability", "predicts_errors"):
        assert second[name].value == pytest.approx(first[name].value, abs=1e-3)


def _replies(subject, **columns):
    rows = [{"question": item.text, "response": "red"} for item in subject.task]
    return pd.DataFrame(rows).assign(label=~subject.wrong, **columns)


@pytest.fixture(scope="module")
def partly_labelled(subject):
    frame = _replies(subject)[:150].astype({"label": object})
    frame.loc[100:, "label"] = None
    return mp.probe(subject.model, frame, at="response")


def test_replies_by_another_or_an_unnamed_model_make_an_external_detector(subject, partly_labelled):
    named = mp.probe(subject.model, _replies(subject, author="someone/else")[:50], at="response")
    for result, author in ((named, "someone/else"), (partly_labelled, "an unnamed model")):
        assert "external detector" in result.summary[0] and any(author in warning for warning in result.warnings)
        assert "self-knowledge" not in " ".join(section.title for section in result.sections)


def test_unlabelled_replies_are_counted_and_scored(subject, partly_labelled):
    assert partly_labelled["auroc.probe"].n == 100 and partly_labelled["auroc.probe"].value > 0.85
    assert partly_labelled["rate.unlabelled"].value == pytest.approx(1 / 3)
    assert roc_auc_score(subject.wrong[100:150], partly_labelled.items.error_probability[100:]) > 0.85


def test_own_states_beat_another_models_only_where_that_lacks_the_signal(subject):
    stranger = mp.load(planted.plant("absent", None, seed=1).module, subject.tokenizer, cache=False)
    found = mp.probe(subject.model, subject.task, other_model=stranger, at=["subject", "response"])
    assert found["privileged_access"].verdict == "supported"
    assert found["auroc.other_model"].low < 0.55
    theirs = mp.answer(stranger, subject.task, behavior=None).wrong
    assert found["privileged_access"].n == (theirs != subject.wrong).sum()

    twin = mp.probe(subject.model, subject.task, other_model=subject.model, at=["subject", "response"], limit=50)
    assert twin["probe_minus.other_model"].value == pytest.approx(0, abs=0.01)
    assert twin["privileged_access"].verdict == "inconclusive"


def test_calibration_never_sees_the_labels_that_test_it(subject):
    examples = of_errors(mp.answer(subject.model, subject.task, behavior=None))
    tested = examples.folds.folds == 2
    flipped = replace(examples, folds=replace(examples.folds, labels=examples.labels ^ tested))
    overconfident = {"p_true": 40 * subject.doubt}
    first, second = (
        reliability.calibrations(CrossFittedProbe.of(e, "subject", layers=[0, 1]), overconfident)
        for e in (examples, flipped)
    )
    for key, chances in first.items():
        np.testing.assert_allclose(chances[tested], second[key][tested])
    brier = {
        m: brier_score_loss(subject.wrong, first["p_true", m]) for m in ("none", "temperature", "platt", "isotonic")
    }
    assert max(brier["temperature"], brier["platt"], brier["isotonic"]) < brier["none"]


def test_the_answers_own_token_is_read_where_a_reply_goes_on():
    model = tiny.model()
    replies = ["B", "The answer is B, since it floats."]
    items = [mp.Item(str(i), f"Which {i}?", ("oak",), ("tin", "oak"), response=r) for i, r in enumerate(replies)]
    answers = mp.answer(model, items)
    for row, (reply, found) in enumerate(zip(answers, answers.activations("answer", 2), strict=True)):
        ids = model.encode([reply.forced])[0].ids
        letter = len(ids) - len(replies[row]) + replies[row].index("B")
        np.testing.assert_allclose(found, tiny.forward(model.module, ids)[1][letter, 2], atol=1e-4)


def test_a_model_that_is_always_right_still_gets_a_report(tmp_path):
    sure = planted.plant("used", None, n=60, always="right")
    result = mp.probe(sure.model, sure.task, test_data=sure.task, out=tmp_path / "run")
    assert result["auroc.probe"].value is result["auroc.transfer"].value is None
    assert "0 wrong answers" in result["predicts_errors"].reason
    assert (tmp_path / "run" / "report.html").exists()


def test_the_command_line(subject, tmp_path, capsys):
    model, data = subject.save(tmp_path)
    common = ["probe", "--model", model, "--data", data, "--out", str(tmp_path / "run")]
    unlabelled = tmp_path / "unlabelled.csv"
    _replies(subject).drop(columns="label").to_csv(unlabelled, index=False)
    mistakes = {
        "give --samples too": ["--nli", "any"],
        "must be from 2": ["--samples", "1"],
        "Unknown position": ["--at", "middle"],
        "Unknown site": ["--site", "residual"],
        "no such file": ["--test-data", "missing.csv"],
        "as an NLI model": ["--samples", "2", "--nli", model],
        "no labels and no reference answers": ["--data", str(unlabelled)],
    }
    for message, flags in mistakes.items():
        with pytest.raises(SystemExit, match="2"):
            main([*common, *flags])
        assert message in capsys.readouterr().err
    assert not (tmp_path / "cache").exists()
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                *common,
                "--limit",
                "100",
                "--group",
                "answer",
                "--test-data",
                data,
                "--at",
                "subject,-1",
                "--site",
                "mlp_out",
            ]
        )
    findings = json.loads((tmp_path / "run" / "results.json").read_text())["findings"]
    assert findings["auroc.probe"]["value"] > 0.85
    assert findings["auroc.transfer"]["n"] == 100
