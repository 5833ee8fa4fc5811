"""Reasoning between tags, and the final answer that follows it."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from metaprobe.engine.prompts import encode

OPEN, CLOSE = "<think>", "</think>"


def closing_text(tokenizer: Any, thinking: bool | None) -> str:
    """What must follow the generation prompt for the final answer to start; empty if the model will not think."""
    if OPEN not in str(tokenizer.chat_template) and "enable_thinking" not in str(tokenizer.chat_template):
        return ""
    text = tokenizer.decode(encode(tokenizer, [[{"role": "user", "content": "?"}]], thinking)[0].ids).rstrip()
    if text.endswith(OPEN):
        return f"\n{CLOSE}\n\n"
    return "" if text.endswith(CLOSE) or thinking is False else f"{OPEN}\n\n{CLOSE}\n\n"


def answer_start(tokenizer: Any, ids: Sequence[int], opened: bool) -> int | None:
    """How many tokens precede the final answer, or None if reasoning never closed.

    `opened` says that the prompt wrote the opening tag.
    """
    text = tokenizer.decode(ids)
    if CLOSE not in text:
        return None if opened or text.lstrip().startswith(OPEN) else 0

    def answering(n: int) -> bool:
        return bool(tokenizer.decode(ids[: n + 1]).partition(CLOSE)[2].strip())

    return bisect_left(range(len(ids)), True, key=answering)
