"""Several models' results by layer on one axis of relative depth."""

from collections.abc import Sequence
from itertools import zip_longest

from metaprobe.explore.conditions import Condition
from metaprobe.report import Chart, Heatmap, Result, estimate_series
from metaprobe.report.figure import LAYER_AXIS
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.seeds import pool

Line = tuple[str, str, str]  # a figure's title, what it measures, and the label of one of its lines or rows
_MOST_LINES = 3  # of one figure


def by_depth(conditions: Sequence[Condition]) -> list[Chart]:
    """A chart for each line by layer that all the runs have, with a series for each condition."""
    lines = {letter: _lines(run) for condition in conditions for letter, run in condition.runs.items()}
    shared = [line for line in next(iter(lines.values())) if all(line in of_run for of_run in lines.values())]
    charts = []
    for line in shared:
        title, measure, label = line
        if [other for other in shared if other[0] == title].index(line) >= _MOST_LINES:
            continue
        series = []
        for condition in conditions:
            curves = [lines[letter][line] for letter in condition.runs]
            depths = [depth for depth in curves[0] if all(depth in curve for curve in curves)]
            series.append(estimate_series(condition.name, depths, [pool([c[d] for c in curves]) for d in depths]))
        caption = "The mean over seeds. Layer k of n, counting from 0, is at relative depth (k + 1) / n."
        charts.append(Chart(f"{title}: {label}", caption, "Relative depth", measure, series))
    return charts


def _lines(run: Result) -> dict[Line, dict[float, Estimate]]:
    """Its estimates by relative depth. A run that does not record its model's depth has none."""
    lines: dict[Line, dict[float, Estimate]] = {}
    if not isinstance(depth := run.provenance.get("n_layers"), int):
        return lines
    for figure in (figure for figure in run.figures if figure.xlabel == LAYER_AXIS):
        if isinstance(figure, Chart):
            for one in (one for one in figure.series if one.role == "main"):
                points = zip_longest(one.x, one.y, one.low, one.high)
                curve = {(x + 1) / depth: Estimate(y, low, high) for x, y, low, high in points if x is not None}
                lines[figure.title, figure.ylabel, one.label] = curve
        elif isinstance(figure, Heatmap) and all(str(column).isdecimal() for column in figure.columns):
            if any(measure == figure.unit for _, measure, _ in lines):  # a chart has drawn the same, with intervals
                continue
            for row, values in zip(figure.rows, figure.values, strict=True):
                curve = {(int(x) + 1) / depth: Estimate(y) for x, y in zip_longest(figure.columns, values)}
                lines[figure.title, figure.unit, row] = curve
    return lines
