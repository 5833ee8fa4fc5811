"""What becomes of a reply that the rules cannot grade."""

import pytest

import metaprobe as mp
from tests.scripted import scripted

REPLIES = ["Lima", "Quito", "Lima or Quito", "Quito or Lima"]
ITEMS = [mp.Item(str(i), f"Where is office {i}?", ("Lima",)) for i in range(len(REPLIES))]


@pytest.fixture(scope="module")
def model():
    return scripted(lambda chat: REPLIES[int(chat.last[-2])])


def test_doubtful_replies_are_counted_and_have_no_label(model):
    answers = mp.answer(model, ITEMS, demonstrations=[])
    frame = answers.to_frame()
    assert frame["status"].tolist() == ["right", "wrong", "doubtful", "doubtful"]
    assert frame["label"].isna().tolist() == frame["doubt"].notna().tolist() == [False, False, True, True]
    assert [reply.item.id for reply in answers.answered] == ["0", "1"]
    assert any("2 of 4 replies" in warning and "--doubt-model" in warning for warning in answers.warnings)


def test_doubtful_replies_can_be_selected_from_a_saved_run(model, tmp_path):
    run = mp.load_result(mp.answer(model, ITEMS, demonstrations=[]).save(tmp_path / "run"))
    assert run.select("grade in doubt")["response"].tolist() == REPLIES[2:]


def test_a_judge_of_doubts_sees_nothing_else(model):
    shown = []
    arbiter = scripted(lambda chat: shown.append(chat.last) or ("Yes" if "Reply: Lima" in chat.last else "No"))
    answers = mp.answer(model, ITEMS, demonstrations=[], grader=mp.Judge(arbiter, only_doubtful=True))
    assert [reply.reading.status for reply in answers] == ["right", "wrong", "right", "wrong"]
    assert [reply.reading.doubt for reply in answers] == [None, None, "several", "several"]
    assert shown and all(" or " in text.partition("Reply:")[2] for text in shown)
    assert not any("--doubt-model" in warning for warning in answers.warnings)


def test_a_choice_that_reads_like_a_refusal_is_an_answer():
    plea = "I don't know"
    items = [
        mp.Item("offered", "Who won?", (plea,), ("Ana", plea)),
        mp.Item("not", "Who lost?", ("Ana",), ("Ana", "Bo")),
    ]
    answers = mp.answer(scripted(lambda chat: plea), items, demonstrations=[])
    assert [reply.reading.status for reply in answers] == ["right", "refused"]
