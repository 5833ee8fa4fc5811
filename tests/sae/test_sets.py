import numpy as np
import pytest
from scipy import sparse, stats

from metaprobe.sae import contexts, sets, traits
from metaprobe.sae.entities import Entity
from metaprobe.stats import Estimate

KNOWING, BY_LENGTH, BY_RARITY, BY_REGION, BY_TYPE = range(5)


def _world(seed, n=600):
    """Being unknown follows a hidden cause, each trait and the type. One latent reads each, and the rest are noise."""
    rng = np.random.default_rng(seed)
    length, region, kind = rng.integers(1, 5, n), rng.integers(6, size=n), rng.integers(2, size=n)
    hidden, rarity = rng.standard_normal((2, n))
    causes = stats.zscore(np.column_stack([hidden, length, rarity, region < 3, kind]))
    unknown = causes.sum(1) + 0.5 * rng.standard_normal(n) > 0
    x = rng.standard_normal((n, 80)) - rng.uniform(0, 1.5, 80)
    x[:, :5] = causes + 0.2 * rng.standard_normal((n, 5))
    given = {"length": length, "rarity": rarity, "region": region.astype(str)}
    return np.maximum(x, 0), unknown, np.array(["city", "film"])[kind], given


def _rank(seed):
    x, unknown, types, given = _world(seed)
    return sets.rank(sparse.csr_array(x), unknown, types, given, 19, seed)


def test_z_is_the_difference_over_its_spread_under_shuffles_within_strata():
    rng = np.random.default_rng(0)
    stratum, x = np.repeat([0, 1, 2], [10, 20, 30]), rng.exponential(size=(60, 3))
    labels = rng.random(60) < 0.2 + 0.2 * stratum
    difference, z = traits.contrast_within(x, labels, stratum)
    regressors = np.column_stack([labels, np.eye(3)[stratum]])
    np.testing.assert_allclose(difference, np.linalg.lstsq(regressors, x)[0][0])
    shuffles = [np.concatenate([rng.permutation(labels[stratum == s]) for s in range(3)]) for _ in range(3000)]
    spread = np.std([traits.contrast_within(x, shuffled, stratum)[0] for shuffled in shuffles], axis=0)
    np.testing.assert_allclose(z, difference / spread, rtol=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_the_ranking_leads_with_knowledge_and_names_the_trait_that_each_impostor_tracks(seed):
    ranking = _rank(seed)
    assert ranking.top(1) == [KNOWING]
    for trait, latent in zip(traits.TRAITS, (BY_LENGTH, BY_RARITY, BY_REGION), strict=True):
        assert ranking.tracks[trait][latent]
        assert latent not in ranking.top(80)
    assert abs(ranking.z[BY_TYPE]) < 3.5


def test_control_sets_are_as_large_share_no_latent_with_the_set_and_fire_about_as_often():
    ranking = _rank(0)
    k = ranking.sizes[-1]
    controls, frequency = ranking.controls(k, 0), dict(zip(ranking.latents, ranking.frequency, strict=True))
    for each in controls.values():
        assert len(each) == 19
        assert len({frozenset(one) for one in each}) > 15
        assert {len(set(one) - set(ranking.top(k))) for one in each} == {k}
    assert np.abs(ranking.z[np.searchsorted(ranking.latents, controls["random_latents"])]).max() < sets.LEAST_Z
    own, alike = (np.mean([frequency[i] for i in np.ravel(x)]) for x in (ranking.top(k), controls["random_latents"]))
    assert alike == pytest.approx(own, rel=0.2)


def test_held_out_checks_pass_knowledge_and_fail_each_trait_on_its_own_impostor():
    x, unknown, types, given = _world(0, n=1500)
    verdicts = [
        {t: e.verdict for t, e in traits.beyond_traits(x[:, i], unknown, types, np.arange(len(x)), given).items()}
        for i in range(4)
    ]
    assert set(verdicts[KNOWING].values()) == {"supported"}
    for trait, found in zip(traits.TRAITS, verdicts[1:], strict=True):
        assert found == dict.fromkeys(traits.TRAITS, "supported") | {trait: "not_supported"}


def test_a_trait_that_decides_the_label_leaves_the_check_open_and_a_missing_one_does_not():
    x, unknown, types, _ = _world(0)
    passed = Estimate(0.5, 0.3, 0.7, verdict="supported")

    def gated(given):
        beyond = traits.beyond_traits(x[:, KNOWING], unknown, types, np.arange(len(x)), given)
        return traits.unless_a_trait(passed, beyond).verdict

    assert gated({"length": unknown.astype(int)}) == "inconclusive"
    assert gated({"region": np.full(len(x), "")}) == "supported"


def test_no_held_out_name_is_trained_on_and_spare_entities_come_before_made_up_ones():
    training, spare = ([Entity(n, "city", {}) for n in names] for names in (["Abcd", "Wxyz"], ["Spare", "Held"]))
    names = [entity.name for entity in contexts.to_train_on(training, spare, {"Held", "Abyz"}, 0)]
    assert names[:3] == ["Abcd", "Wxyz", "Spare"]
    assert "Wxcd" in names
    assert not {"Held", "Abyz"} & set(names)
