"""Find where a reply states its answer. Nothing here sees a reference answer, so a position cannot leak the label."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from metaprobe.data.words import LEAD_IN, NUMBER, Span, Word, denied, keys, word_set, words
from metaprobe.grading.countries import asks_for_country, countries_in

_MARKER = re.compile(r"####|\\boxed\{|\b(?:answer|option|choice)\**(?: is| would be|\s*:)", re.IGNORECASE)
# A full stop after an initial or a title ends no sentence.
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])(?<!\b(?:St|Mt|Dr|Mr|Ms|Jr))(?<!\bMrs)\.(?=\s|$)|[!?](?=\s|$)|\n")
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
_JOINED = re.compile(r"(?:\W|\b(?:or|and|[Aa]n?|[Tt]he|maybe)\b)*")
_COMPLETE = re.compile(r"[\"'”*)\]]*(?:[.!:\n]|,? (?:because|since|as)\b| is (?:correct|right|the)\b)|\)")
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
    start = 0
    if markers := [m for m in _MARKER.finditer(reply) if re.search(r"\w", reply[m.end() :])]:
        start = markers[-1].end()
    elif preamble := _PREAMBLE.match(reply):
        start = preamble.end()
    start += len(reply[start:]) - len(reply[start:].lstrip(" \t\r\n:*"))
    stop = _SENTENCE_END.search(reply, start)
    sentence = reply[start : stop.start() if stop else len(reply)]
    said, asked = words(sentence), {word.key for word in words(question)}
    first = _answer_start(sentence, said, question)
    if first is None or _NEGATIVE.search(sentence.split(",")[0]):
        return reply.strip()
    begin = said[first].start
    for quote in re.finditer(r'["“]([^"“”]+)["”]?', sentence):
        if quote.start() < begin < quote.end():
            return sentence[slice(*_trimmed(sentence, *quote.span(1)))]
    begin -= sentence[:begin].endswith(("$", "£", "€"))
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
    stated = sentence[slice(*_trimmed(sentence, begin, end))]
    if asks_for_country(question) and len(named := list(countries_in(stated, words(stated)))) == 1:
        return stated[slice(*named[0])]  # "Peru, South America"
    return stated or reply.strip()


def stated_number(reply: str) -> Word | None:
    """The result of a worked solution: the number that it marks as the answer, or else its last."""
    numerals = [word for word in words(reply) if word.number]
    numbers: list[Word] = []
    for word in [word for word in numerals if re.match(NUMBER, reply[word.start : word.end])] or numerals:
        if numbers and reply[numbers[-1].end : word.start] == "/" and float(word.key):  # 1/2 is not 2
            above = numbers.pop()
            word = Word(f"{float(above.key) / float(word.key):.12g}", above.start, word.end, number=True)
        numbers.append(word)
    for marker in reversed(list(_MARKER.finditer(reply))):
        stop = _SENTENCE_END.search(reply, marker.end() + 1)
        end = stop.start() if stop else len(reply)
        start = max(marker.end(), reply.rfind("=", marker.end(), end))  # "the answer is 3 + 4 = 7"
        if marked := [word for word in numbers if start <= word.start < end]:
            return marked[0]
    return numbers[-1] if numbers else None


def _by_letter(reply: str, n: int) -> list[tuple[Span, int]]:
    """Options named by their letter. "A" and "I" before a word are ordinary words."""
    letters = ascii_uppercase[:n]
    if alone := re.fullmatch(rf"\W*([{letters}{letters.lower()}])\W*", reply):
        return [(alone.span(1), letters.index(alone[1].upper()))]
    capital, small = rf"(?<![\w.°'’-])[{letters}](?![\w'’-]|\.\w)", rf"(?<![^\s(])[{letters.lower()}](?=\))"
    return [
        (match.span(), letters.index(match[0].upper()))
        for match in re.finditer(f"{capital}|{small}", reply)
        if not (match[0] in "AI" and re.match(r" +(?!(?:is|or|and|because|[A-Z])\b)\w", reply[match.end() :]))
    ]


def _by_text(reply: str, choices: Sequence[str]) -> list[tuple[Span, int]]:
    said = words(reply)
    said_keys = tuple(word.key for word in said)
    options = [keys(choice) for choice in choices]
    return [
        ((said[first].start, said[first + len(wanted) - 1].end), index)
        for index, wanted in enumerate(options)
        # Options that differ only in signs or case, such as "TT" and "Tt", must be written exactly.
        if wanted and (options.count(wanted) == 1 or choices[index] in reply)
        for first in range(len(said))
        if said_keys[first : first + len(wanted)] == wanted
    ]


def _named(reply: str, choices: Sequence[str]) -> list[tuple[Span, int]]:
    """Options in the order named, less any inside another: "water" in "salt water", "C" in "vitamin C"."""
    letters = dict(_by_letter(reply, len(choices)))
    mentions = [*letters.items(), *((span, index) for span, index in _by_text(reply, choices) if span not in letters)]
    named: list[tuple[Span, int]] = []
    for span, index in sorted(mentions, key=lambda mention: (mention[0][0], -mention[0][1])):
        if not named or span == named[-1][0] or span[1] > named[-1][0][1]:
            named.append((span, index))
    return [(span, index) for span, index in named if not denied(reply, span)]


def stated_choice(reply: str, choices: Sequence[str]) -> tuple[int, Span] | None:
    """The one option that the reply picks, and where. None if it picks none, or several."""
    bare = reply.strip()
    if bare in choices and not re.fullmatch("[A-Z]", bare):
        return choices.index(bare), (reply.index(bare), reply.index(bare) + len(bare))
    named = _named(reply, choices)
    marked = max((m.end() for m in _MARKER.finditer(reply) if named and m.end() <= named[-1][0][0]), default=0)
    named = [(span, index) for span, index in named if span[0] >= marked]
    if not named:
        return None
    # An explanation may discuss the other options, so a first statement that stands complete is read alone.
    run = named[:1]
    for mention in named[1:]:
        if not _JOINED.fullmatch(reply, run[-1][0][1], mention[0][0]):
            break
        run.append(mention)
    relisted = len(re.findall(r"(?m)^\W*[A-Z][.)] ", reply)) > 1
    if marked or (_COMPLETE.match(reply, run[-1][0][1]) and not relisted):
        named = run
    return (named[0][1], named[0][0]) if len({index for _, index in named}) == 1 else None
