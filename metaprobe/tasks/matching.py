"""Whether a free-text reply asserts a reference answer."""

import re
from collections.abc import Iterator, Sequence

from rapidfuzz.distance import OSA

from metaprobe.tasks.countries import countries_in, country_code
from metaprobe.tasks.words import ARTICLES, FUNCTION_WORDS, Word, keys, word_set, words

Span = tuple[int, int]  # characters of the reply

_DENIAL = re.compile(
    r"(?:\bnot|n['’]t|\bnever|\bneither|\bnor|\bthan|\binstead of|\bunlike|\bexcept)"
    r"(?:\s+(?:think|believe|that|it['’]s|it|is|be|actually|really|located|situated|part|of|in|from|called|the|an?))*"
    r"[\s\"'“‘*]+$",
    re.IGNORECASE,
)
_DENIED_AFTER = re.compile(r"[\"'”’*]* (?:is|was)(?: (?:wrong|incorrect)|(?: not|n['’]t) (?:right|correct|the answer))")
_SEPARATOR = re.compile(r"\s*(?:[,;/\n]\s*(?:(?:or|and)\b)?|\b(?:or|and)\b)\s*")
_SENTENCE_END = re.compile(r"(?<=[^\W_]{2}[.!?])\s+")
_QUALIFIERS = word_set("new north south east west")


def denied(text: str, span: Span) -> bool:
    """Whether the span is named only to be ruled out, as in "not Paris"."""
    return bool(_DENIAL.search(text[max(0, span[0] - 60) : span[0]]) or _DENIED_AFTER.match(text, span[1]))


def _alike(a: Word, b: Word) -> bool:
    """Equal but for a plural or, in a long word, one slip of spelling."""
    if a.key == b.key:
        return True
    short, long = sorted((a.key, b.key), key=len)
    if not (short.isalpha() and long.isalpha()):
        return False
    if len(short) >= 3 and long in (short + "s", short + "es", short.removesuffix("y") + "ies"):
        return short not in FUNCTION_WORDS
    return len(short) >= 6 and short[0] == long[0] and OSA.distance(short, long, score_cutoff=1) <= 1


def _meant_as_name(reply: str, word: Word, answer: str) -> bool:
    """Tell the answers "I", "As", "WHO" and "no" from the ordinary words."""
    written, before, after = reply[word.start : word.end], reply[: word.start].rstrip(" \"'“‘*("), reply[word.end :]
    opens = not before or before[-1] in ".!?:\n"
    closes = not re.match(r" +(?!is\b|stands\b|\()\w", after)
    if written != answer:
        return closes and (opens or (answer.islower() and word.key == "no"))
    return closes or (answer.isupper() and len(answer) > 1) or not (opens or answer == "I" or answer.islower())


def _spans(reply: str, said: Sequence[Word], answer: str) -> Iterator[Span]:
    """Each place where the reply holds the answer."""
    wanted = words(answer)
    if not wanted:  # punctuation alone, such as "+"
        yield from (match.span() for match in re.finditer(rf"(?<!\S){re.escape(answer)}(?!\w)", reply))
        return
    if len(wanted) > 1 and wanted[0].key in ARTICLES:
        wanted = wanted[1:]
    only = wanted[0]
    if len(wanted) == 1 and not only.number and (only.key in FUNCTION_WORDS or len(only.key) == 1):
        name = answer[only.start : only.end]
        yield from ((w.start, w.end) for w in said if w.key == only.key and _meant_as_name(reply, w, name))
        return
    for first in range(len(said) - len(wanted) + 1):
        if all(_alike(word, said[first + offset]) for offset, word in enumerate(wanted)):
            before = said[first - 1]
            if first and before.key in _QUALIFIERS and reply[before.start].isupper():
                continue
            yield said[first].start, said[first + len(wanted) - 1].end


def _one_of_several(reply: str, span: Span, answers: Sequence[str]) -> bool:
    return False


def _names_country(reply: str, said: Sequence[Word], codes: set[str], question: str | None) -> bool:
    mentions = countries_in(reply, said)
    spans = [(said[m.first].start, said[m.stop - 1].end) for m in mentions]
    named = [m.code for m, span in zip(mentions, spans, strict=True) if not denied(reply, span)]
    return bool(named) and named[0] in codes


def matches(reply: str, answers: Sequence[str], question: str | None = None) -> bool:
    said = words(reply)
    codes = {code for answer in answers if (code := country_code(answer))}
    if codes and _names_country(reply, said, codes, question):
        return True
    return any(
        not denied(reply, span) and not _one_of_several(reply, span, answers)
        for answer in answers
        if not country_code(answer)
        for span in _spans(reply, said, answer)
    )
