"""What the output alone says about an error. Each of `LABELS` rises with the chance of one."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from metaprobe.answers import Answers, gold_ids

LABELS: dict[str, str] = {
    "sequence_probability": "sequence probability",
    "min_token_probability": "minimum token probability",
    "entropy": "mean token entropy",
    "length": "length",
}


def span_scores(logprobs: Sequence[float], entropies: Sequence[float], length: int) -> list[float]:
    """The figures of `LABELS`, for one run of tokens.

    They are on a log scale. That changes no ranking, and spares a linear combiner their long tails: a probe must not
    seem to add information merely by straightening a baseline.
    """
    raw = (-sum(logprobs), -min(logprobs, default=0), sum(entropies) / max(len(entropies), 1), length)
    return [math.log(max(x, 0) + 1e-4) for x in raw]


def by_name(rows: Sequence[Sequence[float]]) -> dict[str, np.ndarray]:
    return dict(zip(LABELS, np.array(rows).reshape(-1, len(LABELS)).T, strict=True))


def output_scores(answers: Answers) -> dict[str, np.ndarray]:
    """From the final answer's tokens, at no cost beyond the reply."""
    finals = [(reply.generation, reply.reading.start) for reply in answers]
    return by_name([span_scores(g.logprobs[start:], g.entropies[start:], len(g.token_ids)) for g, start in finals])


def gold_logprobs(answers: Answers) -> list[Sequence[float]]:
    """The log-probability of each token of each item's first reference answer, as the whole reply."""
    model, golds = answers.setting.unchanged_model(), gold_ids(answers)
    prompts = [replace(r.prompt, response=[*model.skip_thinking, *ids]) for r, ids in zip(answers, golds, strict=True)]
    with model.stage("Scoring the reference answers"):
        return [scores.logprobs for scores in model.score(prompts, last=[*map(len, golds)])[0]]
