"""What the output alone says about an error. Every score here rises with the chance of one."""

import numpy as np

from metaprobe.answers import Answers

LABELS = {
    "sequence_probability": "sequence probability",
    "min_token_probability": "minimum token probability",
    "entropy": "mean token entropy",
    "length": "length",
}


def output_scores(answers: Answers) -> dict[str, np.ndarray]:
    """From the final answer's tokens, at no cost beyond the reply.

    They are on a log scale. That changes no ranking, and spares a linear combiner their long tails: a probe must not
    seem to add information merely by straightening a baseline.
    """
    rows = []
    for reply in answers:
        said, start = reply.generation, reply.reading.start
        logprobs, entropies = said.logprobs[start:], said.entropies[start:]
        rows.append([-sum(logprobs), -min(logprobs), np.mean(entropies), len(said.token_ids)])
    return dict(zip(LABELS, np.log(np.maximum(np.array(rows), 0).reshape(-1, len(LABELS)) + 1e-4).T, strict=True))
