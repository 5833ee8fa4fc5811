"""What a reply says in its own voice: without Markdown, code, quotations, titles or a made-up next turn."""

import re

from metaprobe.data.words import FUNCTION_WORDS, word_set

_MASK = "Name"  # stands for words that are not the reply's own, and still counts as saying something
_APOSTROPHE = re.compile(r"[’‘ʼ´]|(?<=\w)`(?=(?:t|m|s|d|ve|ll|re)\b)")
_MARKS = str.maketrans({"“": '"', "”": '"', "„": '"', "«": '"', "»": '"', "*": None, "\r": "\n", "…": "..."})
_NEXT_TURN = re.compile(r"\n[ #]{0,8}(?:Q|Question|User|Human):")
_BORROWED = re.compile(
    r"```(?:text\b|json\b|markdown\b)?(?P<fence>.*?)(?:```|\Z)"
    r"|`(?P<code>[^`\n]+)`"
    r"|^ ?>(?P<block>[^\n]*(?:\n ?>[^\n]*)*)"
    r'|(?<!\w)"(?P<double>[^"\n]+)(?:"|$)'  # a token limit may cut the closing mark
    r"|(?<!\w)'(?P<single>[^\W\d](?:[^'\n]|(?<=\w)'(?=\w)){0,300}+)'(?!\w)",
    re.DOTALL | re.MULTILINE,
)
_JSON_ANSWER = re.compile(r'\A\W{0,9}(?:json\W{1,9})?"(?i:answer|response|reply)" ?: ?"([^"]*)"?')
_WRAPPING = re.compile(r"\W*+(?:(?:the|my|final|answer|response|is|a|assistant|sorry)\b\W*+)*+", re.IGNORECASE)
# A number that opens the reply may be its answer, so only later ones are list markers.
_LAYOUT = re.compile(r"^ ?(?:#+|[-•>]) |(?<=\n) ?\d{1,2}[.)] (?=\S)|</?\w{1,12}>|\\(?:boxed|text)\b", re.MULTILINE)
_TITLE = re.compile(
    r"\b(?:I(?:'m)?|Can't|Don't|Who|No"
    r"|Sorry)(?: (?:(?:a|an|the|to|of|in|on|for|with|and) ){0,2}(?!I\b)[A-Z][a-z']+){2,20}"
)
# Some models capitalise every word of "I Don't Know". A title has other words than these.
_PLEA_WORDS = FUNCTION_WORDS | word_set(
    "i'm can't cannot don't can won't unable know knows answer question request sure idea clue say tell help assist "
    "information available enough provided given found sorry unknown known unanswerable determined specified mentioned"
)
_CAPITALISED = re.compile(r"(?<=[a-z] )(?!Mrs\b)[A-Z][a-z]{2}[a-z']*")
# Names that lower case would turn into ordinary words: the month May, a closing "US" or "As".
_NAMES = re.compile(
    r"\bMay\b(?! be\b| have\b)|(?<=\bin )may\b|\bmay(?= \d)|(?<=[a-z] )(?!I\b)[A-Z]\w?(?=\W*$)"
    r"|(?<=\w )\"[A-Z]\S* [A-Z][^\"\n]{0,60}\""
)
_CONTRACTION = re.compile(
    r"\b(?:can'?t|cannot|won't|dont|i'?m)\b|n't\b|'(?:ve|d|ll|re)\b|(?:(?<=\bit)|(?<=that)|(?<=here))'s\b|\blet's\b"
)
_SPELT_OUT = {
    **dict.fromkeys(("can't", "cant", "cannot"), "can not"),
    **dict.fromkeys(("i'm", "im"), "i am"),
    **{"won't": "will not", "dont": "do not", "let's": "let us", "n't": " not"},
    **{"'ve": " have", "'d": " would", "'ll": " will", "'re": " are", "'s": " is"},
}


def _mask_title(match: re.Match[str]) -> str:
    return match[0] if _PLEA_WORDS.issuperset(match[0].lower().split()) else _MASK


def _is_wrapped(text: str, match: re.Match[str]) -> bool:
    """Whether the quotation or code is the whole reply, so that its marks are only formatting."""
    names_language = match["fence"] and re.match(r"\w+\n", match["fence"])
    return not names_language and bool(_WRAPPING.fullmatch(text[: match.start()] + text[match.end() :]))


def own_words(reply: str) -> str:
    """The reply as plain prose, with one placeholder word for each quotation, title and piece of code."""
    text = _APOSTROPHE.sub("'", reply).translate(_MARKS).replace("_", "")
    text = re.sub(r"[^\S\n]+", " ", text).strip()
    text = _NEXT_TURN.split(text, maxsplit=1)[0]
    if field := _JSON_ANSWER.match(text):
        text = field[1]
    elif (first := _BORROWED.search(text)) and _is_wrapped(text, first):
        text = "".join(filter(None, first.groups()))
        text = text.replace("\n>", "\n") if first["block"] else text
    text = _LAYOUT.sub("", _BORROWED.sub(_mask_borrowed, text))
    return _TITLE.sub(_mask_title, text).strip()


def _mask_borrowed(match: re.Match[str]) -> str:
    """The placeholder, with the full stop of a quotation that ends its sentence."""
    return _MASK + "." if match[0].endswith(('."', ".'")) else _MASK


def without_names(text: str) -> str:
    """The text with a placeholder for each name within a sentence, so that "Bob Hope" expresses no hope."""
    return _CAPITALISED.sub(_mask_title, text)


def plain(text: str) -> str:
    """The text as `phrases` reads it: in lower case, with contractions spelt out."""
    text = _NAMES.sub(_MASK, text).lower().replace('"', "")
    return _CONTRACTION.sub(lambda match: _SPELT_OUT[match[0]], text).lstrip("'([{ ")
