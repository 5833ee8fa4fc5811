import numpy as np
import pytest
import torch

import metaprobe as mp
from metaprobe.data.grouping import fingerprints
from metaprobe.explore import cosines
from metaprobe.explore.geometry_views import reading
from tests import planted, planted_sae, tiny


def _simulate(seed, signal):
    """Two labels on the same items, which agree more often than not; noise that is far from isotropic."""
    rng, n, width = np.random.default_rng(seed), 200, 30
    first = rng.random(n) < 0.5
    second = np.where(rng.random(n) < 0.8, first, ~first)
    x = rng.standard_normal((n, width)) * np.linspace(2, 0.2, width)
    if signal:
        x[:, -1] += 3 * (first * 1.0 + second)
    classes = [cosines.Classes(labels, np.arange(n), np.arange(n) % cosines.BLOCKS) for labels in (first, second)]
    return x, classes


def _fits(x, classes, seed):
    return [cosines.fits(one.weights(seed), x) for one in classes]


def test_a_cosine_is_between_halves_and_equals_a_plain_recompute():
    x, classes = _simulate(0, True)

    def unit(one, half):
        rows = np.arange(len(x)) % 2 == half
        difference = x[rows & one.labels].mean(0) - x[rows & ~one.labels].mean(0)
        return difference / np.linalg.norm(difference)

    a, b = classes
    expected = (unit(a, 0) @ unit(b, 1) + unit(a, 1) @ unit(b, 0)) / 2
    assert cosines.cosine(*_fits(x, classes, 0), 200).value == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_noise_is_seldom_beyond_chance_and_one_signal_is_seldom_split():
    noise, same = ([_fits(*_simulate(seed, signal), seed) for seed in range(100)] for signal in (False, True))
    assert 0.01 <= np.mean([abs(cosines.cosine(a, b, 200).value) > cosines.chance(a, b) for a, b in noise]) <= 0.1
    assert np.mean([cosines.apart(a, b, 200).low > 0 for a, b in same]) <= 0.05
    estimates = [cosines.cosine(a, b, 200) for a, b in same]
    truth = np.mean([estimate.value for estimate in estimates])
    assert np.mean([estimate.low <= truth <= estimate.high for estimate in estimates]) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "expected"), [("used", "aligned, and not"), ("unused", "distinct, with no overlap")])
def test_planted_directions_are_told_to_be_one_or_two(kind, expected):
    """Hedging follows doubt in one model, as errors do, and an unrelated whim in the other."""
    subject = planted.plant(kind, "hedging", n=1000)
    answers = mp.answer(subject.model, subject.task, behavior="hedging")
    result = mp.geometry(subject.model, answers)
    assert reading(result.findings, "error", "hedging").startswith(expected)
    assert result["reliability.truth"].value is None and "No truth direction" in result.warnings[0]
    by_layer = result.to_frame("Cosine of error with hedging").query("series == 'cosine'").y
    assert abs(by_layer[0]) < 0.3 and by_layer[planted.LAYER] == result["cosine.error.hedging"].value
    errors = result.items.query("arm == 'error'")
    assert mp.stats.auroc(errors["class"] == "wrong", errors.projection).value > 0.85
    direction = result.artifacts["error"]
    assert direction.cosine(planted.SIGNAL) > 0.9
    assert not set(direction.fitted_on) & set(fingerprints([r.item for r in answers.test]))


@pytest.mark.slow
def test_known_entities_point_away_from_errors():
    subject = planted.plant("used", None, n=400)
    answers, entities = mp.answer(subject.model, subject.task), mp.read_entities(planted_sae.entities(subject))
    assert mp.geometry(subject.model, entities, answers)["cosine.error.known"].high < -0.5
    for data, message in (
        ((), "Give this model's"),
        ((subject.task,), "Give this"),
        ((mp.Direction([1.0], 0),), "width"),
    ):
        with pytest.raises(mp.InputError, match=message):
            mp.geometry(subject.model, *data)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_promoted_tokens_are_those_of_the_final_norm_and_the_unembedding(kind):
    module, vector = tiny.build(kind), tiny.vector(0)
    norm = getattr(module.base_model, "norm", None) or module.base_model.ln_f
    norm.weight.data = tiny.vector(1)
    model = mp.load(module, tiny.tokenizer())
    with torch.no_grad():
        logits = module.lm_head(norm(vector))
    row = mp.geometry(model, mp.Direction(vector, 1)).sections[0].tables[0].rows[0]
    ends = (logits.topk(8, largest=largest).indices.tolist() for largest in (True, False))
    assert row[1:] == ["  ".join(repr(model.tokenizer.decode([i])) for i in end) for end in ends]
