"""The five checks at three seeds, and for another model on a file of questions and answers alone."""

import pandas as pd
from common import finished, folders, print_table
from use import OLMO, print_use

import metaprobe as mp

data, runs = folders(__doc__)
runs.mkdir(parents=True, exist_ok=True)
popqa = runs / "popqa.csv"
pd.read_json(data / "popqa/popqa.json")[["question", "possible_answers"]].to_csv(
    popqa, header=["question", "answers"], index=False
)
plans = {f"seed-{seed}": {"seed": seed} for seed in range(3)}
plans["OLMo-popqa"] = {"model": OLMO, "data": popqa, "limit": 600}
results = {name: finished(runs / name) or mp.audit(out=runs / name, **options) for name, options in plans.items()}
names = ["auroc.probe", "auroc.sequence_probability", "auroc.baselines", "auroc.combined", *results["seed-0"].headline]
print_table(results, {f"`{name}`": name for name in names})
print_use(results)
