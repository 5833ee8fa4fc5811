"""What the truth and error halves of `metaprobe probe` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from metaprobe.answers import Place
from metaprobe.engine.model import Model
from metaprobe.probes import reliability, topics, transfer
from metaprobe.probes.examples import Examples
from metaprobe.probes.signal import Signal
from metaprobe.report import Result, Section
from metaprobe.stats.estimate import Estimate
from metaprobe.tasks.items import Task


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


@dataclass
class Additions:
    """What a study adds to a probe's own result."""

    findings: dict[str, Estimate] = field(default_factory=dict)
    sentences: dict[str, str] = field(default_factory=dict)  # by the finding that each states
    sections: list[Section] = field(default_factory=list)
    rows: list[pd.DataFrame] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def add(self, findings: Mapping[str, Estimate], sections: Sequence[Section]) -> None:
        self.findings |= findings
        self.sections += sections

    def add_transfer(self, moved: transfer.Transfer, home: Mapping[str, Estimate], frame: pd.DataFrame) -> None:
        """`frame` has a row for each test item, scored or not."""
        self.add(moved.findings, [transfer.section(moved, home)])
        self.sentences["auroc.transfer"] = transfer.sentence(moved)
        scores = dict(zip((item.id for item in moved.target.items), moved.scores, strict=True))
        self.rows.append(frame.assign(**{"arm": "transfer", "score.probe": frame["id"].map(scores)}))

    def add_robustness(
        self, plan: Plan, examples: Examples, signal: Signal, at: Place, logits: Mapping[str, np.ndarray]
    ) -> None:
        self.add(*topics.across_topics(examples, at, plan.layers))
        self.add(*reliability.compare(examples, signal.sweep, logits))

    def to(self, result: Result, plan: Plan) -> Result:
        sentences = dict(zip(result.headline, result.summary, strict=True)) | self.sentences
        return replace(
            result,
            provenance=result.provenance | self.provenance | {"test_data": plan.test and plan.test.name},
            findings=result.findings | self.findings,
            summary=list(sentences.values()),
            headline=list(sentences),
            sections=[*result.sections[:1], *self.sections, *result.sections[1:]],
            items=pd.concat([result.items, *self.rows], ignore_index=True),
            warnings=[*result.warnings, *self.warnings],
        )
