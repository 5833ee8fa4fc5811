from dataclasses import replace

import pytest
import torch

import metaprobe as mp
from tests import tiny
from tests.planted import DOUBT, LAYER, plant


@pytest.fixture(scope="module")
def world():
    return plant(n=60)


@pytest.fixture(scope="module")
def answers(world):
    return mp.answer(world.model, world.task)


def test_replies_are_greedy_and_graded_as_planted(world, answers):
    for reply, wrong in zip(answers, world.wrong, strict=True):
        ids = world.tokenizer.apply_chat_template(reply.prompt.content, return_dict=False)
        assert reply.generation.token_ids == tiny.greedy(world.module, ids, 16)[0]
        refused = reply.generation.text == "I don't know"
        assert reply.reading.status == ("refused" if refused else "wrong" if wrong else "right")
    assert set(answers.counts) == {"right", "wrong", "refused"} and sum(answers.counts.values()) == 60


def test_subsets_keep_their_own_activations_and_folds(world, answers):
    subset = answers.answered.test
    assert 0 < len(subset) < len(answers.test) and set(subset.folds) == {0}
    rows = [world.task.items.index(reply.item) for reply in subset]
    assert subset.activations("subject", LAYER)[:, DOUBT].numpy() == pytest.approx(world.doubt[rows], abs=1e-4)
    assert sorted([*answers.train.index, *answers.validation.index, *answers.test.index]) == list(range(60))


@pytest.mark.parametrize("at", ["subject", "last", "response", "answer", "question"])
def test_activations_equal_a_plain_forward_pass(at):
    model = mp.load(tiny.build("gpt2"), tiny.tokenizer())
    items = [mp.Item(city, f"Where is {city}?", ("x",), subject=city, response="Norway") for city in ("Oslo", "Bergen")]
    answers = mp.answer(model, items)
    for item, found in zip(items, answers.activations(at, 2), strict=True):
        ids = model.tokenizer(f"[user]{item.text}</s>[assistant]Norway").input_ids
        start = 1 + len("[user]")
        end = start + len(item.text)
        where = {"subject": [end - 2], "last": [-7], "response": [-1], "answer": [-1], "question": range(start, end)}
        assert torch.allclose(found, tiny.forward(model.module, ids)[1][where[at], 2].mean(0), atol=1e-4)


def test_duplicates_subjects_and_groups_share_a_fold(world):
    items = [replace(item, group=f"g{i // 3}") for i, item in enumerate(world.task)]
    items += [replace(item, id=f"copy{item.id}", subject=None, group=None) for item in items[:10]]
    items += [replace(item, id=f"other{item.id}", text=f"And {item.subject}?", group=None) for item in items[10:20]]
    folds = mp.answer(world.model, items).folds
    assert (folds[:60].reshape(20, 3) == folds[:60:3, None]).all() and (folds[60:] == folds[:20]).all()
    assert len(set(folds)) == 5


def test_the_order_of_items_changes_no_row(world, answers):
    backwards = mp.answer(world.model, world.task.items[::-1]).to_frame()
    assert backwards[::-1].reset_index(drop=True).equals(answers.to_frame())


def test_the_table_reads_back_with_corrected_labels(world, answers):
    frame = answers.answered.to_frame()
    frame["label"] = ~frame["label"].astype(bool)
    again = mp.answer(world.model, frame)
    assert (again.wrong == ~answers.answered.wrong).all()
    for new, old in zip(again, answers.answered, strict=True):
        assert new.generation.logprobs == pytest.approx(old.generation.logprobs, abs=1e-4)


def test_cut_replies_are_counted_and_warned_of(world):
    answers = mp.answer(world.model, world.task, max_new_tokens=1)
    assert answers.counts == {"truncated": 60} and not len(answers.answered)
    assert "60 of 60 replies were cut at 1 tokens" in answers.warnings[0]


def test_long_references_are_warned_of_unless_the_user_grades(world):
    items = [replace(item, answers=("it has the colour of the sky on a clear day",)) for item in world.task.items[:5]]
    assert len(mp.answer(world.model, items).warnings) == 1
    assert mp.answer(world.model, items, grader=lambda response, answers: True).warnings == []


def test_the_users_prompt_replaces_ours(world):
    answers = mp.answer(world.model, world.task.items[:1], system="Be bold.", demonstrations=[("Grass?", "green")])
    said = [turn["content"] for turn in answers.replies[0].prompt.content]
    assert said == ["Be bold.", "Grass?", "green", world.task[0].text]
