"""Prompts to token ids, and named positions to absolute ones."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from numbers import Integral
from typing import Any

from metaprobe.engine.template import Messages, Template
from metaprobe.engine.tokens import PlainText, Span, Tokens, as_written, unescape
from metaprobe.errors import InputError

At = int | str | Sequence[int]

ONE_TOKEN = ("last", "subject", "answer", "response", "question_end")
MANY_TOKENS = ("prompt", "generated", "all", "question", "closing")
OPEN_ENDED = ("generated", "all")  # these go on to every token that the model writes
_REMEMBERED_CHARACTERS = 2**22
_CONTEXT = 4  # the closing tokens of a prompt, after which its response is tokenised


@dataclass(frozen=True)
class Prompt:
    """A prompt, with the spans that `at` can name. The last occurrence of each span counts.

    Args:
        content: A string, in which the names of control tokens are those tokens; or chat messages, where they are text.
        subject, question: Parts of the prompt. By default the question is the last message, or the whole string.
        response: Text or token ids that follow the prompt by teacher forcing.
        answer: A part of the response. By default, all of it.
        name: What an error calls it. By default, its number in the list.
    """

    content: str | Messages
    subject: str | None = None
    response: str | Sequence[int] | None = None
    question: str | None = None
    answer: str | None = None
    name: str | None = field(default=None, compare=False, repr=False)


PromptLike = str | Messages | Prompt


class TooLong(InputError):
    """Some prompts do not fit in the context window. `names` has the `Prompt.name` of each."""

    def __init__(self, message: str, names: Sequence[str | None] = ()) -> None:
        super().__init__(message)
        self.names = names


@dataclass(frozen=True)
class Encoded:
    """The ids fed to the model: the prompt's, then any response's."""

    ids: tuple[int, ...]
    n_prompt: int
    spans: Mapping[str, range] = field(repr=False)

    def positions(self, at: At) -> tuple[int, ...]:
        """The positions that `at` names among `ids`. An index may run on into the response."""
        if isinstance(at, str):
            return tuple(self._named(at))
        indices = [at] if isinstance(at, Integral) else list(at)  # type: ignore[arg-type]
        for index in indices:
            if not isinstance(index, Integral) or not -self.n_prompt <= int(index) < len(self.ids):
                raise InputError(f"Position {index!r} is outside a prompt of {self.n_prompt} tokens.")
        return tuple(int(index) + self.n_prompt * (int(index) < 0) for index in indices)

    def _named(self, at: str) -> Sequence[int]:
        n, total = self.n_prompt, len(self.ids)
        fixed = {"last": range(n - 1, n), "prompt": range(n), "generated": range(n - 1, total), "all": range(total)}
        if at in fixed:
            return fixed[at]
        if at not in ONE_TOKEN + MANY_TOKENS:
            raise InputError(f"Unknown position {at!r}. Use a token index or: {', '.join(ONE_TOKEN + MANY_TOKENS)}.")
        span = self.spans.get("question" if at == "question_end" else at)
        if not span:
            hint = {"subject": "subject=...", "answer": "response=...", "response": "response=..."}.get(at)
            advice = f": give mp.Prompt(..., {hint})" if hint else ""
            raise InputError(f"The position {at!r} is unknown for a prompt{advice}.")
        return span[-1:] if at in ONE_TOKEN else span


class Encoder:
    """Encodes prompts, and remembers recent ones: a controlled test asks for each prompt many times."""

    _template: Template

    def __init__(self) -> None:
        self._settings: tuple[Any, ...] = ()
        self._openings: dict[str, Encoded] = {}  # prompts without their responses

    def __call__(self, tokenizer: Any, prompts: Sequence[PromptLike], thinking: bool | None) -> list[Encoded]:
        settings = (tokenizer, thinking, str(tokenizer.chat_template), len(tokenizer), tokenizer("a").input_ids)
        if settings != self._settings:
            self._settings, self._openings, self._template = settings, {}, Template(tokenizer, thinking)
        if sum(map(len, self._openings)) > _REMEMBERED_CHARACTERS:
            self._openings = {}
        if isinstance(prompts, str | Prompt) or (len(prompts) > 0 and isinstance(next(iter(prompts)), Mapping)):
            raise InputError("Give a list of prompts; put a single prompt or conversation in a list of its own.")
        encoded: list[Encoded] = []
        whole = (p if isinstance(p, Prompt) else Prompt(p) for p in prompts)
        # Options and samples repeat a prompt in a row.
        runs = groupby(whole, key=lambda p: (type(p.content), Prompt(p.content, p.subject, question=p.question)))
        for (kind, bare), same in runs:
            key = repr((kind, bare))
            # Only of built-in types is `repr` sure to show all that they hold.
            built_in = isinstance(bare.content, str | list | tuple) and {*map(type, bare.content)} <= {str, dict}
            if key not in self._openings or not built_in:
                self._openings[key] = _encode(self._template, bare)
            encoded += [_with_response(self._template.tokens, self._openings[key], prompt) for prompt in same]
        return encoded


def check_window(prompts: Sequence[PromptLike], encoded: Sequence[Encoded], new_tokens: int, window: int) -> None:
    """Raise `TooLong` unless every prompt fits in the `window`, with `new_tokens` after it."""
    rows = [i for i, prompt in enumerate(encoded) if len(prompt.ids) + max(new_tokens - 1, 0) > window]
    if not rows:
        return
    given = list(prompts)
    names = [prompt.name if isinstance(prompt, Prompt) else None for prompt in (given[i] for i in rows)]
    first = f"The prompt for {names[0]}" if names[0] else f"Prompt {rows[0] + 1}"
    reply = f", and up to {new_tokens} more are to be generated" if new_tokens else ""
    count = f" In all, {len(rows):,} of {len(encoded):,} prompts are too long." if len(rows) > 1 else ""
    size = f"{len(encoded[rows[0]].ids):,} tokens{reply}"
    raise TooLong(f"{first} has {size}; the model's context window is {window:,}.{count}", names)


def find_parts(tokenizer: Any, prompt: Prompt, thinking: bool | None, parts: Sequence[str]) -> list[range]:
    """The tokens of texts that stand in a prompt in this order, each as late as it can."""
    text, (_, end), _, offsets = _tokenized(Template(tokenizer, thinking), prompt.content)
    ranges = []
    for part in reversed(parts):
        span = _find(text, part.strip(), "text", (0, end))
        ranges.append(_tokens_in(offsets, span))
        end = span[0]
    return ranges[::-1]


def _tokenized(template: Template, content: str | Messages) -> tuple[str, Span, list[int], list[Span]]:
    """A prompt's text, where its last message stands in it, its ids, and where each of those stands."""
    tokens = template.tokens
    if isinstance(content, PlainText):
        return content, (0, len(content)), *tokens.encode(tokens.escape(content), special=True)
    if isinstance(content, str):
        bos = template.tokenizer.bos_token  # a string that has been through a template starts with its own
        special = not (bos and content.startswith(bos))
        return content, (0, len(content)), *tokens.encode(as_written(content), special)
    escaped, (start, end) = template.render(content)
    return unescape(escaped), (len(unescape(escaped[:start])), len(unescape(escaped[:end]))), *tokens.encode(escaped)


def _encode(template: Template, prompt: Prompt) -> Encoded:
    text, asked, ids, offsets = _tokenized(template, prompt.content)
    if not ids:
        raise InputError("A prompt is empty.")
    if prompt.question is not None:
        asked = _find(text, prompt.question.strip(), "question", asked)
    question = _tokens_in(offsets, asked)
    spans = {"question": question, "closing": range(question.stop, len(ids)) if question else range(0)}
    if prompt.subject is not None:
        within = asked if prompt.subject in text[asked[0] : asked[1]] else (0, asked[1])
        spans["subject"] = _tokens_in(offsets, _find(text, prompt.subject, "subject", within))
    return Encoded(tuple(ids), len(ids), spans)


def _with_response(tokens: Tokens, opening: Encoded, prompt: Prompt) -> Encoded:
    ids, spans = opening.ids, dict(opening.spans)
    reply: list[int] = []
    if isinstance(prompt.response, str):
        reply = tokens.following(as_written(prompt.response), tokens.spell(ids[-_CONTEXT:]))
    elif prompt.response is not None:
        reply = [int(token) for token in prompt.response]
    spans["response"] = spans["answer"] = range(len(ids), len(ids) + len(reply))
    if prompt.answer is not None:
        # Generated ids need not be how their text would be tokenised, so measure them as they are.
        in_reply = tokens.covering(reply, _find(tokens.spell(reply), prompt.answer, "answer"))
        spans["answer"] = range(len(ids) + in_reply.start, len(ids) + in_reply.stop)
    return Encoded((*ids, *reply), len(ids), spans)


def _find(text: str, part: str, name: str, within: Span | None = None) -> Span:
    """The last occurrence of `part`, as a whole word if it occurs as one."""
    start, end = within or (0, len(text))
    at = text.rfind(part, start, end)
    if at != text.find(part, start, end):  # compiling a pattern costs more than tokenising, so only if there are two
        whole = [m.start() for m in re.finditer(rf"(?<!\w){re.escape(part)}(?!\w)", text[start:end])]
        at = start + whole[-1] if whole else at
    if at < 0 or not part.strip():
        raise InputError(f"The {name} {part!r} is not in {text[start:end][-120:]!r}.")
    return at, at + len(part.rstrip())


def _tokens_in(offsets: Sequence[Span], span: Span) -> range:
    hits = [i for i, (start, end) in enumerate(offsets) if start < span[1] and end > span[0]]
    return range(hits[0], hits[-1] + 1) if hits else range(0)
