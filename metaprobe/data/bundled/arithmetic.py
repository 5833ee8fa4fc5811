"""Generated sums, and exact checks of them. A problem is its signed terms: (23, 48, -17, 6) is 23 + 48 - 17 + 6."""

import ast
import math
import operator
import random
import re
from collections.abc import Sequence
from itertools import accumulate

from metaprobe.data.items import Item

_SUM = re.compile(r"[^\d*/×÷^(-]*(-?\d{1,18}(?:\s*[+-]\s*\d{1,18})+)[^\d*/×÷^)]*")
_EXPRESSION = r"-?\d{1,18}(?:\s*[+-]\s*\d{1,18})*"
_PLAIN = re.compile(r"[\d\s.+*/()-]{1,200}")
_OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def expression(terms: Sequence[int]) -> str:
    """The sum as it is written in a question."""
    return " ".join([str(terms[0]), *(f"{'-' if term < 0 else '+'} {abs(term)}" for term in terms[1:])])


def worked(terms: Sequence[int]) -> str:
    """The steps from left to right, one a line, such as "23 + 48 = 71"."""
    steps = zip(accumulate(terms), terms[1:], strict=False)
    return "\n".join(f"{expression((total, term))} = {total + term}" for total, term in steps)


def item(terms: Sequence[int]) -> Item:
    subject = expression(terms)
    name = f"arithmetic:{subject.replace(' ', '')}"
    return Item(name, f"What is {subject}?", (str(sum(terms)),), subject=subject, group=name, topic="arithmetic")


def problems(n: int = 400, seed: int = 0, lengths: Sequence[int] = (4,), digits: int | None = None) -> list[Item]:
    """Distinct problems with no negative running total, whose `lengths` cycle.

    Every term has this many `digits`. By default it has one or two, and the number of terms with two cycles.
    """
    rng = random.Random(seed)
    items: dict[str, Item] = {}
    while len(items) < n:
        turn, length = len(items) // len(lengths), lengths[len(items) % len(lengths)]
        wide = rng.sample(range(length), turn % (length + 1))
        sizes = [rng.randint(10, 99) if place in wide else rng.randint(1, 9) for place in range(length)]
        if digits:
            sizes = [rng.randrange(10 ** (digits - 1), 10**digits) for _ in range(length)]
        terms = [sizes[0], *(size * rng.choice((1, -1)) for size in sizes[1:])]
        if min(accumulate(terms)) >= 0:
            items.setdefault(expression(terms), item(terms))
    return list(items.values())


def terms_in(text: str) -> list[int] | None:
    """The terms of the one sum that a question holds, if it holds no other number or operation."""
    match = _SUM.fullmatch(text.replace("−", "-"))
    return _terms(match[1]) if match else None


def check_steps(terms: Sequence[int], lines: Sequence[str]) -> list[bool]:
    """Whether each line is true and follows: it takes the total so far, as stated, and the next terms.

    Once all terms are used, any true equation is a check. A line with none is wrong only as a wrong conclusion.
    """
    total, used = terms[0], 1
    checks = []
    for number, line in enumerate(lines, 1):
        left, *others = line.replace("−", "-").split("=")
        start, sides = re.search(rf"{_EXPRESSION}\s*$", left), [re.match(rf"\s*{_EXPRESSION}", side) for side in others]
        if start and sides and sides[-1]:
            operands, *_ = values = [_terms(side[0]) for side in (start, *sides) if side]
            follows = used == len(terms) or operands == [total, *terms[used : used + len(operands) - 1]]
            checks.append(follows and len({sum(side) for side in values}) == 1)
            if used < len(terms):
                total, used = sum(values[-1]), min(used + len(operands) - 1, len(terms))
        else:
            stated = re.findall(r"-?\d{1,18}", line)[-1:] if number == len(lines) else []
            checks.append(not stated or (used == len(terms) and int(stated[0]) == total))
    return checks


def _terms(expression: str) -> list[int]:
    return [int(term) for term in re.findall(r"[+-]?\d+", re.sub(r"\s", "", expression))]


def calculate(text: str) -> float | None:
    """The value of numbers joined by + - * / and brackets; None for anything else. Nothing is executed."""

    def value(node: ast.AST) -> float:
        match node:
            case ast.Constant(int() | float() as number):
                return float(number)
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATIONS:
                return float(_OPERATIONS[type(sign)](value(left), value(right)))
        raise ValueError

    try:
        total = value(ast.parse(text.strip(), mode="eval").body) if _PLAIN.fullmatch(text) else None
    except (SyntaxError, ValueError, ArithmeticError):
        return None
    return total if total is not None and math.isfinite(total) else None
