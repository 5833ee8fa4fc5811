"""Rows that fit under the header only because a cell was cut at its own, unquoted separator."""

import re
from collections.abc import Sequence
from typing import Any

Line = tuple[int, Sequence[Any]]  # a row's number in the file and its cells, None where blank

_QUESTION_MARKS = ("?", "？")


def cut_lines(text: str, delimiter: str, body: Sequence[Line], replies: Sequence[int]) -> list[int]:
    """The lines with a sign of a cut between two columns, where at most a third of the other rows show that sign.

    `replies` are the positions of the columns of replies, which often open with a space or end with a question.
    """
    lines, suspects = text.split("\n"), set()
    for column in range(1, max((len(cells) for _, cells in body), default=0)):
        rows = {number: cells for number, cells in body if len(cells) > column and cells[column - 1] and cells[column]}
        spaced = {number for number, cells in rows.items() if _opens_with_a_space(cells, column)}
        asking = {number for number, cells in rows.items() if _ends_the_question(cells, column)}
        digits = {number for number, cells in rows.items() if _continues_a_number(cells, column)}
        if any(cells[column][0].isdigit() for number, cells in rows.items() if number not in digits):
            digits = set()  # it is a column of numbers
        for shown in [spaced & asking] if column in replies else [spaced, asking, digits]:
            if 3 * (len(shown) - 1) <= len(body) - 1:
                # The two cells stand so in the line only if neither is in quotes.
                suspects |= {n for n in shown if delimiter.join(rows[n][column - 1 : column + 1]) in lines[n - 1]}
    return sorted(suspects)


def _opens_with_a_space(cells: Sequence[Any], column: int) -> bool:
    """As the second half of "Paris, France" does."""
    return cells[column].startswith(" ") and not cells[column - 1].endswith((*_QUESTION_MARKS, "."))


def _ends_the_question(cells: Sequence[Any], column: int) -> bool:
    """Whether this cell alone ends with a question mark, as the second half of "Who said Veni,vidi?" does."""
    if not cells[column].rstrip().endswith(_QUESTION_MARKS) or cells[column - 1].endswith("."):
        return False
    return sum((cell or "").rstrip().endswith(_QUESTION_MARKS) for cell in cells) == 1


def _continues_a_number(cells: Sequence[Any], column: int) -> bool:
    """As the second half of "1,200" does."""
    return bool(re.match(r"\d{3}(?!\d)", cells[column]) and re.search(r"(?<![\d.])\d{1,3}$", cells[column - 1]))
