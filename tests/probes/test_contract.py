"""Any scikit-learn classifier gets the whole toolkit.

In the planted model, errors follow the product of two features of the name. Layer 0 holds only the factors, an XOR
that no linear probe can read. Layer 1 holds the product too.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.special import expit
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import IsolationForest, RandomForestClassifier, VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.metrics import roc_auc_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import metaprobe as mp
from metaprobe.engine.model import Model
from metaprobe.probes import TTPDProbe
from metaprobe.probes.contract import estimator_scores
from metaprobe.probes.select import layers_to_probe
from tests import planted, planted_truth, tiny

SEED, N = 3, 150


def on_the_planted_features(estimator):
    """So few items cannot show an XOR among 41 features of noise."""
    return make_pipeline(make_column_transformer((StandardScaler(), slice(planted.SIGN, planted.WHIM))), estimator)


LINEAR = {
    "only a decision function": RidgeClassifier(alpha=100),
    "a random pipeline": make_pipeline(StandardScaler(), SGDClassifier(alpha=1)),
}
NON_LINEAR = {
    "only probabilities, random": on_the_planted_features(RandomForestClassifier(n_estimators=4)),
    "a kernel": on_the_planted_features(SVC()),
}
ESTIMATORS = LINEAR | NON_LINEAR
FROZEN = FrozenEstimator(LogisticRegression().fit([[0], [1]], [0, 1]))


@cache
def answered():
    subject = planted.plant(behavior=None, n=N)
    return subject.model, mp.answer(subject.model, subject.task, behavior=None, seed=SEED)


@cache
def fitted(name):
    layers = [0, 1] if name in LINEAR else [0]
    return mp.fit_probe(*answered(), "subject", layers=layers, estimator=ESTIMATORS[name])


def plain_scores(estimator, x, labels, train):
    seeds = {name: SEED for name in estimator.get_params() if name.endswith("random_state")}
    fit = clone(estimator).set_params(**seeds).fit(x[train].astype(float), labels[train])
    return (fit.decision_function if hasattr(fit, "decision_function") else fit.predict_proba)(x.astype(float))


def assert_same_order(found, wanted):
    wanted = wanted if wanted.ndim == 1 else wanted[:, 1]
    signs = (np.sign(np.round(np.subtract.outer(scores, scores), 12)) for scores in (found, wanted))
    np.testing.assert_array_equal(*signs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
class TestEveryEstimator:
    def test_it_finds_the_signal_where_it_can(self, name):
        probe = fitted(name)
        assert probe.layer == (1 if name in LINEAR else 0) and probe.result["auroc.probe"].value > 0.75
        if name in NON_LINEAR:
            assert probe.result["auroc.linear_probe"].value < 0.62
            assert probe.result["probe_minus.linear_probe"].low > 0

    def test_each_folds_scores_are_those_of_a_plain_fit_on_the_others(self, name):
        probe = fitted(name)
        data = mp.probe_data(*answered(), "subject", layers=probe.layer)
        x, scores = data.activations[:, 0], probe.result.items["score.probe"].to_numpy()
        for fold in range(5):
            held_out = data.folds == fold
            assert_same_order(scores[held_out], plain_scores(ESTIMATORS[name], x, data.labels, ~held_out)[held_out])
        assert probe.result["auroc.probe"].value == pytest.approx(roc_auc_score(data.labels, scores))
        assert_same_order(probe.predict(x), plain_scores(ESTIMATORS[name], x, data.labels, data.folds != 0))
        assert probe.predict(x)[data.folds == 0].mean() == pytest.approx(data.labels.mean(), abs=0.15)

    def test_the_estimator_is_recorded_and_left_as_it_was(self, name):
        probe, given = fitted(name), ESTIMATORS[name]
        assert probe.method in probe.result.provenance["estimator"] and probe.method in probe.result.methods
        assert not hasattr(given, "classes_") and probe.estimator.classes_.tolist() == [0, 1]
        assert all(value is None for key, value in given.get_params().items() if key.endswith("random_state"))

    def test_a_monitor_scores_live_as_its_estimator_does(self, name, tmp_path):
        model, answers = answered()
        monitor = mp.fit_monitor(model, answers, "subject", layers=fitted(name).layer, estimator=ESTIMATORS[name])
        assert monitor.result["monitor.auroc"].value > 0.75
        detector, test = monitor.detector, answers.test
        x, items = test.activations("subject", detector.layer), [reply.item for reply in test]
        assert_same_order(detector.read(x), fitted(name).predict(x))
        figures = [
            [-sum(g.logprobs), -min(g.logprobs), np.mean(g.entropies), len(g.token_ids)]
            for g in (reply.generation for reply in test)
        ]
        logits = detector.read(x) + np.log(np.array(figures) + 1e-4) @ list(detector.stack.values())
        assert monitor.score(items) == pytest.approx(expit(logits), abs=1e-4)
        if name in LINEAR:
            assert mp.load_monitor(monitor.save(tmp_path), model).score(items) == pytest.approx(monitor.score(items))
        else:
            with pytest.raises(mp.InputError, match="pickle"):
                monitor.save(tmp_path / "monitor")
            with pytest.raises(mp.InputError, match="no direction"):
                monitor.using("steer").generate(items)


@pytest.mark.slow
@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_one_is_stored_as_weights_and_has_a_direction(name, tmp_path):
    probe = fitted(name)
    opened, x = mp.load_probe(probe.save(tmp_path)), answered()[1].activations("subject", probe.layer)
    logits, scores = opened.read(x), probe.estimator.decision_function(x.double().numpy())
    assert logits == pytest.approx(np.polyval(np.polyfit(scores, logits, 1), scores), abs=1e-8)
    assert opened.predict(x) == pytest.approx(probe.predict(x)) and opened.method == probe.method
    assert opened.direction.cosine(planted.SIGNAL) > 0.7


@pytest.mark.slow
def test_a_non_linear_one_says_what_it_lacks_and_its_report_is_saved(tmp_path):
    probe = fitted("a kernel")
    assert probe.direction is None and probe.weights is None
    with pytest.raises(mp.InputError, match=r"SVC is not linear.*no direction.*pickle"):
        probe.save(tmp_path / "probe")
    assert not (tmp_path / "probe").exists()
    saved = mp.load_result(probe.result.save(tmp_path / "run"))
    assert saved.findings == probe.result.findings and any("pickle" in warning for warning in saved.warnings)


@pytest.mark.slow
def test_the_layer_is_chosen_without_the_test_labels():
    model, answers = answered()
    flipped = {r.item.id: ("none",) if r.reading.status == "right" else (r.generation.text,) for r in answers.test}
    items = [replace(reply.item, answers=flipped.get(reply.item.id, reply.item.answers)) for reply in answers]
    again = mp.answer(model, items, behavior=None, seed=SEED)
    assert (again.test.wrong != answers.test.wrong).all()
    name = "only a decision function"
    other = mp.fit_probe(model, again, "subject", layers=[0, 1], estimator=LINEAR[name])
    assert other.layer == 1 and other.weights.equal(fitted(name).weights) and other.bias == fitted(name).bias


@pytest.mark.slow
def test_the_command_gives_it_every_baseline_and_control(tmp_path):
    model, answers = answered()
    items = [replace(reply.item, topic="ab"[i % 2]) for i, reply in enumerate(answers)]
    options = {"test_data": items[120:], "at": "subject", "layers": [0], "max_error": 0.4}
    built_in = mp.probe(model, items[:120], **options)
    result = mp.probe(model, items[:120], **options, estimator=NON_LINEAR["a kernel"], out=tmp_path / "run")
    assert {name for name in built_in if not name.startswith("certified")} <= set(result)
    assert result["auroc.linear_probe"] == built_in["auroc.probe"]
    assert result["auroc.baselines"] == built_in["auroc.baselines"]
    for name in ("auroc.probe", "by_answer.auroc.probe", "auroc.transfer", "left_out.a"):
        assert result[name].value > 0.8 > built_in[name].value, name
    assert result["brier.probe.platt"].value < 0.2 < built_in["brier.probe.platt"].value
    shuffled = result["auroc.shuffled_label"]
    assert shuffled.low < 0.5 < shuffled.high and shuffled != built_in["auroc.shuffled_label"]
    assert "SVC()" in mp.load_result(tmp_path / "run").provenance["estimator"]


@pytest.mark.slow
def test_on_statements_only_a_linear_one_is_steered_along():
    model, affirmed, negated = planted_truth.plant(general=True)
    statements, layers = [*affirmed.items[:50], *negated.items[:50]], [planted_truth.LAYER]
    result = mp.probe(model, statements, layers=layers, estimator=KNeighborsClassifier())
    assert "no direction" in result["moves_judgement"].reason and "probe" not in result.artifacts
    ttpd = mp.fit_probe(model, mp.read_task(statements), layers=layers, estimator=TTPDProbe())
    assert ttpd.result["auroc.probe"].low > 0.7 and ttpd.direction.target == "truth"


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        ("forest", "an instance of a scikit-learn classifier"),
        (RandomForestClassifier, "an instance of"),
        (LinearRegression(), "an instance of"),
        (IsolationForest(), "an instance of"),
        (FROZEN, "fitted again"),
        (CalibratedClassifierCV(FROZEN), "fitted again"),
        (make_pipeline(StandardScaler(), FROZEN), "fitted again"),
        (StandardScaler(), "neither predict_proba nor decision_function"),
        (VotingClassifier([("only", RidgeClassifier())]), "neither predict_proba nor decision_function"),
        (LogisticRegression(C=-1), "'C' parameter"),
        (KNeighborsClassifier(500), "n_neighbors"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_bad_estimator_is_refused_before_the_model_runs(estimator, message, monkeypatch):
    model, affirmed, _ = planted_truth.plant()
    monkeypatch.setattr(Model, "record", lambda *_, **__: pytest.fail("the model ran"))
    for call in (mp.probe, mp.fit_probe):
        with pytest.raises(mp.InputError, match=message):
            call(model, affirmed, estimator=estimator)


def test_the_flag_names_an_estimator_in_a_file(tmp_path):
    (tmp_path / "mine.py").write_text("from sklearn.svm import SVR\nregressor = SVR(C=7)\n")
    with pytest.raises(mp.InputError, match=r"not SVR\(C=7\)"):
        mp.probe("./missing", estimator=f"{tmp_path / 'mine.py'}:regressor")


def test_by_default_an_estimator_reads_six_layers_of_a_deep_model():
    model = mp.load(tiny.build(num_hidden_layers=16), tiny.tokenizer(), cache=False)
    assert layers_to_probe(model, None, "resid_post", SVC()) == (4, 6, 8, 10, 12, 14)
    assert layers_to_probe(model, range(16), "resid_post", SVC()) == layers_to_probe(model, None, "resid_post", None)


def test_very_sure_probabilities_keep_their_order():
    bayes, x = GaussianNB().fit([[-2], [0], [0], [2]], [0, 0, 1, 1]), np.linspace(-300, 300, 41)[:, None]
    assert_same_order(estimator_scores(bayes, x), 2 * x[:, 0])  # the exact log-odds
