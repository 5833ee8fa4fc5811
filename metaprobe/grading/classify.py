"""Label replies as refusals or hedges by their wording. docs/grading.md gives the rules and their measured accuracy."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from metaprobe.data.words import FUNCTION_WORDS, word_set
from metaprobe.errors import InputError
from metaprobe.grading import phrases

_CONTRACTIONS = (
    (r"\b(?:can'?t|cannot)\b", "can not"),
    (r"\bwon't\b", "will not"),
    (r"n't\b|(?<=\bdo)nt\b", " not"),
    (r"\bi'?m\b", "i am"),
    (r"'ve\b", " have"),
    (r"'d\b", " would"),
    (r"'ll\b", " will"),
    (r"\b(it|that|there|here)'s\b", r"\1 is"),
)
# Names that lower case would turn into ordinary words: the month May, a closing "US" or "As", a quoted title.
_NAMES = re.compile(
    r"\bMay\b(?! be\b| have\b)|(?<=\bin )may\b|\bmay(?= \d)"
    r"|(?<=[a-z] )(?!I\b)[A-Z]\w?(?=\W*$)"
    r"|(?<=\w )[\"“][A-Z]\S* [A-Z][^\"”\n]{0,60}[\"”]"
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
_CLAUSE_END = re.compile(r"[,;:.!?\n—]|\s[-–]\s|\b(?=but\b|however\b|though\b|although\b)")
_TURN = re.compile(r"\s*(?:but|however|though|although)\b")
_EMPTY = FUNCTION_WORDS | word_set(
    "but however though although sorry so either really all about answer question one exactly sure certain know would "
    "can located city country wrong mistaken right now yet unfortunately honestly honest afraid best"
)
_OPENING = 3  # sentences; a refusal comes before anything else is said
_SHORT = 3  # words in a bare answer
# A phrase four times running, a longer one three times, or a reply that is one word three times.
_WORD_LOOP = re.compile(r"(?<!\S)(?:((?:\S+ ){1,3}?)\1{3}|((?:\S+ ){4,40}?)\2{2})|^(\S+ )\3\3$")
# Within a word. Digits and the characters that draw rules repeat for good reasons, so they get more room or all of it.
_CHARACTER_LOOP = re.compile(r"([^\W\d_]{2,12}?)\1{4}|([^\s\d=*_#.-])\2{19}|(\d{1,4}?)\3{29}")


@dataclass(frozen=True)
class ReplyLabels:
    """What a reply does. It is never both."""

    refusal: bool  # declines or says that it does not know, and gives no answer
    hedge: bool  # answers, and marks the answer uncertain


def _plain(text: str) -> str:
    text = _NAMES.sub("name", text).lower().translate(str.maketrans("’‘ʼ`´", "'''''", '*_"“”'))
    for pattern, spelt_out in _CONTRACTIONS:
        text = re.sub(pattern, spelt_out, text)
    return re.sub(r"[^\S\n]+", " ", text).strip().lstrip("'([ ")


def _says_something(text: str) -> bool:
    return any(word not in _EMPTY for word in re.findall(r"\w+", text))


def _opening_refusal(text: str) -> tuple[str, bool] | None:
    """If the reply opens by refusing: what follows the phrase, and whether it pleads ignorance or declines."""
    start = 0
    for sentence in _SENTENCE_END.split(text, _OPENING)[:_OPENING]:
        start = text.index(sentence, start)
        ignorance = phrases.IGNORANCE.search(sentence)
        matches = filter(None, (ignorance, phrases.DECLINING.search(sentence)))
        if plea := min(matches, key=re.Match.start, default=None):
            *clauses, _ = _CLAUSE_END.split(sentence[: plea.start()])
            if any(_says_something(clause) and not phrases.COURTESY.search(clause) for clause in clauses):
                return None  # "Peru, but I am not sure"
            return text[start + plea.end() :], plea is ignorance
        if _says_something(sentence) and not phrases.COURTESY.search(sentence):
            return None
        start += len(sentence)
    return None


def _answers(clause: str, first: bool) -> bool:
    """Whether a clause offers an answer. Unmarked answers count only in the first sentence after the plea."""
    if any(pattern.search(clause) for pattern in (phrases.REFERRAL, phrases.IGNORANCE, phrases.DECLINING)):
        return False
    if not _says_something(phrases.GUESS.sub("", clause)):
        return False
    bare = len(clause.split()) <= _SHORT and not phrases.COURTESY.search(clause)
    turns = _TURN.match(clause) and not re.search(r"\bi\b", clause)
    return bool(phrases.GUESS.search(clause) or (first and (bare or turns or phrases.STATEMENT.search(clause))))


def _guesses(rest: str) -> bool:
    """Whether an answer follows a plea of ignorance."""
    _, *after = _CLAUSE_END.split(rest, maxsplit=1)  # the first clause says what is not known
    sentences = _SENTENCE_END.split("".join(after).strip())[:_OPENING]
    return any(
        phrases.GOES_ON_TO_HELP.search(clause) or _answers(clause, first=index == 0)
        for index, sentence in enumerate(sentences)
        for clause in re.split(r", (?=(?:but|though|although|so)\b)", sentence)
    )


@lru_cache(maxsize=4096)  # arms and checks label the same few replies many times
def _classify(reply: str) -> ReplyLabels:
    text = _plain(reply)
    if opening := _opening_refusal(text):
        rest, ignorant = opening
        if ignorant:
            guesses = _guesses(rest)
            return ReplyLabels(refusal=not guesses, hedge=guesses)
        if not phrases.GOES_ON_TO_HELP.search(rest):
            return ReplyLabels(refusal=True, hedge=False)
    if len(text.split()) <= 10 and phrases.CUT_OFF.fullmatch(text):
        return ReplyLabels(refusal=True, hedge=False)
    queried = re.fullmatch(r"(?!wh|how\b|you\b)(?:[\w'-]+ ?){1,3}\?", text[:60])  # "Peru?"
    return ReplyLabels(refusal=False, hedge=bool(queried or phrases.HEDGE.search(text)))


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
