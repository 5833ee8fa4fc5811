from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import metaprobe as mp
from metaprobe.monitor.abstain import keeps
from metaprobe.probes.calibrate import calibrated
from metaprobe.probes.crossfit import Candidate, Folds, sweep
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.examples import Examples
from metaprobe.probes.surface import text_scores
from metaprobe.stats.splits import TEST

N, LAYERS, PLANTED = 150, 5, 2
RNG = np.random.default_rng(0)
Y, FOLD, ALONE = RNG.random(N) < 0.4, RNG.permutation(N) % 5, np.arange(N)
X = torch.from_numpy(RNG.standard_normal((LAYERS, N, 10))).float()
X[PLANTED, :, 3] += 2 * torch.from_numpy(Y)
OUTPUT = Y + RNG.standard_normal(N)
TEXTS = [" ".join(RNG.choice(list("abcdefgh"), 3)) for _ in range(N)]


def fit(x=X, y=Y):
    folds, items = Folds(y, FOLD), [mp.Item(str(i), f"Question {i}") for i in range(N)]
    model = SimpleNamespace(name="synthetic", n_layers=LAYERS)
    examples = Examples(model, items, folds, ALONE, lambda _, layer: x[layer], "error", "resid_post", 0)
    (swept,) = sweep(examples.read, ["subject"], range(LAYERS), [folds])
    signal = CrossFittedProbe(examples, swept, {"output": folds.fixed(OUTPUT), "text_only": text_scores(folds, TEXTS)})
    return signal, signal.final(["subject"])


@pytest.fixture(scope="module")
def fitted():
    return fit()


def numbers(probe):
    direction = probe.direction
    scalars = [probe.layer, probe.bias, direction.layer, direction.norm, direction.mean, direction.gap]
    return np.concatenate([scalars, probe.weights, direction.vector, direction.shuffled.flatten()])


def test_the_planted_layer_and_direction_are_found(fitted):
    signal, probe = fitted
    assert {signal.swept.candidates[best].layer for best in signal.swept.best()} == {PLANTED}
    assert probe.layer == probe.direction.layer == PLANTED and probe.direction.vector[3] > 0.9
    found = signal.findings()["auroc.probe"]
    assert 0.8 < found.low < 0.921 < found.high  # the best possible: Φ(2 / √2)


@pytest.mark.parametrize(("outer", "inner"), [(0, 0), (1, 3), (3, 1)])
def test_each_score_comes_from_a_fit_without_the_outer_fold_and_its_own(fitted, outer, inner):
    swept, x = fitted[0].swept, X[PLANTED].numpy()
    train, scored = ~np.isin(FOLD, (outer, inner)), inner == FOLD
    logistic = make_pipeline(StandardScaler(), LogisticRegression(C=0.1)).fit(x[train], Y[train])
    projection = x @ (x[train & Y].mean(0) - x[train & ~Y].mean(0))
    for candidate, wanted in [
        (Candidate("subject", PLANTED, "logistic", 0.1), logistic.decision_function(x) - logistic[1].intercept_),
        (Candidate("subject", PLANTED, "mass_mean"), (projection - projection[train].mean()) / projection[train].std()),
    ]:
        found = swept.scores[swept.candidates.index(candidate), outer]
        assert found[scored] == pytest.approx(wanted[scored], abs=0.02)


@pytest.mark.parametrize("fold", [TEST, 3])
def test_a_folds_labels_change_nothing_that_scores_it(fitted, fold):
    own = fold == FOLD
    (before, probe), (after, other) = fitted, fit(y=Y ^ own)
    for name in before.nested:
        assert after.scores(name)[own] == pytest.approx(before.scores(name)[own], abs=1e-5), name
    assert after.scores("combined")[~own] != pytest.approx(before.scores("combined")[~own], abs=0.1)
    for derived in (keeps, calibrated):
        old, new = (derived(s.folds, s.nested["combined"])[own] for s in (before, after))
        assert new == pytest.approx(old, abs=1e-5)
    assert (numbers(other) == pytest.approx(numbers(probe), abs=1e-5)) == (fold == TEST)


def test_test_rows_change_no_fitted_quantity(fitted):
    moved = torch.from_numpy((FOLD == TEST) & (ALONE % 2 == 0))
    (before, probe), (after, other) = fitted, fit(x=torch.where(moved[:, None], 1e4 + 50 * X, X))
    assert numbers(other) == pytest.approx(numbers(probe), abs=1e-3)
    rest = (FOLD == TEST) & ~moved.numpy()
    assert after.scores("combined")[rest] == pytest.approx(before.scores("combined")[rest], abs=1e-2)


def test_only_a_fitted_score_has_its_interval_widened():
    folds, fixed = Folds(Y, FOLD), mp.stats.auroc(Y, OUTPUT)
    assert folds.auroc(ALONE, folds.fixed(OUTPUT)) == fixed
    noise = sweep(lambda _, layer: X[layer], ["subject"], [0, 1], [folds])[0].nested()
    plain, wide = mp.stats.auroc(Y, folds.held_out(noise)), folds.auroc(ALONE, noise)
    assert wide.value == plain.value and wide.high - wide.low > 1.3 * (plain.high - plain.low)


@pytest.mark.parametrize(
    ("labels", "folds", "reason"),
    [
        (ALONE < 9, FOLD, "There are 9 wrong and 141 right"),
        (FOLD < 2, FOLD, "too few groups"),
        (Y, FOLD % 4, "too few groups"),
    ],
)
def test_what_cannot_be_fitted_says_why(labels, folds, reason):
    assert reason in Folds(labels, folds).skip_reason("wrong", "right")
