"""Known-entity latents: on the bundled entities, on Wikidata's, and from a base model to its chat model."""

from common import finished, folders, print_table

import metaprobe as mp

data, runs = folders(__doc__)
wikidata = ("cities_high_population", "cities_low_population", "movies_1975", "movies_2008", "player")
plans = {
    "features": {},
    "wikidata": {
        "data": [data / f"entities/wikidata/{name}.json" for name in wikidata],
        "corpus": data / "wikitext2/valid.txt",
        "limit": 450,
        "n_items": 0,
    },
    "base-to-chat": {
        "model": "HuggingFaceTB/SmolLM2-135M",
        "chat_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "n_items": 16,
    },
}
results = {name: finished(runs / name) or mp.features(out=runs / name, **options) for name, options in plans.items()}
names = [f"separation.{side}{part}" for side in ("known", "unknown") for part in ("", ".together", ".chat_model")]
names += ["separation.known.dense", "auroc.uncertainty", "auroc.uncertainty.dense"]
names += [
    f"{side}.{check}" for side in ("known", "unknown") for check in ("swing", "beats_random", "clamp", "zero", "remove")
]
names += ["sae.variance_explained.text", "sae.variance_explained.task", "sae.loss_added"]
print_table(results, {f"`{name}`": name for name in names})
