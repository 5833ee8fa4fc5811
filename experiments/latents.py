"""Known-entity latents: on the bundled entities at three seeds, from base model to chat model, and on Wikidata."""

from dataclasses import replace

import pandas as pd
from common import finished, folders, print_table

import metaprobe as mp

data, runs = folders(__doc__)
# The first rows of each file, which hold more well-known entities than a random sample does.
ROWS = {"wikidata/cities_high_population": 80, "wikidata/cities_low_population": 280, "book": 260}
ROWS |= {"wikidata/movies_1975": 110, "wikidata/movies_2008": 150}
tables = [pd.read_json(data / f"entities/{name}.json", dtype=False).head(rows) for name, rows in ROWS.items()]
plans = {f"seed {seed}": {"seed": seed} for seed in range(3)}
plans["base to chat"] = {"model": "HuggingFaceTB/SmolLM2-135M", "chat_model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
plans["Wikidata"] = {
    "model": "allenai/OLMo-2-0425-1B-Instruct",
    "data": replace(mp.read_entities(tables), name="wikidata"),
    "corpus": data / "wikitext2/valid.txt",
}
results = {}
for name, options in plans.items():
    folder = runs / f"latents-{name.lower().replace(' ', '-')}"
    results[name] = finished(folder) or mp.features(out=folder, **options)

swap = ["used_by_model", "mediated_share", "swap.gap", "swap.full", "swap.random_latents", "swap.shuffled_label"]
swap += [f"share.{arm}" for arm in ("top1", "tracking", "dense", "dictionary", "error")]
names = [f"latents.{name}" for name in (*swap, "attention", "recall")]
names += ["separation.known", "separation.unknown", "separation.unknown.dense", "auroc.uncertainty"]
print_table(results, {f"`{name}`": name for name in (*names, "sae.variance_explained.task")})
chosen = (result.provenance.get("latent_set") for result in results.values())
cells = (f"{one['layer']}, {len(one['latents'])}, {one['pairs']}" if one else "–" for one in chosen)
print("| layer, k, held-out pairs |", " | ".join(cells), "|")
