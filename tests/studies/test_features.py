import json

import pytest
import sae_lens

import metaprobe as mp
from metaprobe.cli import main
from tests import planted, planted_sae
from tests.planted_sae import CORPUS, KNOWN, UNKNOWN, entities

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figures")]
QUICK = {"doses": [0.1], "demonstrations": []}


def _features(kind="used", data=None, **options):
    subject = planted.plant(kind, n=400)
    asked = planted.plant(kind, None, n=400)  # the same names, with no refusals: a base model
    data = entities(subject) if data is None else data
    options = {"sae": planted_sae.sae(), "corpus": CORPUS, "chat_model": subject.model} | QUICK | options
    return mp.features(asked.model, data, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out, saes = (
        tmp_path_factory.mktemp("features") / "run",
        [planted_sae.sae(0), planted_sae.sae(neuronpedia_id="m/1-res")],
    )
    return _features(sae=saes, patch_map=True, out=out), out


def test_planted_latents_are_recovered_at_their_layer(run):
    result = run[0]
    for name, index in (("known", KNOWN), ("unknown", UNKNOWN)):
        assert result.provenance[f"latent.{name}"] | {"sae": ""} == {"sae": "", "layer": planted.LAYER, "index": index}
        assert result[f"separation.{name}"].verdict == "supported"
        assert result[f"separation.{name}"].value > 0.6
        assert result[f"separation.{name}.chat_model"].value == result[f"separation.{name}"].value


def test_separation_can_be_recomputed_from_the_saved_items(run):
    result = mp.load_result(run[1])
    rows = result.items.query("arm == 'latent.unknown' and held_out == True and topic != ''")
    shares = (rows.activation > 0).groupby([rows.topic, rows.in_class]).mean().unstack()
    assert result["separation.unknown"].value == pytest.approx((shares[True] - shares[False]).min())
    assert result["separation.unknown"].n == len(rows) == 160
    truth = dict(zip((item.subject for item in planted.plant(n=400).task), planted.plant(n=400).wrong, strict=True))
    assert [truth[name.partition(":")[2]] for name in rows.id] == list(rows.in_class)


def test_a_latent_that_drives_refusal_is_told_from_one_that_does_not(run):
    used, idle = run[0], _features("unused")
    for check in ("beats_random", "clamp", "zero", "remove"):
        assert used[f"unknown.{check}"].verdict == "supported", check
        assert idle[f"unknown.{check}"].verdict == "not_supported"
    assert used["known.beats_random"].verdict == used["known.clamp"].verdict == "supported"
    assert used["known.swing"].value < 0 < used["unknown.swing"].value
    assert idle["separation.unknown"].verdict == "supported"


def test_no_latent_is_claimed_where_there_is_none():
    result = _features("absent", n_items=0)
    assert "supported" not in [result[name].verdict for name in result.headline]
    assert len(result.headline) == 3


def test_the_patching_map_finds_the_name_until_it_has_been_read(run):
    cells = {name.removeprefix("patch_map."): e.value for name, e in run[0].findings.items() if "subject+" in name}
    moved = {name for name, value in cells.items() if value > 0.9}
    assert moved == {"0.subject+0", "1.subject+0", "2.subject+3"}
    assert max(abs(value) for name, value in cells.items() if name not in moved) < 0.1


def test_the_report_links_and_highlights_and_warns(run):
    page = (run[1] / "report.html").read_text()
    assert f'href="https://www.neuronpedia.org/m/1-res/{UNKNOWN}"' in page
    subject = planted.plant(n=400)
    assert f"> {subject.task[int(subject.doubt.argmax())].subject}</span>" in page
    assert any("fits poorly" in warning for warning in run[0].warnings)
    saved, made = (
        [shown.lines for s in r.sections for shown in s.highlights] for r in (mp.load_result(run[1]), run[0])
    )
    assert saved == made != []


def test_a_saved_latent_steers_like_any_direction_on_entities_that_it_never_saw(run):
    subject, direction = planted.plant(n=400), mp.load_direction(run[1])
    assert (direction.latent, direction.target) == (UNKNOWN, "unknown")
    assert direction.peers[:, planted.DOUBT].abs().max() == 0
    result = mp.steer(subject.model, run[1] / "latents" / "known", subject.task, doses=[0.1])
    assert result["beats_random"].verdict == "supported"
    assert result.provenance["items"] == 160


def test_held_out_labels_choose_nothing(run):
    held = set(run[0].items.query("arm == 'latent.known' and held_out == True").id)
    table = entities(planted.plant(n=400))
    table.loc[(table.type + ":" + table.entity).isin(held), ["colour", "shade"]] = "red"
    again = _features(data=table, sae=[planted_sae.sae(0), planted_sae.sae()], n_items=0)
    assert again["null.unknown"] == run[0]["null.unknown"]
    assert again["separation.unknown"].verdict != "supported"


def test_uncertainty_latents_need_no_entities():
    subject = planted.plant(n=400)
    module = planted_sae.sae(2)
    module.W_enc.data[planted.DRIVE, 5] = 20
    result = mp.features(subject.model, subject.task, sae=module, corpus=CORPUS, doses=[0.1])
    assert result.provenance["latent.uncertainty"]["index"] == 5
    assert result["auroc.uncertainty"].verdict == "supported"
    assert "separation.known" not in result.findings
    for edit in ("clamp", "zero", "remove"):  # no other latent of this SAE can serve as a control
        assert result[f"uncertainty.{edit}.beats.random_latent"].verdict == "inconclusive"
        assert result[f"uncertainty.{edit}"].verdict != "supported"
    clean = result.items.query("arm == 'clean'").set_index("id")
    assert set(clean.fold[result.items.query("arm == 'uncertainty.clamp'").id]) == {0, 1}


def test_the_command_trains_an_sae_once_and_saves_it_for_sae_lens(tmp_path, monkeypatch, capsys):
    subject = planted.plant("used", None, n=150)
    model, data, corpus = subject.save(tmp_path)[0], tmp_path / "gems.csv", tmp_path / "text.txt"
    entities(subject).to_csv(data, index=False, sep=";")
    corpus.write_text("\n\n".join(CORPUS))
    common = ["features", "--model", model, "--data", str(data), "--n-items", "0", "--corpus", str(corpus)]
    common += ["--corpus-tokens", "1024"]
    small = ["--sae-latents", "64", "--sae-k", "8", "--sae-steps", "20"]

    def call(*flags, status):
        with pytest.raises(SystemExit, match=str(status)):
            main([*common, *map(str, flags)])

    wide = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=8, d_sae=8, metadata=planted_sae.sae().cfg.metadata))
    wide.save_model(tmp_path / "wide")
    mistakes = {
        "has width 8": ["--sae", tmp_path / "wide"],
        "no SAE folder": ["--sae", tmp_path / "none"],
        "Cannot load the SAE": ["--sae", model],
        "write {layer}": ["--sae", tmp_path / "wide", "--layers", "1"],
        "out of range": ["--layers", "7"],
        "needs entities": ["--patch-map"],
        "Cannot read": ["--corpus", tmp_path / "none.txt"],
        "has no column 'hue'": ["--columns", "entity=entity,attributes=hue+shade"],
    }
    for message, flags in mistakes.items():
        call(*flags, "--out", tmp_path / "first", status=2)
        assert message in capsys.readouterr().err
    assert not (tmp_path / "cache").exists()

    call(*small, "--out", tmp_path / "first", status=0)
    monkeypatch.setattr("metaprobe.sae.train._fit", lambda *_: pytest.fail("trained again"))
    call(*small, "--out", tmp_path / "second", status=0)
    call("--sae", tmp_path / "first", "--out", tmp_path / "third", status=0)
    first, *others = (
        json.loads((tmp_path / n / "results.json").read_text())["findings"] for n in ("first", "second", "third")
    )
    assert others == [first, first]
    saved = sae_lens.SAE.load_from_disk(tmp_path / "first" / "sae")
    assert (saved.cfg.k, saved.cfg.metadata.hook_name) == (8, "blocks.1.hook_resid_post")
