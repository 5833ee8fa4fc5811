"""Running arms on the model: log-odds for all of them, and replies for some."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from metaprobe.answers import Answers, Place, continued
from metaprobe.causal.arms import Arm
from metaprobe.causal.interchange import ArmEdits, Readout
from metaprobe.engine.choices import choice_probabilities
from metaprobe.engine.model import Generation
from metaprobe.grading.reading import Reading, read_replies
from metaprobe.grading.readout import find_openings, log_odds

_REAL_CHANCE = np.log(0.001)  # log-odds of stopping


@dataclass(frozen=True, eq=False)
class ArmOutputs:
    """An arm's replies, and what each did."""

    generations: Sequence[Generation]
    readings: Sequence[Reading]
    flags: Mapping[str, np.ndarray]  # refusal, hedging, stopping, accuracy, degenerate, truncated
    stop_log_odds: np.ndarray  # at the clean reply's end


def openings_for(answers: Answers, behavior: str) -> list[str]:
    """From the demonstrations and from the replies that are not under test. Stopping has none."""
    if behavior == "stopping":
        return []
    setting, tested = answers.setting, set(answers.index)
    texts = [reply for _, reply in setting.preset.demonstrations]
    texts += [reply.reading.final or "" for i, reply in enumerate(setting.replies) if i not in tested]
    return find_openings(behavior, texts, setting.graders.classify(texts))


def up_to_readout(answers: Answers, behavior: str) -> Answers:
    """For stopping, the same answers with each reply cut at its first real chance to stop. Otherwise, unchanged.

    Every finished reply stops at its end. One that went on is often surest to stop there, which would reverse the
    readout, so the choice is read where it was first open.
    """
    if behavior != "stopping":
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


def stop_log_odds(answers: Answers, arms: Sequence[Arm]) -> np.ndarray:
    setting, prompts = answers.setting, [reply.forced for reply in answers]
    scored = setting.model.score(prompts, [a.edits for a in arms], last=0, stopping=True, stop_ids=setting.stop_ids)
    return np.array([[scores.stop_log_odds for scores in arm] for arm in scored])


def read_log_odds(answers: Answers, arms: Sequence[Arm], openings: Sequence[str]) -> np.ndarray:
    """`[arm, item]`: the log-odds of the openings where the final answer starts, or with none, of stopping."""
    with answers.setting.model.stage("Edits and controls"):
        if not openings:
            return stop_log_odds(answers, arms)
        prompts = [replace(r.prompt, response=r.generation.token_ids[: r.reading.start]) for r in answers]
        return log_odds(choice_probabilities(answers.setting.model, prompts, openings, [a.edits for a in arms]).sum(2))


def readout(answers: Answers, openings: Sequence[str]) -> Readout:
    """`read_log_odds` of any of these answers, as the interchange calls it."""

    def read(rows: Sequence[int], arms: Sequence[ArmEdits]) -> np.ndarray:
        return read_log_odds(answers.take(rows), [Arm("swap", edits) for edits in arms], openings)

    return read


def _replies(answers: Answers, arms: Sequence[Arm], at: Place) -> list[list[Generation]]:
    """Each arm's greedy replies. An edit at the reply's last token can only change what follows that reply."""
    setting, edits = answers.setting, [arm.edits for arm in arms]
    prompts = [reply.forced if at == "response" else reply.prompt for reply in answers]
    swept = setting.model.sweep(prompts, edits, setting.max_new_tokens, stop_ids=setting.stop_ids)
    if at != "response":
        return swept
    return [
        [continued(setting.model, reply.generation.token_ids, rest) for reply, rest in zip(answers, arm, strict=True)]
        for arm in swept
    ]


def generate(answers: Answers, arms: Sequence[Arm], stopping: np.ndarray | None, at: Place) -> list[ArmOutputs]:
    """Replies under arms that edit at `at`. `stopping` holds the arms' log-odds of stopping, if those are known."""
    setting, items = answers.setting, [reply.item for reply in answers]
    with setting.model.stage("Steered replies"):
        swept = _replies(answers, arms, at)
    with setting.model.stage("Odds of stopping"):
        stopping = stop_log_odds(answers, arms) if stopping is None else stopping
    found = []
    for generations, odds in zip(swept, stopping, strict=True):
        readings = read_replies(setting.model, setting.graders, items, setting.task.kind, generations)
        flags = {
            "refusal": [r.refusal for r in readings],
            "hedging": [r.hedge for r in readings],
            "stopping": [
                setting.graders.has_stopped(g, r.generation) for g, r in zip(generations, answers, strict=True)
            ],
            "accuracy": [r.status == "right" for r in readings],
            "degenerate": [r.degenerate for r in readings],
            "truncated": [g.stop_reason == "length" for g in generations],
        }
        found.append(ArmOutputs(generations, readings, {name: np.array(own) for name, own in flags.items()}, odds))
    return found
