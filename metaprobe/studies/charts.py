"""Charts of estimates, each with the reference line to read it against."""

from collections.abc import Mapping, Sequence

from metaprobe.report import Chart, Series, estimate_series, level_line
from metaprobe.stats import Estimate

Axis = Sequence[float]


def trend_chart(
    title: str, ylabel: str, lines: Mapping[str, Sequence[Estimate]], level: tuple[str, float], *, xlabel: str, x: Axis
) -> Chart:
    """A line over `x` for each label in `lines`, and a reference line with the label and height in `level`."""
    series = [estimate_series(label, x, estimates) for label, estimates in lines.items()]
    return Chart(title, "With 95% intervals.", xlabel, ylabel, [*series, level_line(level[0], x, level[1])])


def calibration_chart(points: str, series: Sequence[Series]) -> Chart:
    """Accuracy against stated confidence, beside the diagonal. `points` tells the reader what each point is."""
    diagonal = Series("calibrated", [0, 1], [0, 1], role="reference")
    caption = f"{points}, with 95% intervals."
    return Chart("Predicted against true success", caption, "Stated confidence", "Accuracy", [*series, diagonal])
