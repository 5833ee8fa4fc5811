"""Figures and words from estimates."""

from collections.abc import Mapping, Sequence
from typing import Any

from metaprobe.report.figure import Forest, Series
from metaprobe.stats.estimate import Estimate


def _columns(estimates: Sequence[Estimate]) -> tuple[list[float | None], list[float | None], list[float | None]]:
    return [e.value for e in estimates], [e.low for e in estimates], [e.high for e in estimates]


def estimate_series(label: str, x: Sequence[float], estimates: Sequence[Estimate], **style: Any) -> Series:
    return Series(label, list(x), *_columns(estimates), **style)


def level_line(label: str, x: Sequence[float], y: float | None, role: Any = "reference") -> Series:
    return Series(label, [min(x), max(x)], [y, y], role=role)


def forest(title: str, caption: str, xlabel: str, estimates: Mapping[str, Estimate], **style: Any) -> Forest:
    return Forest(title, caption, xlabel, list(estimates), *_columns(list(estimates.values())), **style)


def by_verdict(check: Estimate, supported: str, not_supported: str, inconclusive: str) -> str:
    """The words that state the check's verdict."""
    return {"supported": supported, "not_supported": not_supported}.get(check.verdict or "", inconclusive)
