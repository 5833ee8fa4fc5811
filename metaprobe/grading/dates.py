"""Dates in a text, however they are written, and whether two agree."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from dateutil import parser

from metaprobe.data.words import LEAD_IN, Span, words
from metaprobe.grading.outcome import RIGHT, WRONG, Grade

_MONTH = "(?:{})\\b\\.?".format("|".join(name for names in parser.parserinfo.MONTHS for name in names))
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th)?\b", r"[\s,-]+(?:of )?\d{3,4}\b"
_DATE = re.compile(
    rf"\b(?:{_DAY}(?: +of |[ -]){_MONTH}(?:{_YEAR})?|{_MONTH} (?:the )?{_DAY}(?:{_YEAR})?|{_MONTH}{_YEAR}"
    r"|\d{4}([-/.])\d\d?\1\d\d?\b|(?P<either>\d\d?([-/.])\d\d?\3\d{4}\b))",
    re.IGNORECASE,
)
_OF_MONTH = re.compile(f" of {_MONTH}", re.IGNORECASE)
_FIELDS = ("year", "month", "day")
_DEFAULTS = (datetime(4, 1, 1), datetime(8, 3, 3))  # leap years, and months of 31 days


@dataclass(frozen=True)
class Date:
    span: Span
    readings: list[dict[str, int]]  # the fields that it gives; "03/09/1931" has two readings


def _fields(written: str, day_first: bool) -> dict[str, int]:
    """A field that follows the default was not written."""
    one, other = (parser.parse(written, default=default, dayfirst=day_first) for default in _DEFAULTS)
    return {name: getattr(one, name) for name in _FIELDS if getattr(one, name) == getattr(other, name)}


def dates(text: str) -> Iterator[Date]:
    for word in words(text) if _OF_MONTH.search(text) else ():  # "the Fourth of July", in place
        if word.number and len(word.key) < 3 and _OF_MONTH.match(text, word.end) and text[word.start].isalpha():
            text = text[: word.start] + word.key.ljust(word.end - word.start) + text[word.end :]
    for match in _DATE.finditer(text):
        with suppress(ValueError):  # such as 45 May
            orders = (False, True) if match["either"] else (False,)
            yield Date(match.span(), [_fields(match[0].replace(" the ", " "), day_first) for day_first in orders])


def as_date(answer: str) -> Date | None:
    """The reference as one date, if it holds little else: "on Monday, 9 March 1931"."""
    found = list(dates(answer))
    if len(found) != 1:
        return None
    rest = words(f"{answer[: found[0].span[0]]} {answer[found[0].span[1] :]}")
    return found[0] if all(word.key in LEAD_IN or word.key.endswith("day") for word in rest) else None


def compare_dates(said: Date, wanted: Date) -> Grade:
    """A date may be more exact than the reference. One that is less exact is in doubt."""

    def compare(given: dict[str, int], needed: dict[str, int]) -> Grade:
        if any(given[name] != needed[name] for name in given.keys() & needed.keys()):
            return WRONG
        return RIGHT if given.keys() >= needed.keys() else Grade(False, "partial")

    if said.readings == wanted.readings:
        return RIGHT
    grades = [compare(given, needed) for given in said.readings for needed in wanted.readings]
    return Grade(True, "several") if len(set(map(bool, grades))) > 1 else grades[0]
