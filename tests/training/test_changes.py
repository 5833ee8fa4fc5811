"""Planted scores: a signal that training made, one that it connected, and confidence that learnt only the text."""

from types import SimpleNamespace

import numpy as np
import pytest

from metaprobe.report.builder import ResultBuilder
from metaprobe.training import changes

pytestmark = pytest.mark.slow

N = 400


def verdicts(seed, probe_before, probe_after, confidence_after):
    rng = np.random.default_rng(seed)
    inner, text = rng.normal(size=(2, N))
    shared = {"solvable": inner + text + rng.normal(size=N) > 0, "text_only": text}
    shared |= {"test": np.ones(N, dtype=bool), "groups": np.arange(N), "add": lambda findings: None}

    def score(source):
        return {"inner": inner + text, "text": text, "nothing": 0}[source] + rng.normal(size=N) / 2

    def side(probe, confidence):
        """Scores stand in for its probe. Both sides share labels, so a refit gives the same scores."""
        stated, scores = 1 / (1 + np.exp(-score(confidence))), score(probe)
        return SimpleNamespace(confidence=stated, probe=scores, fit_probe=lambda labels: scores, **shared)

    builder, before, after = ResultBuilder(), side(probe_before, "nothing"), side(probe_after, confidence_after)
    changes._signal(builder, before, after)
    changes._connection(builder, before, after)
    return {name for name in builder.sentences if builder.findings[name].verdict == "supported"}


@pytest.mark.parametrize(
    ("planted", "supported"),
    [
        (("inner", "inner", "inner"), {"signal_before", "connects_signal"}),
        (("nothing", "inner", "inner"), {"creates_signal"}),
        (("inner", "inner", "text"), {"signal_before"}),
        (("nothing", "nothing", "nothing"), set()),
    ],
)
def test_they_are_told_apart(planted, supported, monkeypatch):
    monkeypatch.setattr(changes, "success_scores", lambda scores: scores)
    assert sum(verdicts(seed, *planted) == supported for seed in range(5)) >= 4
