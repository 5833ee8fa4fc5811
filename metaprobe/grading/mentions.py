"""Where a reply names a reference answer, allowing for the ways in which people write the same thing."""

import re
from collections.abc import Iterator, Sequence
from itertools import dropwhile

from rapidfuzz.distance import OSA

from metaprobe.data.words import ARTICLES, FUNCTION_WORDS, LEAD_IN, Span, Word, word_set, words
from metaprobe.grading.countries import country_code

_GLUE = ARTICLES | word_set("and at by for from in of on or to with their his her its")
# A name is still that name without these ...
_TITLES = word_set("sir dame lord lady mr mrs doctor president captain king queen pope mount lake river")
_KINDS = word_set("river ocean mountains desert jr")
# ... and a different one with or without these.
QUALIFIERS = word_set("new north south east west")
_COMMON_NOUNS = word_set(
    "city island islands sea bay gulf republic kingdom states union party war day street park bridge tower house "
    "university college school church company club united acid oxide dioxide system prize award cup"
)
_YEARS = re.compile(r"\b(\d\d)(\d\d[-–/])(\1)?(\d\d)\b")
_SIGNS = {"+": " positive", "-": " negative"}
_BRITISH = re.compile(r"(?<=..o)u(?=r)|[ao](?=e..)|(?<=..[iy])[sz](?=e|ation)|(?<=alumin)i|(?<=sul)(?:ph|f)")


def _alike(a: Word, b: Word, in_name: bool = False) -> bool:
    """Equal but for a plural, British spelling or a footnote mark; in a name of several words, or one slip."""
    if a.key == b.key:
        return True
    short, long = sorted((a.key, b.key), key=len)
    if len(short) < 3 or not short.isalpha() or short in FUNCTION_WORDS:
        return False
    if long in (short + "s", short + "es", short.removesuffix("y") + "ies"):
        return True
    if len(short) < 5 or short[0] != long[0]:
        return False
    if long.rstrip("0123456789") == short or _BRITISH.sub("", short) == _BRITISH.sub("", long):
        return True
    if {short[-2:], long[-2:]} == {"re", "er"} and short[:-2] == long[:-2]:
        return True
    # Never in a lone word, where one letter makes another thing: sulfate and sulfite, cerium and curium.
    return in_name and len(short) >= 6 and short[-3:] == long[-3:] and OSA.distance(short, long, score_cutoff=1) <= 1


def _meant_as_name(reply: str, word: Word, name: str) -> bool:
    """Tell the answers "I", "As", "WHO" and "no" from the ordinary words."""
    before = reply[: word.start].rstrip(" \"'“‘*(")
    opens = not before or before[-1] in ".!?:\n"
    closes = not re.match(r" +(?!is\b|stands\b)\w", reply[word.end :])
    if reply[word.start : word.end] != name:
        quoted = reply[: word.start].endswith(('"', "“", "'"))
        return closes and (opens or quoted or word.key == "no")
    return closes or (name.isupper() and len(name) > 1) or not (opens or name == "I" or name.islower())


def readings(answer: str) -> list[str]:
    """The answer and its other forms.

    These are without an aside in brackets, "O positive" for "O+", "Ana Roe" for "Roe, Ana", "1979-1980" for "1979-80",
    and each side of "X or Y".
    """
    plain = re.sub(r"(?<!\S)\([^()]*\)(?!\w)", "", answer).strip() or answer
    sides = re.split(r",? or ", plain)
    short = len(sides) == 2 and all(0 < len(side.split()) <= 2 for side in sides)
    signed = re.sub(r"(?<=^[ABO])[-+]$|(?<=^AB)[-+]$", lambda sign: _SIGNS[sign[0]], plain)
    inverted = re.sub(r"^([A-Z]\w+), ([A-Z]\w+(?: [A-Z]\w*)?)$", r"\2 \1", plain)
    years = _YEARS.sub(lambda m: m[1] + m[2] + ("" if m[3] else m[1]) + m[4], plain)
    return list(dict.fromkeys([answer, plain, signed, inverted, years, *(sides if short else ())]))


def _content(text: str, said: Sequence[Word]) -> list[Word]:
    """Without articles and prepositions, but with the "A" of "vitamin A"."""
    return [w for i, w in enumerate(said) if w.key not in _GLUE or (i > 0 and text[w.start : w.end] == "A")]


def _in_order(said: Sequence[Word], wanted: Sequence[Word], in_name: bool, gaps: int) -> Iterator[tuple[int, int]]:
    """The first and last index of each run that holds the wanted words, with at most `gaps` others among them."""
    for first, word in enumerate(said):
        if not _alike(wanted[0], word, in_name):
            continue
        matched = 0
        for index in range(first, min(first + len(wanted) + gaps, len(said))):
            matched += _alike(wanted[matched], said[index], in_name)
            if matched == len(wanted):
                yield first, index
                break


def _respaced(said: Sequence[Word], wanted: Sequence[Word]) -> Iterator[tuple[int, int]]:
    """The same letters cut into other words: "Spider-Man" and "Spiderman"."""
    letters = "".join(word.key for word in wanted)
    for first in range(len(said) if letters.isalpha() and len(letters) > 4 else 0):
        joined, index = said[first].key, first
        while joined != letters and letters.startswith(joined) and index + 1 < len(said):
            index += 1
            joined += said[index].key
        if joined == letters:
            yield first, index


def _is_short_form(said: Sequence[Word], answer: str, wanted: Sequence[Word], in_name: bool) -> bool:
    """Whether the whole reply is a surname, a number without its unit, or the main phrase of a longer answer."""
    for first, last in _in_order(wanted, said, in_name, gaps=0):
        dropped = [word.key for word in (*wanted[:first], *wanted[last + 1 :])]
        if any(key in QUALIFIERS or key in ("i", "v", "x", "not") or key[0].isdigit() for key in dropped):
            continue
        if len(said) > 1:
            ends_phrase = last == len(wanted) - 1 or not _adjacent(answer, wanted[last], wanted[last + 1])
            return ends_phrase and 2 * len(said) >= len(wanted)
        if said[0].number:
            return first == 0 and not in_name
        if (
            in_name
            and 0 < last == len(wanted) - 1 <= 2
            and re.fullmatch(r"\.? ", answer[wanted[-2].end : wanted[-1].start])
        ):
            return said[0].key not in _COMMON_NOUNS | _KINDS and not country_code(said[0].key)
    return False


def _adjacent(text: str, left: Word, right: Word) -> bool:
    return text[left.end : right.start] in (" ", "-")


def _in_longer_name(reply: str, said: Sequence[Word], first: int, last: int, bare: bool) -> bool:
    """Like "York" in "New York" and, where the answer's own title was left off, "Victoria" in "Victoria Falls"."""
    before = [word for word in said[max(first - 1, 0) : first] if _adjacent(reply, word, said[first])]
    after = [word for word in said[last + 1 : last + 2] if _adjacent(reply, said[last], word)]
    named = [word.key for word in before + (after if bare else []) if reply[word.start].isupper()]
    return any(key in QUALIFIERS or (bare and key not in _KINDS) for key in named)


def _phrase(reply: str, said: Sequence[Word], answer: str, wanted: Sequence[Word]) -> Iterator[Span]:
    """Mentions of an answer that has words of substance. Both lists are without articles and prepositions."""
    in_name = len(wanted) > 1 and all(answer[word.start].isupper() for word in wanted)
    forms = [wanted]
    if len(wanted) > 1 and (wanted[0].key in _TITLES or wanted[-1].key in _KINDS):
        rest = wanted[1:] if wanted[0].key in _TITLES else wanted[:-1]
        if len(rest) > 1 or (len(rest[0].key) > 3 and not country_code(rest[0].key)):
            forms.append(rest)
    for form in forms:
        gaps = 0 if any(word.key[0].isdigit() for word in form) else 2  # room for middle names
        for first, last in (*_in_order(said, form, in_name and len(form) > 1, gaps), *_respaced(said, form)):
            span = said[first].start, said[last].end
            pieced = last - first >= len(form) and re.search(r"[,;\n]|\b(?:and|or|not)\b", reply[slice(*span)])
            if not pieced and not _in_longer_name(reply, said, first, last, bare=len(form) == 1 < len(wanted)):
                yield span
    if is_list(answer):
        places = [[word for word in said if _alike(word, part, in_name)] for part in wanted]
        if all(places):
            yield min(uses[0].start for uses in places), max(uses[0].end for uses in places)
    elif (rest := list(dropwhile(lambda word: word.key in LEAD_IN, said))) and _is_short_form(
        rest, answer, wanted, in_name
    ):
        yield rest[0].start, rest[-1].end


def mentions(reply: str, said: Sequence[Word], answer: str) -> Iterator[Span]:
    """Each place where the reply, whose words are `said`, names the answer."""
    whole = words(answer)
    wanted = _content(answer, whole)
    if not whole:  # signs alone, such as "+"
        yield from (match.span() for match in re.finditer(rf"(?<!\S){re.escape(answer)}(?!\w)", reply))
    elif any(
        word.number or (word.key not in FUNCTION_WORDS and (len(word.key) > 1 or not word.key.isascii()))
        for word in wanted
    ):
        yield from _phrase(reply, _content(reply, said), answer, wanted)
    elif len(whole) == 1:
        name = answer[whole[0].start : whole[0].end]
        yield from ((w.start, w.end) for w in said if w.key == whole[0].key and _meant_as_name(reply, w, name))
    else:  # "The Who"
        yield from ((said[first].start, said[last].end) for first, last in _in_order(said, whole, False, gaps=0))


def is_list(answer: str) -> bool:
    """Whether the answer has several parts, all of which are needed, in any order."""
    return bool(re.search(r"\S (?:and|&) \S|, .+, ", answer))
