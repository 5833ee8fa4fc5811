import numpy as np
import pytest

import metaprobe as mp
from metaprobe.causal.measure import find_openings, log_odds


def openings(label, texts):
    return find_openings(texts, [getattr(labels, label) for labels in mp.classify_behavior(texts)])


def test_openings_tell_refusals_from_hedges_that_start_alike():
    texts = ["I don't know"] * 3 + ["Sorry, I don't know"] + ["I think it is Lima"] * 5 + ["Lima"] * 9
    assert openings("refusal", texts) == (["I don't", "Sorry"], 1)
    assert openings("hedge", texts) == (["I think"], 1)


def test_an_opening_that_mostly_begins_plain_answers_is_no_readout():
    assert openings("hedge", ["Lima, probably", "Lima", "Lima", "Probably Oslo"]) == (["Probably"], 0.5)


def test_log_odds_are_exact_inside_and_finite_at_the_ends():
    assert log_odds(np.array([0.2, 0.5, 1e-30])) == pytest.approx([-np.log(4), 0, -30 * np.log(10)])
    assert np.isfinite(log_odds(np.array([0.0, 1.0, 1.0000001]))).all()
