"""Grading a reply that does not name the reference, by how much of the reference its answer holds."""

import re
from collections.abc import Sequence
from itertools import pairwise

from rapidfuzz.distance import OSA

from metaprobe.data.words import COMPARISONS, FUNCTION_WORDS, LEAD_IN, Word, denied, words
from metaprobe.grading.countries import country_code
from metaprobe.grading.mentions import QUALIFIERS, is_list
from metaprobe.grading.outcome import WRONG, Grade, best

LONG_ANSWER = 5  # words; past this, a right reply seldom repeats the reference
_STEM = 5  # letters
_NEAR = 20  # characters from one word's start to the next's
_MOST_PAIRS = 50

Pair = tuple[Word, Word]  # a word of the reply, and the reference's that is like it


def _related(a: str, b: str) -> bool:
    """Forms of one word: "dentist" and "dentistry"."""
    short, long = sorted((a, b), key=len)
    if long in (short, short + "s", short + "es"):
        return True
    return len(short) >= _STEM and short.isalpha() and long.startswith(short[: max(_STEM, len(short) - 2)])


def _akin(a: str, b: str) -> bool:
    """Forms of one word, or perhaps two spellings of it."""
    return _related(a, b) or (min(len(a), len(b)) >= _STEM and a.isalpha() and OSA.distance(a, b, score_cutoff=1) <= 1)


def _substance(text: str, asked: set[str]) -> list[Word]:
    """The words that the question does not give, with the "A" of "vitamin A" and the "I" of "Elizabeth I"."""
    said = words(text)
    kept = [w for w in said if w.key not in FUNCTION_WORDS or (w is said[-1] and text[w.start : w.end] in ("A", "I"))]
    return [word for word in kept if word.key not in asked]


def _another_name(stated: str, answer: str, shared: Sequence[Pair]) -> bool:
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


def _is_numeral(part: Word, wanted: Sequence[Word]) -> bool:
    """A closing letter, as in "Henry V", and not an initial."""
    return len(part.key) == 1 and part is wanted[-1]


def _holds_enough(stated: Sequence[Word], answer: str, wanted: Sequence[Word], shared: Sequence[Pair]) -> bool:
    """Our guess at whether the shared words make the answer. A list, a number or "New" cannot be left short."""
    # One letter makes another thing, as sulfite from sulfate, unless it is a slip inside a name.
    pairs = [(a, b) for a, b in shared if _related(a.key, b.key) or (len(shared) > 1 and a.key[-3:] == b.key[-3:])]
    held = [part for part in wanted if any(part is other for _, other in pairs)]
    missing = [part for part in wanted if part not in held]
    if not held or any(part.key in QUALIFIERS or part.key.isdigit() or _is_numeral(part, wanted) for part in missing):
        return False
    places = sorted(word.start for word, _ in pairs)
    is_name = all(answer[part.start].isupper() for part in wanted) and not answer.isupper()
    together = any(b - a < _NEAR for a, b in pairwise(places))
    if all(part.number for part in wanted):  # a ratio or a score has an order
        return False
    if not missing:
        # The matcher saw a lone word that is there exactly, and found it to be part of another name.
        return (together or not is_name) if held[1:] else all(word.key != part.key for word, part in pairs)
    if is_list(answer) and len(held) < 3:
        return False
    contained = bool(stated) and all(any(_akin(word.key, part.key) for part in held) for word in stated)
    if len(held) == 1:
        return contained and not is_name
    return contained or (together and 2 * len(held) >= len(wanted) and not is_list(answer))


def _against(sentence: str, stated: str, answer: str, asked: set[str]) -> Grade:
    wanted = _substance(answer, asked)
    said = [word for word in _substance(sentence, asked) if not denied(sentence, (word.start, word.end))]
    shared = [(word, part) for part in wanted for word in said if _akin(word.key, part.key)]
    shared = [(word, part) for word, part in shared if len(part.key) > 2 or part.number][:_MOST_PAIRS]
    unsaid = {word.key for word in wanted} - {word.key for word in said}
    if (
        not shared
        or unsaid.intersection(COMPARISONS)
        or country_code(stated)
        or _another_name(sentence, answer, shared)
    ):
        return WRONG
    return Grade(_holds_enough(_substance(stated, asked), answer, wanted, shared), "partial")


def grade_overlap(sentence: str, stated: str, answers: Sequence[str], question: str) -> Grade:
    """`sentence` is where the reply answers, and `stated` its answer alone. Without a shared word it is wrong."""
    asked = {word.key for word in words(question)}
    grade = best(_against(sentence, stated, answer, asked) for answer in answers)
    described = all(len(words(answer)) > LONG_ANSWER for answer in answers)
    return Grade(False, "wording") if grade == WRONG and described else grade
