"""Planted scores: a signal that training made, one that it connected, and words that learnt only the text."""

from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from metaprobe.report.builder import ResultBuilder
from metaprobe.studies.stated import Stated
from metaprobe.training.changes import _probes

N = 400


def record(**fields):
    """A stand-in that `dataclasses.replace` can copy. Both sides share labels, so a refit gives the same scores."""
    return make_dataclass("Record", fields)(**fields)


def verdicts(seed, probe_before, probe_after, words_after):
    rng, groups = np.random.default_rng(seed), np.arange(N)
    inner, text = rng.normal(size=(2, N))
    solvable = inner + text + rng.normal(size=N) > 0

    def score(source):
        return {"inner": inner + text, "text": text, "nothing": 0}[source] + rng.normal(size=N) / 2

    def side(probe, words):
        confidence = 1 / (1 + np.exp(-score(words)))
        own = {"solvable": solvable, "probe": score(probe), "text_only": text, "confidence": confidence}
        answers, stated = SimpleNamespace(groups=groups), Stated.of(confidence, solvable, groups)
        examples = record(skip_reason=None, folds=None)
        return record(test=np.ones(N, dtype=bool), answers=answers, examples=examples, stated=lambda _: stated, **own)

    parts = ResultBuilder(
        findings=dict.fromkeys(("auroc.words.before", "auroc.words.after"), side("text", "text").stated(0).auroc)
    )
    _probes(parts, side(probe_before, "nothing"), side(probe_after, words_after))
    return {name for name in parts.sentences if parts.findings[name].verdict == "supported"}


@pytest.mark.parametrize(
    ("planted", "supported"),
    [
        (("inner", "inner", "inner"), {"signal_before", "connects_signal"}),
        (("nothing", "inner", "inner"), {"creates_signal"}),
        (("inner", "inner", "text"), {"signal_before"}),
        (("nothing", "nothing", "nothing"), set()),
    ],
)
def test_they_are_told_apart(planted, supported):
    assert sum(verdicts(seed, *planted) == supported for seed in range(5)) >= 4
