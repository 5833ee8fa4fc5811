"""How often the audit's verdict on use is right, on models whose truth is known by construction."""

import argparse
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from use import decide_use

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.planted import KINDS, plant

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=40)
parser.add_argument("--first-seed", type=int, default=0)
parser.add_argument("--items", type=int, default=300)
parser.add_argument("--kinds", default=",".join(KINDS))
flags = parser.parse_args()
torch.set_num_threads(1)

print("| model | supported | not supported | inconclusive | median share | outcomes |\n" + "|---" * 6 + "|")
for kind in flags.kinds.split(","):
    tests = []
    for seed in range(flags.first_seed, flags.first_seed + flags.seeds):
        world = plant(kind, n=flags.items, seed=seed)
        tests.append(decide_use(world.model, world.task, "refusal", seed=seed)[0])
    verdicts = Counter(test.findings["used_by_model"].verdict for test in tests)
    shares = [share.value for test in tests if (share := test.findings["mediated_share"]).low is not None]
    counts = [verdicts[verdict] for verdict in ("supported", "not_supported", "inconclusive")]
    median = f"{np.median(shares):.2f}" if len(shares) > len(tests) / 2 else "–"
    outcomes = dict(Counter(test.decision.outcome for test in tests))
    print("|", " | ".join(map(str, [kind, *counts, median, outcomes])), "|", flush=True)
