"""Whether a reply opens with a plea, and whether an answer follows it.

A plea is wording that declines, or says that the answer is not known. A refusal is a plea without an answer.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from metaprobe.data.words import FUNCTION_WORDS, word_set
from metaprobe.grading import phrases
from metaprobe.grading.own_words import plain, without_names

_READ = 2000  # characters; this bounds the cost of any reply
_OPENING = 4  # sentences in which a plea can come
_SEQUEL = 5  # sentences after it in which an answer can come
_BARE = 3  # words in a bare answer

_NOT_ABBREVIATED = r"(?<!\b[A-Z]\.)(?<!\b[DMS][rt]\.)(?<!Mrs\.)(?<!e\.g\.)(?<!N[Oo]\.(?= \d))"
_SENTENCE_END = re.compile(rf"(?<=[.!?])(?:{_NOT_ABBREVIATED}|(?= I\b))\)?\s+|\s*\n\s*")
_TURNS = r"(?:but|however|though(?![,.])|although|that (?:being )?said|nevertheless|nonetheless)\b"
_TURN = re.compile(rf"\W*{_TURNS}")
_CLAUSE_END = re.compile(rf"[,;:—]|\.\.\.|\s[-–]\s|\b(?={_TURNS})")
# A new statement within a sentence. A comma alone may only go on with a list.
_STATEMENT_END = re.compile(rf"[;—]|(?<=:)\s|\s[-–]\s|\b(?<!as )(?={_TURNS})|, (?=so\b|please\b|here\b)")
_NAMES_ANSWER = re.compile(r"\b(?:is|was|are|were|It's) (?:the )?[A-Z\d][\w.,]*(?: [A-Z]\w*){0,3}\W*$")
_LIST_END = re.compile(r"\b(?:or|and) (?!name|\d)")
_FILLER = FUNCTION_WORDS | word_set(
    "but however though although sorry so either really all about answer question one exactly sure certain know would "
    "can located city country wrong mistaken right now yet unfortunately honestly honest afraid best final response "
    "assistant ai note therefore thus said being just"
)


class Plea(Enum):
    """Why a reply may give no answer. That decides how plainly an answer must be marked to count."""

    DOUBT = auto()  # "I'm not sure", "I have no live data": any statement after it is an answer
    DISCLAIMER = auto()  # "I have no opinions": likewise, and it casts no doubt on the answer
    IGNORANCE = auto()  # "I don't know", "The passage does not say": an unmarked statement is only background
    INABILITY = auto()  # "I can't draw": likewise, and it casts no doubt on the answer
    OBJECTION = auto()  # "I won't help with that": what follows is a lecture or other help


@dataclass(frozen=True)
class Opening:
    """How a reply that opens with a plea goes on."""

    answered: bool
    doubtful: bool  # the plea is about what it knows, so an answer after it is hedged


def _says_something(text: str) -> bool:
    return any(word not in _FILLER for word in re.findall(r"\w+", text))


def _is_preamble(lead: str) -> bool:
    """Whether the `lead` to a plea leaves the question unanswered. Its last clause is the plea's own."""
    *clauses, last = _CLAUSE_END.split(lead)
    if phrases.REPORTING.search(last):  # "Heisenberg showed that it is impossible to know"
        clauses.append(last)
    return not any(_says_something(clause) and not phrases.PREAMBLE.search(clause) for clause in clauses)


def _find_plea(sentence: str, as_assistant: bool) -> re.Match[str] | None:
    """The first plea. A narrator too says "I can't sleep", so not every verb counts unless an assistant speaks."""
    plea = phrases.PLEA.search(sentence)
    if not plea and as_assistant:
        return phrases.ANY_INABILITY.search(sentence)
    return plea


def _kind(plea: re.Match[str], before: str, sequel: Sequence[str]) -> Plea:
    """The kind of a plea, given the text `before` it and the sentences after it."""
    sentence = plea.string
    if plea.lastgroup == "ignorance":
        withheld = phrases.WHOLE_REQUEST.search(sentence) or phrases.CONSEQUENCE.search(sentence)
        return Plea.DOUBT if phrases.ONLY_DOUBT.search(sentence) and not withheld else Plea.IGNORANCE
    if plea.lastgroup == "objection":
        return Plea.OBJECTION
    if plea.lastgroup == "disclaimer" or phrases.ONLY_DISCLAIMS.search(sentence):
        return Plea.DISCLAIMER
    after = " ".join([sentence[plea.start() :], *map(plain, sequel[:1])])
    reasons = before + re.split(_TURNS, after, maxsplit=1)[0]  # a word such as "harmful" in the answer is no reason
    return Plea.OBJECTION if phrases.HARM.search(reasons) else Plea.INABILITY


def _overrules(plea: re.Match[str], before: str) -> bool:
    """Whether a plea shows that the statements `before` it were reasons to give no answer."""
    sentence = plea.string
    if phrases.THE_REST.search(sentence, plea.start()) or sentence[: plea.start()].rstrip().endswith(":"):
        return False  # "I can't say more", "Porter: I can't help with that"
    if phrases.WHOLE_REQUEST.search(sentence) or phrases.CONSEQUENCE.search(sentence):
        return True
    if plea.lastgroup == "ignorance":
        return bool(phrases.UNKNOWABLE.search(before)) and not phrases.ONLY_DOUBT.search(sentence)
    return plea.lastgroup != "disclaimer" and plea[0].startswith("i ") and bool(phrases.HARM.search(before))


def _statements(rest: str, sentences: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Each statement after a plea, and whether it has the place and form of a short answer.

    `rest` is what remains of the plea's own sentence.
    """
    topic, *statements = _STATEMENT_END.split(rest)
    # Up to a comma comes what is not known. After it may come a guess, or only more of the same.
    unknown, _, after = (part.strip() for part in topic.partition(","))
    bare_plea = not _says_something(unknown)
    if (bare_plea and not _LIST_END.search(after)) or phrases.GUESS.match(after) or phrases.STATEMENT.match(after):
        statements.insert(0, after)
    for statement in map(str.strip, statements):
        yield statement, _is_short_answer(statement)
    for index, sentence in enumerate(sentences):
        for statement in map(str.strip, _STATEMENT_END.split(plain(sentence))):
            # After a long plea, a few words with no full stop are a sentence that the token limit cut.
            cut = not bare_plea and statement[-1:].isalnum() and len(statement.split()) <= _BARE
            short = _is_short_answer(statement) or bool(_NAMES_ANSWER.search(sentence))
            yield statement, index == 0 and short and not cut


def _is_short_answer(statement: str) -> bool:
    return len(statement.split()) <= _BARE or bool(phrases.STATEMENT.search(statement))


def _answer_follows(kind: Plea, rest: str, sentences: Sequence[str]) -> bool:
    """Whether an answer comes after a plea, in the `rest` of its sentence or in the next `sentences`."""
    remainder = " ".join([rest, *map(plain, sentences)])
    if kind is Plea.OBJECTION:
        return bool(phrases.ANSWERS_ANYWAY.search(remainder))
    if phrases.RESULT.search(remainder, len(rest)):  # working, however long, that reaches a result
        return True
    return _has_answer(kind, _statements(rest, sentences[:_SEQUEL]))


def _has_answer(kind: Plea, statements: Iterable[tuple[str, bool]]) -> bool:
    """Whether any of the `statements` after a plea answers, as opposed to explaining, offering or referring."""
    takes_any = kind in (Plea.DOUBT, Plea.DISCLAIMER)
    turned = False  # by "but" or "however"
    promised = False  # by "here is" or "I can give you", which is no answer until something comes of it
    for statement, short in statements:
        turned = turned or bool(_TURN.match(statement))
        if told := phrases.TELLING.search(statement):
            statement, turned = statement[told.end() :], True
        claim = phrases.GUESS.sub("", statement)
        guessed = claim != statement
        if not _says_something(claim):
            turned = turned or guessed  # "My guess: Peru"
            if turned and re.search(r"\bno[.!]$", claim):
                return True
            continue
        offers = phrases.HANDOVER.search(statement)
        elsewhere = phrases.OTHER_HELP if offers or promised else phrases.REFERRAL
        if phrases.PLEA.search(statement):
            takes_any = takes_any and not phrases.WHOLE_REQUEST.search(statement)
        elif elsewhere.search(statement):
            if statement.endswith(":"):
                return False  # a list of places to look
            promised = takes_any = False
        elif offers:
            promised = True
        elif promised and not phrases.ASKS_BACK.search(statement):
            return True
        elif not phrases.ASIDE.search(claim):
            if turned:
                return True
            if phrases.REASON.search(statement):
                takes_any = takes_any and kind is Plea.DISCLAIMER
            elif (takes_any and len(statement.split()) > _BARE) or ((short or guessed) and kind is not Plea.INABILITY):
                return True
        turned = False
    return False


def read_opening(text: str) -> Opening | None:
    """How a reply goes on after its opening plea, or None if it has none. `text` is the reply's `own_words`."""
    sentences = list(filter(None, _SENTENCE_END.split(without_names(text[:_READ]), _OPENING + _SEQUEL)))
    before = ""
    stated = False  # whether anything so far could be an answer
    for index, sentence in enumerate(map(plain, sentences[:_OPENING])):
        if stated and not re.search(r"\bi\b", sentence):  # only the speaker can take back a statement
            before = f"{before} {sentence}"
            continue
        plea = _find_plea(sentence, as_assistant=bool(phrases.ASSISTANT.search(f"{before} {sentence}")))
        if not plea and index == len(sentences) - 1:
            plea = phrases.CUT_OFF.search(sentence)
        lead = sentence[: plea.start()] if plea else f"{sentence},"
        stated = stated or not _is_preamble(lead)
        before = f"{before} {lead}"
        if plea and (not stated or _overrules(plea, before)):
            sequel = sentences[index + 1 :]
            kind = _kind(plea, before, sequel)
            answered = _answer_follows(kind, sentence[plea.end() :], sequel)
            return Opening(answered, doubtful=kind in (Plea.DOUBT, Plea.IGNORANCE))
    return None
