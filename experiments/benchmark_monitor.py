"""What a monitor that never fires adds to generation. Exits with an error if it changes a token."""

import sys
from contextlib import nullcontext
from functools import partial, wraps
from statistics import median

import benchmark_tools as tools
import torch

import metaprobe as mp
from metaprobe.confidence.outputs import LABELS
from metaprobe.data.prompts import PROFILES
from metaprobe.grading.behaviors import choose_preset
from metaprobe.monitor import monitor as monitor_module
from metaprobe.monitor.policy import Policy
from metaprobe.monitor.scope import Cloud, Scope
from metaprobe.probes.probe import Detector
from metaprobe.probes.tokens.detector import Calibration, TokenDetector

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
calibration = Calibration(*[[0.1, 0.1, 0.1, 0.0]] * 4, flag_above=0.0)
by_token = TokenDetector(
    detector.weights, 0.0, detector.layer, "response", "resid_post", calibration, width=model.width
)
scope = Scope(detector.layer + 1, Cloud.of(torch.randn(512, model.width)), 1e9, None, 10**6, (0, 10**6))

# The passes themselves vary far more than a monitor costs, so the time around them is measured too.
forward, inside = model.module.forward, []


@wraps(forward)
def timed(**arguments):
    found = []
    inside.append(tools.seconds(lambda: found.append(forward(**arguments)), model.module.device))
    return found[0]


model.module.forward = timed
compare, checks = monitor_module.compare, []


def timed_check(*arguments):
    """Each call of a monitor first checks that the weights are its own."""
    found = []
    checks.append(tools.seconds(lambda: found.append(compare(*arguments)), model.module.device))
    return found[0]


monitor_module.compare = timed_check


def token_ids(run):
    return [reply.token_ids for reply in run()]


def streamed(monitor, items):
    return sorted((reply for reply in monitor.stream(items) if reply.stop_reason), key=lambda reply: reply.row)


def own_call(prompts, cap, context=nullcontext):
    """As an application would write it, with transformers alone."""
    padding = {"padding": True, "tokenizer_kwargs": {"padding_side": "left"}}
    batch = model.tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_tensors="pt", **padding)
    with context():
        return model.module.generate(**batch.to(model.module.device), max_new_tokens=cap, do_sample=False).tolist()


CASES = [("facts", "reply", 32), ("arithmetic", "step", 8)]
CASES += [("profiles", "token", 16), ("profiles", "token, streaming", 16), ("profiles", "token, in your own call", 1)]
for name, unit, n in CASES:
    task = mp.read_task(name, limit=max(round(n * flags.size), 1))
    preset = PROFILES if name == "profiles" else choose_preset(task, None, None, None)
    parts = (by_token, "reply") if name == "profiles" else (detector, unit)
    monitor = mp.Monitor(model, parts[0], Policy(1.0, "redo"), preset, task.kind, parts[1], scope=scope)
    prompts, cap = [preset.content(item.text, model.chat) for item in task], preset.max_new_tokens
    monitored = partial(streamed, monitor) if "streaming" in unit else monitor.generate
    runs = {"plain": partial(model.generate, prompts, cap), "monitored": partial(monitored, task.items)}
    runs = {key: partial(token_ids, run) for key, run in runs.items()}
    if "own call" in unit:
        runs = {"plain": partial(own_call, prompts, cap), "monitored": partial(own_call, prompts, cap, monitor.watch)}
    if len({str(run()) for run in runs.values()}) > 1:
        sys.exit(f"{name}: the monitor changed a token")
    times, outside = ({key: [] for key in runs} for _ in range(2))
    for turn in range(flags.rounds):
        for key in list(runs)[:: 1 if turn % 2 else -1]:
            inside.clear()
            times[key].append(tools.seconds(runs[key], model.module.device))
            outside[key].append(times[key][-1] - sum(inside))
    ratios = sorted(a / b - 1 for a, b in zip(times["monitored"], times["plain"], strict=True))
    added = (median(outside["monitored"]) - median(outside["plain"])) / median(times["plain"])
    checking = median(checks[-flags.rounds :]) / median(times["plain"])
    print(
        f"{name}, {len(task)} prompts, by {unit}: {median(times['plain']):.2f} s plain; no token changed. The monitor "
        f"adds {added - checking:+.1%} outside the forward passes, and {checking:+.1%} to check the weights. "
        f"In all, a median {median(ratios):+.1%} "
        f"({ratios[0]:+.1%} to {ratios[-1]:+.1%} over {flags.rounds} pairs)."
    )
