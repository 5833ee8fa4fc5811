"""The body of a report as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from metaprobe.report.figure import Figure, Label, Number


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
