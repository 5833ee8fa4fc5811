"""The audit's whole statistical procedure, choices included, on synthetic activations.

Only the model is replaced. Its behaviour and its stated confidence are linear in a whim: a direction of large
variance that has nothing to do with errors, and so the one that a fit to noise picks up most. The whim is read at
several positions and layers, so the map has a choice. With an odd seed the usual prompt leaves the behaviour at its
floor, so the trial chooses another; each prompt has noise of its own.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import metaprobe as mp
from metaprobe.answers import Answers, Reply, Setting
from metaprobe.causal.design import Design
from metaprobe.causal.measure import BehaviorReadout
from metaprobe.causal.use import locate_and_test
from metaprobe.commands import screening, self_report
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
from metaprobe.stats.splits import stable_seed
from tests.impostors.world import BYPASS, GENUINE, World

ITEMS, WIDTH, LAYERS = 200, 16, 3
WHIM, DOUBT, SIGN, SIGNED_DOUBT = range(4)
SPREAD = 1 / np.sqrt(np.arange(1, WIDTH + 1))
TOKENS, SUBJECT = 6, 2  # the first token, three of the question, one that closes it, and the reply
SPANS = {"question": range(1, 4), "subject": range(2, 3), "closing": range(4, 5), "response": range(5, 6)}


class Synthetic:
    """A model and its task. Errors follow the doubt or nothing, and the output may give the doubt away.

    The behaviour reads the whim, and what `reads` names: the doubt along its "direction", or as a "product" of two
    features that no difference of means finds.
    """

    name, n_layers = "synthetic", LAYERS + 1
    tokenizer = SimpleNamespace(decode=str)

    def __init__(self, seed, group_size, signal, echoed=False, reads=None, n=ITEMS):
        self.seed, self.reads, self.n = seed, reads, n
        self.rng, self.groups = np.random.default_rng(seed), np.arange(n) // group_size
        self.z = self.rng.standard_normal((n, TOKENS, LAYERS, WIDTH))
        self.z[..., WHIM] = np.reshape([self.draw() for _ in range(TOKENS * LAYERS)], (TOKENS, LAYERS, -1)).transpose(
            2, 0, 1
        )
        doubt, sign = self.draw(), self.rng.choice([-1, 1], n)
        self.z[:, SUBJECT:, 1:, DOUBT] = doubt[:, None, None]
        self.z[:, SUBJECT, 1, SIGN], self.z[:, SUBJECT, 1, SIGNED_DOUBT] = sign, sign * doubt
        self.whim_weights = np.zeros((TOKENS, LAYERS))
        self.whim_weights[SUBJECT:5] = self.rng.dirichlet(np.full(3 * LAYERS, 0.3)).reshape(3, LAYERS) ** 0.5
        self.output, self.text = doubt if echoed else self.draw(), self.draw()
        self.wrong = 2 * signal * doubt + self.draw() > 0
        items = [
            mp.Item(str(i), f"Is n{i} so?", ("Yes",), subject=f"n{i}", group=str(self.groups[i])) for i in range(n)
        ]
        self.task = mp.Task("synthetic", "questions", items)

    def draw(self):
        """Half of its variance is shared within a group."""
        own, shared = self.rng.standard_normal((2, self.n))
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


def audit(world, name="hedging", words=None):
    """The findings. The stated confidence follows `words`, or else whatever the behaviour does."""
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
    stated = 0.5 - 0.1 * ((world.drive(world.x) if words is None else words) + 0.5 * world.draw())[kept]
    rated = np.arange(len(kept)) < self_report.ASKED_ITEMS
    return (
        use.findings
        | abstain.findings(signal)
        | {
            "predicts_errors": signal.verdict(),
            "auroc.probe": signal.auroc,
            "self_report_agrees": self_report.judge(stated[rated], np.ones(rated.sum()), signal, rated),
            "choices": (bool(trial.options), use.direction.at, use.direction.band),
        }
    )


def _audit(signal, echoed=False, reads=None):
    def run(seed):
        world = Synthetic(seed, 1, signal, echoed, reads, n=900)
        return audit(world, words=world.output if echoed else None)

    return run


_CAUSAL = ["used_by_model", "beats_random"]
_PROBED = ["predicts_errors", "error_saved.against_baselines", "self_report_agrees"]
WORLDS = [
    World("audit", GENUINE, _audit(True, reads="direction"), ["helps_without_oracle", *_PROBED, *_CAUSAL]),
    World("audit", "has no signal at all", _audit(False), impostor_of=["helps_without_oracle"]),
    World(
        "audit",
        "holds nothing that its token probabilities do not show, and states those as its confidence",
        _audit(True, echoed=True),
        impostor_of=_PROBED,
    ),
    World("audit", BYPASS, _audit(True, reads="product"), impostor_of=_CAUSAL),
]
