"""The test of a set of latents in `metaprobe features`, as it is added to the result."""

from typing import Any

import numpy as np
import pandas as pd

from metaprobe.causal import checks, latent_chain, latent_views
from metaprobe.causal.decision import METHOD_VERSION, untested
from metaprobe.causal.design import Design
from metaprobe.causal.latent_sets import Labelled, SetTest, run_set_test
from metaprobe.causal.locate import SwapMap
from metaprobe.causal.use_views import swap_rows
from metaprobe.commands.features import members
from metaprobe.commands.features.search import Search
from metaprobe.report.builder import ResultBuilder

PREFIX = "latents."


def test(builder: ResultBuilder, search: Search, items: Labelled | None, swaps: SwapMap | None, design: Design) -> None:
    """Add the findings, sentences, sections and item rows of the swap, and for entities those of the chain."""
    if items is None:
        reason = "No item has both a label and a finished reply."
        builder.add({PREFIX + name: estimate for name, estimate in untested(reason).findings.items()})
        question = checks.swapping(f"Does the model use a set of latents for {design.behavior}?")
        builder.say(f"{PREFIX}used_by_model", question, f"No set of latents could be tested. {reason}")
        return
    sae = search.sae(search.sources.tested, search.answers.setting.model)
    if named := search.subjects.get("entities"):
        rows = _rows_of([item.id for item in named.items], items)
        searched, traits = named.read(sae.layer)[rows], {trait: x[rows] for trait, x in named.traits.items()}
    else:
        rows = _rows_of([reply.item.id for reply in search.answers], items)
        searched, traits = search.answers.activations(items.at, sae.layer, sae.site)[rows], {}
    tested = run_set_test(items, sae, searched, traits, design.n_controls, design.seed)

    findings, heads = tested.findings, list[str]()
    if tested.run and named:
        attending, heads = latent_chain.attention(items, tested, design.seed)
        findings |= attending | latent_chain.recall(items, tested, search.answers)
    chat_model = None if items.answers.setting.model is search.answers.setting.model else items.answers.setting.model
    said = latent_views.sentences(tested, findings, items, chat_model)
    builder.findings |= {PREFIX + name: estimate for name, estimate in findings.items()}
    questions = latent_views.questions(findings, items)
    for name, sentence in said.items():
        builder.say(PREFIX + name, questions[name], sentence)
    builder.lead_figure = checks.SWAP_FIGURE
    builder.sections += latent_views.sections(tested, findings, items, swaps, heads)
    if tested.run:
        builder.sections.append(members.section(search, tested, items, searched, rows))
        frames = swap_rows(tested.run, [reply.item for reply in items.answers], items.readout.scale)
        builder.rows += [frame.assign(arm=PREFIX + frame.arm) for frame in frames]
        builder.provenance["latent_set"] = _describe(search, tested, items, swaps) | {"heads": heads}


def _rows_of(ids: list[str], items: Labelled) -> np.ndarray:
    return np.asarray(pd.Index(ids).get_indexer([reply.item.id for reply in items.answers]))


def _describe(search: Search, tested: SetTest, items: Labelled, swaps: SwapMap | None) -> dict[str, Any]:
    assert tested.run
    source, preset = search.sources.each[search.sources.tested], items.answers.setting.preset
    return {
        "sae": source.name,
        "layer": source.layer,
        "at": items.at,
        "mapped": swaps is not None,
        "latents": tested.latents,
        "validation": {str(k): effect for k, effect in tested.validation.items()},
        "pairs": len(tested.run.pairs),
        "controls": len(tested.controls["random_latents"]),
        "control_pairs": {kind: len(pairs) for kind, pairs in tested.run.sampled.items()},
        "behavior": items.readout.behavior.name,
        "system": preset.system,
        "demonstrations": [list(pair) for pair in preset.demonstrations],
        "readout": items.readout.unit,
        "openings": list(items.readout.openings),
        "outcome": tested.decision.outcome,
        "method_version": METHOD_VERSION,
    }
