"""How far a trained SAE repeats when only rounding changes, as it does between CPUs. The seed stays the same."""

from dataclasses import replace
from itertools import product

import torch

import metaprobe as mp
from metaprobe.causal.latent_sets import run_set_test
from metaprobe.commands.features import search, setup
from metaprobe.defaults import DEFAULT_MODEL, N_CONTROLS
from metaprobe.grading.behaviors import REFUSAL
from metaprobe.sae.assess import assess
from metaprobe.sae.corpus import passages
from metaprobe.sae.quality import read_passages
from metaprobe.sae.train import Recipe, train_sae

ROUNDING = 1e-6  # about how far two sets of CPU kernels differ on these activations
REPEATS, SEED = 2, 0

model, entities = mp.load(DEFAULT_MODEL), mp.read_entities("entities")
with model.stage("Finding features"):
    sources, asking = search.sources(model, None, None, mapping=True), {"behavior": REFUSAL, "seed": SEED}
    made = setup.on_entities(model, model, entities, [], entities.plain_task(), sources, asking)
    corpus, named = passages(model, None, 16384, SEED), made.search.subjects["entities"]
    (layer,), labelled = made.search.sources.layers, named.contrast.types != ""
    traits = {trait: values[labelled] for trait, values in named.traits.items()}
    text = torch.cat(read_passages(model, corpus, "resid_post", layer)[search.held_out_passages(corpus) :])
    pools = (text, search.training_rows(made.search, layer))

    print(
        "| k, steps | rows | decoder rows within 0.99 | known | unknown | set | share | verdict |\n" + "|---" * 8 + "|"
    )
    for recipe, repeat in product([Recipe(k=32, steps=500), Recipe()], range(1 + REPEATS)):
        torch.manual_seed(repeat)
        rounded = [x * (1 + ROUNDING * torch.randn_like(x)) if repeat else x for x in pools]
        sae = train_sae(model, "resid_post", layer, *rounded, recipe, SEED)
        found = search.search(
            model, replace(made.search, sources=search.sources(model, sae, None, False)), corpus, recipe, SEED
        )
        rows = sae.directions(range(sae.size))
        if not repeat:
            first = rows
        cells = [f"{recipe.k}, {recipe.steps}", "rounded" if repeat else "as read"]
        cells.append(f"{((first @ rows.T).max(1).values > 0.99).float().mean():.0%}")
        cells += [assess(side, found.rankings[side], named)[f"separation.{side}"] for side in ("known", "unknown")]
        if recipe == Recipe():
            test = run_set_test(made.labelled, sae, named.read(layer)[labelled], traits, N_CONTROLS, SEED)
            cells += [test.k, test.findings["mediated_share"], test.findings["used_by_model"].verdict]
        else:
            cells += ["–"] * 3
        print("|", " | ".join(map(str, cells)), "|", flush=True)
