"""Error probes against every baseline, on three tasks and two models."""

from common import finished, folders, print_table

import metaprobe as mp

data, runs = folders(__doc__)
SMALL, DEFAULT, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
plans = {
    "facts": (DEFAULT, {"limit": 600, "other_model": SMALL}),
    "trivia": (DEFAULT, {"data": data / "triviaqa/triviaqa_sm_sub.jsonl", "limit": 400}),
    "arc": (DEFAULT, {"data": data / "arc_easy/ARC-Easy-Dev.jsonl", "limit": 200}),
    "facts-1.7B": (LARGE, {"limit": 200}),
}
results = {
    name: finished(runs / name) or mp.probe(mp.load(model, dtype="bfloat16"), samples=5, out=runs / name, **options)
    for name, (model, options) in plans.items()
}
scores = ["probe", "probe.last", "probe.answer", "p_ik", "semantic_entropy_probe", "sequence_probability"]
scores += ["min_token_probability", "entropy", "length", "p_true", "p_true_samples"]
scores += ["self_consistency", "semantic_entropy", "text_only", "topic", "shuffled_label", "baselines", "combined"]
rows = {"share right": "rate.right"} | {f"`{score}`": f"auroc.{score}" for score in scores}
print_table(results, rows | {"`predicts_errors`": "predicts_errors"})
for name, result in results.items():
    print(name, {key: round(found.value) for key, found in result.findings.items() if key.startswith("cost.")})
