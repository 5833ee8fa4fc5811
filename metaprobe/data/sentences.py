"""Where a text's sentences are."""

import re

# A full stop after an initial or a title ends no sentence.
SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b(?:St|Mt|Dr|Mr|Ms|Jr|vs))(?<!\bMrs)(?<!\b[Nn]o(?=\. \d))\.(?=\s|$)"
    r"|[!?](?=\s|$)|[\n。！？।]"
    r"|\.(?= (?:The|This|That|Its?|Another|Others?|Option|Wait|But|However|Note|Here|There|They|While|Although|We)\b)"
)
_END = re.compile(rf"""[.!?]["'”’)\]*]+(?=\s)|{SENTENCE_END.pattern}""")
_GOES_ON = re.compile(r" +[a-z]")  # as after "e.g." or "approx."
_LIST_NUMBER = re.compile(r"[\s*#]*\d{1,3}\.")


def sentence_ranges(text: str) -> list[tuple[int, int]]:
    """The characters of each sentence, without the space around it. A line break always ends one."""
    cuts = [0]
    for end in _END.finditer(text):
        if end[0] == "\n" or not (_GOES_ON.match(text, end.end()) or _LIST_NUMBER.fullmatch(text, cuts[-1], end.end())):
            cuts.append(end.end())
    ranges = (trimmed(text, start, end) for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True))
    return [(start, end) for start, end in ranges if start < end]


def trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """A range of `text` without the space at its ends. One that is all space becomes empty."""
    part = text[start:end]
    start += len(part) - len(part.lstrip())
    return start, start + len(part.strip())
