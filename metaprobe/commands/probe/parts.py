"""What the truth and error halves of `metaprobe probe` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from metaprobe.answers import Place
from metaprobe.data.items import Task
from metaprobe.engine.model import Model
from metaprobe.probes import reliability, topics, transfer
from metaprobe.probes.examples import Examples
from metaprobe.probes.signal import Signal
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


def add_transfer(
    more: ResultBuilder, moved: transfer.Transfer, home: Mapping[str, Estimate], frame: pd.DataFrame
) -> None:
    """`frame` has a row for each test item, scored or not."""
    more.add(moved.findings, [transfer.section(moved, home)])
    more.provenance["test_data"] = moved.name
    more.sentences["auroc.transfer"] = transfer.sentence(moved)
    scores = dict(zip((item.id for item in moved.target.items), moved.scores, strict=True))
    more.rows.append(frame.assign(**{"arm": "transfer", "score.probe": frame["id"].map(scores)}))


def add_robustness(
    more: ResultBuilder, plan: Plan, examples: Examples, signal: Signal, at: Place, logits: Mapping[str, np.ndarray]
) -> None:
    more.add(*topics.across_topics(examples, at, plan.layers))
    more.add(*reliability.compare(examples, signal.sweep, logits))
