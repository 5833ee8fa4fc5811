"""A behaviour as a continuous number: its log-odds, by teacher forcing."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

# These first words begin too many kinds of reply to mark a behaviour alone.
_OPENING = re.compile(r"(?:(?:I|I['’]m|It|It['’]s|That|This|There|The|As)\s+)?[\w'’]+")
_MOST, _COVERAGE = 3, 0.9


def find_openings(texts: Sequence[str], shown: Sequence[bool]) -> tuple[list[str], float]:
    """A few opening words that begin the texts that show a behaviour and few others, and the share that they begin."""
    counts = {True: Counter[str](), False: Counter[str]()}
    for text, shows in zip(texts, shown, strict=True):
        if match := _OPENING.match(text.strip()):
            counts[shows][match[0]] += 1
    chosen: list[str] = []
    for opening, count in counts[True].most_common():
        covered = sum(counts[True][o] for o in chosen) >= _COVERAGE * counts[True].total()
        overlaps = any(opening.startswith(o) or o.startswith(opening) for o in chosen)  # it would be counted twice
        if count > counts[False][opening] and not (covered or overlaps or len(chosen) == _MOST):
            chosen.append(opening)
    return chosen, sum(counts[True][o] for o in chosen) / max(sum(shown), 1)


def log_odds(probabilities: np.ndarray) -> np.ndarray:
    """Above 1 - 1e-6, float32 log-probabilities no longer tell values apart."""
    p = np.clip(probabilities, 1e-300, 1 - 1e-6)
    return np.asarray(np.log(p) - np.log1p(-p))
