"""What a report says of the monitor that its run saves."""

from collections.abc import Mapping

import numpy as np

from metaprobe.monitor.monitor import Monitor
from metaprobe.report import Chart, Check, Section, Series, Table
from metaprobe.report.build import level_line
from metaprobe.report.builder import ResultBuilder
from metaprobe.report.text import place_name
from metaprobe.stats.calibration import risk_coverage
from metaprobe.stats.estimate import Estimate

ERRORS = (0.1, 0.2)
SAVED_MONITOR = "The saved monitor"


def status(monitor: Monitor) -> str:
    if not (monitor.certified and (held := monitor.certificate)):
        return "It is uncertified: nothing bounds the error among the answers that it passes."
    return (
        f"It is certified: at {held.confidence:.0%} confidence, at most {100 * held.max_error:g}% of the answers that "
        f"it passes are wrong, on questions drawn like those of {monitor.task}. It passed {held.kept:,} of {held.n:,} "
        f"calibration answers, with {held.wrong:,} wrong."
    )


def add_coverage(report: ResultBuilder, monitor: Monitor, max_error: float | None) -> None:
    """State how many answers the monitor passes, from the findings that `report` already holds."""
    coverage, error = report.findings["monitor.coverage"].value or 0, report.findings["monitor.error_kept"].value
    unit = "of held-out answers" + ("" if error is None else f", of which {error:.0%} are wrong")
    name = "monitor.coverage" if max_error is None else "certified.coverage"
    sentence = f"The monitor passes {coverage:.0%} {unit}. {status(monitor)}"
    report.say(name, Check("How many answers does the monitor pass?", unit), sentence)


def risk_curves(wrong: np.ndarray, scores: Mapping[str, np.ndarray], title: str, in_colour: int = 1) -> Chart:
    """The error among the answers kept, by each score. The first `in_colour` stand out from the rest."""
    x = np.linspace(0.05, 1, 39).tolist()
    series = [
        Series(name, x, risk_coverage(wrong, values, x).tolist(), role="main" if i < in_colour else "control")
        for i, (name, values) in enumerate(scores.items())
    ]
    series.append(level_line("random trigger", x, float(wrong.mean())))
    caption = f"Of {len(wrong):,} answers, those with the highest held-out error score are dropped first."
    return Chart(title, caption, "Share of answers kept", "Error among those kept", series)


def section(
    monitor: Monitor, findings: Mapping[str, Estimate], wrong: np.ndarray, curves: Mapping[str, np.ndarray]
) -> Section:
    detector = monitor.detector
    text = (
        f"It stacks a probe at {place_name(detector.at)}, layer {detector.layer}, with the reply's token scores, and "
        f"fires above a chance of error of {monitor.policy.threshold:.3f}. It needs no marked subject and no "
        "classifier of the text, so that it can run on any question while the model writes. Cross-fitted on four "
        f"fifths of the answers, its AUROC is {findings['monitor.auroc']}. {status(monitor)}"
    )
    if not detector.non_linear_reason:
        text += "\n\nTo use it: metaprobe score --monitor THIS_FOLDER --data FILE"
    rows = []
    for error in ERRORS:
        coverages = (findings[f"coverage.{name}@{error:g}"] for name in ("monitor", "token_probability"))
        rows.append([f"{error:.0%}, in hindsight", *map(str, coverages)])
    if "certified.token_probability.coverage" in findings:
        pair = (findings[f"{name}.coverage"] for name in ("certified", "certified.token_probability"))
        rows.append(["as asked, certified", *("cannot be certified" if e.value is None else str(e) for e in pair)])
    caption = "In hindsight is the best cut of the cross-fitted curve. A threshold set beforehand keeps fewer."
    table = Table("Share of answers kept", caption, ["Error among kept", "Monitor", "Token probability"], rows)
    title = "The monitor" if detector.non_linear_reason else SAVED_MONITOR
    return Section(title, text, [risk_curves(wrong, curves, "Risk and coverage of the monitor")], [table])
