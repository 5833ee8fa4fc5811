"""Comparing a study's replies, voting on them, following them up and replacing them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from metaprobe.answers import Answers
from metaprobe.confidence.samples import majority, meaning, resample
from metaprobe.data.items import Item
from metaprobe.engine.model import Generation
from metaprobe.grading.reading import read_replies
from metaprobe.studies.context import turns


def same_answer(answers: Answers, others: Answers) -> np.ndarray:
    """For each item, whether its two replies state the same answer. All refusals are alike, as are all cut replies."""
    kind, pairs = answers.setting.task.kind, zip(answers, others, strict=True)
    return np.array([meaning(a.item, kind, a.reading) == meaning(a.item, kind, b.reading) for a, b in pairs], bool)


def token_counts(answers: Answers) -> np.ndarray:
    """The length of each reply, without its stop token."""
    return np.array([len(reply.generation.token_ids) for reply in answers], dtype=int)


def majority_vote(answers: Answers, samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Self-consistency over each reply and some further samples: whether the vote is right, and the tokens it took."""
    right, tokens = [], token_counts(answers)
    for row, (reply, drawn) in enumerate(zip(answers, resample(answers, samples), strict=True)):
        vote = majority(reply.item, answers.setting.task.kind, [reply.reading, *(reading for _, reading in drawn)])
        right.append(vote.status == "right")
        tokens[row] += sum(len(generation.token_ids) for generation, _ in drawn)
    return np.array(right), tokens


def follow_ups(answers: Answers, items: Sequence[Item]) -> list[Item]:
    """Each item as the next turn of its reply's conversation, for `Study.again`. Reasoning in tags is dropped."""
    preset, kind, following = answers.setting.preset, answers.setting.task.kind, []
    for item, reply in zip(items, answers, strict=True):
        history, asked = preset.conversation(reply.item, kind)
        following.append(replace(item, history=[*history, *turns(asked, (reply.reading.final or "").strip())]))
    return following


def regraded(answers: Answers, generations: Sequence[Generation]) -> Answers:
    """The same items, groups and folds with other replies, graded by the same rules."""
    setting = answers.setting
    readings = read_replies(setting.model, setting.graders, [r.item for r in answers], setting.task.kind, generations)
    rows = zip(answers, generations, readings, strict=True)
    replies = [replace(reply, generation=generation, reading=reading) for reply, generation, reading in rows]
    return Answers(replace(setting, replies=replies, recorded={}, guesses={}), range(len(replies)))
