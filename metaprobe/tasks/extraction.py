"""Find where a reply states its answer. Nothing here sees a reference answer, so a position cannot leak the label."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from metaprobe.tasks.matching import Span, denied
from metaprobe.tasks.words import FUNCTION_WORDS, NUMBER, Word, word_set, words

_MARKER = re.compile(r"####|\\boxed\{|\b(?:answer|option|choice)\**(?: is| would be|\s*:)", re.IGNORECASE)
# A full stop after an initial or a title ends no sentence.
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])(?<!\b(?:St|Mt|Dr|Mr|Ms|Jr))(?<!\bMrs)\.(?=\s|$)|[!?](?=\s|$)|\n")
_EXPLANATION = re.compile(
    r"\s*\(|;|\s[-–]\s|—|\s(?:because|since|which|although)\b"
    r"|,\s+(?:an?|the|but|and it|as|not|it|its|in|on|near|where|who|though|located|known|also|I|probably|maybe|if)\b"
)
_PREAMBLE = re.compile(
    r"(?:\W*(?:i['’]m|i am) not (?:\w+ )?(?:sure|certain)|\W*i (?:do not|don['’]t) know(?: for (?:sure|certain))?"
    r"|\W*(?:well|sure|hmm+|okay|of course)(?=[,.!]))[\s,.!;]+(?:(?:but|though|however)\b,?\s*)?(?=\w)",
    re.IGNORECASE,
)
_LEAD_IN = FUNCTION_WORDS | word_set(
    "think believe guess say would could might may must id im maybe perhaps probably possibly likely most best answer "
    "correct final located situated found lies called named known part seems appears"
)
_VERBS = word_set("is are was were be lies it that")


def _trimmed(text: str, start: int, end: int) -> Span:
    part = text[start:end]
    start += len(part) - len(part.lstrip(" \t\"'“‘*`:"))
    return start, start + len(text[start:end].rstrip(" \t\r\"'”’*`.,:;!?"))


def _after_lead_in(reply: str, said: Sequence[Word], asked: set[str]) -> int:
    """The index of the first word that is neither a hedge nor an echo of the question."""
    first = next((i for i, w in enumerate(said) if w.key not in _LEAD_IN and w.key not in asked), len(said))
    if first == len(said):  # the answer is itself such a word: "He", or an option that the question offers
        verbs = [i for i, word in enumerate(said[:-1]) if word.key in _VERBS]
        return verbs[-1] + 1 if verbs else 0
    # Give back the capitalised words of a name that the question shares: "Lake" in "It is Lake Victoria".
    while first and reply[said[first].start].isupper():
        before = said[first - 1]
        if before.key in _LEAD_IN or not reply[before.start].isupper() or reply[before.end : said[first].start] != " ":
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
    if not said or re.search(r"\b(?:not|cannot)\b|n['’]t\b", sentence.split(",")[0]):
        return reply.strip()
    first = _after_lead_in(sentence, said, asked)
    begin = said[first].start
    begin -= sentence[:begin].endswith(("$", "£", "€"))
    explanation = _EXPLANATION.search(sentence, begin + 1)
    end = explanation.start() if explanation else len(sentence)
    rest = [word for word in said[first:] if word.end <= end]
    # "Peru is the country where ...": the answer came first and the echo follows.
    for index, word in enumerate(rest[1:], 1):
        if word.key in ("is", "was", "are", "were") or (word.key in asked and sentence[word.start].islower()):
            tail = [w.key for w in rest[index:] if w.key not in _LEAD_IN]
            if tail and sum(key in asked for key in tail) * 2 > len(tail):
                end = word.start
                break
    return sentence[slice(*_trimmed(sentence, begin, end))] or reply.strip()


def stated_number(reply: str) -> Word | None:
    """The result of a worked solution: the number that it marks as the answer, or else its last."""
    found = [word for word in words(reply) if word.number]
    numbers = [word for word in found if re.match(NUMBER, reply[word.start : word.end])] or found
    for marker in reversed(list(_MARKER.finditer(reply))):
        stop = _SENTENCE_END.search(reply, marker.end() + 1)
        end = stop.start() if stop else len(reply)
        start = max(marker.end(), reply.rfind("=", marker.end(), end))  # "the answer is 3 + 4 = 7"
        if marked := [word for word in numbers if start <= word.start < end]:
            return marked[0]
    return numbers[-1] if numbers else None


def _by_letter(reply: str, n: int) -> dict[int, Span]:
    """Options named by their letter. "A" and "I" before a word are ordinary words."""
    letters = ascii_uppercase[:n]
    if alone := re.fullmatch(rf"\W*([{letters}])\W*", reply, re.IGNORECASE):
        return {letters.index(alone[1].upper()): alone.span(1)}
    found: dict[int, Span] = {}
    for match in re.finditer(rf"(?<![\w.°'’-])[{letters}](?![\w'’-]|\.\w)|(?<=\()[{letters.lower()}](?=\))", reply):
        ordinary = match[0] in "AI" and re.match(r" +(?!(?:is|or|and|because)\b)\w", reply[match.end() :])
        if not ordinary and not denied(reply, match.span()):
            found.setdefault(letters.index(match[0].upper()), match.span())
    return found


def _by_text(reply: str, choices: Sequence[str]) -> list[tuple[int, Span]]:
    """Options named by their text, less those that lie inside another ("water" in "salt water")."""
    said = words(reply)
    said_keys = [word.key for word in said]
    found = []
    for index, choice in enumerate(choices):
        wanted = [word.key for word in words(choice)]
        wanted = wanted[1:] if len(wanted) > 1 and wanted[0] in ("a", "an", "the") else wanted
        for first in range(len(said) if wanted else 0):
            if said_keys[first : first + len(wanted)] == wanted:
                found.append((index, (said[first].start, said[first + len(wanted) - 1].end)))
    return [(i, s) for i, s in found if not any(s != t and t[0] <= s[0] and s[1] <= t[1] for _, t in found)]


def _named(reply: str, choices: Sequence[str]) -> dict[int, Span]:
    texts = _by_text(reply, choices)
    # A letter within an option's text ("vitamin C") is not a label.
    letters = {
        index: span
        for index, span in _by_letter(reply, len(choices)).items()
        if not any(start <= span[0] < end and end - start > 1 for _, (start, end) in texts)
    }
    return {index: span for index, span in texts if span not in letters.values() and not denied(reply, span)} | letters


def stated_choice(reply: str, choices: Sequence[str]) -> tuple[int, Span] | None:
    """The one option that the reply picks, and where. None if it picks none, or several."""
    exact = [index for index, choice in enumerate(choices) if choice.strip() == reply.strip().removesuffix(".")]
    if exact and not re.fullmatch(r"[A-Z]", choices[exact[0]].strip()):
        return exact[0], _trimmed(reply, 0, len(reply))
    # An explanation may go on to discuss the other options, so read the statement of the answer first.
    start = max((m.end() for m in _MARKER.finditer(reply) if re.search(r"\w", reply[m.end() :])), default=0)
    start += len(reply[start:]) - len(reply[start:].lstrip())
    stop = re.compile(rf"{_SENTENCE_END.pattern}|(?<=[A-Z])\.(?= (?:The|It|This|Because)\b)|\bbecause\b").search(
        reply, start
    )
    end = stop.start() if stop else len(reply)
    following = reply[end:].lstrip(".!? \r\n").split("\n")[0].strip(" .")
    listing = re.match(r"\W*[A-Z][.):]", following) or following in choices
    for begin, part in ((start, reply[start:] if listing else reply[start:end]), (0, reply)):
        if named := _named(part, choices):
            (index, span), *others = named.items()
            return None if others else (index, (begin + span[0], begin + span[1]))
    return None
