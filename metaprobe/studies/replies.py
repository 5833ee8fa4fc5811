"""Working with a study's replies: comparing them, following them up, replacing them and reading inside them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from metaprobe.answers import Answers, Place
from metaprobe.confidence.samples import meaning
from metaprobe.data.items import Item
from metaprobe.data.prompts import question_text
from metaprobe.engine.model import Generation
from metaprobe.engine.prompts import Prompt
from metaprobe.grading.reading import read_replies
from metaprobe.probes.crossfit import Folds
from metaprobe.probes.crossfitted import inside, some_layers
from metaprobe.probes.examples import Examples
from metaprobe.studies.context import Study, turns


def same_answer(answers: Answers, others: Answers) -> np.ndarray:
    """For each item, whether its two replies state the same answer. All refusals are alike, as are all cut replies."""
    kind, pairs = answers.setting.task.kind, zip(answers, others, strict=True)
    return np.array([meaning(a.item, kind, a.reading) == meaning(a.item, kind, b.reading) for a, b in pairs], bool)


def token_counts(answers: Answers) -> np.ndarray:
    """The length of each reply, without its stop token."""
    return np.array([len(reply.generation.token_ids) for reply in answers], dtype=int)


def follow_ups(answers: Answers, items: Sequence[Item]) -> list[Item]:
    """Each item as the next turn of its reply's conversation, for `Study.again`. Reasoning in tags is dropped."""
    kind = answers.setting.task.kind
    exchanges = [turns(question_text(reply.item, kind), (reply.reading.final or "").strip()) for reply in answers]
    rows = zip(items, answers, exchanges, strict=True)
    return [replace(item, history=[*reply.item.history, *exchange]) for item, reply, exchange in rows]


def regraded(answers: Answers, generations: Sequence[Generation]) -> Answers:
    """The same items, groups and folds with other replies, graded by the same rules."""
    setting = answers.setting
    readings = read_replies(setting.model, setting.graders, [r.item for r in answers], setting.task.kind, generations)
    rows = zip(answers, generations, readings, strict=True)
    replies = [replace(reply, generation=generation, reading=reading) for reply, generation, reading in rows]
    return Answers(replace(setting, replies=replies, recorded={}, guesses={}), range(len(replies)))


def examples_after(
    study: Study,
    heads: Mapping[Place, Sequence[Prompt]],
    *,
    items: Sequence[Item],
    failed: ArrayLike,
    groups: ArrayLike,
    folds: ArrayLike,
) -> Examples:
    """Examples for `Study.probe` from inside replies. One item may give several.

    Args:
        study: Gives the model and the seed.
        heads: By the name to probe them `at`, a prompt for each example. It is read where its forced response ends.
        items: Each example's item.
        failed: Each example's label.
        groups: Its item's group.
        folds: Its item's fold.
    """
    model, n = study.model, len(items)
    prompts = [prompt for at in heads for prompt in heads[at]]
    with model.stage("Reading inside replies"):
        _, states = model.record(prompts, ["response"], layers=some_layers(model), scores=False)
    rows = {at: range(i * n, (i + 1) * n) for i, at in enumerate(heads)}
    labelled = Folds(np.asarray(failed, dtype=bool), np.asarray(folds))
    return inside(model, states, rows, items, labelled, np.asarray(groups), study.seed)
