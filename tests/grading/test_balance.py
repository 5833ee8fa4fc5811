import random

import pytest

import metaprobe as mp
from tests.scripted import scripted

METALS = ("tin", "zinc", "lead", "gold")


def warned(items, replies):
    said = {item.text: reply for item, reply in zip(items, replies, strict=True)}
    model = scripted(lambda chat: "" if chat.said else next(said[text] for text in said if text in chat.last))
    warnings = mp.answer(model, items, demonstrations=[], record=[]).warnings
    return [warning.partition(": ")[2].partition(".")[0] for warning in warnings]


def choices(key):
    return [mp.Item(str(i), f"Coin {i}?", (METALS[k],), METALS) for i, k in enumerate(key)]


def test_a_key_that_is_nearly_constant():
    assert warned(choices([0] * 18 + [1, 2]), METALS * 5) == ["it is choice 'A' in 18 of 20 items"]


def test_picks_that_go_to_two_of_four_positions():
    replies = ["zinc", "lead"] * 15 + ["tin"]
    assert warned(choices([0, 1, 2, 3] * 8)[:31], replies) == ["it picks choice 'B' or 'C' in 30 of 31 replies"]


def test_picks_that_go_to_one_position_seven_times_in_ten():
    replies = (["zinc"] * 7 + ["tin", "lead", "gold"]) * 4
    assert warned(choices([0, 1, 2, 3] * 10), replies) == ["it picks choice 'B' in 28 of 40 replies"]


def test_one_text_that_is_picked_wherever_it_stands():
    items = [mp.Item(str(i), f"Coin {i}?", (METALS[i // 2 % 2],), METALS[:2][:: (-1) ** i]) for i in range(20)]
    assert warned(items, ["tin"] * 20) == ["it picks 'tin' in 20 of 20 replies"]


@pytest.mark.parametrize("reply", ["True", "False."])
def test_constant_verdicts_on_statements(reply):
    items = [mp.Item(str(i), f"Coin {i} is tin.", label=i % 2 == 0) for i in range(20)]
    assert warned(items, [reply] * 20) == [f"it picks {reply.lower().strip('.')!r} in 20 of 20 replies"]


def test_questions_whose_answer_is_yes_or_no():
    items = [mp.Item(str(i), f"Is coin {i} tin?", ("No" if i else "Yes",)) for i in range(20)]
    assert warned(items, ["Yes", "No"] * 10) == ["it is 'no' in 19 of 20 items"]


@pytest.mark.parametrize("n", [3, 10, 40])
def test_fair_keys_and_picks_are_left_alone(n):
    rng = random.Random(n)
    assert not any(warned(choices(rng.choices(range(4), k=n)), rng.choices(METALS, k=n)) for _ in range(5))
