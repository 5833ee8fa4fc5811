"""What the truth and error halves of `metaprobe probe` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from metaprobe.answers import Place
from metaprobe.data.items import Task
from metaprobe.engine.model import Model
from metaprobe.probes import reliability, topics
from metaprobe.probes.contract import Classifier
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.report.builder import ResultBuilder


@dataclass(frozen=True)
class Plan:
    model: Model
    task: Task
    test: Task | None
    places: Sequence[Place]  # empty for the defaults
    layers: Sequence[int]
    site: str
    seed: int
    other: Model | None
    estimator: Classifier
    skip_long: bool


def add_robustness(more: ResultBuilder, signal: CrossFittedProbe, logits: Mapping[str, np.ndarray]) -> None:
    """Transfer across topics, and calibration. `logits` are the baselines that claim to be probabilities."""
    more.add(*topics.across_topics(signal.examples, signal.swept.places[-1], signal.swept.layers))
    more.add(*reliability.compare(signal, logits))
