"""What `metaprobe score` adds under a monitor of tokens: sentences, flagged spans and shaded text."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from metaprobe import stats
from metaprobe.data.grouping import group_numbers, unseen
from metaprobe.data.items import Task
from metaprobe.monitor.guarded import Guarded
from metaprobe.monitor.monitor import Monitor
from metaprobe.probes.tokens import views
from metaprobe.probes.tokens.detector import ScoredSpan
from metaprobe.probes.tokens.table import ReplyTokens, TokenTable, first_rows, joined, token_columns
from metaprobe.report import Section, Table
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.tokens import jackknife_auroc

_SHOWN = 15


def add_parts(report: ResultBuilder, monitor: Monitor, task: Task, replies: Sequence[Guarded], given: bool) -> None:
    """The most doubtful sentences and replies; and where the replies have labelled spans, how well it found those."""
    items = task.items if given else [replace(item, spans=None) for item in task]
    items = [replace(item, response=reply.draft) for item, reply in zip(items, replies, strict=True)]
    tokens = [ReplyTokens.of(monitor.model, reply.token_ids, reply.draft) for reply in replies]
    table = joined(
        items,
        group_numbers(items),
        np.zeros(len(items), dtype=int),
        [token_columns(item, reply.token_ids, said) for item, reply, said in zip(items, replies, tokens, strict=True)],
    )
    chances = np.array(
        [reply.token_scores[i] for reply, said in zip(replies, tokens, strict=True) for i in said.indices]
    )
    lines = []
    for row in sorted(range(len(replies)), key=lambda row: -(replies[row].score or 0))[:_SHOWN]:
        own = table.reply == row
        lines.append(views.shaded_line(replies[row].draft, table.ranges[own], chances[own], table.wrong[own]))
    caption = "The most doubtful first. The shade is each token's chance of error."
    tables = [_worst(name, [getattr(r, name) for r in replies], task) for name in ("sentences", "spans")]
    report.sections.append(
        Section("Which parts look wrong?", "", [], tables, [views.shaded("Replies", caption, lines)])
    )

    _against_spans(report, table, chances, replies, np.array(unseen(task.items, monitor.fitted_on))[table.reply])


def _against_spans(
    report: ResultBuilder, table: TokenTable, chances: np.ndarray, replies: Sequence[Guarded], fresh: np.ndarray
) -> None:
    """On the labelled tokens among the `fresh` ones, which the monitor was not fitted on."""
    if not (rows := table.scored & fresh).any():
        return
    groups, firsts = table.groups[table.reply], first_rows(table.sentence)
    by_token = jackknife_auroc(table.wrong[rows], chances[rows], groups[rows])
    detail = f"Its AUROC is {by_token} over {rows.sum():,} tokens."
    wrong, known = table.labels_of(table.sentence)
    if (known := known & fresh[firsts]).any():
        stated = np.array([sentence.error_probability for reply in replies for sentence in reply.sentences])
        labelled = wrong[known], stated[known], groups[firsts][known]
        report.add({"auroc.sentence": jackknife_auroc(*labelled), "brier.sentence": stats.brier(*labelled)})
        detail += (
            f" Over {known.sum():,} sentences it is {report.findings['auroc.sentence']}. The monitor expects "
            f"{stated[known].mean():.0%} of those to hold an error, and {wrong[known].mean():.0%} do."
        )
        observed = stats.rate(wrong[known], groups[firsts][known])
        if not (observed.low or 0) <= stated[known].mean() <= (observed.high or 1):
            report.warnings.append(
                "The sentences' chances are not calibrated for this data. Fit a monitor on its like."
            )
    report.claim("auroc.token", by_token, detail)


def _worst(name: str, parts: Sequence[Sequence[ScoredSpan]], task: Task) -> Table:
    rows = [[item.id, part.text, part.error_probability] for item, own in zip(task, parts, strict=True) for part in own]
    rows.sort(key=lambda row: -float(row[2]))  # type: ignore[arg-type]
    return Table(
        f"The most doubtful {name}", "All are in items.parquet.", ["Item", "Text", "Chance of error"], rows[:_SHOWN]
    )
