import numpy as np
import pytest
from scipy import sparse, stats

import metaprobe as mp
from metaprobe.sae import search
from tests import planted, planted_sae


def _contrast(rng, n=300, types=2):
    return search.Contrast(
        rng.random(n) < 0.4, rng.integers(types, size=n).astype(str), np.arange(n) < 0.6 * n, np.arange(n), 0
    )


def _latents(rng, n=300, size=200):
    return sparse.csr_array(rng.exponential(size=(n, size)) * (rng.random((n, size)) < rng.uniform(0.02, 0.5, size)))


def test_scores_are_the_minimum_over_types_on_training_items():
    rng = np.random.default_rng(0)
    contrast, latents = _contrast(rng), _latents(rng)
    x, t, shares = latents.toarray() + 0.0, [], []
    x[:, 0], x[:3, 1] = 2.0, 0.0
    for kind in "01":
        a, b = (x[contrast.train & (contrast.types == kind) & (contrast.labels == c)] for c in (True, False))
        t.append(np.nan_to_num(stats.ttest_ind(a[:, 1:], b[:, 1:], equal_var=False).statistic))
        shares.append((a > 0).mean(0) - (b > 0).mean(0))
    welch, separation = (contrast.scores(sparse.csr_array(x), f)[:, 0] for f in (search.welch_t, search.separation))
    np.testing.assert_allclose(welch[:, 1:], [np.min(t, 0), -np.max(t, 0)], atol=1e-4)
    np.testing.assert_allclose(welch[:, 0], 0, atol=1e-6)
    np.testing.assert_allclose(separation, [np.min(shares, 0), -np.max(shares, 0)], atol=1e-6)


@pytest.mark.slow
def test_the_best_of_many_noise_latents_is_seldom_claimed():
    rng, ranked, claimed = np.random.default_rng(1), 0, 0
    for _ in range(200):
        contrast, latents = _contrast(rng), _latents(rng)
        scores = contrast.scores(latents, search.separation)[0]
        null = mp.stats.rank_test(scores[0].max(), scores[1:].max(1), 180)
        held_out = search.held_out_separation(contrast, latents[:, [scores[0].argmax()]].toarray()[:, 0] > 0, True)[""]
        ranked += null.p <= 0.05
        claimed += search.verdict(held_out, null, "rate").verdict == "supported"
    assert 2 <= ranked <= stats.binom.ppf(0.99, 200, 0.05)
    assert claimed <= 1


@pytest.mark.parametrize("gaps", [(0.3, 0.3, 0.3), (0.2, 0.6, 0.6)])
def test_the_interval_of_the_minimum_covers(gaps):
    rng, covered = np.random.default_rng(2), 0
    for _ in range(300):
        contrast = _contrast(rng, 600, 3)
        fires = rng.random(600) < 0.2 + contrast.labels * np.array(gaps)[contrast.types.astype(int)]
        found = search.held_out_separation(contrast, fires, True)[""]
        covered += found.low <= min(gaps) <= found.high
    assert covered >= stats.binom.ppf(0.01, 300, 0.95)


def test_latents_that_cover_different_entities_are_taken_together():
    rng = np.random.default_rng(3)
    contrast, half = _contrast(rng), rng.random(300) < 0.5
    fires = np.stack([contrast.labels & half, rng.random(300) < 0.5, contrast.labels & ~half], axis=1)
    assert search.together(contrast, fires, True) == [0, 2]


def test_control_latents_fire_about_as_often():
    frequency = np.geomspace(1e-4, 0.5, 400)
    peers = search.like_frequency(frequency, 200, np.arange(400) % 2 == 0, 19, seed=0)
    assert len(set(peers) - {200}) == 19
    assert all(peer % 2 == 0 and abs(peer - 200) <= 42 for peer in peers)


@pytest.mark.slow
def test_a_latent_that_is_common_in_text_is_left_out_and_a_huge_first_token_changes_nothing():
    def best(corpus, **options):
        subject = planted.plant("used", None, n=200, **options)
        found = mp.features(
            subject.model,
            planted_sae.entities(subject),
            sae=planted_sae.sae(),
            corpus=corpus,
            n_items=0,
            demonstrations=[],
        )
        return found.provenance.get("latent.unknown", {}).get("index"), found["sae.variance_explained.text"].value

    plain = best(planted_sae.CORPUS)
    assert plain[0] == planted_sae.UNKNOWN
    assert best(planted_sae.CORPUS, first_token=1e4) == pytest.approx(plain, abs=1e-3)
    subject = planted.plant("used", None, n=200)
    doubtful = subject.task[int(subject.doubt.argmax())].subject
    assert best([f"{text} {doubtful}" for text in planted_sae.CORPUS])[0] != planted_sae.UNKNOWN
