import numpy as np
import pytest

import metaprobe as mp
from metaprobe.report.methods import paragraph
from tests import planted, planted_sae
from tests.planted_sae import CORPUS, SET, entities

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figures")]


def _features(kind, sae=None, data=None, **options):
    chat, base = (planted.plant(kind, behavior, n=400) for behavior in ("refusal", None))
    sae = planted_sae.spread() if sae is None else sae
    given = {"sae": sae, "corpus": CORPUS, "chat_model": chat.model, "demonstrations": []}
    return mp.features(base.model, entities(chat) if data is None else data, **given, **options)


@pytest.fixture(scope="module")
def run():
    return _features("chained", [planted_sae.sae(0), planted_sae.spread()], patch_map=True)


def test_the_planted_set_is_found_at_its_layer_and_each_latent_carries_its_part(run):
    chosen = run.provenance["latent_set"]
    assert (chosen["layer"], sorted(chosen["latents"])) == (planted.LAYER, [*range(SET)])
    assert run.headline[:4] == [f"latents.{x}" for x in ("used_by_model", "mediated_share", "attention", "recall")]
    assert [run[name].verdict for name in run.headline[:4]] == ["supported", None, "supported", "supported"]
    for k in (1, 4, SET):
        assert run[f"latents.share.top{k}"].value == pytest.approx(k / SET, abs=0.08)
    assert run["latents.mediated_share"] == run[f"latents.share.top{SET}"]
    assert f"of those {SET} latents" in paragraph(run)


def test_each_arm_moves_the_log_odds_as_the_weights_say(run):
    """The log-odds of refusal follow the doubt, which the planted latents hold, so each arm has a closed form."""
    world, rows = planted.plant("chained", n=400), run.items.set_index("arm")
    doubt = {item.subject: value for item, value in zip(world.task, world.doubt, strict=True)}
    pairs = rows.loc["latents.swap.full"]
    target, donor = (np.array([doubt[name.partition(":")[2]] for name in pairs[side]]) for side in ("id", "donor"))
    moved = pairs.log_odds.to_numpy() - rows.loc["latents.swap.unedited"].log_odds.to_numpy()
    toward = np.where(pairs.can_answer, 1, -1)
    assert run["latents.swap.full"].value == pytest.approx(np.mean(toward * moved))
    assert np.corrcoef(moved, donor - target)[0, 1] > 0.98
    parts = run["latents.swap.dictionary"].value + run["latents.swap.error"].value
    assert parts == pytest.approx(run["latents.swap.full"].value, rel=0.02)
    assert run["latents.swap.random_position"].value == pytest.approx(0, abs=0.05)


def test_single_latents_are_left_out_by_default_and_their_findings_say_so(run):
    assert "--n-items" in run["unknown.beats_random"].reason
    assert not run.items.arm.str.startswith("unknown.").any()
    assert run["patch_map.1.subject+0"].value > 0.9


def test_held_out_labels_choose_no_latent_no_size_and_no_layer(run):
    held = set(run.items.query("arm == 'latent.known' and held_out == True").id)
    table = entities(planted.plant("chained", n=400))
    changed = (table.type + ":" + table.entity).isin(held)
    table.loc[changed, ["colour", "shade"]] = "|".join(planted.COLOURS[:6])  # known by the colour that it says
    again = _features("chained", [planted_sae.sae(0), planted_sae.spread()], table)
    for choice in ("layer", "latents", "validation", "heads"):
        assert again.provenance["latent_set"][choice] == run.provenance["latent_set"][choice]
    assert again["latents.used_by_model"].verdict != "supported"


def test_latents_that_the_model_goes_around_carry_none_of_a_real_gap():
    result = _features("bypassed")
    assert result["latents.swap.full"].low > 1
    assert result["latents.used_by_model"].verdict == "not_supported"
    assert result["latents.share.error"].value == pytest.approx(1, abs=0.02)


def test_latents_that_drive_refusal_but_only_mark_length_are_not_called_known_entity_latents():
    sae = planted_sae.spread(planted.WHIM)
    sae.W_enc.data[:, SET:] = 0
    sae.b_enc.data[SET:] = 1  # the others always fire alike, so none separates by chance
    result = _features("length", sae)
    assert result["latents.beats_random"].verdict == "supported"
    assert result["latents.used_by_model"].verdict == result["latents.beyond.length"].verdict == "not_supported"
    assert "mostly tracks the names' length" in result.summary[0]


@pytest.mark.parametrize("limit", [4, 20])
def test_too_few_entities_give_a_reason_and_no_number(limit):
    check = _features("used", limit=limit)["latents.used_by_model"]
    assert (check.value, check.verdict) == (None, "inconclusive")
    assert "too few pairs" in check.reason


def test_questions_get_the_same_test_at_the_prompts_last_token():
    world = planted.plant("used", n=400)
    sae = planted_sae.spread(planted.DRIVE)
    sae.cfg.metadata.hook_name = "blocks.2.hook_resid_post"
    sae.W_enc.data[:, SET:], sae.b_enc.data[SET:] = 0, 1
    result = mp.features(world.model, world.task, sae=sae, corpus=CORPUS)
    assert result["latents.used_by_model"].verdict == "supported"
    assert result.provenance["latent_set"]["at"] == "last"
    assert "latents.recall" not in result.findings
