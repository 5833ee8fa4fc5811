"""Earlier names for `ConfidencePrompt` and its methods."""

from collections.abc import Sequence

import numpy as np

from metaprobe.confidence.prompt import SCALES, ConfidencePrompt, final_text, shown  # noqa: F401
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Messages, Prompt

parse = ConfidencePrompt.of("before").parse


def prompts(model: Model, when: str, scale: str, texts: Sequence[str], turns: Sequence[Messages] = ()) -> list[Prompt]:
    return ConfidencePrompt.of(when, scale).prompts(model, texts, turns)


def from_distribution(model: Model, asked: Sequence[Prompt], scale: str = "numbers") -> np.ndarray:
    return ConfidencePrompt.of("before", scale).expected(model, asked)


def sampled(model: Model, asked: Sequence[Prompt], scale: str, seed: int) -> np.ndarray:
    return ConfidencePrompt.of("before", scale).sample(model, asked, seed)
