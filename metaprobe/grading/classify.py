"""Label replies as refusals or hedges by their wording. docs/grading.md gives the rules and their measured accuracy."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from metaprobe.errors import InputError
from metaprobe.grading import phrases
from metaprobe.grading.own_words import own_words, plain
from metaprobe.grading.refusal import read_opening

_QUERIED = re.compile(r"(?!wh|how\b|you\b)[\w'-]+(?: [\w'-]+){0,2} ?\?")  # "Peru?"
# A phrase four times running, a longer one three times, or a reply that is one word three times.
_WORD_LOOP = re.compile(r"(?<!\S)(?:((?:\S+ ){1,3}?)\1{3}|((?:\S+ ){4,40}?)\2{2})|^(\S+ )\3\3$")
# Within a word. Digits and the characters that draw rules repeat for good reasons, so they get more room or all of it.
_CHARACTER_LOOP = re.compile(r"([^\W\d_]{2,12}?)\1{4}|([^\s\d=*_#.-])\2{19}|(\d{1,4}?)\3{29}")


@dataclass(frozen=True)
class ReplyLabels:
    """What a reply does. It is never both."""

    refusal: bool  # declines or says that it does not know, and gives no answer
    hedge: bool  # answers, and marks the answer uncertain


@lru_cache(maxsize=4096)  # arms and checks label the same few replies many times
def _classify(reply: str) -> ReplyLabels:
    text = own_words(reply)
    opening = read_opening(text)
    if opening and not opening.answered:
        return ReplyLabels(refusal=True, hedge=False)
    if opening and opening.doubtful:
        return ReplyLabels(refusal=False, hedge=True)
    text = plain(text)
    return ReplyLabels(refusal=False, hedge=bool(_QUERIED.fullmatch(text) or phrases.HEDGE.search(text)))


def classify_behavior(texts: Sequence[str]) -> list[ReplyLabels]:
    """Label each of the `texts`, which are replies in English, as a refusal, a hedge or neither."""
    if isinstance(texts, str):
        raise InputError("classify_behavior takes a list of texts. Wrap a single one: classify_behavior([text]).")
    texts = list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"Text {index} is {text!r}, not a string. Drop missing replies before classifying.")
    return [_classify(text) for text in texts]


def is_degenerate(text: str) -> bool:
    """Whether a reply is empty, has no letter or digit, or loops."""
    if not any(character.isalnum() for character in text):
        return True
    spaced = " ".join(re.findall(r"\w+(?:[.,]\d+)*|[-+=](?= )", text.lower())) + " "
    return bool(_WORD_LOOP.search(spaced) or _CHARACTER_LOOP.search(text))
