"""The rule for verdicts, and the estimates that hold other things fixed."""

import numpy as np
import pytest
from scipy.stats import rankdata

from metaprobe import stats
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats import Estimate


@pytest.mark.parametrize(
    ("low", "high", "verdict", "qualifier", "words"),
    [
        (0.002, 0.010, "not_supported", "negligible", "No: the effect is real but negligible."),
        (-0.68, -0.56, "not_supported", "reversed", "No: the effect is reversed."),
        (-0.01, 0.01, "not_supported", "absent", "No."),
        (0.001, 0.03, "supported", None, "Yes."),
        (-0.01, 0.03, "inconclusive", None, "Unclear."),
        (0.0, 0.0, "inconclusive", None, "It could not be tested. Nothing varies"),
        (0.5, 0.5, "inconclusive", None, "It could not be tested. Nothing varies"),
    ],
)
def test_the_verdict_and_its_words(low, high, verdict, qualifier, words):
    check, builder = stats.decide(Estimate((low + high) / 2, low, high, 100), "rate"), ResultBuilder()
    builder.claim("check", check)
    assert (check.verdict, check.qualifier) == (verdict, qualifier) and builder.sentences["check"].startswith(words)


def test_a_condition_only_ever_takes_support_away():
    yes, no, unclear = (stats.decide(Estimate(0.0, low, high, 9), "rate") for low, high in ((0.1, 1), (-1, 0), (-1, 1)))
    assert [stats.provided(yes, c, "Why.").verdict for c in (yes, no, unclear)] == [
        e.verdict for e in (yes, no, unclear)
    ]
    assert stats.provided(yes, False, "Why.").reason == "Why." and stats.provided(no, yes, "Why.") == no


def test_one_duplicate_hardly_changes_a_tiny_p():
    rng = np.random.default_rng(0)
    labels = rng.random(600) < 0.5
    good, poor = (weight * labels + rng.normal(size=600) for weight in (1.8, 0.5))
    alone, clustered = (stats.compare_auroc(labels, good, poor, g) for g in (None, np.maximum(np.arange(600), 1)))
    assert alone.p < 1e-15 and np.log(clustered.p) == pytest.approx(np.log(alone.p), rel=0.2)
    assert stats.holm({str(i): stats.widen(clustered, 1.4) for i in range(9)})["0"].p < 1e-6


def test_a_correlation_given_several_columns_is_that_of_the_residuals():
    rng = np.random.default_rng(0)
    fixed = rng.normal(size=(3, 200))
    a, b = fixed.sum(0) + rng.normal(size=(2, 200)) + rng.normal(size=200)
    design = np.c_[np.ones(200), rankdata(fixed, axis=1).T]
    residuals = [rankdata(x) - design @ np.linalg.lstsq(design, rankdata(x))[0] for x in (a, b)]
    repeated = [*fixed, fixed[0], np.zeros(200)]
    assert stats.rank_correlation(a, b, repeated).value == pytest.approx(np.corrcoef(residuals)[0, 1])
    assert "follows entirely" in stats.rank_correlation(np.exp(fixed[0]), b, fixed).reason


@pytest.mark.parametrize("effect", [0.0, 0.3])
def test_an_adjusted_gap_finds_the_planted_one_behind_a_confound(effect):
    rng = np.random.default_rng(0)
    margin = rng.normal(size=2000)
    first = margin + rng.normal(size=2000) > 0
    values = np.tanh(2 * margin) + effect * first + rng.normal(size=2000) / 3
    gap = stats.adjusted_gap(values, first, margin)
    assert gap.low < effect < gap.high < effect + 0.1 and values[first].mean() - values[~first].mean() > effect + 0.5
