"""The interchange on a linear residual stream, where every effect has a closed form."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import metaprobe as mp
from metaprobe.causal.interchange import Swaps, Tokens, representative, rotations, run_interchange
from metaprobe.causal.pairs import pair_up
from metaprobe.direction import joined, mean_difference
from tests import tiny

ITEMS, WIDTH, SUBJECT, ELSEWHERE = 60, 8, 0, 1
RNG = np.random.default_rng(0)
LABELS = RNG.random(ITEMS) < 0.4
X = torch.from_numpy(RNG.standard_normal((ITEMS, 2, WIDTH))).float()
X[LABELS, SUBJECT, 0] += 2
WEIGHTS = torch.from_numpy(RNG.standard_normal((2, WIDTH))).float()
PAIRS = pair_up(LABELS, np.arange(ITEMS), [None] * ITEMS, 0)


def edited(item, edits):
    """Layers add nothing, so each inherits the edits before it."""
    x = X[item].clone()
    for edit in edits:
        (at,) = edit.at
        if isinstance(edit, mp.Steer):
            x[at] += edit.vector
        elif isinstance(edit, mp.Patch):
            x[at] = edit.source
        else:
            x[at] += (edit.mean - x[at] @ edit.direction) * edit.direction
    return x


def read(items, arms):
    return np.array([[(edited(*row) * WEIGHTS).sum() for row in zip(items, arm, strict=True)] for arm in arms])


def fitted(layers):
    x = X[:, SUBJECT]
    return joined([mp.Direction(mean_difference(x, LABELS), layer).measured(x, LABELS) for layer in layers])


def swapped(direction, read=read, control_pairs=12):
    def capture(items, arm):
        return torch.stack([edited(*row)[[SUBJECT] * len(direction.band)] for row in zip(items, arm, strict=True)])

    tokens = Tokens([[SUBJECT]] * ITEMS, X[:, [SUBJECT] * len(direction.band)])
    targets = Swaps(PAIRS, tokens, [[ELSEWHERE]] * ITEMS)
    return run_interchange(direction, targets, read, capture, n_controls=19, control_pairs=control_pairs, seed=0)


@pytest.mark.parametrize("layers", [[3], [3, 4, 5]], ids=["one layer", "a band does not pile up"])
def test_every_arm_has_its_closed_form(layers):
    direction = fitted(layers)
    run, unit, weights = swapped(direction), direction.vector.numpy(), WEIGHTS.numpy()
    toward = PAIRS.toward_donor[:, None] * (X[PAIRS.donors, SUBJECT] - X[PAIRS.targets, SUBJECT]).numpy()
    moves = toward @ unit
    assert run.effect("full") == pytest.approx(toward @ weights[SUBJECT], abs=1e-4)
    assert run.effect("direction") == pytest.approx(moves * (unit @ weights[SUBJECT]), abs=1e-4)
    assert run.effect("random_position") == pytest.approx(moves * (unit @ weights[ELSEWHERE]), abs=1e-4)
    random = rotations(direction.band_vectors, 19, 0)
    for kind, vectors in {"random_direction": random, "shuffled_label": direction.band_shuffled[:19]}.items():
        expected = moves[run.sampled[kind]].mean() * (vectors[:, 0].numpy() @ weights[SUBJECT])
        assert np.nanmean(run.effects.directions[kind], axis=1) == pytest.approx(expected, abs=1e-4)


def test_a_rotation_keeps_lengths_and_angles_and_favours_no_direction():
    units = torch.nn.functional.normalize(X[:3, SUBJECT] + 1, dim=1)
    turned = rotations(units, 2000, 0)
    assert torch.allclose(turned @ turned.mT, units @ units.T, atol=1e-5) and turned.mean(0).abs().max() < 0.04


def test_a_band_gives_the_donors_projection_at_every_layer_of_a_real_network():
    model = mp.load(tiny.build(), tiny.tokenizer(), cache=False)
    prompts, band, seen = [f"Town {i * 37} is" for i in range(ITEMS)], range(model.n_layers), []
    states = model.capture(prompts, band, at=-4)
    direction = joined([mp.Direction(x[0] - x[1], n, -4).measured(x, LABELS) for n, x in enumerate(states.unbind(1))])

    def capture(items, arm):
        return model.capture([prompts[i] for i in items], band, at=-4, edits=arm)

    def watched(items, arms):
        seen.append(arms)
        return np.zeros((len(arms), len(items)))

    targets = Swaps(PAIRS, Tokens([[-4]] * ITEMS, states), [[1]] * ITEMS)
    run_interchange(direction, targets, watched, capture, n_controls=19, control_pairs=ITEMS, seed=0)
    (_, _, real, _), (random, *_) = seen
    assert ((capture(PAIRS.targets, real) - states[PAIRS.donors]) * direction.band_vectors).sum(2).abs().max() < 1e-4
    lengths = [torch.stack([sum(edit.vector for edit in edits).norm() for edits in arm]) for arm in (real, random)]
    assert torch.allclose(*lengths, atol=1e-4) and max(edits[-1].vector.norm() for edits in real) > 1e-3


def test_shuffled_controls_keep_their_own_length():
    """Under shuffling, the mean square of a difference of means is the total variance times 1/n1 + 1/n0."""
    direction, x = fitted([3]), X[:, SUBJECT]
    expected = x.var(0).sum() * (1 / LABELS.sum() + 1 / (~LABELS).sum()) / mean_difference(x, LABELS).square().sum()
    assert (
        direction.band_shuffled.square().sum(2).mean().item() == pytest.approx(float(expected), rel=0.15)
        and expected < 0.3
    )


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.0, 2.0])
def test_a_second_look_keeps_the_rank_tests_level(noise):
    """Every vector draws its true effect from one distribution, so the direction should lead once in twenty."""
    signs, rng = dict(zip(PAIRS.targets, PAIRS.toward_donor, strict=True)), np.random.default_rng(0)
    direction, truth, runs = fitted([3]), {}, []

    def effects(items, edits):
        if not edits or not isinstance(edits[0], mp.Steer):
            return np.zeros(len(items))
        slope = round(float(edits[0].vector[0] / edits[0].vector[1]), 2)  # names the vector, whatever its length
        return (truth.setdefault(slope, rng.normal(5)) + rng.normal(0, noise, len(items))) * [signs[i] for i in items]

    for _ in range(200):
        truth.clear()
        runs.append(swapped(direction, lambda items, arms: np.array([effects(items, arm[0]) for arm in arms]), 4))
    assert 0.01 < np.mean([run.matching("random_direction") == 0 for run in runs]) < 0.09
    sizes = [len(run.sampled["random_direction"]) for run in runs]
    assert set(sizes) == {4, 12} and 0.07 < np.mean(np.equal(sizes, 12)) < 0.3


def test_the_controls_pairs_span_the_directions_effects():
    effects = RNG.permutation(100).astype(float)
    assert sorted(effects[representative(effects, 5)]) == [10, 30, 50, 70, 90]
    assert list(representative(effects[:3], 5)) == [0, 1, 2]


def test_a_band_comes_back_from_disk_and_is_dropped_with_its_vector(tmp_path):
    direction = fitted([3, 4, 5])
    loaded = mp.load_direction(direction.save(tmp_path / "direction"))
    assert (loaded.band, loaded.layer, loaded.has_band) == ((3, 4, 5), 4, True)
    assert loaded.band_vectors.equal(direction.band_vectors) and loaded.band_shuffled.equal(direction.band_shuffled)
    assert not replace(loaded, vector=torch.ones(WIDTH)).has_band and not replace(loaded, layer=9).has_band
