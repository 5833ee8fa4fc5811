"""Error probes against every baseline, on two tasks and two models."""

from common import finished, folders, print_table

import metaprobe as mp
from metaprobe.data.prompts import LETTERED

data, runs = folders(__doc__)
SMALL, DEFAULT, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
WITH_LETTERS = {"demonstrations": LETTERED[None].demonstrations, "max_new_tokens": LETTERED[None].max_new_tokens}
plans = {
    "facts": (DEFAULT, None, {"limit": 600, "other_model": SMALL}),
    "arc": (DEFAULT, None, {"data": data / "arc_easy/ARC-Easy-Dev.jsonl", "limit": 200} | WITH_LETTERS),
    "facts-1.7B": (LARGE, "bfloat16", {"limit": 200}),
}
results = {
    name: finished(runs / name) or mp.probe(mp.load(model, dtype=dtype), samples=5, out=runs / name, **options)
    for name, (model, dtype, options) in plans.items()
}
scores = ["probe", "probe.last", "probe.answer", "p_ik", "semantic_entropy_probe", "sequence_probability"]
scores += ["min_token_probability", "entropy", "length", "letter_probability", "p_true", "p_true_samples"]
scores += ["self_consistency", "semantic_entropy", "text_only", "shuffled_label"]
rows = {"share right": "rate.right"} | {f"`{score}`": f"auroc.{score}" for score in scores}
print_table(results, rows)
for name, result in results.items():
    print(name, {key: round(found.value) for key, found in result.findings.items() if key.startswith("cost.")})
