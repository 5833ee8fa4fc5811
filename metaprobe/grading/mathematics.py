"""Mathematical expressions: finding them in plain text, and comparing them through Math-Verify."""

import os
import re
import threading
import unicodedata
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any

from metaprobe.data.words import Span

_SECONDS = 5
_LONGEST = 400  # characters
# Evaluating a tower of powers or a large factorial would not end.
_UNBOUNDED = re.compile(r"\^[{(\s]*(?:[\d.]+[})\s]*(?:\^|!)|\d{5})|\d{5}!|![!)]")
_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+|(?<![A-Za-z])(?:sqrt|pi|sin|cos|tan|log|ln|exp)(?![a-z])")
_TOKEN = re.compile(r"[^\s\u3000-\u9fff，]+")
_OPERATORS = tuple("+-*/×÷·^=<>≤≥≠±∪&")
_SIGNS_OF_MATHS = re.compile(
    r"\\[A-Za-z]{2}|[√π∞]|[\w)}] ?(?:[\^=<>≤≥≠+*]|[<>]=) ?[-\w({\\]|\b\d+[xyzn]\b"
    r"|\b[a-z][²³]|\b[a-z] - \w|\d - \d*[a-z]\b"
    r"|sqrt\(|^[(\[]-?[\d./]+(?:, ?-?[\d./]+)+[)\]]$"
)
_RAISED = re.compile(r"[⁻⁰¹²³⁴-⁹]+")


def _mathematical(token: str) -> bool:
    """Whether a token can be part of a formula: it holds no word, though it may hold the "ab" of "2ab"."""
    letters = re.findall(r"[^\W\d_²³π]+", _COMMAND.sub(" ", token))
    longest = 2 if re.search(r"[\d^=+*\\{]", token) else 1
    return all(len(run) <= longest for run in letters) and not re.search("[#'’\"]", token)


def _continues(text: str, run: Span, token: re.Match[str]) -> bool:
    """Whether an operator, a command or an open bracket ties the token to the run before it."""
    before, gap = text[max(run[0], run[1] - _LONGEST) : run[1]], text[run[1] : token.start()]
    if "\n" in gap:
        return False
    tied = before.endswith(_OPERATORS) or token[0].startswith((*_OPERATORS, "\\")) or re.search(r"\\\w+$", before)
    return bool(tied) or sum(map(before.count, "({[")) > sum(map(before.count, ")}]"))


def formulas(text: str) -> Iterator[Span]:
    """Each longest run of numbers, variables, operators and LaTeX commands."""
    runs: list[Span] = []
    for token in _TOKEN.finditer(text):
        if not _mathematical(token[0]):
            continue
        if runs and not text[runs[-1][1] : token.start()].strip() and _continues(text, runs[-1], token):
            runs[-1] = runs[-1][0], token.end()
        else:
            runs.append(token.span())
    for start, end in runs:
        start += 2 * text.startswith(("- ", "* "), start, end)  # a bullet
        end = start + len(text[start:end].rstrip(".,;:!? -"))
        if start < end:
            yield start, end


def is_formula(text: str) -> bool:
    """Whether the whole text is mathematics, and more than a number or a name such as "C++"."""
    return bool(_SIGNS_OF_MATHS.search(text)) and all(map(_mathematical, text.split()))


def _limit() -> int | None:
    """Math-Verify keeps time by a signal, which only a POSIX main thread can receive."""
    return _SECONDS if os.name == "posix" and threading.current_thread() is threading.main_thread() else None


def _latex(formula: str) -> str:
    formula = _RAISED.sub(lambda raised: f"^{{{unicodedata.normalize('NFKC', raised[0])}}}", formula)
    formula = re.sub(r"√\s*(\w+|\([^()]*\))", r"\\sqrt{\1}", formula.replace("**", "^").replace("−", "-"))
    return re.sub(r"\^(-\d+)", r"^{\1}", formula)


@lru_cache(maxsize=4096)
def parsed(formula: str) -> Any:
    """The SymPy object, or None if the formula cannot be read."""
    from math_verify import LatexExtractionConfig, parse

    if len(formula) > _LONGEST or _UNBOUNDED.search(latex := _latex(formula)):
        return None
    found = parse(f"$${latex}$$", [LatexExtractionConfig()], "no_fallback", "first_match", _limit())
    return found[0] if found else None


def rational(formula: str) -> Fraction | None:
    """The exact value of a formula that comes to a whole number, a fraction or a decimal."""
    expression = parsed(formula)
    if not getattr(expression, "is_number", False):
        return None
    value = expression.doit()
    if value.is_Rational:
        return Fraction(value.p, value.q) if max(abs(value.p), value.q).bit_length() < 2000 else None
    return Fraction(f"{float(value):.12g}") if value.is_Float and abs(value) < 1e300 else None


def same_formula(said: str, wanted: str) -> bool | None:
    """Whether two formulas mean the same. None if they are written differently and one cannot be read."""
    from math_verify import verify

    if "".join(said.split()) == "".join(wanted.split()):
        return True
    if parsed(said) is None or parsed(wanted) is None:
        return None
    return bool(verify(parsed(wanted), parsed(said), timeout_seconds=_limit()))
