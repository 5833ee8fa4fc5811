"""Figures and words from estimates."""

from collections.abc import Mapping, Sequence

from metaprobe.report.figure import Forest, Kind, Role, Series
from metaprobe.report.text import SHORTFALLS
from metaprobe.stats.estimate import Estimate


def _columns(estimates: Sequence[Estimate]) -> tuple[list[float | None], list[float | None], list[float | None]]:
    return [e.value for e in estimates], [e.low for e in estimates], [e.high for e in estimates]


def estimate_series(
    label: str, x: Sequence[float], estimates: Sequence[Estimate], kind: Kind = "line", role: Role = "main"
) -> Series:
    """A chart's series with an estimate and its interval at each `x`."""
    return Series(label, list(x), *_columns(estimates), kind=kind, role=role)


def level_line(label: str, x: Sequence[float], y: float | None, role: Role = "reference") -> Series:
    """A horizontal line at `y`, across the range of `x`."""
    return Series(label, [min(x), max(x)], [y, y], role=role)


def forest(
    title: str,
    caption: str,
    xlabel: str,
    estimates: Mapping[str, Estimate] | Sequence[tuple[str, Estimate]],
    controls: Sequence[str] = (),
    reference: float | None = None,
) -> Forest:
    """A forest plot with a row for each estimate. Give pairs where labels repeat."""
    rows = list(estimates.items() if isinstance(estimates, Mapping) else estimates)
    labels, numbers = [label for label, _ in rows], _columns([estimate for _, estimate in rows])
    return Forest(title, caption, xlabel, labels, *numbers, controls, reference)


def by_verdict(check: Estimate, supported: str, not_supported: str, inconclusive: str) -> str:
    """The words that state the check's verdict. A negligible or a reversed effect is named as such."""
    if check.qualifier in SHORTFALLS:
        return f"{not_supported} ({SHORTFALLS[check.qualifier]})"
    return {"supported": supported, "not_supported": not_supported}.get(check.verdict or "", inconclusive)
