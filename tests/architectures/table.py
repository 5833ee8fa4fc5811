"""The table in docs/architectures.md: one row for all the types that share an outcome."""

import re
from collections import defaultdict
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "architectures.md"
HEAD = "| path | why | `attn_out`, `mlp_out` | model types |\n|---|---|---|---|\n"
_TABLE = re.compile(re.escape(HEAD) + r"(?:\|.*\n)*")
_ORDER = ("shared", "resumed", "plain", "refused", "not built")


def cells(outcome):
    """An outcome as the table words it."""
    why = re.sub(r"^This \S+ model is not supported: |\.$", "", outcome.reason)
    return outcome.path, why, "" if outcome.path in _ORDER[3:] else "offered" if outcome.branches else "refused"


def write(outcomes):
    groups = defaultdict(list)
    for kind, outcome in outcomes.items():
        groups[cells(outcome)].append(f"`{kind}`")
    ordered = sorted(groups, key=lambda row: (_ORDER.index(row[0]), row))
    rows = "".join(f"| {' | '.join(row)} | {', '.join(groups[row])} |\n" for row in ordered)
    PAGE.write_text(_TABLE.sub(lambda _: HEAD + rows, PAGE.read_text()))


def read():
    """Each type's cells."""
    rows = [line.strip("|").split("|") for line in _TABLE.search(PAGE.read_text())[0].splitlines()[2:]]
    return {kind: tuple(map(str.strip, row[:3])) for row in rows for kind in re.findall(r"`(.+?)`", row[3])}
