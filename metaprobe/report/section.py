"""The body of a report as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass

from metaprobe.report.figure import Figure

Cell = str | int | float | bool | None


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def __post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError(f"Each row of the table {self.title!r} needs {len(self.columns)} cells, one a column.")


@dataclass(frozen=True)
class Section:
    """Blank lines in `text` separate paragraphs. Figures come before tables."""

    title: str
    text: str = ""
    figures: Sequence[Figure] = ()
    tables: Sequence[Table] = ()
