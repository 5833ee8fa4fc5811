"""Figures as plain data, so that a run is redrawn with no model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Annotated, Any, Literal

from pydantic import Discriminator, SkipValidation

# A stored run is checked against these annotations when it is opened.
Number = int | float | None  # None leaves a gap
Numbers = Sequence[Number]
Label = SkipValidation[str]  # labels come from the user's data, and any value can be shown
Kind = Literal["line", "points", "band"]
Role = Literal["main", "control", "reference"]  # in colour; in grey; thin, black and dashed
LAYER_AXIS = "Layer"  # a comparison overlays the figures that have this x axis


def _check_lengths(length: int, *columns: Numbers) -> None:
    for numbers in columns:
        if len(numbers) not in (0, length):
            raise ValueError(f"A figure has {len(numbers)} numbers where {length} belong.")


@dataclass(frozen=True)
class Series:
    """`line` and `points` draw `y`, with `low` to `high` as its interval; `band` fills `low` to `high`."""

    label: Label
    x: Numbers
    y: Numbers = ()
    low: Numbers = ()
    high: Numbers = ()
    kind: Kind = "line"
    role: Role = "main"

    def __post_init__(self) -> None:
        _check_lengths(len(self.x), self.y, self.low, self.high)


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    xlabel: str
    ylabel: str
    series: Sequence[Series]
    shaded: Sequence[tuple[Number, Number, Label]] = ()  # x ranges to hatch, each with its legend label
    type: Literal["chart"] = field(default="chart", repr=False)


@dataclass(frozen=True)
class Heatmap:
    """`values[row][column]`, on a diverging scale about `center`."""

    title: str
    caption: str
    xlabel: str
    ylabel: str
    columns: Sequence[Label]
    rows: Sequence[Label]
    values: Sequence[Numbers]
    unit: str = "AUROC"
    center: int | float = 0.5
    type: Literal["heatmap"] = field(default="heatmap", repr=False)

    def __post_init__(self) -> None:
        _check_lengths(len(self.columns), *self.values)
        if len(self.values) != len(self.rows):
            raise ValueError(f"A heatmap has {len(self.values)} rows of values and {len(self.rows)} labels.")


@dataclass(frozen=True)
class Forest:
    """One estimate a row, with its interval."""

    title: str
    caption: str
    xlabel: str
    rows: Sequence[Label]
    values: Numbers
    low: Numbers
    high: Numbers
    controls: Sequence[Label] = ()  # the rows to draw in grey
    reference: Number = None  # a vertical line, such as chance
    type: Literal["forest"] = field(default="forest", repr=False)

    def __post_init__(self) -> None:
        _check_lengths(len(self.rows), self.values, self.low, self.high)


Figure = Annotated[Chart | Heatmap | Forest, Discriminator("type")]


def tidy(figure: Figure) -> list[dict[str, Any]]:
    """A row for each number drawn."""
    if isinstance(figure, Heatmap):
        return [
            {"row": row, "column": column, "value": value}
            for row, values in zip(figure.rows, figure.values, strict=True)
            for column, value in zip_longest(figure.columns, values)
        ]
    if isinstance(figure, Forest):
        rows = zip_longest(figure.rows, figure.values, figure.low, figure.high)
        return [dict(zip(("row", "value", "low", "high"), row, strict=True)) for row in rows]
    return [
        {"series": one.label, "role": one.role} | dict(zip(("x", "y", "low", "high"), point, strict=True))
        for one in figure.series
        for point in zip_longest(one.x, one.y, one.low, one.high)
    ]
