"""The items of a run: the selections worth reading, and the data behind the report's table of them."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from metaprobe.report.codec import plain
from metaprobe.report.text import shortened, visible

BUDGET = 7_000_000  # bytes of a page
_LENGTHS = (2000, 500, 200, 100, 50)  # the characters kept of a text; the first that fits the budget is used
_FIRST = ("id", "arm", "text", "answers", "unsteered", "response", "status", "error_probability", "stated_confidence")
_CONTEXT = ("prompt", "history")  # long, and much the same in every row
_FEWEST_COLUMNS = 7
# What says how sure the model was, the most direct first; and whether a high value means sure.
_CONFIDENCE = {
    "score.sequence_probability": ("the reply's sequence probability", False),
    "stated_confidence": ("verbalised confidence", True),
    "error_probability": ("the estimated chance of error", False),
}


class Selection(NamedTuple):
    rows: np.ndarray
    rule: str


def _column(items: pd.DataFrame, name: str) -> pd.Series:
    return items[name] if name in items else pd.Series(None, index=items.index, dtype=object)


def _numbers(items: pd.DataFrame, name: str) -> pd.Series:
    return pd.to_numeric(_column(items, name), errors="coerce").astype(float)


def _third(items: pd.DataFrame, values: pd.Series) -> pd.Series:
    """+1 in the highest third of the row's arm and -1 in the lowest. Ranks, since scales differ between studies."""
    arms = values.groupby(_column(items, "arm").astype(object).fillna("").to_numpy())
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
            return Selection((wrong & sure).to_numpy(), f"Wrong, and in the most confident third by {words}.")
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
    return Selection(np.array(changed), "A steered reply that differs from the unsteered one. Controls are left out.")


def _disagree(items: pd.DataFrame) -> Selection | None:
    stated, risk = _numbers(items, "stated_confidence"), _numbers(items, "score.probe")
    risk = risk if risk.notna().any() else _numbers(items, "error_probability")
    if not (both := stated.notna() & risk.notna()).any():
        return None
    apart = _third(items, stated.where(both)) * _third(items, risk.where(both)) == 1
    rule = "In the most confident third by verbalised confidence and the least by the probe, or the reverse."
    return Selection(apart.to_numpy(), rule)


def _doubtful(items: pd.DataFrame) -> Selection | None:
    if not (doubted := _column(items, "doubt").notna()).any():
        return None
    return Selection(doubted.to_numpy(), "The grading rules could not tell whether it is right. Check these first.")


SELECTIONS: dict[str, Callable[[pd.DataFrame], Selection | None]] = {
    "grade in doubt": _doubtful,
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


def table_data(items: pd.DataFrame) -> str:
    """JSON that is safe inside a script element and within the budget. Cells index their column's distinct values."""
    items = with_unsteered(items.reset_index(drop=True)).rename(columns=str)
    selections = {name: selection for name, select in SELECTIONS.items() if (selection := select(items))}
    names = [name for first in _FIRST for name in items if name.partition(".")[0] == first]
    main = max(len(names), _FEWEST_COLUMNS)
    names += [name for name in items if name not in (*names, *_CONTEXT)]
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
                {"name": visible(name), "main": i < main} | _encoded(cells[:rows], lengths[0])
                for i, (name, cells) in enumerate(columns.items())
            ],
            "selections": [
                {"name": name, "rule": rule, "rows": np.flatnonzero(mask[:rows]).tolist()}
                for name, (mask, rule) in selections.items()
            ],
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
