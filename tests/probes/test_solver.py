import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from metaprobe.probes import solver
from metaprobe.probes.solver import fit_logistic

PENALTIES = [0.001, 0.1, 10.0]


def problem(n=90, width=12, seed=0):
    """Features on very different scales, and other training rows for each column."""
    rng = np.random.default_rng(seed)
    z = rng.standard_normal((n, width))
    y = z[:, 0] + z[:, 1] + rng.standard_normal(n) > 0.8
    x = z * np.geomspace(0.01, 100, width) + rng.normal(0, 5, width)
    return x.astype(np.float32), y, rng.random((n, len(PENALTIES))) < 0.7


def solve(x, y, masks, penalties=PENALTIES, **options):
    return fit_logistic(torch.tensor(x).float(), y, masks, penalties, **options)


def expected(x, y, masks):
    columns = []
    for train, c in zip(masks.T, PENALTIES, strict=True):
        z = StandardScaler().fit(x[train].astype(float)).transform(x.astype(float))
        columns.append(z @ LogisticRegression(C=c, tol=1e-10, max_iter=5000).fit(z[train], y[train]).coef_[0])
    return np.stack(columns, 1)


def assert_close(found, wanted, share=0.02):
    """To a share of each column's spread, since the penalties put them on different scales."""
    assert (np.abs(found - wanted).max(0) <= share * wanted.std(0)).all()


@pytest.mark.parametrize("width", [12, 200], ids=["long", "wide and separable"])
def test_every_column_equals_scikit_learn(width):
    data = problem(width=width)
    assert_close(solve(*data, tolerance=1e-5)[0], expected(*data))


def test_the_default_tolerance_is_close_enough_to_rank_by():
    data = problem()
    assert_close(solve(*data)[0], expected(*data), share=0.05)


@pytest.mark.parametrize("scale", [1, 1000], ids=["near", "wild"])
def test_the_start_does_not_move_the_solution(scale):
    data, start = problem(), solve(*problem(seed=1))[1]
    assert_close(solve(*data, start=scale * start, tolerance=1e-5)[0], expected(*data))


def test_huge_and_constant_features_do_no_harm():
    x, y, masks = problem()
    x[:, -1] += 1e5
    x[:, 2] = 3e4
    x[:, 3] = 7 * ~masks.any(1)  # constant on every column's training rows
    assert_close(solve(x, y, masks, tolerance=1e-5)[0], expected(x, y, masks))


def test_a_wild_row_outside_training_changes_nothing():
    x, y, masks = problem()
    masks[0] = False
    wanted = expected(x, y, masks)[1:]
    x[0] = 1e6
    assert_close(solve(x, y, masks, tolerance=1e-5)[0][1:], wanted)


def test_a_column_is_untouched_by_the_others():
    x, y, masks = problem()
    alone = solve(x, y, masks[:, 1:2], PENALTIES[1:2])[0]
    assert_close(solve(x, y, masks)[0][:, 1:2], alone, share=1e-3)


def test_many_items_with_a_steep_spectrum_take_few_products(monkeypatch):
    rng = np.random.default_rng(0)
    sources = rng.standard_normal((2000, 200))
    y = sources.sum(1) / 7 + rng.standard_normal(2000) > 0
    x = sources / np.arange(1, 201) @ np.linalg.qr(rng.standard_normal((200, 200)))[0]
    masks, products, forward = rng.random((2000, 3)) < 0.8, [], solver._forward
    monkeypatch.setattr(solver, "_forward", lambda *given: products.append(1) or forward(*given))
    assert_close(solve(x, y, masks, tolerance=1e-5)[0], expected(x, y, masks))
    assert len(products) < 60


def test_a_feature_that_is_only_rounding_gets_no_weight():
    x, y, masks = problem()
    x[:, 2] = 0
    wanted = expected(x, y, masks)
    x[:, 2] = 1e-17 * y
    assert_close(solve(x, y, masks, tolerance=1e-5)[0], wanted)
