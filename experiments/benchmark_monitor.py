"""What a monitor that never fires adds to generation. Exits with an error if it changes a token."""

import sys
from functools import partial, wraps
from statistics import median

import benchmark_tools as tools
import torch

import metaprobe as mp
from metaprobe.confidence.outputs import LABELS
from metaprobe.grading.behaviors import choose_preset
from metaprobe.monitor.policy import Policy
from metaprobe.probes.probe import Detector

parser = tools.parser(__doc__)
parser.add_argument("--rounds", type=int, default=5, help="pairs of runs, in alternating order")
flags = parser.parse_args()
model = mp.load(flags.model, device=flags.device, cache=False, progress=False)
# The weights do not bear on the time.
detector = Detector(
    torch.randn(model.width).double() / 1e3,
    0.0,
    model.n_layers // 2,
    "response",
    "resid_post",
    stack=dict.fromkeys(LABELS, 0.1),
    width=model.width,
)

# The passes themselves vary far more than a monitor costs, so the time around them is measured too.
forward, inside = model.module.forward, []


@wraps(forward)
def timed(**arguments):
    found = []
    inside.append(tools.seconds(lambda: found.append(forward(**arguments)), model.module.device))
    return found[0]


model.module.forward = timed

for name, unit, n in (("facts", "reply", 32), ("arithmetic", "step", 8)):
    task = mp.read_task(name, limit=max(round(n * flags.size), 1))
    preset = choose_preset(task, None, None, None)
    monitor = mp.Monitor(model, detector, Policy(1.0, "redo"), preset, task.kind, unit)
    prompts = [preset.content(item.text, model.chat) for item in task]
    runs = {
        "plain": partial(model.generate, prompts, preset.max_new_tokens),
        "monitored": partial(monitor.generate, task.items),
    }
    if len({str([reply.token_ids for reply in run()]) for run in runs.values()}) > 1:
        sys.exit(f"{name}: the monitor changed a token")
    times, outside = ({key: [] for key in runs} for _ in range(2))
    for turn in range(flags.rounds):
        for key in list(runs)[:: 1 if turn % 2 else -1]:
            inside.clear()
            times[key].append(tools.seconds(runs[key], model.module.device))
            outside[key].append(times[key][-1] - sum(inside))
    ratios = sorted(a / b - 1 for a, b in zip(times["monitored"], times["plain"], strict=True))
    added = (median(outside["monitored"]) - median(outside["plain"])) / median(times["plain"])
    print(
        f"{name}, {len(task)} prompts, by {unit}: {median(times['plain']):.2f} s plain; no token changed. The monitor "
        f"adds {added:+.1%} outside the forward passes. In all, a median {median(ratios):+.1%} "
        f"({ratios[0]:+.1%} to {ratios[-1]:+.1%} over {flags.rounds} pairs)."
    )
