"""What the rules make of a reply: their best guess, and why they doubt it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

Doubt = Literal["several", "mention", "partial", "wording", "script"]
DOUBTS: dict[Doubt, str] = {
    "several": "more than one candidate answer",
    "mention": "the reference only mentioned",
    "partial": "part of the reference",
    "wording": "perhaps the reference in other words",
    "script": "a script that the rules cannot split into words",
}


@dataclass(frozen=True)
class Grade:
    """The rules' verdict on a reply.

    Args:
        right: Whether it gives an accepted answer. With a `doubt`, this is only a guess.
        doubt: Why the rules cannot tell: "several", "mention", "partial", "wording" or "script". None if they can.
    """

    right: bool
    doubt: Doubt | None = None

    def __bool__(self) -> bool:
        return self.right


RIGHT, WRONG = Grade(True), Grade(False)


def best(grades: Iterable[Grade]) -> Grade:
    """The grade against several accepted answers, of which any will do."""
    return max(grades, key=lambda grade: (grade.right, grade.right == (grade.doubt is None)), default=WRONG)


def offered(right: Sequence[bool]) -> Grade:
    """The grade of a reply that puts forward alternatives, given whether each is `right`. A mix earns no credit."""
    return Grade(False, "several") if len(set(right)) > 1 else Grade(any(right))


def agreed(grades: Sequence[Grade]) -> Grade:
    """The grade of a reply with several readings, the likeliest first. It is in doubt if they disagree."""
    if not grades:
        return WRONG
    return grades[0] if len({grade.right for grade in grades}) == 1 else Grade(grades[0].right, "several")
