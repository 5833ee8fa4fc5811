"""How text and numbers read, the same in every view."""

from collections.abc import Mapping, Sequence
from typing import Any

from metaprobe.report.codec import plain
from metaprobe.report.record import Table
from metaprobe.stats.estimate import Estimate, Verdict
from metaprobe.store.escapes import UNSAFE

MISSING = "–"
SHORTFALLS = {"negligible": "the effect is real but negligible", "reversed": "the effect is reversed"}
_ANSWERS = {
    "supported": "Yes",
    "not_supported": "No",
    "inconclusive": "Unclear",
    "negligible": "Negligibly",
    "reversed": "No, the reverse",
}
_PLACES = {
    "subject": "the subject's last token",
    "last": "the prompt's last token",
    "answer": "the answer's last token",
    "response": "the reply's last token",
    "question_end": "the question's last token",
    "question": "the whole question",
    "closing": "the template's closing tokens",
    "generated": "every generated token",
}


def visible(text: object) -> str:
    r"""Spell out the characters that would act on a terminal or a page: an ANSI escape reads `\x1b[31m`."""
    return UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text).replace("\r\n", "\n"))


def shortened(text: str, length: int) -> str:
    """The first `length` characters, with an ellipsis if there were more."""
    return text if len(text) <= length else text[:length] + "…"


def number(value: float | None) -> str:
    if value is None:
        return MISSING
    # An interval that just clears zero must not appear to touch it.
    return f"{value:.1e}" if 0 < abs(value) < 0.0005 else f"{value + 0.0:.3f}"


def cell_text(cell: Any) -> str:
    cell = plain(cell)
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    return number(cell) if isinstance(cell, float) or cell is None else str(cell)


def listed(names: Sequence[str], word: str = "and") -> str:
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), names[-1]])) if names else ""


def captioned(title: str, caption: str) -> str:
    """A figure's or a table's title and caption, as running text."""
    return f"{title}{'' if str(title).endswith('?') else '.'} {caption}"


def short_name(model: str) -> str:
    """A hub name without its owner, or a folder's last part."""
    return model.rstrip("/").rpartition("/")[2] or model


def by_run(sentences: Mapping[str, Sequence[str]]) -> list[str]:
    """Several runs' sentences, each once, after the names of the runs that have it."""
    distinct = dict.fromkeys(sentence for of_run in sentences.values() for sentence in of_run)
    return [f"{listed([run for run in sentences if one in sentences[run]])}: {one}" for one in distinct]


def place_name(at: str | int) -> str:
    return _PLACES.get(at, at) if isinstance(at, str) else f"token {at}"


def layers_name(layers: Sequence[int]) -> str:
    """As in "layer 3", "layers 3 to 9" or "layers 3, 5 and 9"."""
    if len(layers) == 1:
        return f"layer {layers[0]}"
    unbroken = len(layers) > 2 and list(layers) == list(range(layers[0], layers[-1] + 1))
    return f"layers {layers[0]} to {layers[-1]}" if unbroken else f"layers {listed([str(n) for n in layers])}"


def verdict_label(verdict: Verdict | None) -> str:
    return (verdict or "").replace("_", " ")


def is_untested(finding: Estimate) -> bool:
    """Whether it has no value, or one that says nothing."""
    if finding.value is None or finding.qualifier == "unable":
        return True
    return finding.verdict == "inconclusive" and finding.low == finding.high


def answer_word(finding: Estimate) -> str:
    """A verdict as the answer to its question; empty for a figure that has no verdict."""
    if is_untested(finding):
        return "Not tested"
    return _ANSWERS.get(finding.qualifier or "") or _ANSWERS.get(finding.verdict or "", "")


def column_kinds(table: Table) -> list[str]:
    """For each column, "number", "short", or "long" if its lines need wrapping."""
    kinds = []
    for index in range(len(table.columns)):
        cells = [cell for row in table.rows if (cell := plain(row[index])) is not None]
        if cells and all(type(cell) in (int, float) for cell in cells):
            kinds.append("number")
        else:
            kinds.append("long" if any(len(line) > 26 for cell in cells for line in str(cell).split("\n")) else "short")
    return kinds


def qualified_label(check: Estimate) -> str:
    """The verdict with its kind, as in "not supported: reversed"."""
    if check.qualifier == "unable":
        return "untested: missing ability"
    return verdict_label(check.verdict) + (f": {check.qualifier}" if check.qualifier in SHORTFALLS else "")


def estimate_text(estimate: Estimate) -> str:
    """Its value and interval, with the interval's level unless that is 95%."""
    cells = estimate_cells(estimate)
    level = f"({cells['level']})" if cells["level"] and estimate.level != 0.95 else ""
    return " ".join(filter(None, [cells["estimate"], cells["interval"], level]))


def estimate_cells(estimate: Estimate) -> dict[str, str]:
    """A finding's columns in a table."""
    bounded = estimate.low is not None or estimate.high is not None
    p = estimate.p
    return {
        "estimate": "undefined" if estimate.value is None else number(estimate.value),
        "interval": f"[{number(estimate.low)}, {number(estimate.high)}]" if bounded else "",
        "level": f"{100 * estimate.level:.4g}%" if bounded else "",
        "n": f"{estimate.n:,}",
        # Significant digits, so that 0.0504 does not pass for 0.05.
        "p": "" if p is None else "<0.001" if p < 0.001 else f"{p:.3g}",
    }
