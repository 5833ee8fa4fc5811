"""How far a trained SAE repeats when only rounding changes, as it does between CPUs. The seed stays the same."""

from dataclasses import replace

import torch

import metaprobe as mp
from metaprobe.causal.latent_sets import run_set_test
from metaprobe.commands.features import search, setup
from metaprobe.defaults import DEFAULT_MODEL, N_CONTROLS
from metaprobe.grading.behaviors import REFUSAL
from metaprobe.sae.assess import assess
from metaprobe.sae.corpus import passages
from metaprobe.sae.train import Recipe

ROUNDING, REPEATS, SEED = 1e-6, 2, 0

model, entities = mp.load(DEFAULT_MODEL), mp.read_entities("entities")
with model.stage("Finding features"):
    sources, asking = search.sources(model, None, None, mapping=True), {"behavior": REFUSAL, "seed": SEED}
    made = setup.on_entities(model, model, entities, [], entities.plain_task(), sources, asking)
    corpus, items, named = passages(model, None, 16384, SEED), made.labelled, made.search.subjects["entities"]
    (layer,) = made.search.sources.layers
    names, labelled = made.search.more_names(layer), named.contrast.types != ""
    traits = {trait: values[labelled] for trait, values in named.traits.items()}

    print("| training rows | decoder rows within 0.99 | known | unknown | k | share | verdict |\n" + "|---" * 7 + "|")
    first = None
    for repeat in range(1 + REPEATS):
        noise = torch.randn(names.shape, generator=torch.Generator().manual_seed(repeat))
        rounded = names * (1 + ROUNDING * noise) if repeat else names
        found = search.search(model, replace(made.search, more_names=lambda _, x=rounded: x), corpus, Recipe(), SEED)
        sae = found.sae(0, model)
        rows = sae.directions(range(sae.size))
        first = rows if first is None else first
        alike = ((first @ rows.T).max(1).values > 0.99).float().mean()
        cells = [assess(side, found.rankings[side], named)[f"separation.{side}"] for side in ("known", "unknown")]
        test = run_set_test(items, sae, named.read(layer)[labelled], traits, N_CONTROLS, SEED)
        cells += [test.k, test.findings["mediated_share"], test.findings["used_by_model"].verdict]
        print("|", "rounded" if repeat else "as read", f"| {alike:.0%} |", " | ".join(map(str, cells)), "|", flush=True)

# The batch's size changes the order of sums, and so stands in for another CPU.
openings = [text[:12] for text in corpus[:64]]
written = [model.generate(openings, 64, temperature=1.0, seed=SEED, stop_ids=[], batch_size=size) for size in (64, 16)]
differing = sum(a.token_ids != b.token_ids for a, b in zip(*written, strict=True))
print(f"\n{differing} of {len(openings)} sampled passages differ between two batch sizes.")
