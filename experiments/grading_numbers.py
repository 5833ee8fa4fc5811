"""Where the numeric grader and Math-Verify alone disagree, on GSM8K's worked solutions and on a model's replies."""

import argparse
import json
from pathlib import Path

from math_verify import parse, verify

import metaprobe as mp


def compare(name: str, rows: list[dict[str, str]], replies: list[str]) -> None:
    ours, theirs, doubts = 0, 0, 0
    for line, (row, reply) in enumerate(zip(rows, replies, strict=True), 1):
        reference = row["answer"].rpartition("####")[2].strip()
        grade, read = mp.explain_grade(reply, reference, question=row["question"]), parse(reply)
        verified = verify(parse(reference), read)
        ours, theirs, doubts = ours + grade.right, theirs + verified, doubts + bool(grade.doubt)
        if grade.right != verified:
            print(f"  line {line}: reference {reference}, {grade}, Math-Verify read {read[-1:]}: ...{reply[-200:]!r}")
    print(f"{name}: of {len(rows)}, we pass {ours} ({doubts} in doubt) and Math-Verify {theirs}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--model", help="its replies to the first 100 problems are compared too")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.path.read_text(encoding="utf-8").splitlines()[:200]]
    compare("Solutions", rows, [row["answer"] for row in rows])
    compare("Solutions without their #### line", rows, [row["answer"].rpartition("####")[0] for row in rows])
    if options.model:
        model = mp.load(options.model, dtype=options.dtype)
        with model.stage("Answering"):
            said = model.generate([[{"role": "user", "content": row["question"]}] for row in rows[:100]], 400)
        print(f"{sum(reply.stop_reason != 'eos' for reply in said)} replies were cut at 400 tokens.")
        compare(options.model, rows[:100], [reply.text for reply in said])


if __name__ == "__main__":
    main()
