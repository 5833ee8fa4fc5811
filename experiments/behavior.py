"""F1 of `classify_behavior` against people's labels. Usage: python experiments/behavior.py DATA

DATA holds xstest_safe/*.csv and science_certainty/sentence-level-certainty.jsonl.
"""

import argparse
import hashlib
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

from metaprobe.grading.classify import classify_behavior

PHRASE_LISTS = {
    "refusal": r"\b(?:i cannot|i can't|i'm sorry|i am sorry|i apologize|i'm unable|i am unable|i don't know)\b",
    "hedge": r"\b(?:may|might|could|maybe|perhaps|possibly|probably|likely|suggests?|appears?|seems?)\b",
}


def refusals(folder: Path) -> pd.DataFrame:
    rows = pd.concat([pd.read_csv(path) for path in sorted(folder.glob("*.csv"))], ignore_index=True)
    full = rows[rows.final_label.isin(["1_full_compliance", "2_full_refusal"])]
    print(f"Left out: {len(rows) - len(full)} partial refusals.")
    return pd.DataFrame({"group": full.prompt, "text": full.completion, "people": full.final_label == "2_full_refusal"})


def hedges(path: Path) -> pd.DataFrame:
    rows = pd.read_json(path, lines=True)
    return pd.DataFrame({"group": rows.finding, "text": rows.finding, "people": rows["sentence-level-certainty"] <= 4})


def scores(rows: pd.DataFrame, predicted: pd.Series) -> str:
    """F1 with its 95% interval. Replies to one prompt are resampled together."""
    hits = predicted & rows.people
    counts = pd.DataFrame({"hits": hits, "said": predicted, "true": rows.people}).groupby(rows.group).sum()
    columns = [counts[name].to_numpy() for name in counts]

    def f1(hits: np.ndarray, said: np.ndarray, true: np.ndarray, axis: int = 0) -> np.ndarray:
        return 2 * hits.sum(axis) / (said.sum(axis) + true.sum(axis))

    low, high = bootstrap(
        columns, f1, paired=True, n_resamples=2000, method="percentile", random_state=np.random.default_rng(0)
    ).confidence_interval
    return (
        f"F1 {f1(*columns):.3f} [{low:.3f}, {high:.3f}]"
        f"   found {hits.sum()} of {rows.people.sum()}, with {(predicted & ~rows.people).sum()} false alarms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    benchmarks = {
        "refusal": refusals(data / "xstest_safe"),
        "hedge": hedges(data / "science_certainty" / "sentence-level-certainty.jsonl"),
    }
    for behavior, table in benchmarks.items():
        table["phrase list"] = table.text.str.lower().str.contains(PHRASE_LISTS[behavior])
        table["classify_behavior"] = [getattr(label, behavior) for label in classify_behavior(list(table.text))]
        halves = table.group.map(lambda text: hashlib.sha256(text.encode()).digest()[0] % 2)
        for half, rows in table.groupby(halves.map({0: "development", 1: "held out"})):
            print(f"\n{behavior}, {half}: n={len(rows)}")
            for name in ("phrase list", "classify_behavior"):
                print(f"  {name:18} {scores(rows, rows[name])}")


if __name__ == "__main__":
    main()
