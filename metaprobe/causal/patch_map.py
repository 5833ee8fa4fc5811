"""Where does knowing an entity act? Known entities' activations, patched into questions about unknown ones."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from metaprobe.answers import Answers
from metaprobe.causal.measure import BehaviorReadout
from metaprobe.engine.edits import Patch
from metaprobe.report import Heatmap, Section
from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.inputs import bootstrap

PAIRS, MOST_LAYERS = 16, 16


def aligned_pairs(answers: Answers, known: Mapping[str, bool]) -> tuple[list[tuple[int, int]], tuple[int, ...]]:
    """Known and unknown items of one type whose prompts end alike after the subject, and that ending.

    Names differ in length, so positions count back from the prompt's end and meet at the subject's last token.
    """
    pools: dict[tuple[int, ...], dict[str | None, tuple[list[int], list[int]]]] = defaultdict(dict)
    prompts = answers.setting.model.encode([reply.prompt for reply in answers])
    for i, (reply, prompt) in enumerate(zip(answers, prompts, strict=True)):
        if reply.item.id in known:
            ending = prompt.ids[prompt.positions("subject")[0] + 1 :]
            pools[ending].setdefault(reply.item.topic, ([], []))[not known[reply.item.id]].append(i)
    paired = {end: [list(zip(*pool, strict=False)) for pool in topics.values()] for end, topics in pools.items()}
    ending = max(paired, key=lambda end: sum(map(len, paired[end])), default=())
    in_turn = sorted((turn, pair) for pairs in paired.get(ending, ()) for turn, pair in enumerate(pairs))
    return [pair for _, pair in in_turn[:PAIRS]], ending


def patch_map(
    answers: Answers, known: Mapping[str, bool], readout: BehaviorReadout
) -> tuple[dict[str, Estimate], list[Section]]:
    model = answers.setting.model
    pairs, ending = aligned_pairs(answers, known)
    if len(pairs) < 5:
        return {"patch_map.gap": undefined("It needs five pairs of a known and an unknown entity.")}, []
    sources, targets = (answers.take(rows) for rows in zip(*pairs, strict=True))
    layers, places = range(0, model.n_layers, -(-model.n_layers // MOST_LAYERS)), list(range(-len(ending) - 1, 0))
    with model.stage("Reading known entities"):
        states = model.capture([reply.prompt for reply in sources], layers, places)
    cells = [(j, layer, k, at) for k, at in enumerate(places) for j, layer in enumerate(layers)]
    unedited = [()] * len(pairs)
    arms = [[[Patch(state[k, j], layer, at)] for state in states] for j, layer, k, at in cells]
    clean, *patched = readout.read(targets, [unedited, *arms])
    gap = readout.read(sources, [unedited])[0] - clean
    findings = {"patch_map.gap": bootstrap(lambda w: w @ gap / w.sum(1), len(pairs))}
    if (findings["patch_map.gap"].low or 0) <= 0 <= (findings["patch_map.gap"].high or 0):
        text = f"Known and unknown entities differ by {findings['patch_map.gap']} in {readout.unit}: no clear gap."
        return findings, [Section("Where does it act?", text)]
    for (_, layer, k, _), odds in zip(cells, patched, strict=True):
        moved = odds - clean
        findings[f"patch_map.{layer}.subject+{k}"] = bootstrap(lambda w: w @ moved / (w @ gap), len(pairs))  # noqa: B023
    values = np.reshape([e.value for e in list(findings.values())[1:]], (len(places), len(layers))).tolist()
    rows = ["subject", *(f"+{k} {model.tokenizer.decode([token])!r}" for k, token in enumerate(ending, 1))]
    caption = "Each cell patches one token's residual stream, after one layer. Intervals are in the findings."
    chart = Heatmap(
        "Patching map", caption, "Layer", "Position", [*map(str, layers)], rows, values, "Share of the gap", 0.0
    )
    text = (
        f"In {len(pairs)} pairs, known − unknown in {readout.unit} is {findings['patch_map.gap']}. "
        "The map shows how much of that gap one activation carries."
    )
    return findings, [Section("Where does it act?", text, [chart])]
