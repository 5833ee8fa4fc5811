"""A result, gathered part by part."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from metaprobe.errors import cautions, remarks
from metaprobe.report import Check, Figure, Result, Saveable, Section, Table
from metaprobe.report.text import SHORTFALLS
from metaprobe.stats.estimate import Estimate, not_tested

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
    notes: list[str] = field(default_factory=list)
    checks: dict[str, Check] = field(default_factory=dict)  # by finding, as the sentences are
    opening: str = ""  # the result's `answer`, a name that a study needs for its method
    lead_figure: str = ""

    def add(self, findings: Mapping[str, Estimate], sections: Sequence[Section] = ()) -> None:
        """Add descriptive `findings` by name, which get no sentence in the summary, and any finished `sections`."""
        self.findings |= findings
        self.sections += sections

    def say(self, name: str, check: Check, sentence: str) -> None:
        """Make the finding `name` a main one: `check` puts its question, and `sentence` answers it in full."""
        self.checks[name], self.sentences[name] = check, sentence

    def note(self, *notes: str) -> None:
        """Add `notes`, such as a task's, which inform the reader. One that is a `Caution` becomes a warning."""
        self.notes += remarks(notes)
        self.warnings += cautions(notes)

    def section(self, title: str, text: str = "", *contents: Figure | Table) -> None:
        """Start a section under `title`. Blank lines part paragraphs of `text`; `contents` are figures and tables."""
        figures = [content for content in contents if not isinstance(content, Table)]
        self.sections.append(Section(title, text, figures, [table for table in contents if isinstance(table, Table)]))

    def table(self, title: str, caption: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Add `rows` under a `title`, `caption` and `columns` to the latest section. Estimates show intervals."""
        cells = [[str(cell) if isinstance(cell, Estimate) else cell for cell in row] for row in rows]
        latest = self.sections.pop() if self.sections else Section("Results")
        self.sections.append(replace(latest, tables=[*latest.tables, Table(title, caption, columns, cells)]))

    def claim(self, name: str, estimate: Estimate, detail: str = "") -> None:
        """Answer the check `name`, one of a study's `CHECKS`, by an `estimate` with a verdict, as from `stats.decide`.

        The sentence `detail` follows the verdict's "Yes.", "No." or "Unclear.".
        """
        words = [_WORDS.get(estimate.verdict or ""), detail]
        if estimate.value is None or (estimate.verdict == "inconclusive" and estimate.low == estimate.high):
            words = ["It could not be tested.", estimate.reason]
        elif estimate.qualifier in ("negligible", "reversed"):
            words = [f"No: {SHORTFALLS[estimate.qualifier]}.", detail]
        self.findings[name], self.sentences[name] = estimate, " ".join(filter(None, words))

    def untested(self, reason: str, *names: str, unable: bool = False) -> None:
        """Mark the checks with these `names` as not tested. The `reason` is a sentence.

        `unable` records that the model cannot do the task, which more items would not mend.
        """
        for name in names:
            self.claim(name, replace(not_tested(reason), qualifier="unable" if unable else None))

    def with_questions(self, checks: Mapping[str, Check | str]) -> "ResultBuilder":
        """A copy in which each claim follows its question in `checks`, which also orders the summary."""
        put = {name: Check(c) if isinstance(c, str) else c for name, c in checks.items() if name in self.sentences}
        asked = {name: f"{check.question} {self.sentences[name]}" for name, check in put.items()}
        return replace(self, sentences=asked, checks=put)

    def to(self, result: Result, after: int = 1) -> Result:
        """A copy of `result` with these parts added. The first `after` of its sections stay ahead of the new ones."""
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
            notes=list(dict.fromkeys([*result.notes, *self.notes])),
            artifacts={**result.artifacts, **self.artifacts},
            methods=" ".join(filter(None, [result.methods, *self.methods])),
            checks={**result.checks, **self.checks},
            answer=result.answer or self.opening,
            lead_figure=result.lead_figure or self.lead_figure,
        )

    def result(self, command: str, title: str) -> Result:
        """A result made of these parts. `command` says what made the run, and `title` heads the report."""
        return self.to(Result(command, title, {}, {}, [], [], pd.DataFrame()))
