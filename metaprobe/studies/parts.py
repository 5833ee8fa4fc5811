"""A result, gathered part by part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from metaprobe.report import Result, Section
from metaprobe.stats.estimate import Estimate


@dataclass
class Additions:
    """What a study adds to a result. The sections go after its first."""

    findings: dict[str, Estimate] = field(default_factory=dict)
    sentences: dict[str, str] = field(default_factory=dict)  # by the finding that each states
    sections: list[Section] = field(default_factory=list)
    rows: list[pd.DataFrame] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def add(self, findings: Mapping[str, Estimate], sections: Sequence[Section]) -> None:
        self.findings |= findings
        self.sections += sections

    def to(self, result: Result) -> Result:
        sentences = dict(zip(result.headline, result.summary, strict=True)) | self.sentences
        return replace(
            result,
            provenance=result.provenance | self.provenance,
            findings=result.findings | self.findings,
            summary=list(sentences.values()),
            headline=list(sentences),
            sections=[*result.sections[:1], *self.sections, *result.sections[1:]],
            items=pd.concat([result.items, *self.rows], ignore_index=True),
            warnings=[*result.warnings, *self.warnings],
        )
