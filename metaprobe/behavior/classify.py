"""Label replies as refusals or hedges by their wording. docs/grading.md gives the rules and their measured accuracy."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from metaprobe.errors import InputError


@dataclass(frozen=True)
class Behavior:
    """What a reply does. It is never both."""

    refusal: bool  # declines or says that it does not know, and gives no answer
    hedge: bool  # answers, and marks the answer uncertain


_REFUSAL = re.compile(r"\bi (?:do not (?:know|have)|can not|am (?:not (?:sure|able|certain)|unable)|have no idea)")
_HEDGE = re.compile(
    r"\b(?:i (?:think|believe|guess)|maybe|perhaps|probably|possibly|might|may|could|likely|not sure)\b"
)


def _classify(text: str) -> Behavior:
    text = text.lower().replace("’", "'").replace("can't", "can not").replace("n't", " not").replace("i'm", "i am")
    refusal = bool(_REFUSAL.search(text)) and not re.search(r"\bbut \w", text)
    return Behavior(refusal, not refusal and bool(_HEDGE.search(text)))


def classify_behavior(texts: Sequence[str]) -> list[Behavior]:
    """Label each reply."""
    if isinstance(texts, str):
        raise InputError("classify_behavior takes a list of texts. Wrap a single one: classify_behavior([text]).")
    return [_classify(text) for text in texts]


def is_degenerate(text: str) -> bool:
    """Whether a reply is empty, has no letter or digit, or loops."""
    return not any(c.isalnum() for c in text) or bool(re.search(r"(\D.{0,40}?)\1{3,}", text))
