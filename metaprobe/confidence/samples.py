"""Signals that need further samples of the reply."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
from scipy.stats import entropy

from metaprobe.answers import Answers
from metaprobe.data.items import Item, Kind
from metaprobe.engine.model import Generation
from metaprobe.grading.grade import answer_key
from metaprobe.grading.reading import Reading, read_replies

Sample = tuple[Generation, Reading]
Entails = Callable[[Sequence[tuple[str, str]]], Sequence[bool]]
_REFUSAL, _UNFINISHED = "\0refusal", "\0unfinished"


def resample(answers: Answers, n: int) -> list[list[Sample]]:
    """`n` fresh replies to each item at temperature 1, read like the first."""
    setting = answers.setting
    with setting.unchanged_model().stage("Sampling replies"):
        drawn = setting.model.sample(
            [r.prompt for r in answers], n, setting.max_new_tokens, seed=setting.seed, stop_ids=setting.stop_ids
        )
    flat = [generation for row in drawn for generation in row]
    items = [reply.item for reply in answers for _ in range(n)]
    read = list(zip(flat, read_replies(setting.model, setting.graders, items, setting.task.kind, flat), strict=True))
    return [read[i : i + n] for i in range(0, len(read), n)]


def meaning(item: Item, kind: Kind, reading: Reading) -> str:
    """Equal for replies that state the same answer. All refusals mean the same, as do all unfinished replies."""
    if reading.refusal or reading.status in ("truncated", "empty"):
        return _REFUSAL if reading.refusal else _UNFINISHED
    return answer_key(item, kind, reading.final or "")


def majority(item: Item, kind: Kind, readings: Sequence[Reading]) -> Reading:
    """The commonest answer among those given, the earliest on a tie. No grade is looked at."""
    given = [r for r in readings if r.status not in ("refused", "truncated", "empty")] or list(readings)
    votes = Counter(meaning(item, kind, r) for r in given)
    return max(given, key=lambda r: votes[meaning(item, kind, r)])


def cluster(answers: Answers, drawn: Sequence[Sequence[Sample]], entails: Entails | None = None) -> list[list[str]]:
    """For each item, a name for the meaning of its reply, then of each sample.

    Equal answers share one. With `entails`, so do those that entail each other, each read after its question.
    """
    kind = answers.setting.task.kind
    names, texts = [], []
    for reply, samples in zip(answers, drawn, strict=True):
        readings = [reply.reading, *(reading for _, reading in samples)]
        names.append([meaning(reply.item, kind, reading) for reading in readings])
        named = zip(names[-1], readings, strict=True)
        texts.append({name: f"{reply.item.text} {r.final}" for name, r in named if name not in (_REFUSAL, _UNFINISHED)})
    if entails is None or kind != "questions":  # letters and numbers are the same or not
        return names
    heads: list[dict[str, str]] = [{} for _ in names]  # each name's cluster, called after its first member
    # A round places the next distinct answer of every item, so that the pairs run as one batch.
    for turn in range(max(map(len, texts), default=0)):
        placing = [(i, list(distinct)[turn]) for i, distinct in enumerate(texts) if turn < len(distinct)]
        pairs = [(i, name, head) for i, name in placing for head in dict.fromkeys(heads[i].values())]
        pairs = list(compress(pairs, entails([(texts[i][name], texts[i][head]) for i, name, head in pairs])))
        pairs = list(compress(pairs, entails([(texts[i][head], texts[i][name]) for i, name, head in pairs])))
        for i, name, head in (*pairs, *((i, name, name) for i, name in placing)):
            heads[i].setdefault(name, head)
    return [[head.get(name, name) for name in row] for row, head in zip(names, heads, strict=True)]


def semantic_entropy(meanings: Sequence[str]) -> float:
    """The entropy, in nats, of the shares of samples with each meaning."""
    return float(entropy(list(Counter(meanings).values())))


def disagreement(clusters: Sequence[Sequence[str]]) -> np.ndarray:
    """The share of samples that differ from the reply: one minus its self-consistency."""
    return np.array([np.mean([name != first for name in rest]) for first, *rest in clusters])
