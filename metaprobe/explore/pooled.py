"""A comparison's conditions side by side: their findings pooled over seeds, and how each differs from the first."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from metaprobe import stats
from metaprobe.explore.conditions import Condition
from metaprobe.explore.differences import MEASURES, comparable, difference, label, skip_reason, unpaired
from metaprobe.report import Figure, Table, forest
from metaprobe.report.text import answer_word, estimate_cells, estimate_text, listed
from metaprobe.stats.estimate import Estimate, undefined, with_p
from metaprobe.stats.seeds import pool, spread

SIDE_BY_SIDE = "Findings side by side"
METHODS = (
    "Runs that differ only in their seed were pooled. The estimate is their mean, and its squared error is their mean "
    "squared error plus the variance between them, since seeds share items. A pooled verdict needs every seed to "
    "agree. Differences between conditions were taken seed by seed, and pooled in the same way."
)


def shown(conditions: Sequence[Condition]) -> list[str]:
    """The names of the main findings, and then of the usual measures, that some condition has."""
    names = dict.fromkeys([*(name for c in conditions for name in c.first.headline), *MEASURES])
    return [name for name in names if any(c.estimates(name) for c in conditions)]


def findings(conditions: Sequence[Condition]) -> dict[str, Estimate]:
    """`pooled.CONDITION.FINDING` and `spread.CONDITION.FINDING`, for the conditions that have several seeds."""
    pooled = {}
    for condition in (c for c in conditions if len(c.runs) > 1):
        for name in shown(conditions):
            if estimate := condition.pooled(name):
                pooled[f"pooled.{condition.name}.{name}"] = estimate
                deviation = estimate if estimate.value is None else spread(condition.estimates(name))
                pooled[f"spread.{condition.name}.{name}"] = replace(deviation, verdict=None, qualifier=None)
    return pooled


def differences(conditions: Sequence[Condition], frames: Mapping[str, pd.DataFrame]) -> dict[tuple[str, str], Estimate]:
    """By condition and finding: each later condition − the first, with Holm-adjusted p-values.

    `frames` holds each run's `keyed` items, by its letter.
    """
    first, *later = conditions
    gaps = {}
    for other in later:
        pairs = [(letter, other.letters[seed]) for seed, letter in first.letters.items() if seed in other.letters]
        for name in comparable(first.first, other.first):
            ours, theirs = first.pooled(name), other.pooled(name)
            if ours is None or theirs is None:
                continue
            if reason := skip_reason(name, first.first, other.first):
                gaps[other.name, name] = undefined(reason)
            elif len(pairs) < max(len(first.runs), len(other.runs)):
                gaps[other.name, name] = unpaired(ours, theirs)
            else:
                each = [difference(name, first.runs[a], other.runs[b], frames[a], frames[b])[0] for a, b in pairs]
                gaps[other.name, name] = with_p(pool(each))
    return dict(zip(gaps, stats.holm({repr(key): gap for key, gap in gaps.items()}).values(), strict=True))


def flipped(conditions: Sequence[Condition]) -> list[str]:
    """A warning for each verdict that depends on the seed."""
    return [
        f"In {c.name}, the verdict on {name} flips between seeds: it is {flips}."
        for c in conditions
        for name in c.first.headline
        if (flips := c.flips(name))
    ]


def leading(conditions: Sequence[Condition]) -> str | None:
    """The check that the first run's opening sentence begins with, or else its first main finding."""
    run = conditions[0].first
    names = [*(name for name, check in run.checks.items() if check.claim and name in run.headline), *run.headline]
    return next((name for name in names if all(c.estimates(name) for c in conditions)), None)


def answer(conditions: Sequence[Condition]) -> str:
    """Each condition's answer to the leading question."""
    if (name := leading(conditions)) is None:
        return ""
    by_answer: dict[str, list[str]] = {}
    for condition in conditions:
        estimate = condition.pooled(name)
        assert estimate is not None, "every condition has the leading check"
        word = "it depends on the seed" if condition.flips(name) else answer_word(estimate).lower() or str(estimate)
        by_answer.setdefault(word, []).append(condition.name)
    said = "; ".join(f"{word} for {listed(names)}" for word, names in by_answer.items())
    question = _question(conditions, name)
    return f"{question}{'' if question.endswith('?') else ':'} {said[0].upper()}{said[1:]}."


def _question(conditions: Sequence[Condition], name: str) -> str:
    """Runs that put a check differently, as for two behaviours, leave it under its name."""
    questions = {check.question for c in conditions if (check := c.first.checks.get(name))}
    return questions.pop() if len(questions) == 1 else label(name)


def _unit(conditions: Sequence[Condition], name: str) -> str:
    units = {check.unit for c in conditions if (check := c.first.checks.get(name))}
    return units.pop() if len(units) == 1 else ""


def side_by_side(conditions: Sequence[Condition]) -> Table:
    """A row for each finding, and a column for each condition."""

    def cell(condition: Condition, name: str) -> str | None:
        if (estimate := condition.pooled(name)) is None:
            return None
        if estimate.value is None and not condition.flips(name):
            return "Undefined" if estimate.verdict is None else "Not tested"
        word = "Flips between seeds" if condition.flips(name) else answer_word(estimate)
        deviation = spread(condition.estimates(name)).value
        return "\n".join(
            filter(None, [word, estimate_text(estimate), None if deviation is None else f"SD {deviation:.3f}"])
        )

    rows = []
    for name in shown(conditions):
        unit = _unit(conditions, name)
        rows.append(
            [_question(conditions, name) + (f" ({unit})" if unit else ""), *(cell(c, name) for c in conditions)]
        )
    caption = "Brackets are 95% intervals unless marked otherwise."
    if any(len(c.runs) > 1 for c in conditions):
        caption += " Each estimate is a mean over seeds, and SD is the standard deviation between them."
    headings = [c.name + (f"\n{len(c.runs)} seeds" if len(c.runs) > 1 else "") for c in conditions]
    return Table(SIDE_BY_SIDE, caption, ["Finding", *headings], rows)


def by_seed(conditions: Sequence[Condition]) -> list[Figure]:
    """For each main finding, the leading one first: every condition's estimate, and in grey each seed's."""
    names = dict.fromkeys([leading(conditions), *conditions[0].first.headline])
    figures: list[Figure] = []
    for name in filter(None, names):
        rows: list[tuple[str, Estimate]] = []
        seeds: list[str] = []
        for condition in conditions:
            if (estimate := condition.pooled(name)) is not None:
                own = {f"seed {seed}": condition.runs[letter][name] for seed, letter in condition.letters.items()}
                own = own if len(own) > 1 else {}
                rows += [(condition.name, estimate), *own.items()]
                seeds += own
        if any(estimate.value is not None for _, estimate in rows):
            unit = _unit(conditions, name) or label(name)
            caption = "Estimates with their intervals." + (" Blue pools the grey seeds below it." if seeds else "")
            axis, title = unit[0].upper() + unit[1:], _question(conditions, name)
            figures.append(forest(title, caption, axis, rows, controls=seeds, reference=0.0))
    return figures


def difference_table(first: str, gaps: Mapping[tuple[str, str], Estimate]) -> Table:
    rows = [[other, label(name), str(gap), estimate_cells(gap)["p"]] for (other, name), gap in gaps.items()]
    caption = f"Each condition − {first}, pooled over seeds, with 95% intervals and Holm-adjusted p-values."
    caption += "".join(f" {reason}" for reason in dict.fromkeys(gap.reason for gap in gaps.values()) if reason)
    return Table("Differences between conditions", caption, ["Condition", "Measure", "Difference", "p"], rows)


def every_value(conditions: Sequence[Condition]) -> Table:
    """A row for each run and finding, as numbers."""
    rows = [
        [letter, c.name, run.provenance.get("seed"), name, e.value, e.low, e.high, e.level, e.n, e.verdict]
        for name in shown(conditions)
        for c in conditions
        for letter, run in c.runs.items()
        if (e := run.findings.get(name))
    ]
    columns = ["Run", "Condition", "Seed", "Finding", "Value", "Low", "High", "Level", "n", "Verdict"]
    return Table("Every run's values", "Each run on all of its items.", columns, rows)
