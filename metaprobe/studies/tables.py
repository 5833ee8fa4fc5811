"""Findings that are also a table."""

from collections.abc import Mapping

from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import Estimate


def tabulate(study: ResultBuilder, title: str, caption: str, measures: Mapping[str, Mapping[str, Estimate]]) -> None:
    """Record `measures[MEASURE][ARM]` as the finding `MEASURE.ARM`, and add a table with a row for each arm."""
    for measure, by_arm in measures.items():
        study.add({f"{measure}.{arm}": estimate for arm, estimate in by_arm.items()})
    arms = dict.fromkeys(arm for by_arm in measures.values() for arm in by_arm)
    headings = [name.replace("_", " ").capitalize().replace("Auroc.", "AUROC, ") for name in measures]
    rows = [[arm.replace("_", " "), *(by_arm.get(arm, "") for by_arm in measures.values())] for arm in arms]
    study.table(title, caption, ["Arm", *headings], rows)
