"""Is an error direction just a refusal or familiarity direction by another name?"""

import numpy as np
import pandas as pd
import torch

from metaprobe.answers import Answers
from metaprobe.direction import Direction
from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.inputs import bootstrap


def cosines(answers: Answers, direction: Direction) -> dict[str, Estimate]:
    """The cosines with refused − answered, and with obscure − well known (split at each topic's median popularity)."""
    x = answers.activations(direction.at, direction.layer, direction.site)
    refused, answered = (
        np.array(c, dtype=bool) for c in zip(*((r.reading.refusal, r.answered) for r in answers), strict=True)
    )
    popularity = pd.Series([reply.item.popularity for reply in answers], dtype=float)
    median = popularity.groupby([reply.item.topic or "" for reply in answers]).transform("median")
    contrasts = {
        "refusal": (refused, answered, "It needs both refusals and answers."),
        "familiarity": (
            (popularity < median).to_numpy(),
            (popularity >= median).to_numpy(),
            "The items have no popularity.",
        ),
    }
    findings = {}
    for name, (high, low, reason) in contrasts.items():
        enough = min(high.sum(), low.sum()) >= 5
        findings[f"cosine.{name}"] = _cosine(x, high, low, direction, answers.groups) if enough else undefined(reason)
    return findings


def _cosine(x: torch.Tensor, high: np.ndarray, low: np.ndarray, direction: Direction, groups: np.ndarray) -> Estimate:
    used = high | low
    centred, high, low = (x - x.mean(0)).numpy()[used], high[used], low[used]

    def cosine(weights: np.ndarray) -> np.ndarray:
        a, b = weights * high, weights * low
        difference = (a / a.sum(1, keepdims=True) - b / b.sum(1, keepdims=True)).astype(np.float32) @ centred
        return np.asarray(difference @ direction.vector.numpy() / np.linalg.norm(difference, axis=1))

    resampled = bootstrap(cosine, int(used.sum()), groups[used], tested=False)
    if resampled.value is None or resampled.low is None or resampled.high is None:
        return resampled
    # Resampling lengthens the difference and so shrinks every cosine; only the spread carries over.
    margin = (resampled.high - resampled.low) / 2
    return Estimate(resampled.value, max(resampled.value - margin, -1), min(resampled.value + margin, 1), resampled.n)
