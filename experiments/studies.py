"""The scorecards of two models, and three studies in full."""

from common import cell, finished, folders, print_findings

import metaprobe as mp
from metaprobe.commands.mechanisms import COLUMNS, MECHANISMS
from metaprobe.defaults import DEFAULT_MODEL

_, runs = folders(__doc__)
CARDS = {"card": (DEFAULT_MODEL, None), "olmo": ("allenai/OLMo-2-0425-1B-Instruct", 400)}
FURTHER = ["steps", "correction", "contracts"]

for name, (model, limit) in CARDS.items():
    card = finished(runs / name) or mp.scorecard(model=model, dtype="bfloat16", limit=limit, out=runs / name)
    print(f"\n{card.title}\n\n| |", " | ".join(COLUMNS.values()), "|\n|---|---|---|---|")
    for key, mechanism in MECHANISMS.items():
        print("|", mechanism.title, "|", " | ".join(cell(card, f"{key}.{column}") for column in COLUMNS), "|")

for name in FURTHER:
    folder = runs / f"study-{name}"
    print_findings(finished(folder) or mp.study(name, mp.load(dtype="bfloat16"), out=folder))
