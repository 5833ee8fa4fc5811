"""A study's `Result` and its views: terminal, HTML page, notebook and plots."""

from metaprobe.report.build import estimate_series, forest, level_line
from metaprobe.report.figure import Chart, Figure, Forest, Heatmap, Series
from metaprobe.report.record import Check, Highlights, Saveable, Section, Table
from metaprobe.report.result import Result, load_result

__all__ = [
    "Chart",
    "Check",
    "Figure",
    "Forest",
    "Heatmap",
    "Highlights",
    "Result",
    "Saveable",
    "Section",
    "Series",
    "Table",
    "estimate_series",
    "forest",
    "level_line",
    "load_result",
]
