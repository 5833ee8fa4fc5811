"""Which characters of a text each of its tokens stands for."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Int
from rapidfuzz.distance import Indel

_LONGEST_RUN = 8  # tokens that may pass before a character is whole


def token_ranges(tokenizer: Any, ids: Sequence[int], text: str) -> Int[np.ndarray, "token 2"]:
    """Each token's start and end in `text`. Tokens that share a character all cover it.

    The tokens may spell `text` a little differently: with a space before it, say, or in another Unicode form.
    """
    spelt, ranges, before, first = "", [], 0, 0
    for end in range(1, len(ids) + 1):
        piece = _piece(tokenizer, tuple(ids[before:first]), tuple(ids[first:end]))
        if piece.endswith("\ufffd") and end < min(len(ids), first + _LONGEST_RUN):
            continue
        ranges += [(len(spelt), len(spelt) + len(piece))] * (end - first)
        spelt, before, first = spelt + piece, first, end
    in_text = np.full(len(spelt) + 1, len(text))
    for step in Indel.opcodes(spelt, text):
        matched = np.arange(step.dest_start, step.dest_end)
        in_text[step.src_start : step.src_end] = matched if step.tag == "equal" else step.dest_start
    return np.asarray(in_text[np.array(ranges, dtype=int).reshape(-1, 2)])


def is_blank(tokenizer: Any, token: int) -> bool:
    """Whether a token is all space, or a control token."""
    return not _piece(tokenizer, (), (token,)).strip()


@lru_cache(maxsize=2**16)
def _piece(tokenizer: Any, before: tuple[int, ...], ids: tuple[int, ...]) -> str:
    """The text that `ids` add. Decoded alone, a SentencePiece token would lose its space."""
    head, whole = (
        tokenizer.decode(list(part), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for part in (before, before + ids)
    )
    return str(whole[len(head) :])
