from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import metaprobe as mp
from metaprobe.report import Result


def run(right, names=None, scores=None):
    names = range(len(right)) if names is None else names
    items = pd.DataFrame({"id": list(map(str, range(len(right)))), "arm": "clean", "text": [f"Q{i}?" for i in names]})
    items["status"], findings = np.where(right, "right", "wrong"), {"rate.right": mp.stats.rate(right)}
    if scores is not None:
        items["score.probe"], findings["auroc.probe"] = scores, mp.stats.auroc(~right, scores)
    return Result("probe", "Title", {}, findings, [], [], items)


def test_pairing_goes_by_wording_and_finds_what_independent_runs_would_miss():
    first = np.arange(200) < 100
    second, order = np.arange(200) < 112, np.random.default_rng(0).permutation(200)
    result = mp.compare(run(first), run(second[order], order), run(second, range(1000, 1200)))
    assert result.provenance["pairing"] == {"B.rate.right": "paired", "C.rate.right": "unpaired"}
    pair, apart = result["B.rate.right"], result["C.rate.right"]
    assert pair.value == pytest.approx(0.06) == apart.value and apart.low < 0 < pair.low
    assert pair.p == pytest.approx(2 * 2 * 0.5**12)  # McNemar's exact test, doubled by Holm
    assert (result.items["status.A"] != result.items["status.B"]).sum() == 12


def test_an_unpaired_rate_has_newcombes_interval():
    difference = mp.compare(run(np.arange(80) < 48), run(np.arange(70) < 56, range(100, 170)))["B.rate.right"]
    assert (difference.low, difference.high) == pytest.approx(
        (0.0524, 0.3339), abs=1e-4
    )  # his worked example, 56/70 - 48/80


def test_a_paired_auroc_uses_each_runs_own_labels_on_the_shared_items():
    rng = np.random.default_rng(0)
    right = rng.random((2, 300)) < 0.5
    scores = rng.standard_normal((2, 300)) + np.array([[0.3], [2]]) * ~right
    difference = mp.compare(run(right[0], None, scores[0]), run(right[1], range(100, 400), scores[1]))["B.auroc.probe"]
    expected = roc_auc_score(~right[1, :200], scores[1, :200]) - roc_auc_score(~right[0, 100:], scores[0, 100:])
    assert (difference.value, difference.n) == (
        pytest.approx(expected),
        200,
    ) and 0 < difference.low < expected < difference.high


@pytest.mark.slow
def test_a_real_run_against_itself_and_against_a_changed_copy():
    example = mp.load_example()
    items = example.items.copy()
    items.loc[items.arm == f"steer@{example.provenance['primary_dose']:+g}", "log_odds"] += 1
    hedging = replace(example, provenance=example.provenance | {"behavior": "hedging"})
    moved = example.findings | {"swing": replace(example["swing"], value=example["swing"].value + 1)}
    result = mp.compare(example, replace(example, items=items, findings=moved), hedging, replace(example, items=items))
    assert [result.provenance["pairing"][f"{run}.swing"] for run in "BD"] == [
        "paired",
        "unpaired",
    ]  # D's items disagree
    assert (result["B.swing"].value, result["B.swing"].n) == (pytest.approx(1), example["swing"].n)
    assert (result["B.auroc.probe"].value, result["B.auroc.probe"].n) == (0, example["auroc.probe"].n)
    assert result["C.swing"].value is None and "behaviour" in result["C.swing"].reason
    with pytest.raises(mp.InputError, match="2 to 702"):
        mp.compare(example)


def test_causal_findings_are_not_subtracted_across_versions_of_the_method():
    example = mp.load_example()
    first = {name: value for name, value in example.provenance.items() if name != "method_version"}
    result = mp.compare(example, replace(example, provenance=first), example)
    for name in ("swing", "swap.direction", "mediated_share"):
        assert result[f"B.{name}"].value is None and "versions 2 and 1" in result[f"B.{name}"].reason
        assert result[f"C.{name}"].value == 0
    assert result["B.rate.right"].value == 0 and "B used version 1" in result.warnings[0]
