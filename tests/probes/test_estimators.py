import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from metaprobe.probes import LogisticProbe, MassMeanProbe, MLPProbe, TTPDProbe, fit_calibrator


@pytest.mark.parametrize("probe", [LogisticProbe(), MassMeanProbe(), MassMeanProbe(True), MLPProbe((32,), 40)])
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_the_scikit_learn_contract(probe):
    results = check_estimator(probe, on_fail=None)
    assert [r["check_name"] for r in results if r["status"] == "failed"] == []


def _classes(n=4000):
    rng = np.random.default_rng(0)
    mixing, gap, y = rng.standard_normal((4, 4)) * [1, 30, 0.1, 5], np.array([1.0, 9, 0.05, 0]), rng.random(n) < 0.5
    return rng.standard_normal((n, 4)) @ mixing + y[:, None] * gap + 100, y, gap, mixing.T @ mixing


def _cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def test_the_logistic_direction_is_in_raw_coordinates():
    x, y, *_ = _classes()
    reference, probe = (
        make_pipeline(StandardScaler(), LogisticRegression(C=0.1, tol=1e-10)).fit(x, y),
        LogisticProbe(0.1).fit(x, y),
    )
    gradient = reference.decision_function(x[0] + np.eye(4)) - reference.decision_function(x[:1])
    np.testing.assert_allclose(probe.direction_, gradient / np.linalg.norm(gradient), atol=1e-6)
    np.testing.assert_allclose(probe.predict_proba(x), reference.predict_proba(x), atol=1e-6)


def test_mass_mean_is_the_gap_and_whitened_is_fishers_direction():
    x, y, gap, covariance = _classes(40000)
    assert _cosine(MassMeanProbe().fit(x, y).direction_, x[y].mean(0) - x[~y].mean(0)) == pytest.approx(1)
    scale = x.std(0)
    assert _cosine(MassMeanProbe(True).fit(x, y).direction_ * scale, np.linalg.solve(covariance, gap) * scale) > 0.99


def test_ttpd_recovers_the_general_direction_beside_a_larger_one_that_flips():
    rng = np.random.default_rng(0)
    truth, polarity = rng.choice([-1, 1], (2, 2000))
    x = rng.normal(0, 0.3, (2000, 8))
    x[:, :3] += np.stack([truth, 5 * truth * polarity, 3 * polarity], 1)
    probe = TTPDProbe().fit(x, truth > 0, negated=polarity < 0)
    np.testing.assert_allclose(probe.general_, np.eye(8)[0], atol=0.05)
    np.testing.assert_allclose(probe.polarity_sensitive_, 5 * np.eye(8)[1], atol=0.05)
    assert probe.score(x, truth > 0) > 0.98
    with pytest.raises(ValueError, match="both affirmed and negated"):
        TTPDProbe().fit(x, truth > 0)


def test_the_mlp_reads_what_no_linear_probe_can():
    x = np.random.default_rng(0).standard_normal((1000, 4))
    y = x[:, 0] * x[:, 1] > 0
    mlp, linear = (probe.fit(x[:800], y[:800]) for probe in (MLPProbe(), LogisticProbe()))
    assert roc_auc_score(y[800:], mlp.decision_function(x[800:])) > 0.95
    assert roc_auc_score(y[800:], linear.decision_function(x[800:])) < 0.65


@pytest.mark.parametrize(("method", "shift"), [("temperature", 0), ("platt", 4), ("isotonic", 4)])
def test_calibrators_undo_a_known_distortion(method, shift):
    rng = np.random.default_rng(0)
    z, grid = rng.normal(0, 2, 20000), np.linspace(-3, 3, 7)
    calibrator = fit_calibrator(5 * z + shift, rng.random(len(z)) < expit(z), method)
    np.testing.assert_allclose(calibrator(5 * grid + shift), expit(grid), atol=0.06 if method == "isotonic" else 0.015)


def test_the_logistic_probe_takes_a_reversed_view_and_refuses_a_negative_penalty():
    x, y, *_ = _classes()
    forwards, backwards = LogisticProbe().fit(x, y), LogisticProbe().fit(x[::-1], y[::-1])
    np.testing.assert_allclose(backwards.coef_, forwards.coef_, rtol=1e-4)
    with pytest.raises(ValueError, match="C must be above 0"):
        LogisticProbe(-1).fit(x, y)
