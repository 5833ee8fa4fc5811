"""Prompts to token ids, and named positions to absolute ones."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from numbers import Integral
from typing import Any

from jinja2 import TemplateError

from metaprobe.errors import InputError

Messages = Sequence[Mapping[str, str]]
At = int | str | Sequence[int]
Span = tuple[int, int]

ONE_TOKEN = ("last", "subject", "answer", "response", "question_end")
MANY_TOKENS = ("prompt", "generated", "all", "question", "closing")
OPEN_ENDED = ("generated", "all")  # these go on to every token that the model writes
OPEN, CLOSE = "<think>", "</think>"  # the tags around a thinking model's reasoning
_MARK = "\ue000"  # a private-use character, which no template writes
_REMEMBERED_CHARACTERS = 2**22


@dataclass(frozen=True)
class Prompt:
    """A prompt, with the spans that `at` can name. The last occurrence of each span counts.

    Args:
        content: A string, or chat messages.
        subject, question: Parts of the prompt. By default the question is the last message, or the whole string.
        response: Text or token ids that follow the prompt by teacher forcing.
        answer: A part of the response. By default, all of it.
    """

    content: str | Messages
    subject: str | None = None
    response: str | Sequence[int] | None = None
    question: str | None = None
    answer: str | None = None


PromptLike = str | Messages | Prompt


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

    def __init__(self) -> None:
        self._settings: tuple[Any, ...] = ()
        self._openings: dict[str, Encoded] = {}  # prompts without their responses

    def __call__(self, tokenizer: Any, prompts: Sequence[PromptLike], thinking: bool | None) -> list[Encoded]:
        settings = (tokenizer, thinking, str(tokenizer.chat_template), len(tokenizer), _tokenize(tokenizer, "a", True))
        if settings != self._settings or sum(map(len, self._openings)) > _REMEMBERED_CHARACTERS:
            self._settings, self._openings = settings, {}
        if isinstance(prompts, str | Prompt) or (len(prompts) > 0 and isinstance(next(iter(prompts)), Mapping)):
            raise InputError("Give a list of prompts; put a single prompt or conversation in a list of its own.")
        encoded: list[Encoded] = []
        whole = (p if isinstance(p, Prompt) else Prompt(p) for p in prompts)
        # Options and samples repeat a prompt in a row.
        for bare, same in groupby(whole, key=lambda p: Prompt(p.content, p.subject, question=p.question)):
            key = repr(bare)
            # Only of built-in types is `repr` sure to show all that they hold.
            built_in = isinstance(bare.content, str | list | tuple) and {*map(type, bare.content)} <= {str, dict}
            if key not in self._openings or not built_in:
                self._openings[key] = _encode(tokenizer, bare, thinking)
            encoded += [_with_response(tokenizer, self._openings[key], prompt) for prompt in same]
        return encoded


def find_parts(tokenizer: Any, prompt: Prompt, thinking: bool | None, parts: Sequence[str]) -> list[range]:
    """The tokens of texts that stand in a prompt in this order, each as late as it can."""
    text, (_, end) = _render(tokenizer, prompt.content, thinking)
    offsets, ranges = _tokenize(tokenizer, text, special=isinstance(prompt.content, str))[1], []
    for part in reversed(parts):
        span = _find(text, part.strip(), "text", (0, end))
        ranges.append(_tokens_in(offsets, span))
        end = span[0]
    return ranges[::-1]


def _encode(tokenizer: Any, prompt: Prompt, thinking: bool | None) -> Encoded:
    text, asked = _render(tokenizer, prompt.content, thinking)
    # A chat template writes its own special tokens; adding more would double the BOS.
    ids, offsets = _tokenize(tokenizer, text, special=isinstance(prompt.content, str))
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


def _with_response(tokenizer: Any, opening: Encoded, prompt: Prompt) -> Encoded:
    ids, spans = opening.ids, dict(opening.spans)
    reply: list[int] = []
    if isinstance(prompt.response, str):
        reply = _tokenize(tokenizer, prompt.response, special=False)[0]
    elif prompt.response is not None:
        reply = [int(token) for token in prompt.response]
    spans["response"] = spans["answer"] = range(len(ids), len(ids) + len(reply))
    if prompt.answer is not None:
        # Generated ids need not be how their text would be tokenised, so measure them as they are.
        ends = [len(tokenizer.decode(reply[: i + 1])) for i in range(len(reply))]
        said = tokenizer.decode(reply)
        in_reply = _tokens_in(list(zip([0, *ends], ends, strict=False)), _find(said, prompt.answer, "answer"))
        spans["answer"] = range(len(ids) + in_reply.start, len(ids) + in_reply.stop)
    return Encoded((*ids, *reply), len(ids), spans)


def _tokenize(tokenizer: Any, text: str, special: bool) -> tuple[list[int], list[Span]]:
    out = tokenizer(text, add_special_tokens=special, return_offsets_mapping=tokenizer.is_fast, verbose=False)
    return out["input_ids"], out.get("offset_mapping", [])


def _render(tokenizer: Any, messages: str | Messages, thinking: bool | None) -> tuple[str, Span]:
    """The templated text, and where the last message stands in it. A string is taken as it is."""
    if isinstance(messages, str):
        return messages, (0, len(messages))
    if not tokenizer.chat_template:
        raise InputError("This model has no chat template. Give prompts as strings.")
    if not messages or not all(isinstance(m, Mapping) and "role" in m and "content" in m for m in messages):
        raise InputError("A prompt is a string, or a list of messages that each have a role and a content.")
    options = {} if thinking is None else {"enable_thinking": thinking}

    def apply(chat: Messages) -> str:
        return str(tokenizer.apply_chat_template(list(chat), tokenize=False, add_generation_prompt=True, **options))

    last = messages[-1]["content"].strip()
    has_system = messages[0]["role"] == "system" and len(messages) > 1
    try:
        text = apply(messages)
    except TemplateError as error:
        if not has_system:
            raise InputError(f"The model's chat template rejects these messages: {error}") from error
        text = ""
    if has_system and (not text or messages[0]["content"].strip() not in text):
        # The template rejects or drops a system line, so it leads the first user turn instead.
        joined = {**messages[1], "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
        text, (_, end) = _render(tokenizer, [joined, *messages[2:]], thinking)
        return text, (end - len(last), end)
    # A search for the message alone could land in the template's closing words.
    marked = apply([*messages[:-1], {**messages[-1], "content": _MARK}])
    closing = len(marked) - marked.rfind(_MARK) - 1
    start = text.rfind(last, 0, len(text) - closing)
    return text, (start, start + len(last)) if start >= 0 else (0, 0)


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
