"""A comparison's names, pooled seeds and overlays."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import metaprobe as mp
from metaprobe.explore.conditions import gather
from metaprobe.report import Chart, Check, Result, Section, Series
from metaprobe.stats.estimate import Estimate, decide


def run(model, seed, effect=0.5, depth=4, right=50, **options):
    flags = np.arange(100) < right
    items = pd.DataFrame({"id": range(100), "text": [f"Q{i}" for i in range(100)], "status": "wrong"})
    items.loc[flags, "status"] = "right"
    findings = {"helps": decide(Estimate(effect, effect - 0.1, effect + 0.1, 80), "rate")}
    chart = Chart("By layer", "", "Layer", "AUROC", [Series("probe", range(depth), [effect] * depth)])
    about = {"model": model, "seed": seed, "data": "quiz", "n_layers": depth, "options": {"seed": seed, **options}}
    result = Result("audit", "T", about, findings | {"rate.right": mp.stats.rate(flags)}, [], [], items)
    checks = {"helps": Check("Does it help?", "points", claim="help")}
    return replace(result, sections=[Section("", "", [chart])], headline=["helps"], checks=checks)


def names(*runs):
    return [(condition.name, "".join(condition.runs)) for condition in gather(dict(zip("ABCD", runs, strict=False)))]


def test_only_runs_that_differ_in_seed_alone_are_pooled_and_names_say_what_else_differs():
    assert names(run("o/a", 0), run("o/b", 0), run("o/a", 1)) == [("a", "AC"), ("b", "B")]
    assert names(run("x/a", 0), run("y/a", 1)) == [("x/a", "A"), ("y/a", "B")]
    assert names(run("a", 0), run("a", 0)) == [("a (run A)", "A"), ("a (run B)", "B")]
    assert names(run("a", 0), run("a", 1, limit=9)) == [("a, limit default", "A"), ("a, limit 9", "B")]
    assert len(names(run("a", 0, data="one/quiz.csv"), run("a", 1, data="two/quiz.csv"))) == 2
    assert len(names(run("a", 0), run("a", 1, data="quiz"))) == 1  # the default, and the same by name
    early, late = (run("a", 0, revision=step) for step in ("step1", "step2"))
    assert names(early, late) == [("a, revision step1", "A"), ("a, revision step2", "B")]
    retrained = replace(run("a", 1), provenance=run("a", 1).provenance | {"fingerprint": {"weights": "other"}})
    assert len(names(run("a", 0), retrained)) == 2


def test_seeds_are_pooled_a_flip_is_flagged_and_differences_are_taken_seed_by_seed(tmp_path):
    small = [run("o/small", 0, 0.5, right=50), run("o/small", 1, 0.05, right=40)]
    large = [run("o/large", 1, 0.8, depth=8, right=52), run("o/large", 0, 0.6, depth=8, right=62)]
    result = mp.load_result(mp.compare(*small, *large).save(tmp_path / "run"))
    assert result.answer == "Does it help? It depends on the seed for small; yes for large."
    assert (result["pooled.large.helps"].value, result["pooled.large.helps"].verdict) == (0.7, "supported")
    assert result["spread.large.helps"].value == pytest.approx(np.std([0.8, 0.6], ddof=1))
    assert result["pooled.small.helps"].verdict == "inconclusive"
    (warning,) = result.warnings
    assert "small" in warning and "“yes” at seed 0 and “unclear” at seed 1" in warning

    # At each seed the larger model mends the same twelve of a hundred, which only pairing by seed can see.
    gap, one_seed = result["difference.large.rate.right"], mp.compare(small[0], large[1])["B.rate.right"]
    assert (gap.value, gap.low, gap.high) == pytest.approx((0.12, one_seed.low, one_seed.high))

    overlay = result.to_frame("By layer: probe").groupby("series")
    assert overlay.get_group("small").x.tolist() == [0.25, 0.5, 0.75, 1]
    assert overlay.get_group("large").x.tolist() == [k / 8 for k in range(1, 9)]
    assert overlay.y.mean().to_dict() == pytest.approx({"small": 0.275, "large": 0.7})

    number = [table.title for table in result.tables].index("Every run's values") + 1
    values = pd.read_csv(result.export(tmp_path / "paper") / f"table-{number}.csv").query("Finding == 'helps'")
    assert values[["Condition", "Seed", "Value"]].values.tolist() == [
        *(["small", 0, 0.5], ["small", 1, 0.05], ["large", 1, 0.8], ["large", 0, 0.6])
    ]


def test_steering_effects_at_different_strengths_are_not_pooled():
    def steered(seed, strength):
        plain = run("a", seed)
        about, findings = plain.provenance | {"primary_dose": strength}, plain.findings | {"swing": Estimate(1, 0, 2)}
        return replace(plain, provenance=about, findings=findings)

    assert mp.compare(steered(0, 1), steered(1, 1))["pooled.a.swing"].value == 1
    mixed = mp.compare(steered(0, 1), steered(1, 0.5))
    assert "strength" in mixed["pooled.a.swing"].reason and mixed["spread.a.swing"].value is None


def test_more_runs_than_letters():
    result = mp.compare(*(run("a", seed, right=seed + 30) for seed in range(28)))
    assert result["AB.rate.right"].value == pytest.approx(0.27) and result["spread.a.rate.right"].n == 28
    assert result.summary[-1].startswith("Run AB (a, seed 27)") and "rate.right (+0.270)" in result.summary[-1]
