"""The whole statistical procedure, choices included, on synthetic activations where each claim is false.

Only the model is replaced. Its behaviour and its stated confidence are linear in a whim: a direction of large
variance that has nothing to do with errors, and so the one that a fit to noise picks up most. The whim is read at
several positions and layers, so the map has a choice. With an odd seed the usual prompt leaves the behaviour at its
floor, so the trial chooses another; each prompt has noise of its own.
"""

from contextlib import nullcontext
from functools import cache
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import binom

import metaprobe as mp
from metaprobe.answers import Answers, Reply, Setting
from metaprobe.causal.design import Design
from metaprobe.causal.measure import BehaviorReadout
from metaprobe.causal.use import locate_and_test
from metaprobe.commands import screening
from metaprobe.commands.self_report import agreement
from metaprobe.data.grouping import split
from metaprobe.engine.model import Generation
from metaprobe.engine.prompts import Encoded
from metaprobe.grading.behaviors import as_behavior
from metaprobe.grading.graders import Graders
from metaprobe.grading.reading import Reading
from metaprobe.guesses import not_demonstrated
from metaprobe.monitor import abstain
from metaprobe.probes.crossfit import sweep
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.examples import of_errors
from metaprobe.stats.estimate import decide
from metaprobe.stats.splits import stable_seed

pytestmark = pytest.mark.slow

RUNS, ITEMS, WIDTH, LAYERS = 50, 200, 16, 3
WHIM, DOUBT, SIGN, SIGNED_DOUBT = range(4)
SPREAD = 1 / np.sqrt(np.arange(1, WIDTH + 1))
TOKENS, SUBJECT = 6, 2  # the first token, three of the question, one that closes it, and the reply
SPANS = {"question": range(1, 4), "subject": range(2, 3), "closing": range(4, 5), "response": range(5, 6)}
# Each check's stated rate of false support: a 95% interval lies above the truth 2.5% of the time.
STATED = {
    "predicts_errors": 0.025,
    "used_by_model": 0.05,
    "beats_random": 0.05,
    "helps_without_oracle": 0.025,
    "self_report_agrees": 0.025,
}
TRUTHS = {"predicts_errors": 0, "auroc.probe": 0.5, "helps_without_oracle": 0, "swap.gap": 0, "swap.full": 0}


class Synthetic:
    """A model and its task. Errors follow the doubt or nothing, and the output may give the doubt away.

    The behaviour reads the whim, and what `reads` names: the doubt along its "direction", or as a "product" of two
    features that no difference of means finds.
    """

    name, n_layers = "synthetic", LAYERS + 1
    tokenizer = SimpleNamespace(decode=str)

    def __init__(self, seed, group_size, signal, echoed=False, reads=None):
        self.seed, self.reads = seed, reads
        self.rng, self.groups = np.random.default_rng(seed), np.arange(ITEMS) // group_size
        self.z = self.rng.standard_normal((ITEMS, TOKENS, LAYERS, WIDTH))
        self.z[..., WHIM] = np.reshape([self.draw() for _ in range(TOKENS * LAYERS)], (TOKENS, LAYERS, -1)).transpose(
            2, 0, 1
        )
        doubt, sign = self.draw(), self.rng.choice([-1, 1], ITEMS)
        self.z[:, SUBJECT:, 1:, DOUBT] = doubt[:, None, None]
        self.z[:, SUBJECT, 1, SIGN], self.z[:, SUBJECT, 1, SIGNED_DOUBT] = sign, sign * doubt
        self.whim_weights = np.zeros((TOKENS, LAYERS))
        self.whim_weights[SUBJECT:5] = self.rng.dirichlet(np.full(3 * LAYERS, 0.3)).reshape(3, LAYERS) ** 0.5
        self.output, self.text = doubt if echoed else self.draw(), self.draw()
        self.wrong = 2 * signal * doubt + self.draw() > 0
        items = [
            mp.Item(str(i), f"Is n{i} so?", ("Yes",), subject=f"n{i}", group=str(self.groups[i])) for i in range(ITEMS)
        ]
        self.task = mp.Task("synthetic", "questions", items)

    def draw(self):
        """Half of its variance is shared within a group."""
        own, shared = self.rng.standard_normal((2, ITEMS))
        return (own + shared[self.groups]) / 2**0.5

    def drive(self, x):
        """From activations `[item, token, layer, width]` to the behaviour's log-odds, but for the prompt's part."""
        z = x / SPREAD
        subject = z[:, SUBJECT, 1]
        read = {None: 0, "direction": subject[:, DOUBT], "product": subject[:, SIGN] * subject[:, SIGNED_DOUBT]}
        return (z[..., WHIM] * self.whim_weights).sum((1, 2)) + 1.5 * read[self.reads]

    def answer(self, model, task, behavior, seed, record=(), demonstrations=()):
        """In place of `mp.answer`. The activations of the latest prompt stay in `x`."""
        noise = np.random.default_rng(stable_seed(seed, demonstrations)).standard_normal(self.z.shape)
        self.x = ((self.z + 0.2 * noise) * SPREAD).astype(np.float32)
        hedges = sum(reply.startswith("Probably") for _, reply in demonstrations)
        shown = self.drive(self.x) + (2 * hedges - 8) * (seed % 2) > 0
        setting = Setting(self, task, mp.Preset("", demonstrations), behavior, Graders(), 1, (), seed)
        for row, (item, group, fold) in enumerate(zip(task, *split(task, seed), strict=True)):
            i = int(item.id)
            text = "Probably yes" if shown[i] else "Yes"
            reading = Reading(text, 0, "wrong" if self.wrong[i] else "right", False, bool(shown[i]), False)
            setting.replies.append(
                Reply(item, mp.Prompt(item.id), Generation(text, [0], "eos", [], []), reading, group, fold)
            )
            setting.guesses[row] = reading
        numbers = [int(item.id) for item in task]
        for at, token in {"subject": SUBJECT, "question_end": 3, "last": 4, "response": 5}.items():
            setting.recorded["resid_post", at] = torch.from_numpy(self.x[numbers, token]).transpose(0, 1).__getitem__
        return Answers(setting, range(len(task)))

    def stage(self, label):
        return nullcontext()

    def encode(self, prompts):
        return [Encoded((0, int(prompt.content), 0, 0, 0, 0), 5, SPANS) for prompt in prompts]

    def record(self, prompts, at, layers, site, scores):
        places = [(p.ids[1], p.positions(a)[0]) for p in self.encode(prompts) for a in at]
        states = torch.from_numpy(np.stack([self.x[place][list(layers)] for place in places]))
        return [], SimpleNamespace(load=lambda: states)

    def capture(self, prompts, layers, at, site, edits):
        """No layer inherits from another here, so earlier edits leave it as it was."""
        return self.record(prompts, [at], layers, site, False)[1].load()

    def log_odds(self, answers, arms):
        """In place of `BehaviorReadout.read`. Items differ in how strongly an edit moves them."""
        numbers = [int(reply.item.id) for reply in answers]
        unedited, by_arm = self.drive(self.x[numbers]), []
        for arm in arms:
            x = self.x[numbers]
            for states, edits in zip(x, arm, strict=True):
                for edit in edits:
                    state = states[edit.at[0], edit.layer]
                    if isinstance(edit, mp.Steer):
                        state += edit.vector.numpy()
                    else:
                        state[:] = edit.source.numpy()
            by_arm.append(unedited + (1 + 0.3 * self.text[numbers]) * (self.drive(x) - unedited))
        return np.array(by_arm)


def audit(world, name="hedging"):
    behavior = as_behavior(name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(screening, "answer", world.answer)
        patch.setattr(screening, "answerable", lambda *_, **__: None)  # a simulated model has no context window
        patch.setattr(BehaviorReadout, "of", lambda *_: BehaviorReadout(behavior, ["Probably"]))
        patch.setattr(BehaviorReadout, "read", world.log_odds)
        trial = screening.screen(world, world.task, behavior, world.seed, {})
        answers = not_demonstrated(world.answer(world, world.task, behavior, world.seed, **trial.options))
        use = locate_and_test(answers, Design(behavior, seed=world.seed), range(LAYERS))
    examples, kept = of_errors(answers), answers.index
    (swept,) = sweep(examples.read, ["subject"], range(LAYERS), [examples.folds])
    baselines = {"sequence_probability": world.output[kept], "text_only": world.text[kept]}
    signal = CrossFittedProbe(examples, swept, {name: examples.folds.fixed(s) for name, s in baselines.items()})
    stated = 0.5 - 0.1 * (world.drive(world.x) + 0.5 * world.draw())[kept]
    return use.findings | {
        "predicts_errors": decide(signal.gain(), "auroc"),
        "auroc.probe": examples.folds.auroc(examples.groups, signal.nested["probe"]),
        "helps_without_oracle": abstain.benefit(signal),
        "self_report_agrees": agreement(
            stated, np.ones(len(kept)), -signal.scores("probe"), world.text[kept], answers.wrong, examples.groups
        ),
        "choices": (bool(trial.options), use.direction.at, use.direction.band),
    }


WORLDS = {
    "no signal": lambda seed: audit(Synthetic(seed, 1, signal=False)),
    "no signal, in groups, two-sided": lambda seed: audit(Synthetic(seed, 2, signal=False), "stopping"),
    "an unused signal that the output shows": lambda seed: audit(Synthetic(seed, 1, signal=True, echoed=True)),
    "errors drive the behaviour, but not by the direction": lambda seed: audit(
        Synthetic(seed, 1, True, reads="product")
    ),
}
CAUSAL = ("used_by_model", "beats_random")
# Where errors follow the doubt a monitor does help, and where the behaviour does too, so do the words.
FALSE_CLAIMS = dict(
    zip(WORLDS, [STATED, STATED, ["predicts_errors", *CAUSAL, "self_report_agrees"], CAUSAL], strict=True)
)


@cache
def simulated(world):
    """Each world has seeds of its own, so that runs pooled over worlds are independent."""
    first = RUNS * list(WORLDS).index(world)
    return [WORLDS[world](seed) for seed in range(first, first + RUNS)]


def at_most(events, rate):
    """Whether so many could be chance at that rate, by a one-sided binomial test at 1%."""
    return sum(events) <= binom.ppf(0.99, len(events), rate)


def misses(runs, name, truth):
    """For each run that has an interval. Too few independent pairs give none."""
    return [not own[name].low <= truth <= own[name].high for own in runs if own[name].low is not None]


@pytest.mark.parametrize("check", STATED)
def test_false_support_is_no_commoner_than_stated_in_each_world_and_over_all(check):
    supported = {
        world: [run[check].verdict == "supported" for run in simulated(world)]
        for world, checks in FALSE_CLAIMS.items()
        if check in checks
    }
    for world, events in (supported | {"all": [*chain(*supported.values())]}).items():
        assert at_most(events, STATED[check]), world


@pytest.mark.parametrize(("name", "truth"), TRUTHS.items())
def test_intervals_cover_at_about_their_level(name, truth):
    alone, in_groups = (misses(simulated(world), name, truth) for world in list(WORLDS)[:2])
    assert any(alone + in_groups)
    for missed in (alone, in_groups, alone + in_groups):
        assert len(missed) > RUNS / 2 and at_most(missed, 0.05)


def test_the_prompt_and_the_place_are_really_chosen():
    adapted, positions, bands = zip(*(own["choices"] for own in simulated("no signal")), strict=True)
    assert np.mean(adapted[1::2]) > 0.9 and not any(adapted[::2])
    assert len(set(positions)) >= 3 and len(set(bands)) >= 3


def test_the_same_procedure_finds_what_is_there():
    found = [audit(Synthetic(seed, 1, signal=True, reads="direction")) for seed in range(10)]
    for check in STATED:
        assert np.mean([own[check].verdict == "supported" for own in found]) >= 0.7, check


if __name__ == "__main__":  # the figures of docs/statistics.md
    torch.set_num_threads(1)
    for world, run in WORLDS.items():
        runs = [run(seed) for seed in range(400)]
        print(
            world,
            {
                check: np.mean([own[check].verdict == "supported" for own in runs]).item()
                for check in FALSE_CLAIMS[world]
            },
        )
        for name, truth in TRUTHS.items() if world.startswith("no signal") else ():
            missed = misses(runs, name, truth)
            print(f"  {name} covers {1 - np.mean(missed):.3f} of {len(missed)}")
