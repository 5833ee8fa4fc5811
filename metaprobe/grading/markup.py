"""A reply without its Markdown and LaTeX wrapping, and where each character came from."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from metaprobe.data.words import Span

_BRACE = re.compile(r"\\(?P<command>boxed|fbox|text(?:bf|it|rm)?|math(?:bf|rm)|mbox|emph)\s*\{|\\[{}]|[{}]")
_EMPHASIS = re.compile(r"(?<![A-Za-z\d*_)])(\*{1,3}|_{1,3})(?=[^\s*_])([^\n]{0,300}?[^\s*_])\1(?![A-Za-z\d*_])")
_TAGGED = re.compile(r"(<answer>)([^<]*)</answer>", re.IGNORECASE)
_DROPPED = re.compile(
    r"```\w*|`|(?<![\w)])\*\*|\*\*(?![\w(])|</?(?:b|i|em|strong|u|p)>"
    r"|(?<!\\)\\(?:[()\[\],!;]|(?=[$%& ]))|\\displaystyle|\\(?:left|right)(?![a-z])"
    r"|(?<![A-Za-z])\$|\$(?![A-Za-z])|(?<=\d)\{(?=,\})|(?<=\d\{,)\}|\^\{\\circ\}|\^\\circ"
    r"|(?<=\d)[\u2009\u202f](?=\d{3}\b)|[\u200b\ufeff]"
    r"|<<[^<>\n]{1,80}>>"  # GSM8K's calculator notes
    r"|(?<=[A-Za-z.\"”])\[\^?\d{1,2}\^?\]"  # a citation
)
_DASH_AS_MINUS = re.compile(r"(?<![^\s(=])(?<!\d )–(?=\d)")
_SAME_WIDTH = str.maketrans("\xa0\u2009\u202f\r−０１２３４５６７８９ＡＢＣＤＥ", "    -0123456789ABCDE")


@dataclass(frozen=True)
class Plain:
    text: str
    origin: Sequence[int]  # each character's index in the reply
    boxed: Sequence[Span]  # what the reply put in \boxed{} or <answer>
    bold: Sequence[Span]

    def in_reply(self, span: Span) -> Span:
        return self.origin[span[0]], self.origin[span[1] - 1] + 1


def _commands(reply: str) -> Iterator[tuple[str, Span, Span]]:
    """Each wrapping command's name, its whole span and its argument's."""
    opened: list[re.Match[str]] = []
    for match in _BRACE.finditer(reply):
        if match[0] == "}":
            if opened and (opening := opened.pop())["command"]:
                yield opening["command"], (opening.start(), match.end()), (opening.end(), match.start())
        elif match[0] not in (r"\{", r"\}"):
            opened.append(match)


@lru_cache(maxsize=4096)
def plain(reply: str) -> Plain:
    wrapped = list(_commands(reply))
    wrapped += [("boxed", match.span(), match.span(2)) for match in _TAGGED.finditer(reply)]
    wrapped += [("textbf" if len(m[1]) > 1 else "emph", m.span(), m.span(2)) for m in _EMPHASIS.finditer(reply)]
    dropped = {i for match in _DROPPED.finditer(reply) for i in range(*match.span())}
    for _, whole, inner in wrapped:
        dropped.update(range(whole[0], inner[0]), range(inner[1], whole[1]))
    origin = [i for i in range(len(reply)) if i not in dropped]

    def spans(*names: str) -> list[Span]:
        kept = ((bisect_left(origin, a), bisect_left(origin, b)) for name, _, (a, b) in wrapped if name in names)
        return sorted(span for span in kept if span[0] < span[1])

    text = _DASH_AS_MINUS.sub("-", "".join(reply[i] for i in origin).translate(_SAME_WIDTH))
    return Plain(text, origin, spans("boxed", "fbox"), spans("textbf", "mathbf"))
