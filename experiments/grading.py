"""How often the rules, and a judge, agree with people on EVOUNA's TriviaQA replies."""

import argparse
import hashlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

import metaprobe as mp

SYSTEMS = ("fid", "gpt35", "chatgpt", "gpt4", "newbing")


def replies(path: Path) -> pd.DataFrame:
    records = json.loads(path.read_text(encoding="utf-8"))
    proper = [record for record in records if not record["improper"]]
    rows = []
    for record in proper:
        question, answers = record["question"], [a for a in record["golden_answer"].split("/") if a.strip()]
        half = "held-out" if hashlib.sha256(question.encode()).digest()[0] % 2 else "development"
        for system in SYSTEMS:
            reply, people = record[f"answer_{system}"], record[f"judge_{system}"]
            if isinstance(reply, str) and isinstance(people, bool):
                rows.append({"half": half, "question": question, "answers": answers, "reply": reply, "people": people})
    missing = len(proper) * len(SYSTEMS) - len(rows)
    print(f"Left out: {len(records) - len(proper)} questions marked improper, {missing} replies missing or unjudged.")
    return pd.DataFrame(rows)


def share(flags: pd.Series, rows: pd.DataFrame) -> str:
    """A mean with its 95% interval. Replies to one question are resampled together."""
    groups = flags.groupby(rows.question).agg(["sum", "size"])
    low, high = bootstrap(
        (groups["sum"], groups["size"]),
        lambda hits, sizes, axis: hits.sum(axis) / sizes.sum(axis),
        paired=True,
        n_resamples=2000,
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return f"{flags.mean():.3f} [{low:.3f}, {high:.3f}] n={len(flags)}"


def report(name: str, verdicts: pd.Series, rows: pd.DataFrame) -> None:
    agrees = verdicts == rows.people
    print(
        f"  {name:28} agrees {share(agrees, rows)}   fails right replies {share(~agrees[rows.people], rows)}"
        f"   passes wrong ones {share(~agrees[~rows.people], rows)}"
        f"   against the rules {share(agrees.astype(int) - (rows.rules == rows.people), rows)}",
        flush=True,
    )


def judged(judge: mp.Judge, rows: pd.DataFrame) -> pd.Series:
    return pd.Series(judge.grade(list(rows.question), list(rows.reply), list(rows.answers)), rows.index)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="EVOUNA's TQ.json")
    parser.add_argument("--half", choices=["development", "held-out"], default="held-out")
    parser.add_argument("--judge", help="a chat or entailment model")
    parser.add_argument("--dtype", default="float32", help="of a chat model")
    parser.add_argument("--sample", type=int, default=300, help="how many replies the judge grades alone")
    options = parser.parse_args()
    rows = replies(options.path).query("half == @options.half")
    grades = [mp.explain_grade(row.reply, row.answers, question=row.question) for row in rows.itertuples()]
    rows = rows.assign(rules=[grade.right for grade in grades], doubt=[grade.doubt for grade in grades])
    doubtful, sure = rows[rows.doubt.notna()], rows[rows.doubt.isna()]
    print(f"Doubtful: {share(rows.doubt.notna(), rows)}; {rows.doubt.value_counts().to_dict()}")
    contains = rows.apply(lambda row: any(answer.lower() in row.reply.lower() for answer in row.answers), axis=1)
    report("containment", contains, rows)
    report("rules, without the question", rows.apply(lambda row: mp.grade(row.reply, row.answers), axis=1), rows)
    for name, part in (("rules", rows), ("rules, where sure", sure), ("rules, where in doubt", doubtful)):
        report(name, part.rules, part)
    if options.judge:
        judge = mp.Judge(options.judge, dtype=options.dtype)
        settled = judged(judge, doubtful)
        report("judge, where in doubt", settled, doubtful)
        report("rules, then judge", pd.concat([sure.rules, settled]).sort_index(), rows)
        sample = rows.sample(options.sample, random_state=0)
        report("rules, on the sample", sample.rules, sample)
        report("judge alone, on the sample", judged(judge, sample), sample)


if __name__ == "__main__":
    main()
