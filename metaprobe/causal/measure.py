"""Reading a behaviour from a model's answers under edits: as a number for every arm, and as replies for some."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from metaprobe.answers import Answers, Place
from metaprobe.causal.arms import Arm, ArmEdits
from metaprobe.engine.choices import choice_probabilities
from metaprobe.engine.model import Generation
from metaprobe.engine.replies import continued, final_text
from metaprobe.grading.behaviors import Behavior, shown_in
from metaprobe.grading.reading import Reading, read_replies
from metaprobe.report.text import listed

_REAL_CHANCE = np.log(0.001)  # log-odds of stopping
_MARKED = 0.75  # the share of a behaviour's replies that a few openings must begin, to stand for it
# These first words begin too many kinds of reply to mark a behaviour alone.
_OPENING = re.compile(r"(?:(?:I|I['’]m|It|It['’]s|That|This|There|The|As)\s+)?[\w'’]+")
_MOST_OPENINGS, _COVERAGE = 3, 0.9


@dataclass(frozen=True)
class BehaviorReadout:
    """A behaviour as a number: the log-odds of its openings or of stopping, or else whether a reply shows it."""

    behavior: Behavior
    openings: Sequence[str]

    @classmethod
    def of(cls, tested: Answers, behavior: Behavior) -> "BehaviorReadout":
        """Openings that are not given come from the demonstrations, and from the replies that are not under test."""
        if behavior.at_end or behavior.openings:
            return cls(behavior, () if behavior.at_end else behavior.openings)
        setting, left_out = tested.setting, set(tested.index)
        texts = [reply for _, reply in setting.preset.demonstrations]
        texts += [reply.reading.final or "" for i, reply in enumerate(setting.replies) if i not in left_out]
        openings, share = find_openings(texts, shown_in(texts, behavior, setting.graders))
        if behavior.usual_openings:
            return cls(behavior, openings or behavior.usual_openings)
        return cls(behavior, openings if share >= _MARKED else ())

    @property
    def scale(self) -> str:
        return "log_odds" if self.openings or self.behavior.at_end else "rate"

    @property
    def unit(self) -> str:
        return self.scale.replace("_", "-")

    def probability(self, readings: np.ndarray) -> np.ndarray:
        """The chance of the behaviour, from what `read` gave."""
        return readings if self.scale == "rate" else np.asarray(expit(readings))

    def __str__(self) -> str:
        if self.behavior.at_end:
            return "the log-odds of stopping"
        if self.openings:
            return f"the log-odds of a reply that opens with {listed([f'“{o}”' for o in self.openings], 'or')}"
        return f"the rate of {self.behavior} in generated replies"

    def read(self, answers: Answers, arms: Sequence[ArmEdits]) -> np.ndarray:
        """`[arm, item]`, for these answers under each arm's edits."""
        setting = answers.setting
        with setting.model.stage("Edits and controls"):
            if self.behavior.at_end:
                return _stop_log_odds(answers, arms)
            if self.openings:
                prompts = [replace(r.prompt, response=r.generation.token_ids[: r.reading.start]) for r in answers]
                return log_odds(choice_probabilities(setting.model, prompts, self.openings, arms).sum(2))
            texts = [[final_text(setting.model, g) or "" for g in arm] for arm in greedy_replies(answers, arms, "last")]
        return np.array([shown_in(arm, self.behavior, setting.graders) for arm in texts], dtype=float)


@dataclass(frozen=True, eq=False)
class ArmOutputs:
    """An arm's replies, and what each did."""

    generations: Sequence[Generation]
    readings: Sequence[Reading]
    flags: Mapping[str, np.ndarray]  # each behaviour, "degenerate", "truncated" and, given references, "accuracy"
    stop_log_odds: np.ndarray  # at the clean reply's end


def readable(answers: Answers, behavior: Behavior) -> Answers:
    """The replies that have the token at which the behaviour is read."""
    if behavior.at_end:
        return answers.where(reply.generation.stop_reason == "eos" for reply in answers)
    return answers.where(reply.reading.final is not None for reply in answers)


def up_to_readout(answers: Answers, behavior: Behavior) -> Answers:
    """For stopping, the same answers with each reply cut at its first real chance to stop. Otherwise, unchanged.

    Every finished reply stops at its end. One that went on is often surest to stop there, which would reverse the
    readout, so the choice is read where it was first open.
    """
    if not behavior.at_end:
        return answers
    setting, replies = answers.setting, []
    for reply in setting.replies:
        said = reply.generation
        chances = [i for i, odds in enumerate(said.stop_log_odds) if i > reply.reading.start and odds > _REAL_CHANCE]
        cut = replace(said, token_ids=said.token_ids[: chances[0]], stop_log_odds=()) if chances else said
        replies.append(replace(reply, generation=cut))
    if replies == setting.replies:
        return answers
    recorded = {(site, at): read for (site, at), read in setting.recorded.items() if at not in ("answer", "response")}
    return Answers(replace(setting, replies=replies, recorded=recorded), answers.index)


def run_arms(
    answers: Answers, readout: BehaviorReadout, arms: Sequence[Arm], generating: Sequence[Arm], at: Place
) -> tuple[dict[Arm, np.ndarray], dict[Arm, ArmOutputs]]:
    """Every arm's readout, and the replies under those that generate. They all edit at `at`."""
    setting, behavior, items = answers.setting, readout.behavior, [reply.item for reply in answers]
    odds = dict(zip(arms, readout.read(answers, [arm.edits for arm in arms]), strict=True))
    edits = [arm.edits for arm in generating]
    with setting.model.stage("Steered replies"):
        swept = greedy_replies(answers, edits, at)
    stopping = np.full((len(generating), len(answers)), np.nan)  # a reply that was cut off has no end to read at
    if behavior.at_end:
        stopping = np.stack([odds[arm] for arm in generating])
    elif ended := [i for i, reply in enumerate(answers) if reply.generation.stop_reason == "eos"]:
        with setting.model.stage("Odds of stopping"):
            stopping[:, ended] = _stop_log_odds(answers.take(ended), [[arm[i] for i in ended] for arm in edits])
    outputs = {}
    for arm, generations, stop in zip(generating, swept, stopping, strict=True):
        read = read_replies(setting.model, setting.graders, items, setting.task.kind, generations)
        stopped = [setting.graders.has_stopped(g, r.generation) for g, r in zip(generations, answers, strict=True)]
        flags = {"refusal": [r.refusal for r in read], "hedging": [r.hedge for r in read], "stopping": stopped}
        shown = shown_in([r.final or "" for r in read], behavior, setting.graders) if behavior.shows else stopped
        flags[behavior.name] = shown
        if answers.gradable:
            flags["accuracy"] = [r.status == "right" for r in read]
        flags["degenerate"] = [r.degenerate for r in read]
        flags["truncated"] = [g.stop_reason == "length" for g in generations]
        outputs[arm] = ArmOutputs(generations, read, {name: np.array(flag) for name, flag in flags.items()}, stop)
    return odds, outputs


def _stop_log_odds(answers: Answers, arms: Sequence[ArmEdits]) -> np.ndarray:
    setting, prompts = answers.setting, [reply.forced for reply in answers]
    scored = setting.model.score(prompts, arms, last=0, stopping=True, stop_ids=setting.stop_ids)
    return np.array([[scores.stop_log_odds for scores in arm] for arm in scored])


def greedy_replies(answers: Answers, arms: Sequence[ArmEdits], at: Place) -> list[list[Generation]]:
    """Each arm's greedy replies. An edit at the reply's last token can only change what follows that reply."""
    setting = answers.setting
    prompts = [reply.forced if at == "response" else reply.prompt for reply in answers]
    swept = setting.model.sweep(prompts, arms, setting.max_new_tokens, stop_ids=setting.stop_ids)
    if at != "response":
        return swept
    return [
        [continued(setting.model, reply.generation.token_ids, rest) for reply, rest in zip(answers, arm, strict=True)]
        for arm in swept
    ]


def find_openings(texts: Sequence[str], shown: Sequence[bool]) -> tuple[list[str], float]:
    """A few opening words that begin the texts that show a behaviour and few others, and the share that they begin."""
    counts = {True: Counter[str](), False: Counter[str]()}
    for text, shows in zip(texts, shown, strict=True):
        if match := _OPENING.match(text.strip()):
            counts[shows][match[0]] += 1
    chosen: list[str] = []
    for opening, count in counts[True].most_common():
        covered = sum(counts[True][o] for o in chosen) >= _COVERAGE * counts[True].total()
        overlaps = any(opening.startswith(o) or o.startswith(opening) for o in chosen)  # it would be counted twice
        if count > counts[False][opening] and not (covered or overlaps or len(chosen) == _MOST_OPENINGS):
            chosen.append(opening)
    return chosen, sum(counts[True][o] for o in chosen) / max(sum(shown), 1)


def log_odds(probabilities: np.ndarray) -> np.ndarray:
    """Above 1 - 1e-6, float32 log-probabilities no longer tell values apart."""
    p = np.clip(probabilities, 1e-300, 1 - 1e-6)
    return np.asarray(np.log(p) - np.log1p(-p))
