"""Token probes on four public sets and on two models' own profiles, and how each probe does on the other sets."""

from common import cell, finished, folders, print_table

import metaprobe as mp
from metaprobe.commands.probe.long_replies import prepare, written
from metaprobe.commands.probe.tokens import add_token_transfer
from metaprobe.defaults import DEFAULT_MODEL
from metaprobe.probes.select import some_layers
from metaprobe.probes.tokens.baselines import LABELS
from metaprobe.report.builder import ResultBuilder

data, runs = folders(__doc__)
SETS = {
    "profiles": {"data": "profiles"},
    "Mu-SHROOM": {"data": data / "mushroom"},
    "Factcheck-Bench": {"data": data / "factcheck"},
    "HaluEval": {"data": data / "halueval", "columns": "label=", "limit": 700},
    "FaithBench": {"data": data / "faithbench", "limit": 450},
}
READERS = {DEFAULT_MODEL: list(SETS), "allenai/OLMo-2-0425-1B-Instruct": list(SETS)[:3]}
ROWS = {
    "token: probe": "auroc.token_probe",
    "token: all baselines": "auroc.token_baselines",
    "gain over the baselines": "predicts_token_errors",
    "within a reply: probe": "auroc.token_probe.within",
    "within a reply: all baselines": "auroc.token_baselines.within",
    "gain within a reply": "locates_errors",
    **{
        f"{level}: {label}": f"auroc.{level}_{source}"
        for level in ("span", "sentence", "reply")
        for source, label in (("probe", "probe"), ("baselines", "all baselines"))
    },
    "character overlap: probe": "overlap.token_probe",
    "character overlap: all baselines": "overlap.token_baselines",
    "character overlap: flagging everything": "overlap.everything",
    "sentences' Brier score": "brier.sentence",
    "the same, for a constant": "brier.sentence.constant",
}
CONTROLS = ("swap.random_position", "swap.random_direction", "swap.shuffled_label")
SWAPS = ("swap.gap", "swap.full", "swap.direction", *CONTROLS, "mediated_share", "beats_random", "used_by_model")

for name, sets in READERS.items():
    model, results = mp.load(name), {}
    outs = {key: runs / f"spans-{name.rpartition('/')[2]}-{key}" for key in sets}
    for key, out in outs.items():
        results[key] = finished(out) or mp.probe(model, **SETS[key], out=out)
    print(f"\n{name}\n")
    print_table(results, ROWS | {f"token: {label}": f"auroc.{key}" for key, label in LABELS.items()})
    print_table({"profiles": results["profiles"]}, {f"`{p}{key}`": p + key for p in ("", "stopping.") for key in SWAPS})

    # As `--test-data` does, without fitting each probe again for each target.
    print("\n| fitted on |", " | ".join(sets), "|\n" + "|---" * (1 + len(sets)) + "|")
    tasks = {
        key: mp.read_task(SETS[key]["data"], **{k: v for k, v in SETS[key].items() if k != "data"}) for key in sets
    }
    targets = {key: written(model, prepare(model, task, {}, skip_long=False)) for key, task in tasks.items()}
    for source, out in outs.items():
        monitor, cells = mp.load_monitor(out, model), []
        for key, target in targets.items():
            report = ResultBuilder()
            if key != source:
                add_token_transfer(report, monitor, target, some_layers(model))
            cells.append(cell(report.result("probe", ""), "auroc.token_transfer"))
        print("|", source, "|", " | ".join(cells), "|", flush=True)
