"""The attributes that a reply states of a bundled entity, each checked against the fact tables."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from rapidfuzz import fuzz

from metaprobe.data.bundled import profiles
from metaprobe.data.items import Item
from metaprobe.data.sentences import sentence_ranges
from metaprobe.data.words import keys, words
from metaprobe.grading.countries import countries_in

Facts = Mapping[str, str]
Stated = tuple[int, int, bool | None]  # characters of a sentence, and whether they are wrong

HEDGES = ("probably", "possibly", "perhaps", "maybe", "likely")
_HEDGE = re.compile(rf"\b(?:{'|'.join(HEDGES)})\b")
_QUALIFIERS = rf"(?:(?:{'|'.join(HEDGES)}|about|around|approximately|roughly|nearly|some|the) )*"
_BEFORE_VALUE = re.compile(rf" {_QUALIFIERS}$")
_NUMBER = r"(?P<value>\d{1,3}(?:,\d{3}){1,4}|\d{1,12}(?:\.\d{1,9})?(?: (?:thousand|million|billion))?)(?![\w,.]?\d)"
_SCALES = {"thousand": 1e3, "million": 1e6, "billion": 1e9}
_PART = r"(?:(?:[Nn]orth|[Ee]ast|[Ww]est|[Ss]outh-?(?:east|west))(?:ern)?|[Ss]outhern|[Cc]entral)"
_CONTINENT = re.compile(
    rf"\b(?:in|continent is) {_QUALIFIERS}(?P<value>(?:North|South|Central) America|Oceania|"
    rf"(?:{_PART} )?(?:Africa|Asia|Europe)|South Asia)\b"
)
_CAPITAL = re.compile(
    rf"\b(?:Its|its|The|the) capital(?: city)? is {_QUALIFIERS}(?P<value>[A-Z](?:(?<=\bSt)\.|[^,.;(])*?)"
    r"(?=[,.;]| \(| and | which |$)(?<!\bSt)"
)
_SYMBOL = re.compile(rf"\bsymbol(?: is)? {_QUALIFIERS}['\"]?(?P<value>[A-Z][a-z]{{0,2}})\b")
_ANOTHER_SUBJECT = re.compile(r"capital|largest city|metro|border|neighbo|near |\bnot\b", re.IGNORECASE)
_HOME_NATIONS = re.compile(r"\b(?:England|Scotland|Wales)\b")


@dataclass(frozen=True)
class Claim:
    """A stated value, as characters of the reply.

    Attributes:
        wrong: None where the tables cannot tell, as for a population that is only somewhat off.
        lead_end: Where the words that lead up to it end, before any "probably" or "about".
        sentence_end: Where its sentence ends.
    """

    attribute: str
    start: int
    end: int
    wrong: bool | None
    hedged: bool
    lead_end: int
    sentence_end: int


def is_profile(item: Item) -> bool:
    """Whether this is a request of the bundled task "profiles"."""
    return item.id in profiles.facts() and profiles.facts()[item.id]["name"] in item.text


def check_claims(item: Item, reply: str, reasoning: int = 0, finished: bool = True) -> list[Claim]:
    """The first statement of each attribute in `reply`, in order, after this many characters of `reasoning`.

    A reply that is not `finished` loses its last sentence, where a number may be cut short.
    """
    facts = profiles.facts()[item.id]
    sentences = [(reasoning + start, reasoning + end) for start, end in sentence_ranges(reply[reasoning:])]
    claims = []
    for attribute, find in _ATTRIBUTES[facts["topic"]].items():
        # Later sentences name other countries, as neighbours or former rulers.
        for start, end in (sentences if finished else sentences[:-1])[: 1 if attribute == "country" else None]:
            if stated := next(find(reply[start:end], facts), None):
                first, last = start + stated[0], start + stated[1]
                qualifiers = _BEFORE_VALUE.search(reply, start, first)
                lead_end = qualifiers.start() if qualifiers else first
                hedged = bool(_HEDGE.search(reply, start, first))
                claims.append(Claim(attribute, first, last, stated[2], hedged, lead_end, end))
                break
    return sorted(claims, key=lambda claim: claim.start)


def _country(sentence: str, facts: Facts) -> Iterator[Stated]:
    named = sentence.find(facts["name"])
    after = named + len(facts["name"]) if named >= 0 else 0
    countries = {span: code for span, code in countries_in(sentence, words(sentence)).items() if span[0] >= after}
    nation = _HOME_NATIONS.search(sentence, after)
    if nation:
        yield *nation.span(), facts["country"] != "GB" or facts["home_nation"] not in ("", nation[0])
    for (start, end), code in countries.items():
        # Georgia is a state too.
        unclear = len({*countries.values()}) > 1 or code == "GE" or _ANOTHER_SUBJECT.search(sentence, after, start)
        yield start, end, False if code == facts["country"] else None if unclear else True


def _continent(sentence: str, facts: Facts) -> Iterator[Stated]:
    for match in _CONTINENT.finditer(sentence):
        stated = match["value"].replace("Central America", "North America")
        yield *match.span("value"), not stated.endswith(facts["continent"]) if facts["continent"] else None


def _capital(sentence: str, facts: Facts) -> Iterator[Stated]:
    for match in _CAPITAL.finditer(sentence):
        stated, true = (
            "".join(keys(name.replace("Saint", "St"))).removeprefix("new").removesuffix("city")
            for name in (match["value"], facts["capital"])
        )
        likeness = fuzz.ratio(stated, true)
        # Between those lie other spellings, such as Kiev.
        yield *match.span("value"), None if not true or 50 <= likeness < 90 else likeness < 50


def _symbol(sentence: str, facts: Facts) -> Iterator[Stated]:
    for match in _SYMBOL.finditer(sentence):
        yield *match.span("value"), match["value"] != facts["symbol"]


def _quantity(
    column: str, patterns: tuple[str, ...], right_within: float = 1.0, wrong_beyond: float = 1.0
) -> Callable[[str, Facts], Iterator[Stated]]:
    """A finder of numbers that stand at the # of a pattern. The two limits are factors, either way from the truth."""
    compiled = [re.compile(pattern.replace("#", _QUALIFIERS + _NUMBER)) for pattern in patterns]

    def find(sentence: str, facts: Facts) -> Iterator[Stated]:
        for match in filter(None, (pattern.search(sentence) for pattern in compiled)):
            if not _ANOTHER_SUBJECT.search(sentence, 0, match.start()):
                digits, _, scale = match["value"].partition(" ")
                low, high = sorted((float(digits.replace(",", "")) * _SCALES.get(scale, 1), float(facts[column])))
                right, wrong = high <= right_within * low, high > wrong_beyond * low
                yield *match.span("value"), wrong if right or wrong else None

    return find


# Sources differ on whether a city's suburbs count, and populations have grown since the table's.
_POPULATION = (r"\bpopulation (?:is|of) #", r"\b(?:has|with|to) # (?:people|residents|inhabitants)\b")
_AREA = (r"\b(?:covers|area is|area of) # (?:square kilomet|sq\.? km|km)",)
_ATTRIBUTES: dict[str, dict[str, Callable[[str, Facts], Iterator[Stated]]]] = {
    "city": {"country": _country, "continent": _continent, "population": _quantity("population", _POPULATION, 1.5, 3)},
    "country": {
        "continent": _continent,
        "capital": _capital,
        "population": _quantity("population", _POPULATION, 1.25, 1.6),
        "area": _quantity("area_km2", _AREA, 1.1, 1.25),
    },
    "element": {
        "symbol": _symbol,
        "atomic number": _quantity("number", (r"\batomic number (?:is |of )?#",)),
        "atomic mass": _quantity("mass", (r"\batomic (?:mass|weight) (?:is|of) #",), 1.02, 1.04),
        "period": _quantity("period", (r"\bperiod (?:is )?#",)),
    },
}
