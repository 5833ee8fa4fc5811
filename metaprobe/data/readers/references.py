"""Reference answers as benchmarks write them: the result of a worked solution, and whether one is mathematics."""

import re
from collections.abc import Sequence

from metaprobe.data.items import Item, Kind

_NUMERIC_SHARE = 2 / 3
_BOX = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z])\s*")
_AFTER_HASHES = re.compile(r"(?<!#)####[ \t]*([^\s#][^\n]*)\Z")
_THOUSANDS = re.compile(r"-?\d{1,3}(?:,\d{2,3})*,\d{3}(?:\.\d+)?")
_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBER = rf"[-+−]?[$£€]?(?:\d+ )?{_DECIMAL}(?: ?/ ?{_DECIMAL})? ?%?"
_NUMBERS = re.compile(rf"{_NUMBER}|[(\[] ?{_NUMBER}(?:, ?{_NUMBER})+ ?[)\]]")  # one, or a point or an interval
_LATEX = re.compile(
    r"\\(?:[dt]?frac|sqrt|pi|cdot|times|infty|circ|left|begin|pm|log|sin|cos|binom)(?![A-Za-z])|\\[%$!]"
)
_ALGEBRA = re.compile(r"(?=.*\d)(?=.*(?:[\^=*+√]|[a-z] ?-|- ?\d*[a-z]))(?:[\d\s.,+\-−*/^=(){}√π]|[a-z](?![a-z]))+")


def last_boxed(text: str) -> str | None:
    r"""What the last `\boxed{…}` holds, or None if there is none or it does not close."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    rest, depth = text[boxes[-1].end() :], 0
    if not rest.startswith("{"):  # TeX also takes \boxed 7
        bare = re.match(r"[^\s$]+", rest)
        return bare[0].rstrip(".") if bare else None
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[1 : brace.start()].strip() or None
    return None


def final_result(solution: str) -> str | None:
    r"""The result of a worked solution: what follows a closing `####`, as in GSM8K, or is boxed last, as in MATH."""
    if marked := _AFTER_HASHES.search(solution.rstrip()):
        result = last_boxed(marked[1]) or marked[1]
        return result.replace(",", "") if _THOUSANDS.fullmatch(result) else result
    return last_boxed(solution)


def is_mathematics(answer: str) -> bool:
    """Whether a reference is a number, a fraction or an expression. A date is none, and "033" is one."""
    answer = re.sub(r"^\$+(.*?)\$+$", r"\1", answer.strip(), flags=re.DOTALL)
    return bool(_NUMBERS.fullmatch(answer) or _LATEX.search(answer) or _ALGEBRA.fullmatch(answer))


def is_numeric(item: Item) -> bool:
    return all(is_mathematics(str(answer)) for answer in item.answers)


def kind_of(items: Sequence[Item]) -> Kind:
    """The kind picks the prompt. A reply is compared by the type of its own reference, so a few odd ones do no harm."""
    if any(item.choices for item in items):
        return "choices"
    if answered := [item for item in items if item.answers]:
        return "numeric" if sum(map(is_numeric, answered)) / len(answered) >= _NUMERIC_SHARE else "questions"
    labelled = any(item.label is not None for item in items)
    return "statements" if labelled and all(item.response is None for item in items) else "questions"
