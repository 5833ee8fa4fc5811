"""The five checks for each behaviour, and on questions with no marked subject."""

from common import finished, folders, print_table

import metaprobe as mp

data, runs = folders(__doc__)
plans = {
    "default": {},
    "hedging": {"behavior": "hedging", "limit": 600},
    "stopping": {"behavior": "stopping"},
    "nq": {"data": data / "nq_open/NQ-open.dev.jsonl", "limit": 1000, "max_new_tokens": 16},
}
results = {name: finished(runs / name) or mp.audit(out=runs / name, **options) for name, options in plans.items()}
names = ["rate.right", "auroc.probe", "auroc.sequence_probability", "auroc.combined", *results["default"].headline]
names += [f"beats_random.{kind}" for kind in ("random_position", "random_direction", "shuffled_label")]
print_table(results, {f"`{name}`": name for name in (*names, "ablation", "patching")})
print_table(results, {f"{dose:+g}": f"shift.steer@{dose:+g}" for dose in (-1, -0.5, -0.25, 0.25, 0.5, 1)})
