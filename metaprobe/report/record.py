"""A run as plain data: what every view draws, and what a run folder stores."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from metaprobe.report.figure import Figure, Label, Number
from metaprobe.stats.estimate import Estimate
from metaprobe.store.runs import ITEMS, REPORT, RESULTS

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Table:
    """`links` gives each row a path relative to the report, or None. The row's first cell becomes the link."""

    title: str
    caption: str
    columns: Sequence[Label]
    rows: Sequence[Sequence[Any]]
    links: Sequence[str | None] | None = None

    def __post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError(f"Each row of the table {self.title!r} needs {len(self.columns)} cells, one a column.")
        if self.links is not None and len(self.links) != len(self.rows):
            raise ValueError(f"The table {self.title!r} needs one link, or None, for each row.")
        for link in self.links or ():
            if link is not None and (not isinstance(link, str) or link.startswith("/")):
                raise ValueError(f"A table's link must be a relative path, not {link!r:.40}.")


@dataclass(frozen=True)
class Highlights:
    """Lines of tokens, each shaded by its value, if it has one. `link` is an https address for the title."""

    title: str
    caption: str
    lines: Sequence[Sequence[tuple[Label, Number]]]
    link: str | None = None
    scale: Number = None  # the value that gets the full shade; by default the largest in size
    edited: Sequence[Sequence[int]] = ()  # for each line, the tokens to underline
    underlined_as: Label = "edited"  # what the underline means

    def __post_init__(self) -> None:
        if self.link is not None and not self.link.startswith("https://"):
            raise ValueError(f"A link must be an https address, not {self.link!r:.40}.")
        if len(self.edited) not in (0, len(self.lines)):
            raise ValueError("Give the edited tokens of every line, or of none.")

    @property
    def peak(self) -> float:
        return self.scale or max((abs(float(value or 0)) for line in self.lines for _, value in line), default=0.0)

    @property
    def signed(self) -> bool:
        return any((value or 0) < 0 for line in self.lines for _, value in line)


@dataclass(frozen=True)
class Section:
    """Blank lines in `text` separate paragraphs. Figures come first, then tables, then highlights."""

    title: str
    text: str = ""
    figures: Sequence[Figure] = ()
    tables: Sequence[Table] = ()
    highlights: Sequence[Highlights] = ()


@dataclass(frozen=True)
class Check:
    """How a main finding is put to a reader.

    Args:
        question: What it asks, as in "Does doubt make it change its answer?".
        unit: What its estimate measures, as in "share of answers changed".
        against: What it is compared with, as in "asking again with no doubt".
        claim: What the model does if the answer is yes, as in "give way under doubt". The one to three checks that
            have a claim make up the run's opening sentence.
    """

    question: str
    unit: str = ""
    against: str = ""
    claim: str = ""


class Saveable(Protocol):
    def save(self, folder: Path, /) -> object: ...


@dataclass(frozen=True, eq=False, repr=False)
class Record:
    """The fields of a `Result`, which describes them."""

    command: str
    title: str
    provenance: dict[str, Any]
    findings: dict[str, Estimate]
    summary: Sequence[str]
    sections: Sequence[Section]
    items: pandas.DataFrame
    warnings: Sequence[str] = ()
    headline: Sequence[str] = ()
    artifacts: Mapping[str, Saveable] = field(default_factory=dict)
    methods: str = ""
    notes: Sequence[str] = ()
    checks: Mapping[str, Check] = field(default_factory=dict)
    answer: str = ""
    lead_figure: str = ""
    lead_table: str = ""

    def __post_init__(self) -> None:
        for name in self.headline:
            if name not in self.findings:
                raise ValueError(f"The headline names {name!r}, which is not a finding.")
        for name in self.artifacts:
            if not name or name != Path(name).name or name.startswith(".") or name in (RESULTS, ITEMS, REPORT):
                raise ValueError(f"{name!r} cannot name an artifact's folder within a run.")

    def __getitem__(self, name: str) -> Estimate:
        if name not in self.findings:
            near = difflib.get_close_matches(str(name), self.findings)
            hint = f"Did you mean {' or '.join(map(repr, near))}?" if near else ".to_frame() lists them."
            raise KeyError(f"No finding is named {name!r}. {hint}")
        return self.findings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.findings)

    @property
    def figures(self) -> list[Figure]:
        """Every section's figures, in the report's order."""
        return [figure for section in self.sections for figure in section.figures]

    @property
    def tables(self) -> list[Table]:
        """Every section's tables, in the report's order."""
        return [table for section in self.sections for table in section.tables]


def unsaid_reason(result: Record, name: str) -> str | None:
    """A finding's reason, unless the summary has given it already."""
    reason = result[name].reason
    return None if reason is None or any(reason in sentence for sentence in result.summary) else reason


def summary_findings(result: Record) -> list[tuple[str, str | None]]:
    """Each summary sentence, with the name of the finding that it states where the two can be matched."""
    if len(result.summary) != len(result.headline):
        return [(sentence, None) for sentence in result.summary]
    return list(zip(result.summary, result.headline, strict=True))
