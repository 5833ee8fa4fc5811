"""Generated three-step sums. A problem is its signed terms: (23, 48, -17, 6) is 23 + 48 - 17 + 6."""

import random
from collections.abc import Sequence
from itertools import accumulate

from metaprobe.tasks.items import Item

_TERMS = 4


def expression(terms: Sequence[int]) -> str:
    """The sum as it is written in a question."""
    return " ".join([str(terms[0]), *(f"{'-' if term < 0 else '+'} {abs(term)}" for term in terms[1:])])


def worked(terms: Sequence[int]) -> str:
    """The steps from left to right, one a line, such as "23 + 48 = 71"."""
    steps = zip(accumulate(terms), terms[1:], strict=False)
    return "\n".join(f"{expression((total, term))} = {total + term}" for total, term in steps)


def problems(n: int = 400, seed: int = 0) -> list[Item]:
    """Distinct problems whose running totals are never negative, with 0 to 4 two-digit operands in turn."""
    rng = random.Random(seed)
    items: dict[str, Item] = {}
    while len(items) < n:
        wide = rng.sample(range(_TERMS), len(items) % (_TERMS + 1))
        sizes = [rng.randint(10, 99) if place in wide else rng.randint(1, 9) for place in range(_TERMS)]
        terms = [sizes[0], *(size * rng.choice((1, -1)) for size in sizes[1:])]
        subject = expression(terms)
        if min(accumulate(terms)) >= 0 and subject not in items:
            name = f"arithmetic:{subject.replace(' ', '')}"
            text = f"What is {subject}?"
            items[subject] = Item(name, text, (str(sum(terms)),), subject=subject, group=name, topic="arithmetic")
    return list(items.values())
