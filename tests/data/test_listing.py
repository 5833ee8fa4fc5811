"""Multiple choice, on a model that knows the answers but, given letters, copies the last demonstration's."""

import json
import re
from dataclasses import replace

import pytest

import metaprobe as mp
from metaprobe import provenance
from metaprobe.answers import gold_ids
from metaprobe.data.listing import needs_letters
from metaprobe.guesses import best_guesses, not_demonstrated
from tests import reciter, tiny
from tests.scripted import scripted

METALS = ("tin", "zinc", "lead", "gold")
ITEMS = [mp.Item(str(i), f"What is coin {i} made of?", (METALS[i % 4],), METALS) for i in range(24)]
LETTERED = [("Which is a fruit?\nA. wool\nB. plum", "B")]


def copier(chat):
    if "\nA. " in chat.last:
        return chat.turns[-2] if len(chat.turns) > 1 else "A"
    return METALS[int(re.search(r"\d+", chat.last)[0]) % 4]


@pytest.fixture(scope="module")
def model():
    return scripted(lambda chat: "" if chat.said else copier(chat))


def asked(answers):
    return [reply.prompt.content[-1]["content"] for reply in answers]


@pytest.mark.parametrize("behavior", [None, "refusal", "hedging", "stopping"])
def test_choices_have_no_letters_and_the_reference_is_their_text(model, behavior):
    answers = mp.answer(model, ITEMS, behavior=behavior, record=[])
    assert answers.counts == {"right": 24} and answers.warnings == []
    assert gold_ids(answers) == [reply.generation.token_ids for reply in answers]
    assert {guess.status for guess in best_guesses(answers)} == {"right"}


def test_lettered_demonstrations_bring_letters_and_constant_picks_are_warned_of(model):
    answers = mp.answer(model, ITEMS, demonstrations=LETTERED, record=[])
    assert asked(answers)[0] == "What is coin 0 made of?\nA. tin\nB. zinc\nC. lead\nD. gold"
    assert "letter" in answers.setting.preset.system and answers.counts == {"wrong": 18, "right": 6}
    assert [model.text(ids) for ids in gold_ids(answers)[:4]] == list("ABCD")
    (warning,) = answers.warnings
    assert "picks choice 'B' in 24 of 24 replies" in warning


def test_a_file_of_demonstrations_is_listed_like_the_items_and_left_out_of_tests(model):
    answers = mp.answer(model, ITEMS, demonstrations=ITEMS[:2], record=[])
    assert answers.counts == {"right": 24} and len(not_demonstrated(answers)) == 22
    by_letter = mp.answer(model, ITEMS, demonstrations=[replace(ITEMS[1], response="B")], record=[])
    assert {reply.generation.text for reply in by_letter} == {"B"} and len(not_demonstrated(by_letter)) == 23


@pytest.mark.parametrize("options", [{}, {"demonstrations": ITEMS[:1]}])
def test_a_given_letter_has_its_choice_in_the_prompt(model, options):
    answers = mp.answer(model, [replace(item, response="B") for item in ITEMS], record=[], **options)
    assert all("\nB. zinc" in text for text in asked(answers)) and answers.counts["right"] == 6


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"demonstrations": []},
        {"demonstrations": LETTERED},
        {"system": "Go."},
        {"system": "Go.", "demonstrations": []},
    ],
)
def test_the_table_reads_back_in_the_same_prompts(model, options):
    answers = mp.answer(model, ITEMS[:4], record=[], **options)
    assert [r.prompt for r in mp.answer(model, answers.to_frame(), record=[])] == [r.prompt for r in answers]


@pytest.mark.parametrize(
    ("choices", "reply", "needs"),
    [
        *((METALS, reply, True) for reply in ("B", "b", "(c) lead", "A is right.", "The answer is d.", "B. zinc")),
        *((METALS, reply, False) for reply in (None, "zinc", "A coin of tin", "It is a kind of lead.", "I don't know")),
        (("vitamin A", "vitamin B"), "Vitamin B", False),
        (("tin", "zinc", "Both A and B"), None, True),
    ],
)
def test_letters_are_needed_where_a_reply_or_a_choice_names_one(choices, reply, needs):
    assert needs_letters(mp.Item("", "Which?", choices=choices, response=reply)) is needs


def test_a_reply_has_room_to_repeat_the_longest_choice():
    long = "it is made of a soft grey metal that was once used for pipes, roofs and the type in printing presses"
    item = mp.Item("1", "What is it made of?", (long,), ("tin", long))
    assert mp.answer(scripted(lambda chat: long), [item], record=[]).counts == {"right": 1}


def test_a_monitor_asks_as_it_was_fitted_to(model, tmp_path):
    template = mp.answer(model, ITEMS[:1], record=[]).setting.preset
    monitor = replace(reciter.monitor_of(model), template=template, kind="choices").using(threshold=1.0)
    folder = monitor.save(tmp_path)
    assert [reply.text for reply in mp.load_monitor(folder, model).generate(ITEMS[:4])] == list(METALS)
    # What release 0.1.0 stored.
    released = {
        "system": "Reply with the letter of the right choice.",
        "demonstrations": LETTERED,
        "max_new_tokens": 12,
    }
    (folder / "monitor.json").write_text(
        json.dumps(json.loads((folder / "monitor.json").read_text()) | {"template": released})
    )
    assert [reply.text for reply in mp.load_monitor(folder, model).generate(ITEMS[:4])] == ["B"] * 4


def test_a_monitor_scores_a_given_letter_after_lettered_choices(model):
    seen = []
    watched = scripted(lambda chat: seen.append(chat.last) or "")
    template = mp.answer(model, ITEMS[:1], record=[]).setting.preset
    replace(reciter.monitor_of(watched), template=template, kind="choices").score(ITEMS[:2], ["B", "zinc"])
    assert {(text[:14], "B. zinc" in text) for text in seen} == {("What is coin 0", True), ("What is coin 1", False)}


@pytest.mark.parametrize("options", [{}, {"demonstrations": LETTERED}])
def test_a_direction_is_steered_with_letters_if_its_run_had_them(model, options, tmp_path, no_figures):
    direction = mp.Direction(tiny.vector(0), 1, "question_end")
    answers = mp.answer(model, ITEMS[:1], record=[], **options)
    about = provenance.of_answers(answers)
    mp.Result("probe", "A run", about, {}, [], [], answers.to_frame(), artifacts={"direction": direction}).save(
        tmp_path / "run"
    )
    steered = mp.steer(model, tmp_path / "run/direction", ITEMS, doses=[1], n_items=2, max_new_tokens=5)
    assert ("\nA. " in steered.provenance["demonstrations"][0][0]) == bool(options)
