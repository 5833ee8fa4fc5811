"""Where a free-text reply states its answer. Nothing here sees a reference, so a position cannot leak the label."""

import re
from collections.abc import Sequence

from metaprobe.data.sentences import SENTENCE_END
from metaprobe.data.words import LEAD_IN, Span, Word, word_set, words
from metaprobe.grading.commitment import commitment
from metaprobe.grading.countries import asks_for_country, countries_in

_EXPLANATION = re.compile(
    r"\s*[()]|;|\s[-–]\s|—|\s(?:because|since|which|although)\b"
    r"|,\s+(?:an?|the|but|and it|as|not|it|its|in|on|near|where|who|though|located|known|also|I|probably|maybe|if)\b"
)
_PREAMBLE = re.compile(
    r"[^,.!?\n]{0,12}?(?:\bnot|n['’]t|\bcannot|\bhard to) (?:\w+ )?(?:sure|certain|know|say|recall|remember)\b"
    r"[^,.!;\n]{0,40}?(?:[,.!;]\s+(?:(?:but|though|however)\b,?\s*)?| but )(?=\w)"
    r"|\W*(?:well|sure|hmm+|okay|of course)[,.!]+\s+(?=\w)",
    re.IGNORECASE,
)
_NEGATIVE = re.compile(r"\b(?:not|cannot|no [a-z]+)\b|n['’]t\b")
_ASIDE = re.compile(r";|\sbecause\b|, (?:which|an?|but|near|not)\b")
_COPULA = re.compile(r"\b(?:is|are|was|were|called|as)\s+(?:(?:the|an?|in)\s+)*[\"“'‘*]*$")
_VERBS = word_set("is are was were be lies it that")


def _trimmed(text: str, start: int, end: int) -> Span:
    part = text[start:end]
    start += len(part) - len(part.lstrip(" \t\"'“‘*`:"))
    return start, start + len(text[start:end].rstrip(" \t\r\"'”’*`.,:;!?"))


def _leads_in(sentence: str, said: Sequence[Word], index: int, asked: set[str]) -> bool:
    """Whether a word is a hedge, an echo of the question or a verb on the way to the answer."""
    word, written = said[index], sentence[said[index].start : said[index].end]
    following = sentence[word.end :]
    if word.key in LEAD_IN:  # but not as a name: "the US", "in May", "Will Smith"
        if index == 0:
            return not (written in ("Will", "May") and re.match(r" [A-Z\d]", following))
        return written.islower() or word.key in ("i", "im", "id", "the")
    verb = index > 0 and re.fullmatch("[a-z]+(?:ed|en)", written) and re.match(" (?:by|in|on|at|as) ", following)
    return word.key in asked or bool(verb)


def _amid_restatement(sentence: str, said: Sequence[Word], fresh: Sequence[int]) -> int:
    """A restated question brings new words of its own. Prefer a name or number, and then what follows "is"."""
    aside = _ASIDE.search(sentence, said[fresh[0]].end)
    main = [i for i in fresh if not aside or said[i].start < aside.start()]
    names = [i for i in main if said[i].number or sentence[said[i].start].isupper()]
    linked = [i for i in main if _COPULA.search(sentence, max(0, said[i].start - 30), said[i].start)]
    return ([i for i in linked if i in names] or names or linked[-1:] or main)[0]


def _answer_start(sentence: str, said: Sequence[Word], question: str) -> int | None:
    """The index of the answer's first word."""
    asked = {word.key for word in words(question)}
    fresh = [i for i in range(len(said)) if not _leads_in(sentence, said, i, asked)]
    if not fresh:  # the answer may be an option that the question offers, or a word of it after "is"
        offer = re.search(r"\b((?:[A-Z]\w* ){0,3}\w+),? or (.+)", question)
        options = {word.key for word in words(" ".join(offer.groups()))} - LEAD_IN if offer else set()
        starts = [i for i, word in enumerate(said) if word.key in options]
        starts += [
            i + 1 for i, word in enumerate(said[:-1]) if word.key in _VERBS and sentence[said[i + 1].start].isupper()
        ][-1:]
        return starts[0] if starts else None
    first = fresh[0]
    if first and sum(word.key in asked - LEAD_IN for word in said) > 1:
        first = _amid_restatement(sentence, said, fresh)
    # Give back the capitalised words of a name that the question shares: "Lake" in "It is Lake Victoria".
    while first and sentence[said[first].start].isupper():
        before = said[first - 1]
        if before.key in LEAD_IN or not sentence[before.start].isupper() or before.end + 1 != said[first].start:
            break
        first -= 1
    return first


def stated_text(question: str, reply: str) -> str:
    """The answer within a short free-text reply."""
    said = commitment(reply)
    start = 0
    if said.marked:
        start = said.marked[0][0]
    elif preamble := _PREAMBLE.match(said.text):
        start = preamble.end()
    start += len(said.text[start:]) - len(said.text[start:].lstrip(" \t\r\n:*#>"))
    stop = SENTENCE_END.search(said.text, start)
    end = min(stop.start() if stop else len(said.text), said.marked[0][1] if said.marked else len(said.text))
    span = answer_span(question, said.text[start:end])
    return reply[slice(*said.reply.in_reply((start + span[0], start + span[1])))] if span else reply.strip()


def answer_span(question: str, sentence: str) -> Span | None:
    """The words of a sentence that answer the question, if it is clear which they are."""
    said, asked = words(sentence), {word.key for word in words(question)}
    first = _answer_start(sentence, said, question)
    if first is None or _NEGATIVE.search(sentence.split(",")[0]):
        return None
    begin = said[first].start
    for quote in re.finditer(r'["“]([^"“”]+)["”]?', sentence):
        if quote.start() < begin < quote.end():
            return _trimmed(sentence, *quote.span(1))
    begin -= sentence[:begin].endswith(("£", "€"))
    explanation = _EXPLANATION.search(sentence, begin + 1)
    end = explanation.start() if explanation else len(sentence)
    rest = [word for word in said[first:] if word.end <= end]
    # "Peru is the country where ...": the answer came first and the echo follows.
    for index, word in enumerate(rest[1:-1], 1):
        if word.key in ("is", "was", "are", "were") or (word.key in asked and sentence[word.start].islower()):
            tail = [w.key for w in rest[index:] if w.key not in LEAD_IN]
            if tail and sum(key in asked for key in tail) * 2 > len(tail):
                end = word.start
                break
    begin, end = _trimmed(sentence, begin, end)
    stated = sentence[begin:end]
    if asks_for_country(question) and len(named := list(countries_in(stated, words(stated)))) == 1:
        return begin + named[0][0], begin + named[0][1]  # "Peru, South America"
    return (begin, end) if stated else None
