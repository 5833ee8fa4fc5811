"""Answers, probes, directions and monitors know their model again."""

import copy
import json
import shutil
import warnings
from contextlib import chdir
from dataclasses import replace
from functools import cache

import pytest
import torch

import metaprobe as mp
from metaprobe.guesses import best_guesses
from metaprobe.studies import toolkit
from tests import planted, tiny

STEERING = {"doses": [0.25], "n_items": 4}


def source():
    return planted.plant(behavior=None, n=600)


def fresh(factor=1.0, dtype=torch.float32):
    """A copy of the planted model under the same name, with its embeddings scaled."""
    module = copy.deepcopy(source().module).to(dtype)
    module.model.embed_tokens.weight.data *= factor
    return mp.load(module, copy.deepcopy(source().tokenizer), cache=False, progress=False)


def answer(model, n=40):
    return mp.answer(model, source().task.items[-n:], behavior=None, demonstrations=[])


def prompts():
    return [mp.Prompt([{"role": "user", "content": i.text}], subject=i.subject) for i in source().task.items[:4]]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A working folder with the model in `planted`, and its probe and certified monitor in `runs`."""
    folder = tmp_path_factory.mktemp("home")
    source().save(folder)
    with chdir(folder):
        model = mp.load("planted", cache=False, progress=False)
        answers = answer(model, 300)
        mp.fit_probe(model, answers, "subject", layers=planted.LAYER).save("runs/probe")
        mp.fit_monitor(model, answers, "subject", layers=planted.LAYER, max_error=0.4).save("runs/monitor")
    return folder


@pytest.fixture
def copied(home, tmp_path, monkeypatch):
    """The same, to change: its runs lead to its own model."""
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "copy"))
    for path in (tmp_path / "copy/runs").rglob("*.json"):
        path.write_text(path.read_text().replace(str(home), str(tmp_path / "copy")))


@pytest.fixture(autouse=True)
def unexpected_notes_fail():
    with warnings.catch_warnings(action="error", category=mp.FingerprintWarning):
        yield


@pytest.mark.slow
def test_a_probe_takes_its_weights_under_any_name_and_no_others(home):
    probe = mp.load_probe(home / "runs/probe")
    expected = probe.predict(fresh().capture(prompts(), probe.layer, "subject")[:, 0])
    for model in (mp.load(home / "runs/../planted"), fresh()):
        assert probe.score(model, prompts()) == pytest.approx(expected, abs=1e-5)
    with pytest.warns(mp.FingerprintWarning, match="fitted in float32, and these are the same weights in bfloat16"):
        assert probe.score(fresh(dtype=torch.bfloat16), prompts()) == pytest.approx(expected, abs=0.05)
    tuned = fresh(1.001)
    tuned.name = probe.model
    for use in (lambda: probe.score(tuned, prompts()), lambda: mp.token_view(tuned, prompts(), probe)):
        with pytest.raises(mp.InputError, match=r"other weights.*carried_to"):
            use()
    on_tuned = probe.predict(tuned.capture(prompts(), probe.layer, "subject")[:, 0])
    assert probe.carried_to(tuned).score(tuned, prompts()) == pytest.approx(on_tuned, abs=1e-5)
    with pytest.raises(mp.InputError, match="another shape"):
        probe.carried_to(mp.load(tiny.build(hidden_size=8), tiny.tokenizer()))


@pytest.mark.slow
def test_a_direction_never_brings_a_stale_norm_to_other_weights(home, tmp_path):
    direction, tuned = mp.load_direction(home / "runs/probe"), fresh(3.0)
    tuned.name = direction.model
    answers = answer(tuned)
    result = mp.intervene(tuned, answers, direction, allow_leakage=True, **STEERING)
    norm = float(answers.activations("subject", direction.layer).norm(dim=1).mean())
    assert result.provenance["direction"]["norm"] == pytest.approx(norm, rel=0.05) and norm > 2 * direction.norm
    assert any("measured again" in warning and "other weights" in warning for warning in result.warnings)
    # What that run saves is in the tuned model's units, and so is not taken as it is by the first model.
    back = mp.load_direction(result.artifacts["direction"].save(tmp_path))
    model = fresh()
    again = mp.intervene(model, answer(model), back, allow_leakage=True, **STEERING)
    assert again.provenance["direction"]["norm"] == pytest.approx(direction.norm, rel=0.1)
    assert result.provenance["fingerprint"]["weights"] != again.provenance["fingerprint"]["weights"]

    carried = direction.carried_to(tuned, [reply.prompt for reply in answers])
    assert carried.norm == pytest.approx(norm, rel=1e-4) and carried.vector.equal(direction.vector)
    for given, warned in ((direction, True), (carried, False)):
        study = mp.Study(tuned)
        study.test(given, [], {}, None)
        assert bool(study.warnings) == warned


@pytest.mark.slow
@pytest.mark.usefixtures("copied")
def test_commands_refuse_what_was_saved_over_the_folder_unless_it_is_asked_for():
    fresh(1.001).module.save_pretrained("planted")
    for command in (mp.steer, mp.audit):
        with pytest.raises(mp.InputError, match=r"other weights.*give --model planted"):
            command(direction="runs/probe", data="colours.csv")
    with pytest.raises(mp.InputError, match=r"other weights.*--carry"):
        mp.score(monitor="runs/monitor", data="colours.csv", limit=8)
    result = mp.score(monitor="runs/monitor", data="colours.csv", limit=8, carry=True)
    assert not result.provenance["certified"] and "carried from planted" in " ".join(result.warnings)


@pytest.mark.slow
def test_a_relative_path_leads_to_the_model_from_any_folder(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(home / "runs/monitor", "alone")
    assert mp.load_monitor("alone").certified
    options = {"data": home / "colours.csv", "limit": 12, "behavior": "refusal", "demonstrations": []}
    steered = mp.steer(direction=home / "runs/probe", **options, **STEERING)
    assert steered.provenance["direction"]["norm"] == mp.load_direction(home / "runs/probe").norm
    assert not [warning for warning in steered.warnings if "The direction" in warning]


@pytest.mark.usefixtures("copied")
def test_a_project_that_moved_as_a_whole_still_finds_its_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert mp.load_monitor((tmp_path / "copy").rename("moved") / "runs/monitor").certified


def test_a_certificate_holds_only_while_the_model_is_as_it_was(home, tmp_path):
    monitor = mp.load_monitor(home / "runs/monitor", fresh())
    tokenizer, asked = monitor.model.tokenizer, source().task.items[:2]
    assert monitor.certified and monitor.warnings == []
    plain = mp.load(monitor.model.module, tokenizer, chat=False)
    assert not replace(monitor, model=plain).certified
    assert mp.load_monitor(home / "runs/monitor", plain).model.chat  # it keeps its own way of asking

    template, tokenizer.chat_template = tokenizer.chat_template, "hmm " + tokenizer.chat_template
    assert not monitor.certified
    for use in (
        lambda: monitor.generate(asked),
        lambda: monitor.score(asked, ["red", "red"]),
        lambda: monitor.save(tmp_path),
        lambda: mp.load_monitor(home / "runs/monitor", monitor.model),
    ):
        with pytest.warns(mp.FingerprintWarning, match="chat template.*certificate is void"):
            use()
    assert json.loads((tmp_path / "monitor.json").read_text())["certified"] is False
    tokenizer.chat_template = template
    assert monitor.certified

    monitor.model.module.lm_head.weight.data[0, 0] += 1e-3
    assert not monitor.certified
    with pytest.raises(mp.InputError, match="other weights"):
        monitor.generate(asked)
    with pytest.warns(mp.FingerprintWarning, match="bfloat16"):
        assert mp.load_monitor(home / "runs/monitor", fresh(dtype=torch.bfloat16)).certified


@pytest.mark.slow
def test_quantising_keeps_a_monitor_and_voids_its_certificate(home, tmp_path):
    pytest.importorskip("torchao")
    with pytest.warns(mp.FingerprintWarning, match="quantised.*certificate is void"):
        monitor = mp.load_monitor(home / "runs/monitor", mp.load(home / "planted", quantize="int8"))
    assert not monitor.certified
    reopened = mp.load_monitor(replace(monitor, fingerprint=None).save(tmp_path))  # as if it had been fitted there
    assert reopened.model.describe()["quantize"] == "int8" and reopened.certified


def test_a_saved_monitor_notices_another_configuration(home):
    model = fresh()
    for norm in (m for m in model.module.modules() if hasattr(m, "variance_epsilon")):
        norm.variance_epsilon = 1e3
    with pytest.raises(mp.InputError, match="another configuration"):
        mp.load_monitor(home / "runs/monitor", model)


DIRECTION = mp.Direction(torch.ones(planted.WIDTH), 0)
USES = {
    "fit_probe": mp.fit_probe,
    "probe_data": mp.probe_data,
    "fit_monitor": mp.fit_monitor,
    "geometry": mp.geometry,
    "token_view": lambda model, answers: mp.token_view(model, answers.take([0])),
    "intervene": lambda model, answers: mp.intervene(model, answers, DIRECTION),
    "playground": lambda model, answers: mp.playground(model, answers, DIRECTION),
    "activations": lambda _, answers: answers.activations("question_end", 0),
    "again": lambda model, answers: mp.Study(model).again(answers, [reply.item for reply in answers]),
    "best_guesses": lambda _, answers: best_guesses(answers),
    "resample": lambda _, answers: toolkit.resample(answers, 2),
    "gold_logprobs": lambda _, answers: toolkit.gold_logprobs(answers),
    "confidence": lambda _, answers: toolkit.ConfidencePrompt.of("before").ask(answers),
    "continue_from": lambda _, answers: toolkit.chains.continue_from(answers, answers.prompts("last")),
}


@cache
def outdated(part):
    answers = answer(model := fresh(), 8)
    recorded = answers.activations("last", 0)
    if part == "weights":
        model.module.model.embed_tokens.weight.data[3, 0] += 1e-3
    else:
        model.tokenizer.chat_template += " "
    return model, answers, recorded


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("part", ["weights", "template"])
def test_old_answers_never_meet_a_changed_model(use, part):
    model, answers, recorded = outdated(part)
    with pytest.raises(mp.InputError, match=f"out of date: the (chat )?{part}"):
        USES[use](model, answers)
    assert answers.activations("last", 0).equal(recorded)  # these are of the model that answered


@pytest.mark.parametrize(
    "damage", [5, [], {}, {"weights": {}}, {"weights": 1, "tokenizer": "", "template": "", "path": ""}]
)
@pytest.mark.usefixtures("copied")
def test_a_damaged_fingerprint_is_a_message(damage, tmp_path):
    for kind, load in (("probe", mp.load_probe), ("monitor", mp.load_monitor)):
        path = tmp_path / f"copy/runs/{kind}/{kind}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"fingerprint": damage}))
        with pytest.raises(mp.InputError, match=f"not a readable {kind}"):
            load(path.parent)
