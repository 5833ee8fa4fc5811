"""The steps of a reply as runs of tokens."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from metaprobe.engine.model import Model


def step_breaks(model: Model) -> frozenset[int]:
    """A step is a line. A base model writes its reply on one line, with semicolons between steps."""
    return _holding(model.tokenizer, "\n" if model.chat else "\n;")


@lru_cache(maxsize=4)
def _holding(tokenizer: Any, marks: str) -> frozenset[int]:
    texts = tokenizer.batch_decode([[i] for i in range(len(tokenizer))])
    return frozenset(i for i, text in enumerate(texts) if any(mark in text for mark in marks))


def spans(token_ids: Sequence[int], breaks: Collection[int]) -> list[range]:
    runs = (list(run) for between, run in groupby(enumerate(token_ids), lambda t: t[1] in breaks) if not between)
    return [range(run[0][0], run[-1][0] + 1) for run in runs]
