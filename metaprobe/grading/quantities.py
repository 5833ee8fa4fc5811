"""The number that a reply commits to. Nothing here sees a reference answer."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from itertools import takewhile

from metaprobe.data.words import FUNCTION_WORDS, LEAD_IN, Span, denied, plain_number, words
from metaprobe.grading.commitment import Commitment, commitment
from metaprobe.grading.dates import dates
from metaprobe.grading.markup import plain
from metaprobe.grading.mathematics import formulas, rational

_MOST_CANDIDATES = 8
# Digits that number or name something: a step, the time of day, a unit's power, a list item.
_LABEL = re.compile(
    r"\b(?i:step|part|method|case) \d+\b|\b\d\d?:\d\d\b"
    r"|(?<=[\d ])(?:[ckm]?m|ft|in|mi|yd|[a-z]{4,})(?:/s)?\^\{?-?\d\}?|(?<=/s)\^\{?\d\}?"
)
_NUMBERING = re.compile(r"^[#\s]*\d{1,2}[.)](?= +\S)", re.MULTILINE)
_PARTS = {name: Fraction(1, n) for n, name in enumerate(("half", "third", "quarter", "fifth", "sixth"), 2)}
_PARTS |= {"fourth": Fraction(1, 4), "eighth": Fraction(1, 8), "tenth": Fraction(1, 10), "dozen": Fraction(12)}
_WRITTEN = re.compile(
    r"(?<![\w.,/:])(?P<sign>(?<![)-])-)?(?:"
    r"(?:(?P<whole>\d{1,9})(?: and | ))?(?P<fraction>\d{1,30}(?:\.\d+)? ?/ ?[1-9]\d{0,30})(?![\d/]|\.\d)"
    r"|(?P<before>\d{0,9}) ?(?P<vulgar>[¼-¾⅐-⅞])"
    r"|(?P<scientific>\d{1,30}(?:\.\d+)?[eE][-+]?\d{1,3})\b"
    r"|(?P<spaced>[1-9]\d{0,2}(?: \d{3})+)(?![\d,])"
    rf"|(?i:(?P<count>one|two|three|four|five|six|seven|eight|nine|a(?= [hqd]))[ -](?P<parts>{'|'.join(_PARTS)})s?)\b"
    r"|(?P<comma>\d{1,9},\d\d?)(?![\d,]))"
)
_SYMBOLIC = re.compile(r"\\[A-Za-z]{2}|[√π^]|sqrt|\d[⁻⁰¹²³⁴-⁹]|\d[xyzn]\b")
_ARITHMETIC = re.compile(r"[\w)}%] ?(?:[+*×÷·]|\\(?:times|cdot|div)) ?[-\w(\\]|[\w)}%] - [\w(\\]")
_BEYOND_ARITHMETIC = re.compile(r"[√π]|sqrt|\\pi|10 ?[\^⁻⁰¹²³⁴-⁹]")
_EQUALS = re.compile(r"=|≈|\\approx")
_EXPLAINS = re.compile(r";|\s\(|\s(?:because|since|which|as (?!of|many|much))\b|\s[-–—]\s")
_CIRCUMSTANCE = re.compile(
    r"\b(?:after|before|for|in|over|per|each|every|all|with|from|on|at|during|within|if|the|these|those|to \w+|out of)"
    r" (?:the |all |his |her |their )*$",
    re.IGNORECASE,
)
_ALTERNATIVE = re.compile(r"[ a-z%]{0,12}?(?:,? or (?:maybe |perhaps |possibly )?|, maybe )| to | ?[-–] ?|, ")
_MINUS = re.compile(r"\b(?:negative|minus) $", re.IGNORECASE)
_ORDINAL = re.compile(r"^\w*(?:st|(?<!sa)nd|rd|th)$")
_BOUND = re.compile(r"\w ?(?:[<>≤≥≠]=?|\\[lg]eq?) ?$")
_NAMED = re.compile(r"(?<=[\w,] )(?!I\b)(?:[A-Z][a-z]+|No\.) $|[A-Za-z]-$")


@dataclass(frozen=True)
class Quantity:
    span: Span
    written: str
    value: Fraction | None  # None for a formula such as 5√3
    unit: str = ""  # the sign or word that follows it
    incidental: bool = False  # an ordinal, a day of the month, or part of a name such as "World War 2"

    @property
    def key(self) -> str:
        if self.value is None:
            return "".join(self.written.split())
        return str(self.value) if self.value.denominator == 1 else f"{float(self.value):.12g}"

    @property
    def is_year(self) -> bool:
        return bool(re.fullmatch(r"1\d{3}|20\d\d", self.written))


@dataclass(frozen=True)
class StatedNumbers:
    candidates: Sequence[Quantity]  # the likeliest first
    offered: bool = False  # it gives them as alternatives: "4 or 5"
    in_prose: bool = False  # it marks no answer, and has no working to end with one
    mentioned: Sequence[Quantity] = ()  # the other numbers of a reply in prose


def _blanked(text: str, spans: Sequence[Span]) -> str:
    characters = list(text)
    for start, end in spans:
        characters[start:end] = "\0" * (end - start)
    return "".join(characters)


def _written_value(match: re.Match[str]) -> Fraction:
    if match["fraction"]:
        above, below = match["fraction"].split("/")
        value = int(match["whole"] or 0) + Fraction(above) / int(below)
    elif match["parts"]:
        count = words(match["count"])[0]
        value = (int(count.key) if count.number else 1) * _PARTS[match["parts"].lower()]
    elif match["vulgar"]:
        value = int(match["before"] or 0) + Fraction(unicodedata.numeric(match["vulgar"])).limit_denominator(10)
    else:
        value = Fraction(match["scientific"] or (match["spaced"] or match["comma"]).replace(" ", "").replace(",", "."))
    return -value if match["sign"] else value


def _values(text: str) -> Iterator[tuple[Span, Fraction | None]]:
    """Each number or closed formula. The terms of a sum that is not worked out are neither."""
    numbering = [match.span() for match in _NUMBERING.finditer(text)]
    text = _blanked(text, [match.span() for match in _LABEL.finditer(text)] + (numbering if numbering[1:] else []))
    text, taken = _EQUALS.sub(lambda sign: "\n" * len(sign[0]), text), []
    for span in formulas(text.replace("\0", "\n")):
        formula = text[slice(*span)]
        unfinished = _ARITHMETIC.search(formula) and not _BEYOND_ARITHMETIC.search(formula)
        if unfinished or _SYMBOLIC.search(formula):
            taken.append(span)
            if not unfinished and re.search(r"\d|π|\\pi", formula):
                yield span, None
    text = _blanked(text, taken)
    written = list(_WRITTEN.finditer(text))
    yield from ((match.span(), _written_value(match)) for match in written)
    for word in words(_blanked(text, [match.span() for match in written])):
        if (word.number or word.key.isdecimal()) and len(word.key) < 100:
            yield (word.start, word.end), Fraction(plain_number(word.key))


def quantities(text: str) -> list[Quantity]:
    """The numbers of a plain text that it does not rule out, in order. A formula's value is left to `evaluated`."""
    found, days = [], [date.span for date in dates(text)]
    for (start, end), value in sorted(_values(text), key=lambda pair: pair[0]):
        before, written = text[max(0, start - 40) : start], text[start:end]
        if value and (minus := _MINUS.search(before)) and not re.search(r"\d \w+ $", before):
            start, value = start - len(minus[0]), -value
        unit = re.match(r" ?(%|per ?cent|°?[A-Za-z]+)|", text[end : end + 20])
        dated = len(written) != 4 and any(a <= start < b for a, b in days)
        named = _NAMED.search(before) and not re.fullmatch(r"\d{4}", written)
        incidental = bool(dated or named or _ORDINAL.search(written))
        if not denied(text, (start, end)) and not _BOUND.search(before):
            name = ((unit and unit[1]) or "").lower()
            name = "%" if name in ("percent", "per cent") else "" if name in FUNCTION_WORDS else name
            found.append(Quantity((start, end), text[start:end], value, name, incidental))
    return found


def evaluated(quantity: Quantity) -> Quantity:
    """With the value of a formula such as \\frac{3}{4}. Parsing is slow, so only candidates get it."""
    if quantity.value is not None:
        return quantity
    formula = quantity.written.removesuffix("%")
    return replace(quantity, value=rational(formula), unit="%" if formula != quantity.written else quantity.unit)


def _narrowed(text: str, part: Span, found: Sequence[Quantity], given: set[str], bold: Sequence[Span]) -> list[Quantity]:
    """The numbers of one sentence that may be its point. Each test applies only if some number passes it."""
    results = [sign.end() for sign in _EQUALS.finditer(text, *part)]
    aside = _EXPLAINS.search(text, found[0].span[1], part[1])
    leads = aside and not any(end < aside.start() for end in results)
    for test in (
        lambda q: not q.incidental,
        lambda q: any(a < q.span[1] and q.span[0] < b for a, b in bold),
        lambda q: not leads or q.span[0] < aside.start(),  # type: ignore[union-attr]
        lambda q: bool(results) and results[-1] <= q.span[0] and not text[results[-1] : q.span[0]].strip(" £€"),
        lambda q: q.is_year or not q.written[0].isalpha() or q.key != "1",
        lambda q: q.key not in given,
        lambda q: not aside or q.span[0] < aside.start(),
        lambda q: q.is_year or not _CIRCUMSTANCE.search(text, max(part[0], q.span[0] - 30), q.span[0]),
    ):
        found = [quantity for quantity in found if test(quantity)] or found  # type: ignore[no-untyped-call]
    return list(found)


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
        len(words(after)) <= 3 and not _EQUALS.search(after)
    )


def _stated(said: Commitment, question: str) -> StatedNumbers:
    text, asked = said.text, quantities(question)
    given = {quantity.key for quantity in asked}
    echoed = {quantity.written for quantity in asked if quantity.value is None}
    found = [quantity for quantity in quantities(text) if quantity.written not in echoed]
    starts = [quantity.span[0] for quantity in found]

    def within(part: Span) -> list[Quantity]:
        return found[bisect_right(starts, part[0] - 1) : bisect_right(starts, part[1] - 1)]

    def read(part: Span, first: bool) -> StatedNumbers:
        kept = _narrowed(text, part, within(part), given, said.reply.bold)
        kept = kept[:1] if first else kept[::-1]
        run = _alternatives(text, kept[0], within(part))
        return StatedNumbers(run, offered=True) if run[1:] else StatedNumbers(kept)

    # "Answer:" may open the working as well as close it.
    marked = [
        read(part, first=True)
        for part in said.marked
        if within(part)
        and (part in said.reply.boxed or within(part)[-1] is found[-1] or _opens_with(text, part, within(part)[0]))
    ]
    if marked:
        return replace(marked[0], candidates=[quantity for each in marked for quantity in each.candidates])
    numbered = [part for part in said.sentences if within(part)]
    numbered = [part for part in numbered if not all(q.incidental for q in within(part))] or numbered
    if not numbered:
        return StatedNumbers([])
    body = [*takewhile(lambda part: part is numbered[0] or not said.comments(part), numbered)]
    conclusions = [part for part in numbered if said.concludes(part)]
    if conclusions and not _EQUALS.search(text, conclusions[-1][1], max(body[-1][1], conclusions[-1][1])):
        return read(conclusions[-1], first=False)
    if numbered[0] == said.sentences[0] and _opens_with(text, numbered[0], within(numbered[0])[0]):
        return read(numbered[0], first=True)
    worked = [part for part in body if _EQUALS.search(text, *part)]
    if worked or (len(given) > 1 and not any(quantity.is_year for quantity in asked)):
        in_digits = [part for part in body if any(not quantity.written[0].isalpha() for quantity in within(part))]
        return read((in_digits or body)[-1], first=False)
    fresh = [part for part in body if any(quantity.key not in given for quantity in within(part))] or body
    opening = read(fresh[0], first=False)
    others = [quantity for quantity in found if quantity not in opening.candidates and quantity.key not in given]
    # Unless the opening restates the question, the prose may be working that ends with the answer.
    topic = {word.key for word in words(question)} - FUNCTION_WORDS
    restates = sum(word.key in topic for word in words(text[slice(*fresh[0])])) >= min(2, len(topic)) > 0
    ending = [] if restates or opening.offered or not fresh[1:] else read(fresh[-1], first=False).candidates
    return StatedNumbers([*opening.candidates, *ending], opening.offered, in_prose=True, mentioned=others)


@lru_cache(maxsize=4096)
def stated_numbers(response: str, question: str = "") -> StatedNumbers:
    """What the reply marks as its answer, concludes with or opens with; or the end of its working."""
    stated = _stated(commitment(response), plain(question).text)
    return replace(stated, candidates=[evaluated(quantity) for quantity in stated.candidates[:_MOST_CANDIDATES]])
