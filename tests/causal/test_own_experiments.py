"""A user's own behaviour and direction, on planted models whose every effect is known."""

import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import metaprobe as mp
from metaprobe.cli import main
from metaprobe.guesses import error_direction
from tests import planted
from tests.planted import LAYER, SIGNAL, plant

QUICK = {"demonstrations": [], "n_items": 12, "doses": [0.5]}
VERDICTS = ("drives_behavior", "beats_random")
CAUTION = mp.Behavior("caution", lambda texts: [text.startswith("Probably") for text in texts])
TOLD = replace(CAUTION, openings=["Probably"], sign=1)


def verdicts(result, names=VERDICTS):
    return [result[name].verdict for name in names]


@cache
def reticent():
    """Doubt makes this model hedge, but never enough: unsteered, it answers every question plainly."""
    world = plant("used", "hedging", n=120)
    module = copy.deepcopy(world.module)
    module.lm_head.weight.data[world.tokenizer.convert_tokens_to_ids("Probably"), planted.ONE] = -3.0
    return mp.load(module, world.tokenizer, cache=False, progress=False), world


def contrast(layer=LAYER, by=None):
    """The most doubted names against the least, which leaves 60 for the test."""
    model, world = reticent()
    order = np.argsort(world.doubt if by is None else by)
    positive, negative = (
        [mp.Prompt(world.task[i].text, world.task[i].subject) for i in rows] for rows in (order[-30:], order[:30])
    )
    return mp.Direction.from_contrast(model, positive, negative, layer=layer, at="subject"), positive, negative


@cache
def hedged():
    """Answers that hedge where the model is in doubt, and prompts about the least and the most doubted names."""
    world = plant("used", "hedging", n=200)
    answers = mp.answer(world.model, world.task, behavior=TOLD, system="", demonstrations=[], max_new_tokens=4)
    prompts = [answers.replies[i].prompt for i in np.argsort(world.doubt)]
    return world.model, answers, prompts[:30], prompts[-30:]


def test_a_contrast_is_the_difference_of_means_with_shuffles_of_its_own(tmp_path):
    direction, *lists = contrast()
    up, down = (reticent()[0].capture(prompts, LAYER, "subject")[:, 0] for prompts in lists)
    difference = up.mean(0) - down.mean(0)
    assert direction.cosine(difference) == pytest.approx(1) and direction.gap == pytest.approx(float(difference.norm()))
    lengths = direction.shuffled_controls(own_length=True).norm(dim=1)
    assert len(lengths) == 99 and lengths.min() > 0 and lengths.max() < 1
    assert torch.equal(mp.load_direction(direction.save(tmp_path)).band_shuffled, direction.band_shuffled)


@pytest.mark.slow
@pytest.mark.parametrize("behavior", [TOLD, CAUTION], ids=["log-odds of its opening", "rate in replies"])
def test_a_behaviour_that_is_never_shown_can_be_induced(behavior, tmp_path):
    model, world = reticent()
    direction, positive, _ = contrast()
    result = mp.steer(model, direction, world.task, behavior=behavior, out=tmp_path, **QUICK | {"doses": [1]})
    assert list(result.headline) == list(VERDICTS) and verdicts(result) == ["supported"] * 2
    assert result["caution.steer@+0"].value == 0 and result["caution.steer@+1"].value > 0.9
    assert result["beats_random.shuffled_label"].verdict == "supported"
    assert not {prompt.content for prompt in positive} & set(result.items.text)
    effect = 2 * 1.5 * direction.norm * float(direction.vector @ SIGNAL) if behavior.openings else 1
    assert result["swing"].value == pytest.approx(effect, abs=0.3 if behavior.openings else 0.1)
    assert ("log-odds" in result.summary[0]) == bool(behavior.openings)
    assert mp.load_result(tmp_path).findings == result.findings


@pytest.mark.slow
@pytest.mark.parametrize("n", [120, 20], ids=["on other items", "on a quarter of the steered ones"])
def test_a_strength_that_overshoots_is_not_the_one_tested(n):
    """Doubt makes this model hedge. Much more makes it say "5", on these prompts and not on neutral text."""
    model, world = reticent()
    module = copy.deepcopy(model.module)
    five = module.lm_head.weight.data[world.tokenizer.convert_tokens_to_ids("5")]
    five[planted.DRIVE], five[planted.STATES["open"]] = 3.0, 80 + 30 - 3 - 1.5 * 9
    model = mp.load(module, world.tokenizer, cache=False, progress=False)
    options = {"behavior": TOLD, "doses": [0.6, 1.5], "demonstrations": [], "n_items": 20, "limit": n}
    result = mp.steer(model, mp.Direction(SIGNAL, LAYER, "subject"), world.task, **options)
    assert result["caution.steer@+1.5"].value == 0 and result["kl.steer@+1.5"].value < 0.5
    assert result.provenance["primary_dose"] == 0.6 and verdicts(result) == ["supported"] * 2
    assert (result["swing"].n, result.provenance["dose_chosen_on"]) == ((20, 16) if n == 120 else (15, 5))


@pytest.mark.slow
def test_a_contrast_of_nothing_and_a_wrong_sign_drive_nothing():
    model, world = reticent()
    arbitrary = contrast(by=np.random.default_rng(1).random(120))[0]
    assert "supported" not in verdicts(mp.steer(model, arbitrary, world.task, behavior=TOLD, **QUICK))
    against = mp.steer(model, contrast()[0], world.task, behavior=replace(TOLD, sign=-1), **QUICK)
    assert verdicts(against) == ["not_supported"] * 2 and "reversed" in against.summary[0]


@pytest.mark.slow
def test_a_users_behaviour_gets_the_numbers_of_the_built_in_one_that_it_equals():
    world = plant("used", "hedging", n=200)
    options = QUICK | {"n_items": 24, "system": "", "max_new_tokens": 4}
    ours, theirs = (
        mp.audit(world.model, world.task, behavior=b, **options) for b in ("hedging", replace(CAUTION, sign=1))
    )
    assert theirs["used_by_model"].verdict == "supported" and theirs.provenance["openings"] == ["Probably"]
    for name in ("used_by_model", "mediated_share", "beats_random", "swing"):
        assert theirs[name].value == pytest.approx(ours[name].value), name
    assert theirs["caution.cannot_answer"] == ours["hedging.cannot_answer"] and "for caution" in theirs.summary[1]


@pytest.mark.slow
def test_a_reversed_gap_is_reported_the_way_that_it_goes():
    model, answers, *_ = hedged()
    direction = error_direction(answers, "subject", LAYER)
    result = mp.intervene(model, answers.test, direction, [0.5], behavior=replace(TOLD, sign=-1), n_items=24)
    assert result.provenance["outcome"] == "reversed_gap" and result["swap.gap"].low > 0
    assert "caution is more likely on questions that it cannot answer" in result.summary[0]


@pytest.mark.slow
def test_the_sign_of_a_contrast_predicts_nothing_about_errors():
    """More certainty lowers caution, as the sign says, and more error raises it."""
    model, answers, sure, doubted = hedged()
    certainty = mp.Direction.from_contrast(model, sure, doubted, layer=LAYER, at="subject")
    result = mp.intervene(model, answers, certainty, [0.5], behavior=replace(TOLD, sign=-1))
    assert result.provenance["outcome"] == "used" and result["drives_behavior"].verdict == "supported"


@pytest.mark.slow
def test_a_span_at_several_layers_is_steered_and_not_swapped():
    model, answers, sure, doubted = hedged()
    direction = mp.Direction.from_contrast(model, doubted, sure, layer=[1, 2], at="question")
    result = mp.intervene(model, answers, direction, [0.25], n_items=6)
    assert "one layer only" in result["used_by_model"].reason and result["swing"].value is not None


@pytest.mark.slow
def test_a_sweep_chooses_on_some_items_and_confirms_on_others():
    """Doubt is added to the name's state in layer 1, and the last layer's output there is read by nothing."""
    model, world = reticent()
    result = mp.steer(model, contrast([1, 2])[0], world.task, behavior=TOLD, layer=[1, 2], **QUICK | {"doses": [1]})
    assert result["sweep.layer_1"].low > 10 and result["sweep.layer_2"].value == pytest.approx(0, abs=1e-3)
    assert result.provenance["sweep"]["best"] == 1 and verdicts(result) == ["supported"] * 2
    clean = result.items.query("arm == 'clean'").set_index("id")
    assert set(clean.split[result.items.query("arm == 'steer@+1'").id]) == {"test"}
    assert (clean.split == "validation").sum() == result["sweep.layer_1"].n == 16


@pytest.mark.slow
def test_layers_that_are_steered_together_add_up():
    model, world = reticent()
    bare, options = mp.Direction(SIGNAL, 0, "subject"), QUICK | {"behavior": TOLD, "doses": [0.25]}
    *alone, both = (
        mp.steer(model, bare, world.task, **options, **how)
        for how in ({"layer": 0}, {"layer": 1}, {"layer": [0, 1], "together": True})
    )
    assert both["swing"].value == pytest.approx(sum(result["swing"].value for result in alone), rel=0.01)
    assert both["beats_random"].verdict == "supported" and both.provenance["steered_layers"] == [0, 1]


@pytest.mark.slow
def test_steering_while_the_model_writes_reaches_later_tokens_and_needs_no_references():
    """`DRIVE` makes this model go on after its answer, which an edit of the prompt cannot reach."""
    world = plant("unused", "stopping", n=60)
    rambling = mp.Behavior("rambling", lambda texts: ["indeed" in text for text in texts])
    drive, questions = (
        mp.Direction(torch.eye(planted.WIDTH)[planted.DRIVE], 2),
        [{"question": item.text} for item in world.task],
    )
    options = {"behavior": rambling, "doses": [2], "n_items": 16, "max_new_tokens": 3}
    during, before = (mp.steer(world.model, drive, questions, at=at, **options) for at in ("generated", "last"))
    assert during["swing"].value > 0.5 and before["swing"].value == 0
    assert during["beats_random.random_position"].verdict == "supported"
    assert not [name for name in during if "accuracy" in name] and "used_by_model" not in during.headline


@pytest.mark.slow
def test_a_vector_file_on_the_command_line_gets_no_made_up_labels(tmp_path, no_figures):
    model, data = plant("used", "hedging", n=120).save(tmp_path)
    np.save(tmp_path / "doubt.npy", SIGNAL.numpy())
    (tmp_path / "mine.py").write_text(
        "import metaprobe as mp\ncaution = mp.Behavior('caution', lambda texts: ['Probably' in t for t in texts])\n"
    )
    flags = f"--model {model} --data {data} --direction {tmp_path}/doubt.npy --layer 1 --at subject --n-items 12 "
    flags += f"--behavior {tmp_path}/mine.py:caution --doses 0.5 --demonstrations none --no-cache --out {tmp_path}/run"
    with pytest.raises(SystemExit, match="0"):
        main(["steer", *flags.split()])
    result = mp.load_result(tmp_path / "run")
    assert verdicts(result) == ["supported"] * 2 and "shuffled" not in " ".join(result.summary)
    for name in ("swing.one_gap", "beats_random.shuffled_label", "swap.shuffled_label"):
        assert (result[name].value, result[name].verdict) == (None, None)
    saved = mp.load_direction(tmp_path / "run")
    assert saved.gap is None and saved.shuffled is None and not result.items.arm.str.contains("shuffled").any()


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("v.npy", lambda path, v: np.save(path, v.double().numpy()[None])),
        ("v.pt", lambda path, v: torch.save(v.half(), path)),
        ("v.PT", lambda path, v: torch.save({14: v}, path)),
        ("v.safetensors", lambda path, v: save_file({"anything": v.bfloat16()}, path)),
    ],
)
def test_each_kind_of_vector_file_opens(name, write, tmp_path):
    write(tmp_path / name, 3 * SIGNAL)
    direction = mp.load_direction(tmp_path / name, layer=1)
    assert torch.equal(direction.vector, SIGNAL) and direction.layer == 1 and not direction.has_labels


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("v.pt", lambda path: torch.save(mp.Direction(SIGNAL, 1), path), "could run code"),
        ("v.npy", lambda path: np.save(path, np.array([{}], dtype=object)), "cannot be read"),
        ("v.npy", lambda path: np.save(path, np.ones((3, 64))), r"shape \(3, 64\)"),
        ("v.safetensors", lambda path: save_file({"a": SIGNAL, "b": -SIGNAL}, path), "2 entries"),
        ("v.safetensors", lambda path: path.write_text("no"), "cannot be read"),
        ("v.npy", lambda path: None, "No such file"),
    ],
)
def test_a_bad_vector_file_names_the_cause(name, write, cause, tmp_path):
    write(tmp_path / name)
    with pytest.raises(mp.InputError, match=cause):
        mp.load_direction(tmp_path / name, layer=1)


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: mp.Behavior("apology", lambda texts: True), "one label for each"),
        (lambda: mp.Behavior("apology", lambda texts: texts), "True or False"),
        (lambda: mp.Behavior("accuracy", CAUTION.shows), "other than"),
        (lambda: replace(CAUTION, openings="Sorry"), "list of texts"),
        (lambda: replace(CAUTION, sign=2), "sign"),
        (lambda: mp.steer("absent", SIGNAL), "--layer N"),
        (lambda: mp.steer("absent", SIGNAL, layer=1, together=True), "several layers"),
        (lambda: mp.steer("absent", SIGNAL, layer=1, behavior="apology"), "mp.Behavior"),
        (lambda: mp.Direction.from_contrast(reticent()[0], ["a", "b"], ["a", "b"], layer=1), "same mean"),
        (lambda: mp.Direction.from_contrast(reticent()[0], "sorry", "fine", layer=1), "two lists"),
    ],
)
def test_bad_input_names_its_cause(attempt, cause):
    with pytest.raises(mp.InputError, match=cause):
        attempt()


def test_an_opening_that_extends_another_is_not_counted_twice():
    assert replace(CAUTION, openings=["I am", "I", "It", "I"]).openings == ("I", "It")
