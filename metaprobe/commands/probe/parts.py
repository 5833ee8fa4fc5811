"""What the truth and error halves of `metaprobe probe` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from metaprobe.answers import Place
from metaprobe.data.items import Task
from metaprobe.engine.model import Model
from metaprobe.probes import reliability, topics, transfer
from metaprobe.probes.contract import Classifier
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import Estimate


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
    estimator: Classifier = None


def add_transfer(
    more: ResultBuilder, moved: transfer.Transfer, home: Mapping[str, Estimate], frame: pd.DataFrame
) -> None:
    """`frame` has a row for each test item, scored or not."""
    more.add(moved.findings, [transfer.section(moved, home)])
    more.provenance["test_data"] = moved.name
    more.sentences["auroc.transfer"] = transfer.sentence(moved)
    scores = dict(zip((item.id for item in moved.target.items), moved.scores, strict=True))
    more.rows.append(frame.assign(**{"arm": "transfer", "score.probe": frame["id"].map(scores)}))


def add_robustness(more: ResultBuilder, signal: CrossFittedProbe, logits: Mapping[str, np.ndarray]) -> None:
    """Transfer across topics, and calibration. `logits` are the baselines that claim to be probabilities."""
    more.add(*topics.across_topics(signal.examples, signal.swept.places[-1], signal.swept.layers))
    more.add(*reliability.compare(signal, logits))
