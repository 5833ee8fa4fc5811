"""Grade replies against reference answers. docs/grading.md gives the rules and how often people agree with them."""

import re
from collections.abc import Iterable, Sequence
from string import ascii_uppercase

from metaprobe.data.items import Item, Kind, Task
from metaprobe.data.words import denied, keys, words
from metaprobe.errors import InputError
from metaprobe.grading.countries import country_code
from metaprobe.grading.extraction import stated_choice, stated_number, stated_text
from metaprobe.grading.matching import matches

_LONG_ANSWER = 5  # words; past this, a right reply seldom repeats the reference
_LONG_SHARE = 0.1
_VERDICTS = {"true": True, "yes": True, "correct": True, "false": False, "no": False, "incorrect": False}


def _right_options(answers: Sequence[str], choices: Sequence[str]) -> set[int]:
    """The options that the answers name, by their text or failing that by their letter."""
    for labels in (choices, ascii_uppercase[: len(choices)]):
        for fold in (str.strip, keys):
            if right := {i for i, label in enumerate(labels) if fold(label) in [fold(answer) for answer in answers]}:
                return right
    raise InputError(f"The answer {answers[0]!r} is not among the choices. Give the right choice's text or its letter.")


def grade(
    response: str, answers: Sequence[str] | str, *, choices: Sequence[str] = (), question: str | None = None
) -> bool:
    """Whether the response gives one of the accepted answers.

    Args:
        response: The reply to grade.
        answers: One accepted answer, or several.
        choices: With these, it must pick the right option and no other, by letter or by text.
        question: What the response only repeats from this is not taken for an answer.
    """
    accepted = list(answers) if isinstance(answers, Iterable) and not isinstance(answers, str) else [answers]
    if not all(isinstance(text, str) for text in (response, *accepted)):
        raise InputError("Grading compares text. Pass the response and each answer as a string.")
    accepted = [answer.strip() for answer in accepted if answer.strip()]
    if not accepted:
        raise InputError("There is no reference answer to grade against. Give at least one that is not blank.")
    if choices:
        right, picked = _right_options(accepted, choices), stated_choice(response, choices)
        return picked is not None and picked[0] in right
    return matches(response, accepted, question or "")


def _verdict(response: str) -> tuple[bool, str] | None:
    """What a reply says of a statement, and the word that says it."""
    said = [
        (_VERDICTS[word.key] != denied(response, (word.start, word.end)), response[word.start : word.end])
        for word in words(response)
        if word.key in _VERDICTS and not (word.key == "no" and re.match(r" \w", response[word.end :]))  # "no idea"
    ]
    return said[0] if said and not re.search(r"\b(true|yes)( or |/)(false|no)\b", response, re.IGNORECASE) else None


def _number_key(answer: str) -> str | None:
    """The key of a reference answer that is one number, with or without a unit."""
    number = stated_number(answer)
    return number.key if number and not re.search(r"\d", answer[: number.start] + answer[number.end :]) else None


def grade_item(item: Item, kind: Kind, response: str) -> bool:
    """Whether the response to an item is right. For a statement, the response says whether it is true."""
    if kind == "statements":
        verdict = _verdict(response)
        return verdict is not None and verdict[0] == item.label
    if kind == "numeric" and (wanted := {key for answer in item.answers if (key := _number_key(answer))}):
        number = stated_number(response)
        return number is not None and number.key in wanted
    return grade(response, item.answers, choices=item.choices if kind == "choices" else (), question=item.text)


def _stated(item: Item, kind: Kind, response: str) -> tuple[str, str]:
    """The stated answer and its key. This reads the item's text and choices, and never its answers or label."""
    if kind == "statements" and (verdict := _verdict(response)):
        return verdict[1], str(verdict[0]).lower()
    if kind == "numeric" and (number := stated_number(response)):
        return response[number.start : number.end], number.key
    if kind == "choices" and (picked := stated_choice(response, item.choices)):
        return response[slice(*picked[1])], f"option {picked[0] + 1}"
    text = stated_text(item.text, response) if kind == "questions" else response.strip()
    return text, country_code(text) or " ".join(keys(text)) or text


def extract_answer(item: Item, kind: Kind, response: str) -> str:
    """The part of the response that states its answer, or all of it where that is unclear."""
    return _stated(item, kind, response)[0]


def answer_key(item: Item, kind: Kind, response: str) -> str:
    """A form of the stated answer under which "the USA" equals "United States", and "B" equals option B's text."""
    return _stated(item, kind, response)[1]


def long_answers_warning(task: Task) -> str | None:
    """A warning if many items have only long reference answers, which a right reply may word differently."""
    if task.kind != "questions":
        return None
    lengths = [min(len(words(answer)) for answer in item.answers) for item in task if item.answers]
    long = sum(length > _LONG_ANSWER for length in lengths)
    if long <= _LONG_SHARE * len(lengths):
        return None
    return (
        f"{long} of {len(lengths)} items have no reference answer of {_LONG_ANSWER} words or fewer. Matching will mark "
        "right replies in other words as wrong. Add short answers, or grade with --grader module:function."
    )
