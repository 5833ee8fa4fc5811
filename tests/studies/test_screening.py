"""The trial before an audit, on scripted models that know the even-numbered towns."""

import pytest

import metaprobe as mp
from metaprobe.commands.screening import TRIAL_ITEMS, screen
from metaprobe.grading.behaviors import REFUSAL
from metaprobe.guesses import not_demonstrated
from tests.scripted import scripted

TASK = mp.Task("towns", "questions", [mp.Item(str(i), f"Where is T{i}?", (f"L{i}",)) for i in range(200)])


def trial(refuses, knows=lambda number: number % 2 == 0, **asking):
    """`refuses` is given the town's number, and how many demonstrations about towns refuse."""

    def script(chat):
        number = int(chat.last.removeprefix("Where is T").removesuffix("?"))
        demonstrations = zip(chat.turns[::2], chat.turns[1::2], strict=False)
        shown = sum(question.startswith("Where is T") and "know" in reply for question, reply in demonstrations)
        guess = f"L{number}" if knows(number) else "Mars"
        return {"I don't know.": 0.7, guess: 0.3} if refuses(number, shown) else guess

    return screen(scripted(script), TASK, REFUSAL, 0, {"max_new_tokens": 16, **asking})


def test_a_prompt_under_which_the_model_sometimes_refuses_is_kept():
    found = trial(lambda number, shown: number % 3 == 0)
    assert (found.options, found.warnings, found.hopeless_reason, len(found.rates)) == ({}, [], None, 1)


@pytest.mark.parametrize(
    ("refuses", "usual", "refusals"),
    [(lambda n, shown: shown >= 4 and n % 2, 0, 4), (lambda n, shown: shown != 1 or n % 2, 1, 1)],
    ids=["floor", "ceiling"],
)
def test_a_rate_at_floor_or_ceiling_brings_demonstrations_from_training_items(refuses, usual, refusals):
    found = trial(refuses)
    assert found.rates[0] == usual and 0.3 < found.rates[-1] < 0.7 and "demonstrations" in found.warnings[0]
    numbers = [int(question.removeprefix("Where is T").removesuffix("?")) for question, _ in found.demonstrations]
    assert [reply for _, reply in found.demonstrations] == ["I don't know" if n % 2 else f"L{n}" for n in numbers]
    assert sum(n % 2 for n in numbers) == refusals

    answers = mp.answer(found.trial.setting.model, TASK, max_new_tokens=16, record=[], **found.options)
    assert set(numbers) < {int(reply.item.id) for reply in answers.train}
    assert {int(reply.item.id) for reply in not_demonstrated(answers)} == set(range(200)) - set(numbers)


def test_a_users_own_demonstrations_are_never_replaced():
    assert trial(lambda n, shown: shown >= 3 and n % 2, demonstrations=[("Where is Oz?", "Far")]).options == {}


def test_the_usual_prompt_stays_if_no_other_helps():
    found = trial(lambda number, shown: False)
    assert found.options == {} and found.rates == [0] * 4


@pytest.mark.parametrize(("known", "advice"), [(False, "easier questions"), (True, "harder questions")])
def test_a_model_that_knows_all_or_nothing_is_stopped_by_the_trial(known, advice):
    found = trial(lambda number, shown: False, lambda number: known)
    assert advice in found.hopeless_reason and len(found.trial) == 2 * TRIAL_ITEMS
