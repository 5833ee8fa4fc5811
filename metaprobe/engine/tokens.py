"""Text to token ids and back: in context, and with users' text kept apart from a template's control tokens."""

import re
from bisect import bisect_left
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

Span = tuple[int, int]

_ESCAPE = "\ufdd0"  # a Unicode noncharacter. Inside a control token, it marks that token as mere text
_ESCAPED = re.compile(f"{_ESCAPE}(.)", re.DOTALL)
_NEUTRAL_CONTEXTS = ("\n", "0")  # hardly any token joins both of these to what follows


class PlainText(str):
    """A prompt string that holds no control tokens: whatever looks like one is spelt out as text."""

    __slots__ = ()


def as_written(text: str) -> str:
    """`text` for `Tokens.encode`, with its control tokens left as such."""
    return text.replace(_ESCAPE, 2 * _ESCAPE)


def unescape(text: str) -> str:
    return _ESCAPED.sub(r"\1", text)


class Tokens:
    """A tokenizer, and which of its tokens steer a conversation: the special ones, and the tags found in `markup`."""

    def __init__(self, tokenizer: Any, markup: str) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.special = frozenset(i for i, token in added.items() if token.special) | set(tokenizer.all_special_ids)
        names = {i: token.content for i, token in added.items() if len(token.content.strip()) > 1}
        # Some tokenizers leave their role and reasoning tags unmarked, beside added words and runs of spaces.
        self.controls = {
            name: i for i, name in names.items() if i in self.special or (name in markup and not name[0].isalnum())
        }
        self._names = {i: name for name, i in self.controls.items()}
        longest_first = "|".join(map(re.escape, sorted(self.controls, key=len, reverse=True)))
        self.pattern = re.compile(f"({longest_first or '(?!)'})")

    def escape(self, text: str) -> str:
        """`text`, marked so that `encode` spells out any control token in it."""
        return self.pattern.sub(lambda m: m[0][0] + _ESCAPE + m[0][1:], as_written(text))

    def encode(self, text: str, special: bool = False) -> tuple[list[int], list[Span]]:
        """The ids of `text`, and their spans in `unescape(text)`. With `special`, the tokenizer adds its BOS."""
        if _ESCAPE not in text:
            return self._call(text, add_special_tokens=special)
        ids = [i for i in self._call("", add_special_tokens=special)[0] if i == self.tokenizer.bos_token_id]
        offsets, done = [(0, 0)] * len(ids), 0
        for escaped, run in groupby(self.pattern.split(text), key=lambda part: _ESCAPE in part):
            stretch = "".join(run)
            more, spans = self._spelt(stretch) if escaped else self._call(stretch)
            ids += more
            offsets += [(done + start, done + end) for start, end in spans]
            done += len(unescape(stretch))
        return ids, offsets

    def following(self, text: str, before: str = "") -> list[int]:
        """The ids of `text` as it follows `before`, or else as it stands in the middle of any text.

        Tokenised alone, it would gain the space that SentencePiece puts before a text's first word.
        """
        if _ESCAPE not in text:
            return self._after(text, before)[0]
        first, *rest = self.pattern.split(text, maxsplit=1)
        opening = self._spelt(first)[0] if _ESCAPE in first else self._after(first, before)[0]
        return opening + self.encode("".join(rest))[0]

    def names(self, ids: Collection[int]) -> list[str]:
        """Of those of `ids` that are control tokens."""
        return [self._names[i] for i in ids if i in self._names]

    def spell(self, ids: Sequence[int]) -> str:
        """The text of all of `ids`, exactly."""
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def covering(self, ids: Sequence[int], span: Span) -> range:
        """Which of `ids` hold a `span` of `spell(ids)`. A character may be made of several tokens."""
        text = self.spell(ids)

        def whole(n: int) -> tuple[int, int]:
            """The longest head of at most `n` tokens that cuts no character: its tokens and its characters."""
            while not text.startswith(head := self.spell(ids[:n])):
                n -= 1
            return n, len(head)

        lengths = range(len(ids) + 1)
        start = whole(bisect_left(lengths, span[0] + 1, key=lambda n: whole(n)[1]) - 1)[0]
        return range(start, min(bisect_left(lengths, span[1], key=lambda n: whole(n)[1]), len(ids)))

    def _call(self, text: str, add_special_tokens: bool = False, **options: bool) -> tuple[list[int], list[Span]]:
        options |= {"add_special_tokens": add_special_tokens, "return_offsets_mapping": self.tokenizer.is_fast}
        out = self.tokenizer(text, verbose=False, **options)
        return out["input_ids"], out.get("offset_mapping", [])

    def _after(self, text: str, before: str = "", **options: bool) -> tuple[list[int], list[Span]]:
        if not text:
            return [], []
        for context in filter(None, (before, *_NEUTRAL_CONTEXTS)):
            (head, head_spans), (ids, spans) = self._call(context, **options), self._call(context + text, **options)
            if (ids[: len(head)], spans[: len(head)]) == (head, head_spans):  # no token straddles the two
                return ids[len(head) :], [(a - len(context), b - len(context)) for a, b in spans[len(head) :]]
        return self._call(text, **options)

    def _spelt(self, escaped: str) -> tuple[list[int], list[Span]]:
        """Text in which every control token is escaped."""
        ids, spans = self._after(unescape(escaped), split_special_tokens=True)
        if set(ids).isdisjoint(self._names):
            return ids, spans
        # A tokenizer splits only the tokens that it knows as special, so the text is cut inside each of the others.
        ids, spans, done = [], [], 0
        for piece in map(unescape, re.split(f"(?<!{_ESCAPE}){_ESCAPE}(?!{_ESCAPE})", escaped)):
            more, more_spans = self._after(piece)
            ids += more
            spans += [(done + start, done + end) for start, end in more_spans]
            done += len(piece)
        return ids, spans
