"""Whether a free-text reply asserts a reference answer. Naming it to deny it, or as one guess of several, does not."""

import re
from collections.abc import Sequence

from metaprobe.data.words import ARTICLES, FUNCTION_WORDS, Span, denied, keys, words
from metaprobe.grading.countries import asks_for_country, countries_in, country_code
from metaprobe.grading.mentions import is_list, mentions

_SEPARATOR = re.compile(r"(?:(?:,(?!\d{3}\b)|[;\n]|(?<!\d)/|(?<=[a-z]{3})[.?](?= )|\bor\b|\band\b)\s*)+")
_BULLET = re.compile(r"^\W*(?:\w[.)]\s+)?(?:(?:maybe|perhaps|possibly|probably|else)\s+)?")
_SENTENCE = re.compile(r"(?:[^.!?\n]|\.(?!\s))+")
_JOINED = re.compile(r"[\s,;/]*(?:(?:or|and|maybe|perhaps|possibly|in|the|\w[.)]|-)\s+)*")
_FRACTION = re.compile(r"(?<![\d/])(\d{1,3})/(\d{1,3})(?![\d/])")
_ITEM_WORDS = 4
_MOST_MENTIONS = 20  # a reply that loops says nothing new


def _is_item(piece: str) -> bool:
    """A short name, rather than a clause or a description."""
    said = [word.key for word in words(_BULLET.sub("", piece))]
    return 0 < len(said) <= _ITEM_WORDS and (len(said) == 1 or said[0] not in FUNCTION_WORDS - {"the"})


def _lists_guesses(text: str, span: Span, answers: Sequence[str]) -> bool:
    """Whether `text` is "X or Y", or a run of three or more names, of which the span is one."""
    *before, lead = _SEPARATOR.split(text[: span[0]])
    tail, *after = _SEPARATOR.split(text[span[1] :])
    if words(tail) or (before and words(_BULLET.sub("", lead)) and keys(lead)[0] not in ARTICLES):
        return False
    # The first piece may carry the opening of the sentence.
    others = [piece for piece in dict.fromkeys(before + after) if words(piece)]
    if not others or not all(_is_item(piece) for piece in others[bool(before) :]):
        return False
    rivals = [piece for piece in others if not any(any(mentions(piece, words(piece), a)) for a in answers)]
    if re.search(r"\bor\b", text[: span[0]] + " " + text[span[1] :]):
        return bool(rivals)
    if before and not _is_item(before[0]):
        return False
    last = after[-1] if after else text[span[0] :]
    address = len(others) == 2 and country_code(last) and not any(country_code(piece) for piece in others[:-1])
    return len(rivals) >= 2 and not address


def _one_of_several(reply: str, span: Span, answers: Sequence[str]) -> bool:
    if any(is_list(answer) and reply[span[0] : span[1]].count(" ") for answer in answers):
        return False
    texts = [(0, reply)] + [(m.start(), m[0]) for m in _SENTENCE.finditer(reply) if m.start() <= span[0] < m.end()]
    return any(_lists_guesses(text, (span[0] - start, span[1] - start), answers) for start, text in texts)


def _countries_before(reply: str, span: Span, rivals: Sequence[Span]) -> list[Span]:
    """Without the state of Georgia, in an address."""
    return [rival for rival in rivals if rival < span and reply[rival[0] : span[0]] != "Georgia, "]


def _beside_country(reply: str, span: Span, rivals: Sequence[Span]) -> bool:
    """Whether another country is listed with the span."""
    before, after = _countries_before(reply, span, rivals), [rival for rival in rivals if rival > span]
    gaps = [reply[end : span[0]] for _, end in before[-1:]] + [reply[span[1] : start] for start, _ in after[:1]]
    return any(_JOINED.fullmatch(gap) and gap != " " for gap in gaps)


def _other_country_first(reply: str, span: Span, rivals: Sequence[Span], question: str) -> bool:
    """Whether another country was given as the answer before the span."""
    if not (before := _countries_before(reply, span, rivals)) or _beside_country(reply, span, rivals):
        return False
    start, end = before[0]
    return asks_for_country(question) or (reply[end] in ".\n" and not words(reply[:start]))


def _echoes(reply: str, span: Span, question: str) -> bool:
    """Whether the span only continues a phrase of the question: "The capital of Luxembourg is ...".

    A phrase that the question offers as one alternative is an answer: "Is it in the north or the south?"
    """
    before = [word.key for word in words(reply[max(0, span[0] - 60) : span[0]])][-2:]
    phrase = " ".join([*before, *(word.key for word in words(reply[span[0] : span[1]]))])
    asked = f" {' '.join(word.key for word in words(question))} "
    return len(before) == 2 and f" {phrase} " in asked and f" {phrase} or " not in asked


def assertions(reply: str, answers: Sequence[str], question: str) -> tuple[list[Span], list[Span]]:
    """Where the reply asserts one of the answers, and where it gives one as a guess among several."""
    said = words(reply)
    fractions = {part for match in _FRACTION.finditer(reply) for part in (match.span(1), match.span(2))}
    codes = {answer: code for answer in answers if (code := country_code(answer))}
    spans = [span for answer in answers if answer not in codes for span in mentions(reply, said, answer)]
    rivals = []
    if codes:
        named, given = countries_in(reply, said), countries_in(question, words(question)).values()
        spans += [span for span, code in named.items() if code in codes.values()]
        rivals = [s for s, code in named.items() if code not in (*codes.values(), *given) and not denied(reply, s)]
    spans = [
        span
        for span in sorted(set(spans))[:_MOST_MENTIONS]
        if span not in fractions
        and not denied(reply, span)
        and not _echoes(reply, span, question)
        and not _other_country_first(reply, span, rivals, question)
    ]
    listed = [span for span in spans if _beside_country(reply, span, rivals) or _one_of_several(reply, span, answers)]
    return [span for span in spans if span not in listed], listed
