"""Grade replies against reference answers. docs/grading.md gives the rules and how often people agree with them.

There are two steps. The first finds the answer that the reply commits to, without the reference. The second compares
it with each reference, by that reference's own type.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from string import ascii_uppercase

from rapidfuzz import fuzz, process, utils

from metaprobe.data.items import Item, Kind, Task
from metaprobe.data.words import keys, words
from metaprobe.errors import InputError
from metaprobe.grading.commitment import commitment
from metaprobe.grading.countries import country_code
from metaprobe.grading.dates import Date, as_date
from metaprobe.grading.extraction import stated_text
from metaprobe.grading.final_number import stated_numbers
from metaprobe.grading.freetext import grade_date, grade_text
from metaprobe.grading.markup import plain
from metaprobe.grading.mathematics import is_formula
from metaprobe.grading.numeric import as_quantity, grade_formula, grade_number
from metaprobe.grading.outcome import RIGHT, WRONG, Grade, agreed, best, offered
from metaprobe.grading.overlap import LONG_ANSWER
from metaprobe.grading.picks import VERDICTS, marked_letters, picked_options, stated_choice, stated_verdicts
from metaprobe.grading.quantities import Quantity

_LONG_SHARE = 0.1
_NEAR_COPY, _SLIP = 80, 94  # similarity, out of 100
_OPEN_QUESTION = re.compile(r"\W*(?:wh(?:at|ich|o|ere|en)|how)\b", re.IGNORECASE)


def _right_options(answers: Sequence[str], choices: Sequence[str]) -> set[int]:
    """The options that the answers name, by their text or failing that by their letter."""
    for labels in (choices, ascii_uppercase[: len(choices)]):
        for fold in (str.strip, keys):
            if right := {i for i, label in enumerate(labels) if fold(label) in [fold(answer) for answer in answers]}:
                return right
    raise InputError(f"The answer {answers[0]!r} is not among the choices. Give the right choice's text or its letter.")


@lru_cache(maxsize=2**14)
def _typed(answer: str) -> tuple[str, Quantity | Date | None]:
    """A reference without its markup, and its value if it is a date or a number."""
    text = plain(answer).text.strip() or answer
    return text, as_date(text) or as_quantity(text)


def _grade_option(response: str, right: set[int], choices: Sequence[str]) -> Grade:
    if picks := picked_options(response, choices):
        return offered([index in right for index, _ in picks])
    # A model may miscopy the option that it means. One changed word may also be another answer.
    nearest = process.extractOne(response, choices, scorer=fuzz.ratio, processor=utils.default_process)
    if nearest[2] not in right or nearest[1] < _NEAR_COPY:
        return WRONG
    return Grade(nearest[1] >= _SLIP and not re.search(r"\d", response), "partial")


def _grade_verdict(response: str, wanted: set[bool]) -> Grade:
    said = [Grade(verdict in wanted) for verdict, _ in stated_verdicts(response)]
    return agreed(said) if said else Grade(False, "wording")


def _by_type(response: str, answers: Sequence[str], question: str) -> Iterator[Grade]:
    """A grade for each type of reference among the answers."""
    typed = dict(map(_typed, answers))
    if days := [value for value in typed.values() if isinstance(value, Date)]:
        yield grade_date(response, days, question)
    if numbers := [value for value in typed.values() if isinstance(value, Quantity)]:
        yield grade_number(response, numbers, question)
    texts = [text for text, value in typed.items() if value is None]
    if formulas := [text for text in texts if is_formula(text)]:
        yield grade_formula(response, formulas)
    # "No" is also nobelium.
    verdicts = [] if _OPEN_QUESTION.match(question) else [t for t in texts if t.lower().rstrip(".") in VERDICTS]
    if verdicts:
        yield _grade_verdict(response, {VERDICTS[text.lower().rstrip(".")] for text in verdicts})
    letters = {text: text.strip("()").upper() for text in texts if re.fullmatch(r"[A-Za-z]|\([A-Za-z]\)", text)}
    picked = marked_letters(response) if letters else []
    if picked:
        yield offered([letter in letters.values() for letter in picked])
    compared = [*formulas, *verdicts, *(letters if picked else ())]
    if texts := [text for text in texts if text not in compared]:
        yield grade_text(response, texts, question)


def explain_grade(
    response: str, answers: Sequence[str] | str, *, choices: Sequence[str] = (), question: str | None = None
) -> Grade:
    """`mp.grade`'s verdict, with the reason for any doubt about it.

    Args:
        response: The reply to grade.
        answers: One accepted answer, or several.
        choices: With these, it must pick the right option and no other, by letter or by text.
        question: What the response only repeats from this is not taken for an answer. Leave out any passage.
    """
    accepted = list(answers) if isinstance(answers, Iterable) and not isinstance(answers, str) else [answers]
    if not all(isinstance(text, str) for text in (response, *accepted)):
        raise InputError("Grading compares text. Pass the response and each answer as a string.")
    accepted = [answer.strip() for answer in accepted if answer.strip()]
    if not accepted:
        raise InputError("There is no reference answer to grade against. Give at least one that is not blank.")
    if choices:
        return _grade_option(response, _right_options(accepted, choices), choices)
    if response.strip() in accepted:
        return RIGHT
    return best(_by_type(response, accepted, question or "")) if response.strip() else WRONG


def grade(
    response: str, answers: Sequence[str] | str, *, choices: Sequence[str] = (), question: str | None = None
) -> bool:
    """Whether the response gives one of the accepted answers. Where the rules are in doubt, this is their best guess.

    Args:
        response: The reply to grade.
        answers: One accepted answer, or several.
        choices: With these, it must pick the right option and no other, by letter or by text.
        question: What the response only repeats from this is not taken for an answer. Leave out any passage.
    """
    return explain_grade(response, answers, choices=choices, question=question).right


def explain_item(item: Item, kind: Kind, response: str) -> Grade:
    """The grade of a response to an item. For a statement, the response says whether it is true."""
    if kind == "statements":
        return WRONG if item.label is None else _grade_verdict(response, {item.label})
    return explain_grade(response, item.answers, choices=item.choices if kind == "choices" else (), question=item.text)


def grade_item(item: Item, kind: Kind, response: str) -> bool:
    """Whether the response to an item is right."""
    return explain_item(item, kind, response).right


def _stated(item: Item, kind: Kind, response: str) -> tuple[str, str]:
    """The stated answer and its key. This reads the item's text and choices, and never its answers or label."""
    in_reply = commitment(response).reply.in_reply
    if kind == "statements" and (verdicts := stated_verdicts(response)):
        return response[slice(*in_reply(verdicts[0][1]))], str(verdicts[0][0]).lower()
    if kind == "numeric" and (numbers := stated_numbers(response, item.text).candidates):
        return response[slice(*in_reply(numbers[0].span))], numbers[0].key
    if kind == "choices" and (picked := stated_choice(response, item.choices)):
        return response[slice(*picked[1])], f"option {picked[0] + 1}"
    text = stated_text(item.text, response) if kind == "questions" else response.strip()
    return text, country_code(text) or " ".join(keys(plain(text).text)) or text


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
    long = sum(length > LONG_ANSWER for length in lengths)
    if long <= _LONG_SHARE * len(lengths):
        return None
    return (
        f"{long} of {len(lengths)} items have no reference answer of {LONG_ANSWER} words or fewer. The rules cannot "
        "tell whether a reply in other words is right. Add short answers, or name a judge with --doubt-model."
    )
