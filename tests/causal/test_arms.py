import pytest
import torch

import metaprobe as mp
from metaprobe.causal.arms import Targets, random_positions
from metaprobe.causal.steering import Steering
from tests import tiny

QUESTION = "Where is Oslo now?"


def drawn(prompt, at):
    (encoded,) = mp.load(tiny.build(), tiny.tokenizer()).encode([prompt])
    return encoded, [random_positions(encoded, at, seed) for seed in range(200)]


def test_random_positions_cover_the_question_off_the_subjects_whole_span():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    _, draws = drawn(mp.Prompt(chat, "Oslo", response="Norway"), "subject")
    start = 1 + len("[system]Be brief.") + 1 + len("[user]")  # a token for each byte, and the special ones
    assert {p - start for (p,) in draws} == set(range(len(QUESTION))) - set(range(9, 13))  # "Oslo"


def test_random_positions_are_never_the_first_token():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = None  # no BOS, so the question starts at 0
    (encoded,) = mp.load(tiny.build(), tokenizer).encode(["abcd"])
    assert len(encoded.ids) == 4
    assert {p for seed in range(50) for p in random_positions(encoded, "last", seed)} == {1, 2}


def test_random_positions_are_as_many_as_the_target_and_leave_the_question_if_they_must():
    chat = [{"role": "user", "content": QUESTION}]
    encoded, draws = drawn(chat, "closing")
    assert {len(set(own)) for own in draws} == {len(encoded.positions("closing"))}
    encoded, (outside, *_) = drawn(chat, "question")
    assert len(outside) == len(QUESTION) and not {0, *encoded.positions("question")} & set(outside)
    encoded, draws = drawn(mp.Prompt([{"role": "user", "content": "Oslo"}], "Oslo"), "subject")
    assert draws == [[encoded.spans["subject"].start - 1]] * 200
    assert drawn("abcd", "prompt")[1] == [None] * 200


def test_every_control_has_the_doses_norm_in_both_signs():
    x = torch.randn(40, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
    direction = mp.Direction(tiny.vector(0), 1, "subject").measured(x, (x[:, 0] > 0).numpy())
    encoded, _ = drawn(mp.Prompt(QUESTION, "Oslo"), "subject")
    plan = Steering([direction], Targets.at("subject", [encoded], 0), {}, 0.5)
    arms = {(arm.control, arm.draw, arm.dose): arm.edits[0][0] for arm in plan.control_arms(0)}
    assert len(arms) == 2 * (1 + 19 + 19) == len({tuple(edit.vector.tolist()) for edit in arms.values()})
    for (kind, draw, dose), edit in arms.items():
        assert float(edit.vector.norm()) == pytest.approx(0.5 * float(x.norm(dim=1).mean()))
        opposite = arms[kind, draw, -dose]
        assert torch.equal(edit.vector, -opposite.vector) and edit.at == opposite.at
        assert (edit.at == "subject") == (kind != "random_position")
    # At their own length, shuffled-label controls are shorter than the real difference of means.
    shuffled = [arm for arm in plan.control_arms(0, own_length=True) if arm.control == "shuffled_label"]
    lengths = [float(arm.edits[0][0].vector.norm()) / (0.5 * direction.norm) for arm in shuffled[:19]]
    assert lengths == pytest.approx(direction.band_shuffled[:19, 0].norm(dim=1).tolist())
