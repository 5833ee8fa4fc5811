"""Rows that fit under the header only because a cell was cut at its own, unquoted separator."""

import re
from collections.abc import Callable, Sequence
from typing import Any

Line = tuple[int, Sequence[Any]]

_QUESTION_MARKS = ("?", "？")
# What the two halves of a cut cell look like.
_SIGNS: tuple[Callable[[str, str], object], ...] = (
    lambda left, right: right.startswith(" ") and not left.endswith((*_QUESTION_MARKS, ".")),  # Paris, France
    lambda left, right: right.rstrip().endswith(_QUESTION_MARKS) and not left.endswith(_QUESTION_MARKS),  # Veni,vidi?
    lambda left, right: re.search(r"(?<![\d.])\d{1,3}$", left) and re.match(r"\d{3}(?!\d)", right),  # 1,200
)


def cut_lines(text: str, delimiter: str, body: Sequence[Line], replies: Sequence[int]) -> list[int]:
    """The lines with a sign of a cut between two columns, where at most a third of the other rows show that sign.

    `replies` are the positions of columns in which any text is usual, leading spaces included.
    """
    lines, suspects = text.split("\n"), set()
    for column in set(range(1, max((len(cells) for _, cells in body), default=0))) - set(replies):
        pairs = [(n, cells[column - 1], cells[column]) for n, cells in body if len(cells) > column and cells[column]]
        pairs = [pair for pair in pairs if pair[1]]
        for sign in _SIGNS:
            shown = [(number, left, right) for number, left, right in pairs if sign(left, right)]
            if 3 * (len(shown) - 1) > len(body) - 1 or (sign is _SIGNS[-1] and _is_numbers(pairs, shown)):
                continue
            suspects |= {number for number, left, right in shown if f"{left}{delimiter}{right}" in lines[number - 1]}
    return sorted(suspects)


def _is_numbers(pairs: Sequence[tuple[int, str, str]], shown: Sequence[tuple[int, str, str]]) -> bool:
    """Whether the second column holds numbers in other rows, so that three digits in it are no surprise."""
    suspect = {number for number, _, _ in shown}
    return any(right.strip()[:1].isdigit() for number, _, right in pairs if number not in suspect)
