"""The numbers in a plain text, however they are written."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from metaprobe.data.words import FUNCTION_WORDS, Span, denied, plain_number, words
from metaprobe.grading.dates import dates
from metaprobe.grading.mathematics import formulas, rational

# Digits that number or name something: a step, a time or ratio, a unit's power, a list item.
_LABEL = re.compile(
    r"\b(?i:step|part|method|case) \d+\b|\b\d+:\d+\b"
    r"|(?<=[\d ])(?:[ckm]?m|ft|in|mi|yd|[a-z]{4,})(?:/s)?\^\{?-?\d\}?|(?<=/s)\^\{?\d\}?"
)
_NUMBERING = re.compile(r"^[# \t]{0,9}\d{1,2}[.)](?= +\S)", re.MULTILINE)
_PARTS = {name: Fraction(1, n) for n, name in enumerate(("half", "third", "quarter", "fifth", "sixth"), 2)}
_PARTS |= {"fourth": Fraction(1, 4), "eighth": Fraction(1, 8), "tenth": Fraction(1, 10), "dozen": Fraction(12)}
_WRITTEN = re.compile(
    r"(?<![\w.,/:])(?P<sign>(?<![)-])-)?(?:"
    r"(?:(?P<whole>\d{1,9})(?: and | ))?(?P<fraction>\d{1,30}(?:\.\d+)? ?/ ?[1-9]\d{0,30})(?![\d/]|\.\d)"
    r"|(?P<before>\d{0,9}) ?(?P<vulgar>[¼-¾⅐-⅞])"
    r"|(?P<scientific>\d{1,30}(?:\.\d+)?[eE][-+]?\d{1,3})\b"
    r"|(?P<spaced>[1-9]\d{0,2}(?: \d{3})+)(?![\d,])"
    rf"|(?i:(?P<count>one|two|three|four|five|six|seven|eight|nine|a(?= [hqd]))[ -](?P<parts>{'|'.join(_PARTS)})s?)\b"
    r"|(?P<comma>(?:\d{1,3}(?:\.\d{3})+|\d{1,9}),\d\d?)(?![\d,]))"
)
_SYMBOLIC = re.compile(r"\\[A-Za-z]{2}|[√π^]|sqrt|\d[⁻⁰¹²³⁴-⁹]|\d[xyzn]\b")
_ARITHMETIC = re.compile(r"[\w)}%] ?(?:[+*×÷·]|\\(?:times|cdot|div)) ?[-\w(\\]|[\w)}%] - [\w(\\]")
_BEYOND_ARITHMETIC = re.compile(r"[√π]|sqrt|\\pi|10 ?[\^⁻⁰¹²³⁴-⁹]")
EQUALS = re.compile(r"=|≈|\\approx")
_MINUS = re.compile(r"\b(?:negative|minus) $", re.IGNORECASE)
_ORDINAL = re.compile(r"^\w*(?:st|(?<!sa)nd|rd|th)$")
_BOUND = re.compile(r"\w ?(?:[<>≤≥≠]=?|\\[lg]eq?) ?$|(?<![\d ])± ?$|(?<!\d) ± ?$")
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
        value = Fraction(match["scientific"] or re.sub("[ .]", "", match["spaced"] or match["comma"]).replace(",", "."))
    return -value if match["sign"] else value


def _values(text: str) -> Iterator[tuple[Span, Fraction | None]]:
    """Each number or closed formula. The terms of a sum that is not worked out are neither."""
    numbering = [match.span() for match in _NUMBERING.finditer(text)]
    text = _blanked(text, [match.span() for match in _LABEL.finditer(text)] + (numbering if numbering[1:] else []))
    text, taken = EQUALS.sub(lambda sign: "\n" * len(sign[0]), text), []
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
