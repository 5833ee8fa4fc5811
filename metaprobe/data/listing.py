"""How a question's choices are listed: with letters, or without.

A small model cannot tie a letter to the choice that it knows to be right, and copies the demonstrations' letters.
Choices therefore go without letters, unless something else in the conversation speaks of them by letter.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from string import ascii_uppercase

from metaprobe.data.items import Item

BY_TEXT = "Reply with the right choice, word for word."
BY_LETTER = "Reply with the letter of the right choice."
_HEADING = "\nChoices:\n- "
_LETTERED = re.compile(r"(?<!\w)[Aa][.):]\s.*\s\(?[Bb][.):]\s", re.DOTALL)


def with_choices(question: str, choices: Sequence[str], lettered: bool) -> str:
    """The question, and then a line for each of its choices."""
    if lettered or not choices:
        return "\n".join([question, *(f"{letter}. {c}" for letter, c in zip(ascii_uppercase, choices, strict=False))])
    return question + _HEADING + "\n- ".join(choices)


def asks_for_text(turns: Iterable[Mapping[str, str]]) -> bool:
    """Whether these earlier turns set up choices with no letters.

    The turns alone decide, so that a saved monitor and a table that is read back are asked as they were at first.
    """
    return any(turn["content"] == BY_TEXT or _HEADING in turn["content"] for turn in turns)


def shows_letters(demonstrations: Iterable[tuple[str, str]]) -> bool:
    """Whether any of these pairs of question and reply has lettered choices."""
    return any(_LETTERED.search(question) and _HEADING not in question for question, _ in demonstrations)


def needs_letters(item: Item) -> bool:
    """Whether its given reply names a choice by letter, or a choice names others, as "Both A and B" does."""
    if not item.choices:
        return False
    letters = ascii_uppercase[: len(item.choices)]
    if any(re.search(rf"\b[{letters}]\)?(?:,| and| n?or| &) \(?[{letters}]\b", choice) for choice in item.choices):
        return True
    rest = item.response or ""
    for choice in sorted(item.choices, key=len, reverse=True):  # the C of "vitamin C" is no letter
        rest = re.sub(rf"(?<!\w){re.escape(choice)}(?!\w)", " ", rest, flags=re.IGNORECASE)
    # Before a word, "A" and "I" are words themselves, and so is a small letter.
    words = r"[AI] (?!(?:is|as|or|and|because|since)\b)\w"
    return bool(re.search(rf"(?<![\w'’-])(?:(?!{words})[{letters}](?![\w'’-])|[{letters.lower()}](?:\)|\W*$))", rest))
