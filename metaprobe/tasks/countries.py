"""Countries named in a text. Their names are too alike to match loosely: Niger, Nigeria; Guinea, Papua New Guinea."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from metaprobe.tasks.tables import country_names
from metaprobe.tasks.words import Word, keys

# Other places whose names hold a country's.
_LOOKALIKES = ("Northern Ireland", "New Mexico", "New Guinea", "Inner Mongolia", "New Jersey", "South Georgia")
_LONGEST = 8  # words


class Mention(NamedTuple):
    first: int  # index of its first word
    stop: int
    code: str


@cache
def _codes() -> dict[tuple[str, ...], str]:
    codes = {keys(name): code for code, names in country_names().items() for name in names}
    return codes | {keys(name): "" for name in _LOOKALIKES}


def country_code(name: str) -> str | None:
    """The ISO code, if the whole of `name` names a country."""
    return _codes().get(keys(name)) or None


def countries_in(text: str, found: Sequence[Word]) -> list[Mention]:
    """Each country among the words of `text`, taking the longest name at each place."""
    mentions, first, codes = [], 0, _codes()
    all_keys = tuple(word.key for word in found)
    while first < len(found):
        stops = range(min(first + _LONGEST, len(found)), first, -1)
        stop = next((stop for stop in stops if all_keys[first:stop] in codes), first + 1)
        pronoun = (
            all_keys[first] == "us"
            and len(found) > 1
            and text[found[first].start : found[first].end].lower() == "us"
            and text[found[first].end - 1] == "s"
        )
        if codes.get(all_keys[first:stop]) and not pronoun:
            mentions.append(Mention(first, stop, codes[all_keys[first:stop]]))
        first = stop
    return mentions
