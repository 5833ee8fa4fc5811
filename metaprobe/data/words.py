"""Text as a list of comparable words that remember where they stood."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache

_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_ORDINALS = (
    "zeroth first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth "
    "fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {
    **{word: value for names in (_UNITS, _ORDINALS) for value, word in enumerate(names.split())},
    **{word: 20 + 10 * place for place, word in enumerate(_TENS.split())},
}
_ROMAN = "ii iii iv v vi vii viii ix x xi xii xiii xiv xv xvi xvii xviii xix xx"
_NUMERALS = {numeral: str(value) for value, numeral in enumerate(_ROMAN.split(), 2) if len(numeral) > 1}
_SCALES = {"hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9}
_SAME = {"&": "and", "st": "saint", "mt": "mount", "dr": "doctor"}
_LETTERS = str.maketrans({"ł": "l", "ø": "o", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe", "’": "'"})

# A minus sign counts only where it cannot be a subtraction or a hyphen.
NUMBER = r"(?:(?<![\w)\-−])[-−][$£€]?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
_WORD = re.compile(
    rf"(?P<number>{NUMBER})(?:st|nd|rd|th)?(?![^\W_])"
    r"|(?:[^\W\d_]\.){2,}(?![^\W_])|(?:[^\W\d_]\.)+[^\W\d_](?![^\W_])"  # U.S. and U.S
    r"|(?P<measure>\d+(?:\.\d+)?)(?=[a-z]{2,}\b|m\b)"  # the 10 of 10km
    r"|[\u3040-\u30ff\u4e00-\u9fff]"  # scripts without spaces: a character is a word
    r"|(?:[^\W_\u3040-\u30ff\u4e00-\u9fff]|[\u0300-\u036f])+(?:['’][^\W_]+)*(?:\+\+|#)?|&"
)
_PRONOUN_ONE = re.compile(r"(?<=which )one|(?<=[Nn]o )one|(?<=th[ia][st] )one|(?<=the )one|[Oo]ne(?= of [a-z])")
_DENIAL = re.compile(
    r"(?:\bnot|n['’]t|\bnever|\bneither|\bnor|\bthan|\binstead of|\bunlike|\bexcept)"
    r"(?:\s+(?:think|believe|that|it['’]s|it|is|be|actually|really|located|situated|part|of|in|from|called|the|an?))*"
    r"[\s\"'“‘*(]+$",
    re.IGNORECASE,
)
_DENIED_AFTER = re.compile(
    r"[\"'”’*)]* (?:is|was)(?: (?:wrong|incorrect)|(?: not|n['’]t) (?:right|correct|the answer))"
)

Span = tuple[int, int]  # characters of a text


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


ARTICLES = word_set("a an the")
FUNCTION_WORDS = ARTICLES | word_set(
    "am and are as at be been but by did do does for from had has have he her his how i if in is it its me my no "
    "not of on or our she so that their them there they this to up us was we were what when where which who "
    "whom why will with"
)
# What a reply says on the way to its answer.
LEAD_IN = FUNCTION_WORDS | word_set(
    "think believe guess say would could might may must id im maybe perhaps probably possibly likely most best answer "
    "correct final located situated found lies called named known part seems appears"
)


@dataclass(frozen=True)
class Word:
    key: str  # lower case, no accents or possessive; a number in its plainest digits
    start: int
    end: int
    number: bool = False


def plain_number(text: str) -> str:
    """One spelling for 1,000, 1000 and 1000.0."""
    digits = f"{Decimal(re.sub(r'[,$£€]', '', text).replace('−', '-')):f}"
    digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
    return "0" if digits == "-0" else digits


@lru_cache(maxsize=2**14)
def _key(text: str) -> str:
    text = unicodedata.normalize("NFKD", text.casefold()).translate(_LETTERS).removesuffix("'s")
    text = re.sub(r"[.'\u0300-\u036f]", "", text)
    return _SAME.get(text, text)


def _joined(text: str, before: Word, word: Word) -> Word | None:
    """The one number that two words make, as in "twenty-one" and "2 million"."""
    if not before.number or len(before.key) > 15 or text[before.end : word.start] not in (" ", "-"):
        return None
    value = Decimal(before.key)
    if word.key in _SCALES:
        scale = _SCALES[word.key]
        scaled = value % (1000 if scale == 100 else 1000 * scale)  # only the "two" of "one thousand two hundred"
        value += scaled * (scale - 1)
    elif (
        word.number
        and text[word.start].isalpha()
        and text[before.end - 1].isalpha()
        and word.key != "0"
        and before.key.endswith("0" * len(word.key))
        and value > 10
    ):
        value += int(word.key)
    else:
        return None
    return Word(plain_number(str(value)), before.start, word.end, number=True)


def words(text: str) -> list[Word]:
    split: list[Word] = []
    for match in _WORD.finditer(text):
        if digits := match["number"] or match["measure"]:
            word = Word(plain_number(digits), *match.span(), number=True)
        elif (key := _key(match[0])) in _VALUES and not _PRONOUN_ONE.match(text, match.start()):
            word = Word(str(_VALUES[key]), *match.span(), number=True)
        else:
            word = Word(key if match[0].istitle() else _NUMERALS.get(key, key), *match.span())  # "XI" but not "Xi"
        if split and (joined := _joined(text, split[-1], word)):
            split[-1] = joined
        else:
            split.append(word)
    return split


def keys(text: str) -> tuple[str, ...]:
    """The words' keys, without an opening article."""
    keys = tuple(word.key for word in words(text))
    return keys[1:] if len(keys) > 1 and keys[0] in ARTICLES else keys


def denied(text: str, span: Span) -> bool:
    """Whether the span is named only to be ruled out, as in "not Paris"."""
    start, end = span
    return bool(_DENIAL.search(text, max(0, start - 60), start) or _DENIED_AFTER.match(text, end))
