"""A result, gathered part by part."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from metaprobe.report import Figure, Result, Saveable, Section, Table
from metaprobe.stats.estimate import Estimate, inconclusive, undefined

_WORDS = {"supported": "Yes.", "not_supported": "No.", "inconclusive": "Unclear."}


@dataclass
class ResultBuilder:
    """The parts of a result of their own, or what is added to another after its first section."""

    findings: dict[str, Estimate] = field(default_factory=dict)
    sentences: dict[str, str] = field(default_factory=dict)  # by the finding that each states
    sections: list[Section] = field(default_factory=list)
    rows: list[pd.DataFrame] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    artifacts: dict[str, Saveable] = field(default_factory=dict)
    methods: list[str] = field(default_factory=list)

    def add(self, findings: Mapping[str, Estimate], sections: Sequence[Section] = ()) -> None:
        self.findings |= findings
        self.sections += sections

    def section(self, title: str, text: str = "", *contents: Figure | Table) -> None:
        """Start a section of the report, with these figures and tables."""
        figures = [content for content in contents if not isinstance(content, Table)]
        self.sections.append(Section(title, text, figures, [table for table in contents if isinstance(table, Table)]))

    def table(self, title: str, caption: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Add a table to the latest section. A cell may be an `Estimate`, which shows with its interval."""
        cells = [[str(cell) if isinstance(cell, Estimate) else cell for cell in row] for row in rows]
        latest = self.sections.pop() if self.sections else Section("Results")
        self.sections.append(replace(latest, tables=[*latest.tables, Table(title, caption, columns, cells)]))

    def claim(self, name: str, estimate: Estimate, detail: str = "") -> None:
        """Answer one of a study's `CHECKS`: the verdict in a word, then `detail`."""
        word = _WORDS.get(estimate.verdict or "", "")
        said = f"It could not be tested. {estimate.reason}" if estimate.value is None else f"{word} {detail}".strip()
        self.findings[name], self.sentences[name] = estimate, said

    def untested(self, reason: str, *names: str) -> None:
        for name in names:
            self.claim(name, inconclusive(undefined(reason), reason))

    def with_questions(self, checks: Mapping[str, str]) -> "ResultBuilder":
        """With each claim after its question, and in the questions' order."""
        asked = {
            name: f"{question} {self.sentences[name]}" for name, question in checks.items() if name in self.sentences
        }
        return replace(self, sentences=asked)

    def to(self, result: Result, after: int = 1) -> Result:
        sentences = dict(zip(result.headline, result.summary, strict=True)) | self.sentences
        return replace(
            result,
            provenance=result.provenance | self.provenance,
            findings=result.findings | self.findings,
            summary=list(sentences.values()),
            headline=list(sentences),
            sections=[*result.sections[:after], *self.sections, *result.sections[after:]],
            items=pd.concat([result.items, *self.rows], ignore_index=True),
            warnings=list(dict.fromkeys([*result.warnings, *self.warnings])),
            artifacts={**result.artifacts, **self.artifacts},
            methods=" ".join(filter(None, [result.methods, *self.methods])),
        )

    def result(self, command: str, title: str) -> Result:
        return self.to(Result(command, title, {}, {}, [], [], pd.DataFrame()))
