"""Text as a list of comparable words that remember where they stood."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache

import regex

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
_SCALES = {"hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SAME = {"&": "and", "st": "saint", "mt": "mount", "dr": "doctor", "<=": "≤", ">=": "≥", "!=": "≠"}
COMPARISONS = ("<", ">", "≤", "≥", "≠", "==")
_LETTERS = str.maketrans({"ł": "l", "ø": "o", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe", "’": "'", "−": "-"})

# A minus sign counts only where it cannot be a subtraction or a hyphen.
NUMBER = (
    r"(?:(?<![\w)\-−])[-−][$£€]?)?"
    r"(?:\d{1,3}(?:(?:,\d\d){0,3},\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
)
# Scripts that put no space between words or, as Korean, before a word's particles.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]"  # a mark may be a vowel, as in Hindi
_WORD = regex.compile(
    rf"(?P<number>{NUMBER}|(?<=[{UNSPACED}])-\d+(?:\.\d+)?)"
    rf"(?:st|nd|rd|th)?(?!{_LETTER})"
    r"|(?:\p{L}\.){2,}(?![^\W_])|(?:\p{L}\.)+\p{L}(?![^\W_])"  # U.S. and U.S
    r"|(?P<measure>(?:(?<![\w-])-)?\d+(?:\.\d+)?)(?=[a-z]{2,}\b|[gms]\b(?<!0s))"  # the 10 of 10km, but not of 1910s
    rf"|[{UNSPACED}]\p{{M}}*"  # there a character is a word
    r"|(?:AB|[A-Z][a-z]?\d?)[-+−](?![-+\w]| [a-z]+-)"  # a blood group, a grade or an ion
    r"|(?<=[\w)] ?)(?:[<>!=]=|[<>≤≥≠])(?= ?[-\w(])"  # a comparison
    rf"|{_LETTER}+(?:['’]{_LETTER}+)*(?:\+\+|#)?|&",
    regex.VERSION1,
)
_PRONOUN_ONE = re.compile(r"(?<=which )one|(?<=[Nn]o )one|(?<=th[ia][st] )one|(?<=the )one|[Oo]ne(?= of [a-z])")
_DENIAL = re.compile(
    r"(?:\bnot|\bcannot|n['’]t|\bnever|\bneither|\bnor|\bthan|\binstead of|\bunlike|\bexcept)"
    r"(?:\s+(?:think|believe|that|it['’]s|it|is|be|actually|really|located|situated|part|of|in|from|called|the|an?"
    r"|answer|option|equal|to|say))*"
    r"[\s\"'“‘*(]+$",
    re.IGNORECASE,
)
_DENIED_AFTER = re.compile(
    r"[\"'”’*)]* (?:is|was)(?: (?:wrong|incorrect)|(?: not|n['’]t) (?:right|correct|the (?!only)))"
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
    if text in COMPARISONS:  # NFKD would strike the stroke from ≠
        return text
    text = unicodedata.normalize("NFKD", text.casefold()).translate(_LETTERS).removesuffix("'s")
    # Hebrew and Arabic vowel marks are optional, as accents are. The breve of й is not.
    text = re.sub(r"(?!(?<=и)\u0306)[.'\u0300-\u036f\u0591-\u05c7\u064b-\u065f]", "", text)
    return _SAME.get(text, text)


def _joined(text: str, before: Word, word: Word, gaps: tuple[str, ...]) -> Word | None:
    """The one number that two words make, as in "twenty-one" and "2 million"."""
    if not before.number or len(before.key) > 15 or text[before.end : word.start] not in gaps:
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
        start, end = match.span()
        if digits := match["number"] or match["measure"]:
            word = Word(plain_number(digits), start, end, number=True)
        elif (key := _key(match[0])) in _VALUES and not _PRONOUN_ONE.match(text, match.start()):
            word = Word(str(_VALUES[key]), start, end, number=True)
        else:
            word = Word(key if match[0].istitle() else _NUMERALS.get(key, key), start, end)  # "XI" but not "Xi"
        if word.key in _SCALES and split and split[-1].key == "a":  # "a hundred"
            split[-1] = Word("1", split[-1].start, split[-1].end, number=True)
        bridged = len(split) > 1 and split[-1].key == "and" and split[-2].key.endswith("00")
        if bridged and (joined := _joined(text, split[-2], word, gaps=(" and ",))):  # "one hundred and twenty"
            split[-2:] = [joined]
        elif split and (joined := _joined(text, split[-1], word, gaps=(" ", "-"))):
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
