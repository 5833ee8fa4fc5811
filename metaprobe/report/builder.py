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
    """The parts of a result. `result` makes a new one of them, and `to` adds them to another."""

    findings: dict[str, Estimate] = field(default_factory=dict)
    sentences: dict[str, str] = field(default_factory=dict)  # by the finding that each states
    sections: list[Section] = field(default_factory=list)
    rows: list[pd.DataFrame] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    artifacts: dict[str, Saveable] = field(default_factory=dict)
    methods: list[str] = field(default_factory=list)

    def add(self, findings: Mapping[str, Estimate], sections: Sequence[Section] = ()) -> None:
        """Add descriptive findings, which get no sentence in the summary.

        Args:
            findings: Estimates by name.
            sections: Finished sections to append to the report.
        """
        self.findings |= findings
        self.sections += sections

    def section(self, title: str, text: str = "", *contents: Figure | Table) -> None:
        """Start a section of the report.

        Args:
            title, text: Its heading, and its paragraphs with blank lines between them.
            *contents: Its figures and tables.
        """
        figures = [content for content in contents if not isinstance(content, Table)]
        self.sections.append(Section(title, text, figures, [table for table in contents if isinstance(table, Table)]))

    def table(self, title: str, caption: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Add a table to the latest section.

        Args:
            title, caption, columns: The text above the table, and its column headings.
            rows: The cells of each row. An `Estimate` shows with its interval.
        """
        cells = [[str(cell) if isinstance(cell, Estimate) else cell for cell in row] for row in rows]
        latest = self.sections.pop() if self.sections else Section("Results")
        self.sections.append(replace(latest, tables=[*latest.tables, Table(title, caption, columns, cells)]))

    def claim(self, name: str, estimate: Estimate, detail: str = "") -> None:
        """Answer one of a study's `CHECKS`.

        Args:
            name, estimate: The check, and its finding with a verdict, as from `stats.decide`.
            detail: A sentence to follow the verdict's "Yes.", "No." or "Unclear.".
        """
        word = _WORDS.get(estimate.verdict or "", "")
        said = f"It could not be tested. {estimate.reason}" if estimate.value is None else f"{word} {detail}".strip()
        self.findings[name], self.sentences[name] = estimate, said

    def untested(self, reason: str, *names: str) -> None:
        """Mark checks as not tested.

        Args:
            reason: Why, as a sentence.
            *names: The checks.
        """
        for name in names:
            self.claim(name, inconclusive(undefined(reason), reason))

    def with_questions(self, checks: Mapping[str, str]) -> "ResultBuilder":
        """A copy in which each claim follows its question.

        Args:
            checks: Each check's question, in the order of the summary.
        """
        asked = {
            name: f"{question} {self.sentences[name]}" for name, question in checks.items() if name in self.sentences
        }
        return replace(self, sentences=asked)

    def to(self, result: Result, after: int = 1) -> Result:
        """Another result with these parts added.

        Args:
            result: The result to extend.
            after: How many of its sections stay ahead of the new ones.
        """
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
        """A result made of these parts.

        Args:
            command, title: What made the run, and the report's heading.
        """
        return self.to(Result(command, title, {}, {}, [], [], pd.DataFrame()))
