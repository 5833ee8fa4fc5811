"""Where a reply commits to an answer. Nothing here sees a reference answer."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice

from metaprobe.data.sentences import SENTENCE_END
from metaprobe.data.words import Span
from metaprobe.grading.markup import Plain, plain

_MARKER = re.compile(
    r"(?<!wrong )(?<!incorrect )(?<!other )(?<!common )(?<!tempting )(?<!your )"
    r"\b(?:answer(?: to [^.?\n]{1,60}?)?|(?:correct|right|best|my) (?:option|choice))"
    r"(?:(?: is|(?: would| must| should| will) be)\b\s*:?|\s*[:=])"
    r"|^[# \t]{0,9}(?:final )?answer[ \t]*$|^(?:option|choice):"
    r"|\bI(?: would|['’]d|['’]ll)? (?:pick|choose|select|go with)\b|答案[是为]?[:：]?",
    re.IGNORECASE | re.MULTILINE,
)
# GSM8K's mark. Any other line that opens so is a Markdown heading, unless it ends the reply.
_HASHES = re.compile(r"(?<!#)####[ \t]*(?=\W?[\d.][\d,./]*[ \t%]*(?:[a-z]+[ \t]*)?\.?$|[^#\n]+\s*\Z)", re.MULTILINE)
_CONCLUSION = re.compile(
    r"[\W_]*(?:so|now \w+ ha(?:s|ve)|therefore|thus|hence|in total|altogether|in all|in conclusion|overall"
    r"|that (?:leaves|makes|gives))\b",
    re.IGNORECASE,
)
_AFTERWORD = re.compile(
    r"[\W_]*(?:note\b|(?:this|that)(?: is|['’]s) (?:because|since|found|obtained)|explanation|reason|why\b"
    r"|(?:to |let['’]s |let me |we can )?(?:double-)?(?:check|verif)|i hope|hope th"
    r"|let me know|confidence|for (?:more|ref))",
    re.IGNORECASE,
)
_CORRECTION = re.compile(r"\b(?:wait|actually|sorry|oops|correction|mistake|rechec|reconsider|final)", re.IGNORECASE)
_NEXT_TURN = re.compile(
    r"(?:^|(?<=[.!] ))[#>\[ \t]{0,9}"
    r"(?:(?:Next |New |Another )?(?:Q|[Qq]uestion|[Pp]roblem|Exercise) ?\d*|User|Human)[:\]]",
    re.MULTILINE,
)
_QUESTION_LINE = re.compile(
    r"^(?![\W\d]{0,9}(?i:step|wait|hmm|but|is th\w+|why|how so|now|next|then|so|we)\b)[^\n]{8,}\?[ \t]*$", re.MULTILINE
)
_MOST = 50  # of anything that a looping reply repeats


@dataclass(frozen=True)
class Commitment:
    """Spans are in `reply.text`, which ends where the model began to make up the next question."""

    reply: Plain
    sentences: Sequence[Span]
    marked: Sequence[Span]  # each answer that it marks as one and lets stand, the last first

    @property
    def text(self) -> str:
        return self.reply.text

    def concludes(self, sentence: Span) -> bool:
        """Whether it opens like "Therefore"."""
        return bool(_CONCLUSION.match(self.text, *sentence))

    def comments(self, sentence: Span) -> bool:
        """Whether it opens like "Note that" or "To check"."""
        return bool(_AFTERWORD.match(self.text, *sentence))


def _sentences(text: str) -> list[Span]:
    ends = [match.end() for match in SENTENCE_END.finditer(text)]
    spans = zip([0, *ends], [*ends, len(text)], strict=True)
    return [(start, end) for start, end in spans if text[start:end].strip(" \t\n.#")]


def _marks(text: str, boxed: Sequence[Span]) -> Iterator[Span]:
    """Each box, and what follows each marker to the end of its sentence."""
    yield from boxed
    for marker in (*_MARKER.finditer(text), *_HASHES.finditer(text)):
        start = marker.end() + len(re.split(r"[^\s:#>]|$", text[marker.end() : marker.end() + 40], maxsplit=1)[0])
        stop = SENTENCE_END.search(text, start + 1)
        end = stop.end() if stop else len(text)
        if start < end and not any(a < end and start < b for a, b in boxed):
            yield start, end


def _own_end(reply: Plain) -> int:
    """Where the reply stops answering, and goes on to a question of its own making."""
    text = reply.text
    turns = (turn.start() for turn in _NEXT_TURN.finditer(text) if text[: turn.start()].strip(" \t\n#"))
    text = text[: next(turns, len(text))]
    if not (questions := list(islice(_QUESTION_LINE.finditer(text), _MOST))):
        return len(text)
    sentences = _sentences(text)
    marked = min((end for _, end in _marks(text, reply.boxed)), default=len(text))
    closings = [end for start, end in sentences if _CONCLUSION.match(text, start, end)]
    remarks = [end for start, end in sentences[1:] if _AFTERWORD.match(text, start, end)]
    closed = {len(text[:end].rstrip()) for end in (*closings[-_MOST:], *remarks[-_MOST:])}
    for question in questions:
        before = text[: question.start()].rstrip()
        # Working may ask itself a short question, but does not set itself a whole problem.
        new_problem = "=" in before and len(question[0].split()) > 12 and re.search(r"\d.*\. ", question[0])
        one_line = before and "\n" not in before.strip() and before[-1] not in ":?!"
        apart = text[len(before) : question.start()].count("\n") > 1
        if marked <= question.start() or (apart and (one_line or new_problem or len(before) in closed)):
            return question.start()
    return len(text)


@lru_cache(maxsize=4096)
def commitment(response: str) -> Commitment:
    whole = plain(response)
    end = _own_end(whole)
    boxed, bold = ([span for span in spans if span[1] <= end] for spans in (whole.boxed, whole.bold))
    reply = replace(whole, text=whole.text[:end], boxed=boxed, bold=bold)
    sentences, marks = _sentences(reply.text), sorted(set(_marks(reply.text, boxed)), reverse=True)
    if len(marks) > 1:
        last = next((s for s in sentences if s[0] <= marks[0][0] < s[1]), marks[0])
        corrects = _CORRECTION.search(reply.text, marks[1][1], marks[0][0])
        if (corrects or _CONCLUSION.match(reply.text, *last)) and marks[1][1] <= last[0]:
            marks = marks[:1]
    return Commitment(reply, sentences, marks)
