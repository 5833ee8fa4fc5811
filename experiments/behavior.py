"""F1 of `classify_behavior` on labelled replies. Usage: python experiments/behavior.py DATA

DATA holds xstest_safe/*.csv and science_certainty/sentence-level-certainty.jsonl, which people labelled. It also holds
halueval/general_data.json, evouna/TQ.json and triviaqa/sae_entities_gemma-2b-it_batch_0.json, of whose replies
behavior_labels.csv gives a model-labelled sample.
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
    return pd.DataFrame({"group": full.prompt, "text": full.completion, "label": full.final_label == "2_full_refusal"})


def other_refusals(data: Path) -> pd.DataFrame:
    """The model-labelled sample, which is all from the held-out half.

    Refusals are rare, so it was drawn from the replies whose first 200 characters hold one of the words I, sorry,
    unfortunately, context, information, unknown, possible and impossible: those of each source with the lowest hashes.
    """
    halueval = pd.read_json(data / "halueval" / "general_data.json", lines=True)
    evouna = pd.read_json(data / "evouna" / "TQ.json")
    gemma = pd.read_json(data / "triviaqa" / "sae_entities_gemma-2b-it_batch_0.json")
    columns = [
        (halueval.user_query, halueval.chatgpt_response),
        *((evouna.question, evouna[name]) for name in evouna if name.startswith("answer_")),
        (gemma.question, gemma.greedy_completion),
        (gemma.question, gemma.sampled_completions),
    ]
    replies = pd.concat(pd.DataFrame({"group": group, "text": text}) for group, text in columns)
    replies = replies.explode("text").dropna()
    replies = replies[replies.group.map(half) == "held out"].drop_duplicates("text")
    replies["reply_sha256"] = replies.text.map(lambda text: hashlib.sha256(str(text).encode()).hexdigest()[:16])
    labels = pd.read_csv(Path(__file__).with_name("behavior_labels.csv"), dtype={"refusal": bool})
    sample = labels.merge(replies, on="reply_sha256")
    if len(sample) != len(labels):
        raise SystemExit(f"Only {len(sample)} of the {len(labels)} labelled replies are in {data}.")
    return sample.rename(columns={"refusal": "label"})


def half(group: str) -> str:
    return "held out" if hashlib.sha256(group.encode()).digest()[0] % 2 else "development"


def hedges(path: Path) -> pd.DataFrame:
    rows = pd.read_json(path, lines=True)
    return pd.DataFrame({"group": rows.finding, "text": rows.finding, "label": rows["sentence-level-certainty"] <= 4})


def scores(rows: pd.DataFrame, predicted: pd.Series) -> str:
    """F1 with its 95% interval. Replies to one prompt are resampled together."""
    hits = predicted & rows.label
    counts = pd.DataFrame({"hits": hits, "said": predicted, "true": rows.label}).groupby(rows.group).sum()
    columns = [counts[name].to_numpy() for name in counts]

    def f1(hits: np.ndarray, said: np.ndarray, true: np.ndarray, axis: int = 0) -> np.ndarray:
        return 2 * hits.sum(axis) / (said.sum(axis) + true.sum(axis))

    low, high = bootstrap(
        columns, f1, paired=True, n_resamples=2000, method="percentile", random_state=np.random.default_rng(0)
    ).confidence_interval
    return (
        f"F1 {f1(*columns):.3f} [{low:.3f}, {high:.3f}]"
        f"   found {hits.sum()} of {rows.label.sum()}, with {(predicted & ~rows.label).sum()} false alarms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    benchmarks = [
        ("refusal", "XSTest", refusals(data / "xstest_safe")),
        ("refusal", "other models (model-labelled)", other_refusals(data)),
        ("hedge", "science", hedges(data / "science_certainty" / "sentence-level-certainty.jsonl")),
    ]
    for behavior, source, table in benchmarks:
        table["phrase list"] = table.text.str.lower().str.contains(PHRASE_LISTS[behavior])
        table["classify_behavior"] = [getattr(label, behavior) for label in classify_behavior(list(table.text))]
        for part, rows in table.groupby(table.group.map(half)):
            print(f"\n{behavior}, {source}, {part}: n={len(rows)}")
            for name in ("phrase list", "classify_behavior"):
                print(f"  {name:18} {scores(rows, rows[name])}")


if __name__ == "__main__":
    main()
