"""Countries named in a text. Their names are too alike to match loosely: Niger, Nigeria; Guinea, Papua New Guinea."""

import re
from collections.abc import Sequence
from functools import cache

from metaprobe.data.bundled.tables import country_names
from metaprobe.data.words import Span, Word, keys

# Other things whose names hold a country's.
_LOOKALIKES = ("Northern Ireland", "New Mexico", "New Guinea", "Inner Mongolia", "New Jersey", "guinea pig")
_LONGEST = 8  # words


@cache
def _codes() -> dict[tuple[str, ...], str]:
    codes = {keys(name): code for code, names in country_names().items() for name in names}
    return codes | {keys(name): "" for name in _LOOKALIKES}


def country_code(name: str) -> str | None:
    """The ISO code, if the whole of `name` names a country."""
    return None if name == "us" else _codes().get(keys(name)) or None


def asks_for_country(question: str) -> bool:
    return bool(re.search(r"\b(?:which|what) country\b", question, re.IGNORECASE))


def countries_in(text: str, said: Sequence[Word]) -> dict[Span, str]:
    """The ISO code of each country among the words of `text`, in order, taking the longest name at each place."""
    mentions, first, codes = {}, 0, _codes()
    all_keys = tuple(word.key for word in said)
    while first < len(said):
        stops = range(min(first + _LONGEST, len(said)), first, -1)
        stop = next((stop for stop in stops if all_keys[first:stop] in codes), first + 1)
        start, end = said[first].start, said[stop - 1].end
        if (code := codes.get(all_keys[first:stop])) and text[start:end] not in ("us", "Us"):
            mentions[start, end] = code
        first = stop
    return mentions
