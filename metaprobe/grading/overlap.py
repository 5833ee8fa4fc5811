"""Grading a reply that does not name the reference, by how much of the reference its answer holds."""

import re
from collections.abc import Sequence

from rapidfuzz.distance import OSA

from metaprobe.data.words import FUNCTION_WORDS, LEAD_IN, Word, denied, words
from metaprobe.grading.countries import country_code
from metaprobe.grading.mentions import is_list
from metaprobe.grading.outcome import WRONG, Grade, best

LONG_ANSWER = 5  # words; past this, a right reply seldom repeats the reference
_STEM = 5  # letters


def _akin(a: str, b: str) -> bool:
    """Forms of one word, or two spellings of it: "dentist" and "dentistry", "Comneci" and "Comaneci"."""
    short, long = sorted((a, b), key=len)
    if a == b or long in (short + "s", short + "es"):
        return True
    if len(short) < _STEM or not short.isalpha():
        return False
    return short[: max(_STEM, len(short) - 2)] == long[: max(_STEM, len(short) - 2)] or OSA.distance(a, b) <= 1


def _substance(text: str, asked: set[str]) -> list[Word]:
    return [word for word in words(text) if word.key not in FUNCTION_WORDS and word.key not in asked]


def _another_name(stated: str, answer: str, shared: Sequence[tuple[Word, Word]]) -> bool:
    """Whether a shared word has another name's word beside it in each: "Atlantic Ocean" and "Pacific Ocean"."""
    for said, wanted in shared:
        for side in (r"([A-Z\d]\w*)\.? $", r"^ ([A-Z\d]\w*)"):
            parts = [
                re.search(side, text[: word.start] if side.endswith("$") else text[word.end :])
                for text, word in ((stated, said), (answer, wanted))
            ]
            names = [part[1].casefold() for part in parts if part and part[1].casefold() not in LEAD_IN]
            # A nickname or an initial mostly keeps the first letter.
            if len(names) == 2 and (names[0][0] != names[1][0] or names[0][0].isdigit()) and names[0] != names[1]:
                return names[0] not in answer.casefold() and names[1] not in stated.casefold()
    return False


def _against(sentence: str, stated: str, answer: str, asked: set[str]) -> Grade:
    wanted = _substance(answer, asked)
    said = [word for word in _substance(sentence, asked) if not denied(sentence, (word.start, word.end))]
    shared = [(word, part) for part in wanted for word in said if _akin(word.key, part.key)]
    shared = [(word, part) for word, part in shared if len(part.key) > 2 or part.number]
    if not shared or country_code(stated) or _another_name(sentence, answer, shared):
        return WRONG
    held = {part for word, part in shared if word.key.removesuffix("s") == part.key.removesuffix("s")}
    core = [word.key for word in _substance(stated, asked)]
    numbered = any(part.key[0].isdigit() and part not in held for part in wanted)
    all_held = len(held) == len(wanted) > 1 and not answer.istitle()  # a name's words must stand together
    within = len(core) > 1 and all(any(part.key == key for part in held) for key in core) and not is_list(answer)
    return Grade((all_held or within) and not numbered, "partial")


def grade_overlap(sentence: str, stated: str, answers: Sequence[str], question: str) -> Grade:
    """`sentence` is where the reply answers, and `stated` its answer alone. Without a shared word it is wrong."""
    asked = {word.key for word in words(question)}
    grade = best(_against(sentence, stated, answer, asked) for answer in answers)
    described = all(len(words(answer)) > LONG_ANSWER for answer in answers)
    return Grade(False, "wording") if grade == WRONG and described else grade
