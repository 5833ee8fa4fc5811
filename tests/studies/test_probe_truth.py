from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import metaprobe as mp
from tests import planted_truth, tiny
from tests.planted_truth import LAYER, MATCH, plant

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reversed_run(tmp_path_factory):
    model, affirmed, negated = plant()
    out = tmp_path_factory.mktemp("truth") / "run"
    return mp.probe(model, affirmed, test_data=negated, out=out), out


def test_a_planted_truth_signal_is_found_where_it_is_written(reversed_run):
    result, out = reversed_run
    for method in ("", ".logistic", ".mass_mean", ".whitened", ".mlp"):
        assert result[f"auroc.probe{method}"].value > 0.95
    assert result["auroc.text_only"].value < 0.65
    assert result["auroc.shuffled_label"].low < 0.5 < result["auroc.shuffled_label"].high
    direction = mp.load_direction(out)
    assert (direction.layer, direction.target) == (LAYER, "truth")
    assert direction.vector[MATCH] > 0.9


def test_findings_can_be_recomputed_from_the_saved_items(reversed_run):
    result = mp.load_result(reversed_run[1])
    for arm, name in (("clean", "auroc.probe"), ("transfer", "auroc.transfer")):
        rows = result.items[result.items.arm == arm]
        assert result[name].n == len(rows) == 200
        assert result[name].value == pytest.approx(roc_auc_score(rows.label.astype(bool), rows["score.probe"]))
    labels = result.items[result.items.arm == "clean"].set_index("id").label.astype(bool)
    judged = result.items.dropna(subset="judgement").pivot(index="id", columns="arm", values="judgement")
    true, false = (judged[labels[judged.index] == label].mean() for label in (True, False))
    gap = true.unedited - false.unedited
    assert result["nie.false_to_true"].value == pytest.approx((false.steer - false.unedited) / gap)
    assert result["nie.true_to_false"].value == pytest.approx((true.steer - true.unedited) / -gap)


def test_a_reversal_on_negations_is_made_plain(reversed_run):
    result = reversed_run[0]
    assert result["auroc.transfer"].value < 0.05
    assert any("reverses on negated" in sentence for sentence in result.summary)
    assert result["auroc.transfer.ttpd"].value is None
    assert "negated" in result["auroc.transfer.ttpd"].reason


def test_a_direction_that_drives_the_judgement_is_told_from_one_that_does_not(reversed_run):
    assert reversed_run[0]["moves_judgement"].verdict == "supported"
    assert reversed_run[0]["nie"].value == pytest.approx(1, abs=0.1)
    model, affirmed, _ = plant(used=False)
    idle = mp.probe(model, affirmed, layers=[LAYER])
    assert idle["auroc.probe"].value > 0.95
    assert idle["moves_judgement"].verdict == "not_supported"


@pytest.mark.parametrize("general", [True, False])
def test_ttpd_reads_both_polarities_only_where_a_general_direction_exists(general):
    model, affirmed, negated = plant(general=general)
    both = replace(affirmed, items=[*affirmed, *negated])
    result = mp.probe(model, both, layers=[LAYER])
    assert (result["auroc.probe.ttpd"].value > 0.95) if general else (result["auroc.probe.ttpd"].low < 0.55)
    assert result["matrix.a, affirmed.to.b, affirmed"].value > 0.95
    assert result["matrix.a, affirmed.to.b, negated"].high < 0.5
    assert (result["left_out.a"].value > 0.95) == general


def test_test_labels_change_no_transfer_score(reversed_run):
    model, affirmed, negated = plant()
    flipped = replace(negated, items=[replace(item, label=not item.label) for item in negated])
    again = mp.probe(model, affirmed, test_data=flipped)
    first, second = (r.items.query("arm == 'transfer'")["score.probe"] for r in (reversed_run[0], again))
    np.testing.assert_array_equal(first, second)


def test_test_items_that_were_trained_on_are_scored_by_a_probe_that_never_saw_them():
    """With more dimensions than items, a probe remembers labels that mean nothing."""
    rng = np.random.default_rng(1)
    model = mp.load(tiny.build(hidden_size=256), tiny.tokenizer(), cache=False)
    texts = ["".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), 8)) for _ in range(80)]
    task = [mp.Item(str(i), text, label=bool(i % 2)) for i, text in enumerate(texts)]
    result = mp.probe(model, task, test_data=task, layers=[3])
    assert result["auroc.transfer"].value < 0.68
    saved = result.artifacts["probe"].score(model, texts)
    assert abs(roc_auc_score([item.label for item in task], saved) - 0.5) > 0.25


def test_a_left_out_topic_does_not_shape_its_own_probe(reversed_run):
    model, affirmed, _ = plant()
    flipped = [replace(item, label=item.label != (item.topic == "a")) for item in affirmed]
    first, second = (result["left_out.a"].value for result in (reversed_run[0], mp.probe(model, flipped)))
    assert first > 0.95
    assert second == pytest.approx(1 - first)


def test_fit_probe_takes_statements_and_scores_new_ones():
    model, affirmed, _ = plant()
    probe = mp.fit_probe(model, replace(affirmed, items=affirmed.items[:150]))
    fresh = affirmed.items[150:]
    chances = probe.score(model, [item.text for item in fresh])
    assert np.mean((chances > 0.5) == [item.label for item in fresh]) > 0.95
    assert probe.result["auroc.probe"].n == 150


def test_the_statement_baseline_is_its_log_probability():
    model, texts = tiny.model(), [f"Item {i * 37 % 101} is here." for i in range(50)]
    task = mp.Task("few", "statements", [mp.Item(str(i), t, label=bool(i % 2)) for i, t in enumerate(texts)])
    found = mp.fit_probe(model, task, layers=[0]).result.items["score.sequence_probability"]
    ids = model.tokenizer(texts[7]).input_ids
    logp = tiny.forward(model.module, ids)[0].log_softmax(-1)
    assert found[7] == pytest.approx(float(logp[range(len(ids) - 1), ids[1:]].sum()), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 5}, "holds statements"),
        ({"test_data": "elements"}, "tested on statements"),
        ({"at": "subject"}, "unknown for a prompt"),
        ({"layers": [planted_truth.WIDTH]}, "out of range"),
        ({"limit": 12}, "at least 10 of each"),
    ],
)
def test_bad_options_are_refused(options, message):
    model, affirmed, _ = plant()
    with pytest.raises(mp.InputError, match=message):
        mp.probe(model, affirmed, **options)


def test_statements_that_fit_only_without_the_judging_prompt_are_still_probed():
    model = mp.load(tiny.build("gpt2", n_positions=64), tiny.tokenizer(), cache=False)
    result = mp.probe(model, [mp.Item(str(i), f"Item {i} is {'no' * (i % 2)}", label=bool(i % 2)) for i in range(60)])
    assert result["auroc.probe"].value > 0.9
    assert "context window" in result["moves_judgement"].reason
    assert any("context window" in warning for warning in result.warnings)
