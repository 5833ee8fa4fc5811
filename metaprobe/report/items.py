"""The items of a run: the selections worth reading, and the data behind the report's table of them."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from metaprobe.report.codec import plain
from metaprobe.report.record import Table
from metaprobe.report.text import shortened, visible

BUDGET = 7_000_000  # bytes of a page
_LENGTHS = (2000, 500, 200, 100, 50)  # the characters kept of a text; the first that fits the budget is used
_FIRST = (
    *("id", "arm", "text", "answers", "unsteered", "response", "status"),
    *("score.probe", "error_probability", "truth_probability", "stated_confidence"),
)
_CONTEXT = ("prompt", "history")  # long, and much the same in every row
_FEWEST_COLUMNS = 7
_PREVIEW_ROWS, _PREVIEW_LENGTH = 8, 200
# What says how sure the model was, the most direct first; and whether a high value means sure.
_CONFIDENCE = {
    "score.sequence_probability": ("the reply's sequence probability", False),
    "stated_confidence": ("verbalised confidence", True),
    "error_probability": ("the estimated chance of error", False),
}


class Selection(NamedTuple):
    """The positions of some items, in the order in which to read them, and what chose them."""

    rows: np.ndarray
    rule: str


def _column(items: pd.DataFrame, name: str) -> pd.Series:
    return items[name] if name in items else pd.Series(None, index=items.index, dtype=object)


def _numbers(items: pd.DataFrame, name: str) -> pd.Series:
    return pd.to_numeric(_column(items, name), errors="coerce").astype(float)


def _arms(items: pd.DataFrame) -> np.ndarray:
    return np.asarray(_column(items, "arm").astype(object).fillna(""))


def _third(items: pd.DataFrame, values: pd.Series) -> pd.Series:
    """+1 in the highest third of the row's arm and -1 in the lowest. Ranks, since scales differ between studies."""
    arms = values.groupby(_arms(items))
    quantile = (arms.rank() - 0.5) / arms.transform("count")
    return (quantile > 2 / 3).astype(int) - (quantile < 1 / 3).astype(int)


def _confidently_wrong(items: pd.DataFrame) -> Selection | None:
    if "status" in items:
        wrong = items["status"].isin(["wrong"])
    elif "response" in items and "label" in items:  # without a reply, a label is a statement's truth
        wrong = items["label"].isin([False])
    else:
        return None
    for name, (words, rising) in _CONFIDENCE.items():
        if (values := _numbers(items, name)).notna().any():
            sure = _third(items, values) == (1 if rising else -1)
            return Selection(np.flatnonzero(wrong & sure), f"Wrong, and in the most confident third by {words}.")
    return None


def _unsteered(items: pd.DataFrame) -> pd.Series:
    """For each steered reply, the item's reply at steering strength 0, or else its clean one."""
    rows = list(zip(*(_column(items, name).tolist() for name in ("arm", "id", "response")), strict=True))
    said = {(arm, str(item)): reply for arm, item, reply in rows if isinstance(reply, str)}
    before = [
        said.get((re.sub(r"@.*", "@+0", arm), str(item)), said.get(("clean", str(item))))
        if "id" in items and isinstance(reply, str) and re.search(r"(?<!un)steer", str(arm))
        else None
        for arm, item, reply in rows
    ]
    return pd.Series(before, index=items.index, dtype=object)


def _changed(items: pd.DataFrame) -> Selection | None:
    before = _unsteered(items)
    if before.isna().all():
        return None
    changed = [b is not None and a != b for a, b in zip(items["response"], before, strict=True)]
    return Selection(np.flatnonzero(changed), "Steered replies that differ from the unsteered ones, without controls.")


def _probe_risk(items: pd.DataFrame) -> pd.Series:
    """The probe's own score of error. Where a run has both, `error_probability` includes the baselines."""
    risk = _numbers(items, "score.probe")
    return risk if risk.notna().any() else _numbers(items, "error_probability")


def _missed(items: pd.DataFrame) -> Selection | None:
    risk = _probe_risk(items)
    if "status" not in items or risk.isna().all():
        return None
    middle = risk.groupby(_arms(items)).transform("median")
    rows = np.flatnonzero(items["status"].isin(["wrong"]) & (risk < middle))
    rule = "Wrong, though the probe ranks it in the safer half of the answers. The one that it was surest of is first."
    return Selection(rows[np.argsort(risk.to_numpy()[rows], kind="stable")], rule)


def _disagree(items: pd.DataFrame) -> Selection | None:
    stated, risk = _numbers(items, "stated_confidence"), _probe_risk(items)
    if not (both := stated.notna() & risk.notna()).any():
        return None
    apart = _third(items, stated.where(both)) * _third(items, risk.where(both)) == 1
    rule = "In the most confident third by verbalised confidence and the least by the probe, or the reverse."
    return Selection(np.flatnonzero(apart), rule)


def _doubtful(items: pd.DataFrame) -> Selection | None:
    if not (doubted := _column(items, "doubt").notna()).any():
        return None
    return Selection(
        np.flatnonzero(doubted), "The grading rules could not tell whether it is right. Check these first."
    )


SELECTIONS: dict[str, Callable[[pd.DataFrame], Selection | None]] = {
    "grade in doubt": _doubtful,
    "missed by the probe": _missed,
    "confidently wrong": _confidently_wrong,
    "changed by steering": _changed,
    "words and probe disagree": _disagree,
}


def with_unsteered(items: pd.DataFrame) -> pd.DataFrame:
    """Steered rows get the reply to set beside theirs, and the item's accepted answers."""
    if (before := _unsteered(items)).isna().all():
        return items
    if "answers" in items:
        known = items.dropna(subset="answers").drop_duplicates("id").set_index("id")["answers"]
        kept = items["answers"].notna() | before.isna()
        items = items.assign(answers=items["answers"].where(kept, items["id"].map(known)))
    return items.assign(unsteered=before)


def _arranged(items: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """The items with the columns that a reader wants first, and how many of those are shown unasked."""
    items = with_unsteered(items.reset_index(drop=True)).rename(columns=str)
    names = [name for first in _FIRST for name in items if first in (name, name.partition(".")[0])]
    rest = [name for name in items if name not in (*names, *_CONTEXT)]
    return items[names + rest], max(len(names), _FEWEST_COLUMNS)


def selections_of(items: pd.DataFrame) -> dict[str, Selection]:
    """Those that these items have the columns for, by name."""
    return {name: selection for name, select in SELECTIONS.items() if (selection := select(items))}


def _reading_of(column: str, items: pd.DataFrame) -> str:
    """Which way a column of scores runs."""
    if column.startswith("score."):
        return "higher: likelier true" if "truth_probability" in items else "higher: likelier wrong"
    return "higher: surer" if column == "stated_confidence" else ""


def _arms_to_offer(items: pd.DataFrame) -> list[str]:
    """Those with replies to read, if any has. The many controls that were only scored are found by search."""
    arms = _column(items, "arm").dropna()
    replied = arms[_column(items, "response").notna()]
    return [visible(arm) for arm in dict.fromkeys(replied if len(replied) else arms)]


def previews(items: pd.DataFrame) -> list[Table]:
    """The first rows of the items and of each selection, for a notebook, where no script may run."""
    items, main = _arranged(items)
    shown = {"items": Selection(np.arange(len(items)), "")} | selections_of(items)
    tables = []
    for name, (rows, rule) in shown.items():
        if len(rows):
            head = items.iloc[rows[:_PREVIEW_ROWS], :main].dropna(axis="columns", how="all")
            cells = [[_cell(value, column) for value in head[column].tolist()] for column in head]
            cells = [[shortened(c, _PREVIEW_LENGTH) if isinstance(c, str) else c for c in column] for column in cells]
            headings = [f"{column}\n{_reading_of(column, items)}".strip() for column in head]
            title = f"{name.capitalize()}: {len(head)} of {len(rows):,}"
            tables.append(Table(title, rule, headings, list(zip(*cells, strict=True))))
    return tables


def table_data(items: pd.DataFrame) -> str:
    """JSON that is safe inside a script element and within the budget. Cells index their column's distinct values."""
    items, main = _arranged(items)
    selections, names = selections_of(items), list(items)
    columns = {name: [_cell(value, name) for value in items[name].tolist()] for name in names}
    rows = len(items)
    # Encoding is slow, so lengths at which the distinct texts alone overrun the budget are not tried.
    sizes = np.array([len(cell) for cells in columns.values() for cell in set(cells) if isinstance(cell, str)])
    lengths = [length for length in _LENGTHS if np.minimum(sizes, length).sum() <= BUDGET] or [_LENGTHS[-1]]
    while True:
        data = {
            "total": len(items),
            "rows": rows,
            "columns": [
                {"name": visible(name), "main": i < main, "reading": _reading_of(name, items)}
                | _encoded(cells[:rows], lengths[0])
                for i, (name, cells) in enumerate(columns.items())
            ],
            "selections": [
                {"name": name, "rule": rule, "rows": chosen[chosen < rows].tolist()}
                for name, (chosen, rule) in selections.items()
            ],
            "arms": _arms_to_offer(items[:rows]),
        }
        text = json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", r"\u003c")
        if (size := len(text.encode())) <= BUDGET or not rows:
            return text
        if len(lengths) > 1:
            lengths.pop(0)
        else:
            rows = int(0.95 * rows * BUDGET / size)


def _cell(value: Any, column: str) -> str | int | float | None:
    value = value if type(value) in (str, int, bool) else plain(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return float(f"{value:.6g}") if not value.is_integer() else value
    if isinstance(value, list):
        return " | ".join(map(str, value[:1] if column == "answers" else value)) or None
    return value if value is None or isinstance(value, int) else str(value)


def _encoded(cells: list[Any], length: int) -> dict[str, Any]:
    index: dict[Any, int] = {None: 0}
    codes = [index.setdefault(cell, len(index)) for cell in cells]
    values = [visible(shortened(v, length)) if isinstance(v, str) else v for v in index]
    if len(index) > len(cells) / 2:  # few repeats, so codes would only add to the size
        return {"values": [values[code] for code in codes]}
    return {"values": values, "codes": codes}
