"""How often `grade` agrees with people, on EVOUNA's TriviaQA replies. Usage: python experiments/grading.py TQ.json"""

import argparse
import hashlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

from metaprobe.grading.grade import grade

SYSTEMS = ("fid", "gpt35", "chatgpt", "gpt4", "newbing")
GRADERS = {
    "containment": lambda reply, answers, question: any(answer.lower() in reply.lower() for answer in answers),
    "grade": lambda reply, answers, question: grade(reply, answers),
    "grade, with the question": lambda reply, answers, question: grade(reply, answers, question=question),
}


def graded(path: Path) -> pd.DataFrame:
    records = json.loads(path.read_text(encoding="utf-8"))
    proper = [record for record in records if not record["improper"]]
    rows = []
    for record in proper:
        question, answers = record["question"], [a for a in record["golden_answer"].split("/") if a.strip()]
        half = "held out" if hashlib.sha256(question.encode()).digest()[0] % 2 else "development"
        for system in SYSTEMS:
            reply, people = record[f"answer_{system}"], record[f"judge_{system}"]
            if isinstance(reply, str) and isinstance(people, bool):
                verdicts = {name: grader(reply, answers, question) for name, grader in GRADERS.items()}
                rows.append({"half": half, "question": question, "people": people, **verdicts})
    missing = len(proper) * len(SYSTEMS) - len(rows)
    print(f"Left out: {len(records) - len(proper)} questions marked improper, {missing} replies missing or unjudged.")
    return pd.DataFrame(rows)


def share(flags: pd.Series, questions: pd.Series) -> str:
    """A rate with its 95% interval. Replies to one question are resampled together."""
    groups = flags.groupby(questions).agg(["sum", "size"])
    low, high = bootstrap(
        (groups["sum"], groups["size"]),
        lambda hits, sizes, axis: hits.sum(axis) / sizes.sum(axis),
        paired=True,
        n_resamples=2000,
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return f"{flags.mean():.3f} [{low:.3f}, {high:.3f}] n={len(flags)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    for half, rows in graded(parser.parse_args().path).groupby("half"):
        print(f"\n{half}: {rows.question.nunique()} questions")
        right, wrong = rows[rows.people], rows[~rows.people]
        for name in GRADERS:
            print(
                f"  {name:25} agrees {share(rows[name] == rows.people, rows.question)}"
                f"   fails right replies {share(~right[name], right.question)}"
                f"   passes wrong ones {share(wrong[name], wrong.question)}"
            )


if __name__ == "__main__":
    main()
