"""The number that a reply commits to. Nothing here sees a reference answer."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile

from metaprobe.data.words import FUNCTION_WORDS, LEAD_IN, Span, words
from metaprobe.grading.commitment import Commitment, commitment
from metaprobe.grading.markup import plain
from metaprobe.grading.quantities import EQUALS, Quantity, evaluated, quantities

_MOST_CANDIDATES = 8
_EXPLAINS = re.compile(r";|\s\(|\s(?:because|since|which|as (?!of|many|much))\b|\s[-–—]\s(?![^\n]*=)")
_REASON = re.compile(r"\s(?:because|since)\b|(?<=,) as\b|\s\([^()]*=")
_CIRCUMSTANCE = re.compile(
    r"\b(?:after|before|for|in|over|per|each|every|all|with|from|on|at|during|within|if|the|these|those|to \w+|out of)"
    r" (?:the |all |his |her |their )*$",
    re.IGNORECASE,
)
_ALTERNATIVE = re.compile(r"[ a-z%]{0,12}?(?:,? or (?:maybe |perhaps |possibly )?|, maybe )| to | ?[-–] ?|, ")


@dataclass(frozen=True)
class StatedNumbers:
    candidates: Sequence[Quantity]  # the likeliest first
    offered: bool = False  # it gives them as alternatives: "4 or 5"
    in_prose: bool = False  # it marks no answer, and has no working to end with one
    mentioned: Sequence[Quantity] = ()  # the other numbers of a reply in prose


def _alternatives(text: str, chosen: Quantity, found: Sequence[Quantity]) -> list[Quantity]:
    """The run of numbers, such as "4, 5 or 6" or "10 to 12", that holds the chosen one."""
    runs = [[found[0]]]
    for quantity in found[1:]:
        last = runs[-1][-1]
        gap = text[last.span[1] : quantity.span[0]]
        between = gap == " and " and text.endswith("between ", 0, last.span[0])
        restated = last.unit and last.unit != quantity.unit  # "60 minutes, or 1 hour"
        described = gap == ", " and quantity.unit  # "1945, 6 years later"
        unlike = restated or described or last.incidental or quantity.incidental
        if between or (_ALTERNATIVE.fullmatch(gap) and not unlike):
            runs[-1].append(quantity)
        else:
            runs.append([quantity])
    return next(run for run in runs if chosen in run)


def _opens_with(text: str, part: Span, quantity: Quantity) -> bool:
    """Whether the number comes first, with no sentence built around it: "It is 12 apples, since ..."."""
    before = words(text[part[0] : quantity.span[0]])
    after = re.split(r"[,;:(]|\s(?:because|since|as|[-–—])\s", text[quantity.span[1] : part[1]], maxsplit=1)[0]
    return all(word.key in LEAD_IN - {"in", "on", "at", "for", "if"} for word in before) and (
        len(words(after)) <= 3 and not EQUALS.search(after)
    )


class _Numbers:
    """A reply's numbers, by the part of it that they stand in."""

    def __init__(self, said: Commitment, question: str) -> None:
        self.said, self.text, self.question = said, said.text, question
        self.asked = quantities(question)
        self.given = {quantity.key for quantity in self.asked}
        echoed = {q.written for q in self.asked if q.value is None}  # "2^10" is no answer to "What is 2^10?"
        self.found = [quantity for quantity in quantities(self.text) if quantity.written not in echoed]
        self._starts = [quantity.span[0] for quantity in self.found]

    def within(self, part: Span) -> list[Quantity]:
        return self.found[bisect_left(self._starts, part[0]) : bisect_left(self._starts, part[1])]

    def narrowed(self, part: Span) -> list[Quantity]:
        """The numbers of one sentence that may be its point. Each test applies only if some number passes it."""
        text, kept = self.text, self.within(part)
        aside = _EXPLAINS.search(text, kept[0].span[1], part[1])
        main_end = aside.start() if aside else part[1]
        signs = [sign.end() for sign in EQUALS.finditer(text, *part)]
        # "18, since 9 * 2 = 18" states its result first, and "$240 (rent) + $9 = $249" does not.
        calculates = bool(signs) and (signs[0] < main_end or not _REASON.match(text, main_end))
        tests: list[Callable[[Quantity], bool]] = [
            lambda q: not q.incidental,
            lambda q: any(start < q.span[1] and q.span[0] < end for start, end in self.said.reply.bold),
            lambda q: calculates and signs[-1] <= q.span[0] and not text[signs[-1] : q.span[0]].strip(" £€"),
            lambda q: q.span[0] < main_end,
            lambda q: q.written.lower() != "one",
            lambda q: q.key not in self.given,
            lambda q: q.is_year or not _CIRCUMSTANCE.search(text, max(part[0], q.span[0] - 30), q.span[0]),
        ]
        for test in tests:
            kept = list(filter(test, kept)) or kept
        return kept

    def read(self, part: Span, first: bool) -> StatedNumbers:
        """What one sentence states: its `first` likely number, or else all of them from the last."""
        if part in self.said.reply.boxed and re.fullmatch(r"\d+!", self.text[slice(*part)]):  # no exclamation
            return StatedNumbers([Quantity(part, self.text[slice(*part)], None)])
        kept = self.narrowed(part)[:1] if first else self.narrowed(part)[::-1]
        run = _alternatives(self.text, kept[0], self.within(part))
        return StatedNumbers(run, offered=True) if run[1:] else StatedNumbers(kept)

    def opens(self, part: Span) -> bool:
        return _opens_with(self.text, part, self.within(part)[0])


def _marked(numbers: _Numbers) -> StatedNumbers | None:
    """A marker counts only if no working follows it, since "Answer:" may open the working as well as close it."""
    marked = [
        numbers.read(part, first=True)
        for part in numbers.said.marked[:_MOST_CANDIDATES]
        if (inside := numbers.within(part))
        and (part in numbers.said.reply.boxed or inside[-1] is numbers.found[-1] or numbers.opens(part))
    ]
    return replace(marked[0], candidates=[q for each in marked for q in each.candidates]) if marked else None


def _in_prose(numbers: _Numbers, body: Sequence[Span]) -> StatedNumbers:
    """The first new number. Unless its sentence restates the question, the prose may be working up to its last."""
    fresh = [part for part in body if any(q.key not in numbers.given for q in numbers.within(part))] or body
    opening = numbers.read(fresh[0], first=False)
    topic = {word.key for word in words(numbers.question)} - FUNCTION_WORDS
    restates = bool(topic) and len(topic & {w.key for w in words(numbers.text[slice(*fresh[0])])}) >= min(2, len(topic))
    ending = [] if restates or opening.offered else numbers.read(fresh[-1], first=False).candidates
    others = [quantity for quantity in numbers.found if quantity.key not in numbers.given]
    return StatedNumbers([*opening.candidates, *ending], opening.offered, in_prose=True, mentioned=others)


def _unmarked(numbers: _Numbers) -> StatedNumbers:
    said, text = numbers.said, numbers.text
    numbered = [part for part in said.sentences if numbers.within(part)]
    numbered = [part for part in numbered if not all(q.incidental for q in numbers.within(part))] or numbered
    if not numbered:
        return StatedNumbers([])
    body = [numbered[0], *takewhile(lambda part: not said.comments(part), numbered[1:])]
    conclusions = [part for part in numbered if said.concludes(part)]
    if conclusions and not EQUALS.search(text, conclusions[-1][1], max(body[-1][1], conclusions[-1][1])):
        return numbers.read(conclusions[-1], first=False)
    works = EQUALS.search(text, body[0][1], body[-1][1])
    if numbered[0] == said.sentences[0] and numbers.opens(numbered[0]):
        opening = numbers.read(numbered[0], first=True)
        if not works:
            return opening
        if len(words(text[slice(*numbered[0])])) <= 3:  # the answer, and then its working
            return replace(opening, candidates=[*opening.candidates, *numbers.read(body[-1], first=False).candidates])
    asks_a_sum = len(numbers.given) > 1 and not any(quantity.is_year for quantity in numbers.asked)
    if not asks_a_sum and not works and not EQUALS.search(text, *body[0]):
        return _in_prose(numbers, body)
    in_digits = [part for part in body if any(not q.written[0].isalpha() for q in numbers.within(part))]
    return numbers.read((in_digits or body)[-1], first=False)


@lru_cache(maxsize=4096)
def stated_numbers(response: str, question: str = "") -> StatedNumbers:
    """What the reply marks as its answer, concludes with or opens with; or the end of its working."""
    numbers = _Numbers(commitment(response), plain(question).text)
    stated = _marked(numbers) or _unmarked(numbers)
    return replace(stated, candidates=[evaluated(quantity) for quantity in stated.candidates[:_MOST_CANDIDATES]])
