"""A behaviour as a continuous number: its log-odds, by teacher forcing."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from metaprobe.grading.classify import ReplyLabels
from metaprobe.grading.reading import Reading

DEFAULT_OPENINGS = {"refusal": ["I don't", "I'm not", "Sorry"], "hedging": ["Probably", "I think", "Maybe"]}
# These first words begin too many kinds of reply to mark a behaviour alone.
_OPENING = re.compile(r"(?:(?:I|I['’]m|It|It['’]s|That|This|There|The|As)\s+)?[\w'’]+")
_MOST, _COVERAGE = 3, 0.9


def shows(behavior: str, label: ReplyLabels | Reading) -> bool:
    return label.refusal if behavior == "refusal" else label.hedge


def find_openings(behavior: str, texts: Sequence[str], labels: Sequence[ReplyLabels]) -> list[str]:
    """The few opening words that begin nearly all of these texts that show the behaviour, and few that do not."""
    counts = {True: Counter[str](), False: Counter[str]()}
    for text, label in zip(texts, labels, strict=True):
        if found := _OPENING.match(text.strip()):
            counts[shows(behavior, label)][found[0]] += 1
    chosen: list[str] = []
    for opening, count in counts[True].most_common():
        covered = sum(counts[True][o] for o in chosen) >= _COVERAGE * counts[True].total()
        overlaps = any(opening.startswith(o) or o.startswith(opening) for o in chosen)  # it would be counted twice
        if count > counts[False][opening] and not (covered or overlaps or len(chosen) == _MOST):
            chosen.append(opening)
    return chosen or DEFAULT_OPENINGS[behavior]


def log_odds(probabilities: np.ndarray) -> np.ndarray:
    """Above 1 - 1e-6, float32 log-probabilities no longer tell values apart."""
    p = np.clip(probabilities, 1e-300, 1 - 1e-6)
    return np.asarray(np.log(p) - np.log1p(-p))
