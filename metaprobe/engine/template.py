"""What a chat template does, worked out by rendering short conversations with it."""

import re
from collections.abc import Collection, Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from metaprobe.engine.reasoning import TAG, THINK, THOUGHT_CHANNEL, Reasoning, divide
from metaprobe.engine.tokens import Span, Tokens
from metaprobe.errors import InputError

Messages = Sequence[Mapping[str, str]]

DATE = date(2024, 7, 26)  # stands in for today. Llama 3's templates fall back on this one where they have no clock
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
# The variables by which templates turn reasoning off and on.
_SWITCHES: Mapping[str, tuple[Any, Any]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning_effort": ("none", "high"),
}
# Private-use characters, which no template writes.
_QUESTION, _THOUGHT, _ANSWER, _NEXT = "\ue000", "\ue001", "\ue002", "\ue003"
_ASKED, _AGAIN = ({"role": "user", "content": text} for text in (_QUESTION, _NEXT))
_ANSWERED = {"role": "assistant", "content": _ANSWER}


class Template:
    """A tokenizer's chat template, with `thinking` on, off, or as the template has it. There may be none."""

    def __init__(self, tokenizer: Any, thinking: bool | None) -> None:
        self.tokenizer, self.thinking = tokenizer, thinking
        self.source: str = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self._dated = _CLOCK.sub(lambda call: repr(DATE.strftime(call[2])), self.source)
        self.date = DATE if self._dated != self.source else None
        self.tokens = Tokens(tokenizer, self.source + THINK.empty)

    def render(self, messages: Messages) -> tuple[str, Span]:
        """The prompt for `messages`, escaped for `Tokens.encode`, and where the last of them stands in it."""
        if not self.source:
            raise InputError("This model has no chat template. Give prompts as strings.")
        if not messages or not all(isinstance(m, Mapping) and "role" in m and "content" in m for m in messages):
            raise InputError("A prompt is a string, or a list of messages that each have a role and a content.")
        return self._render([self._escaped(message) for message in messages])

    @cached_property
    def switch(self) -> str | None:
        """The variable that turns reasoning on and off, if there is one."""
        for name, values in _SWITCHES.items():
            if name in self.source:
                off, on = (self._try([_ASKED], True, {name: value}) for value in values)
                # Most templates that take an effort have only levels of reasoning. One that has "none" starts there.
                if off != on and (values[0] is False or values[0] in self._try([_ASKED], True, {})):
                    return name
        return None

    @property
    def reasoning(self) -> Reasoning:
        """The format in which replies are read."""
        return self.own_reasoning or THINK

    @cached_property
    def own_reasoning(self) -> Reasoning | None:
        """The format that the template writes, that the tokenizer declares, or that the template prompts or drops."""
        usual = (form for form in (THINK, THOUGHT_CHANNEL) if self._handles(form))
        return self._written() or self._declared() or next(usual, None)

    @cached_property
    def tags(self) -> frozenset[int]:
        """The control tokens that set reasoning apart."""
        names = self.tokens.pattern.findall(self.reasoning.opening + self.reasoning.closing)
        return frozenset(self.tokens.controls[name] for name in names)

    @cached_property
    def opened(self) -> bool:
        """Whether a prompt ends inside the reasoning."""
        return self._closing_words.rstrip().endswith(self.reasoning.opening.strip())

    @cached_property
    def reasons(self) -> bool | None:
        """Whether a reply reasons before it answers. None if the template leaves that to the model."""
        if self.opened or self._closing_words.rstrip().endswith(self.reasoning.marker):
            return self.opened
        if self.switch:
            return self._prompt(self.thinking) != self._prompt(False)
        return True if self.reasoning.header else None

    @cached_property
    def skip(self) -> str:
        """What takes a reply that would reason straight to its answer."""
        if self.reasoning.marker in self._lead:
            return self._lead
        if self.opened:
            return self.reasoning.closing
        off = self._prompt(False).partition(_QUESTION)[2]
        closed = off.startswith(self._closing_words) and self.reasoning.marker in off
        return off.removeprefix(self._closing_words) if closed else self.reasoning.empty

    @cached_property
    def gap(self) -> str:
        """What must stand between a prompt and an answer that comes without reasoning, such as a space."""
        return "" if self.reasoning.marker in self._lead else self._lead

    @cached_property
    def turn_ends(self) -> tuple[int, ...]:
        """The token that ends the last reply of a conversation, then any other that ends an earlier one."""
        # A token that also ends the reasoning would stop a reply before its answer.
        ends = (next((t for t in run if t not in self.reasoning.closing), None) for run in self._after_answers)
        return tuple(self.tokens.controls[end] for end in dict.fromkeys(ends) if end)

    def is_inherited(self, stop_ids: Collection[int]) -> bool:
        """Whether this is a base model's copy of its chat model's template, given the checkpoint's own `stop_ids`.

        Such a checkpoint has one token to part documents, and stops on nothing that the template writes after a reply.
        """
        if self.tokenizer.bos_token_id not in (None, *stop_ids) or not self.turn_ends:
            return False
        return all(self.tokens.controls[token] not in stop_ids for run in self._after_answers for token in run)

    def context(self, reasons: bool) -> str:
        """The text just before an answer, for `Tokens.following`."""
        return self._closing_words + (self.skip if reasons else "")

    def _render(self, messages: Messages) -> tuple[str, Span]:
        last, options = messages[-1]["content"].strip(), self._options(self.thinking)
        has_system = messages[0]["role"] == "system" and len(messages) > 1
        try:
            text = self._apply(messages, True, options, self._in_parts)
        except TemplateError as error:
            if not has_system:
                raise InputError(f"The model's chat template rejects these messages: {error}") from error
            text = ""
        if has_system and (not text or messages[0]["content"].strip() not in text):
            # The template rejects or drops a system line, so it leads the first user turn instead.
            joined = {**messages[1], "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
            text, (_, end) = self._render([joined, *messages[2:]])
            return text, (end - len(last), end)
        # A search for the message alone could land in the template's closing words.
        marked = self._apply([*messages[:-1], {**messages[-1], "content": _QUESTION}], True, options, self._in_parts)
        closing = len(marked) - marked.rfind(_QUESTION) - 1
        start = text.rfind(last, 0, len(text) - closing)
        return text, (start, start + len(last)) if start >= 0 else (0, 0)

    def _escaped(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        content = message["content"]
        if not isinstance(content, str):
            return message
        escape = self.escape_reply if message["role"] == "assistant" else self.tokens.escape
        return {**message, "content": escape(content)}

    def escape_reply(self, text: str) -> str:
        """As `Tokens.escape`, but the tags around a reply's reasoning keep their meaning."""
        if not self.tokens.pattern.search(text):
            return self.tokens.escape(text)
        (begins, ends), start = divide(text, self.reasoning, opened=False)
        start, escape = len(text) if start is None else start, self.tokens.escape
        return text[:begins] + escape(text[begins:ends]) + text[ends:start] + escape(text[start:])

    def _options(self, thinking: bool | None) -> dict[str, Any]:
        if thinking is None:
            return {}
        name = self.switch or "enable_thinking"
        return {name: _SWITCHES[name][thinking]}

    def _apply(self, messages: Messages, prompt: bool, options: Mapping[str, Any], in_parts: bool) -> str:
        chat = [{**m, "content": [{"type": "text", "text": m["content"]}]} if in_parts else m for m in messages]
        settings = {"chat_template": self._dated, "tokenize": False, "add_generation_prompt": prompt}
        return str(self.tokenizer.apply_chat_template(chat, **settings, **options))

    def _try(self, messages: Messages, prompt: bool, options: Mapping[str, Any], in_parts: bool | None = None) -> str:
        """Empty if the template cannot render these messages."""
        in_parts = self._in_parts if in_parts is None else in_parts
        try:
            return self._apply(messages, prompt, options, in_parts) if self.source else ""
        except (TemplateError, TypeError):
            return ""

    @cached_property
    def _in_parts(self) -> bool:
        """Templates for text and images may read only lists of parts, and render a string as nothing."""
        as_string, as_parts = (_QUESTION in self._try([_ASKED], True, {}, in_parts) for in_parts in (False, True))
        return as_parts and not as_string

    def _prompt(self, thinking: bool | None) -> str:
        return self._try([_ASKED], True, self._options(thinking))

    def _turn(self, thinking: bool | None, *messages: Mapping[str, str]) -> str:
        """What follows the question, in a conversation that goes on with these messages."""
        return self._try([_ASKED, *messages], False, self._options(thinking)).partition(_QUESTION)[2]

    @cached_property
    def _closing_words(self) -> str:
        return self._prompt(self.thinking).partition(_QUESTION)[2]

    @cached_property
    def _lead(self) -> str:
        """What the template writes between a prompt and an answer that has no reasoning."""
        before, answer, _ = self._turn(self.thinking, _ANSWERED).partition(_ANSWER)
        return before.removeprefix(self._closing_words) if answer and before.startswith(self._closing_words) else ""

    @cached_property
    def _after_answers(self) -> list[list[str]]:
        """The control tokens that directly follow an answer: in the last turn, and in an earlier one."""
        runs = []
        for later in ([], [_AGAIN]):
            after = self._turn(self.thinking, _ANSWERED, *later).partition(_ANSWER)[2]
            run = re.match(rf"(?:\s*{self.tokens.pattern.pattern})*", after)
            runs.append(self.tokens.pattern.findall(run[0]) if run else [])
        return runs

    def _written(self) -> Reasoning | None:
        before, thought, rest = self._turn(True, _ANSWERED | {"reasoning_content": _THOUGHT}).partition(_THOUGHT)
        closing, answer, _ = rest.partition(_ANSWER)
        if not (thought and answer and closing.strip()):
            return None
        prompt = self._prompt(True).partition(_QUESTION)[2]
        opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        if not opening.strip():  # the prompt opens it, with its last tag
            starts = [tag.start() for tag in TAG.finditer(before)]
            return Reasoning(before[starts[-1] :], closing) if starts else None
        header = self._turn(True, _ANSWERED).partition(_ANSWER)[0].removeprefix(prompt)
        return Reasoning(opening, closing, header if header.strip() and closing.endswith(header) else "")

    def _declared(self) -> Reasoning | None:
        """From the `response_template` by which transformers parses replies, where that gives literal tags."""
        fields = (getattr(self.tokenizer, "response_template", None) or {}).get("fields", {})
        field = fields.get("reasoning_content") or fields.get("thinking") or {}
        opening, closing, header = field.get("open"), field.get("close"), fields.get("content", {}).get("open", "")
        if isinstance(opening, str) and isinstance(closing, str) and isinstance(header, str):
            return Reasoning(opening, closing + header, header)
        return None

    def _handles(self, form: Reasoning) -> bool:
        """Whether the template writes this format into a prompt, or drops it from an earlier turn."""
        opening, closing = form.opening.strip(), form.closing.strip()
        if closing not in self.source and opening not in self.source:
            return False
        prompts = "".join(self._prompt(mode).partition(_QUESTION)[2] for mode in (False, True))
        reasoned = {"role": "assistant", "content": f"{form.opening}{_THOUGHT}{form.closing}{_ANSWER}"}
        earlier = self._turn(None, reasoned, _AGAIN, _ANSWERED, _AGAIN)
        return opening in prompts or closing in prompts or (_ANSWER in earlier and _THOUGHT not in earlier)
