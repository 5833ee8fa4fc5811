"""Signals that need further samples of the reply."""

from collections import Counter
from collections.abc import Sequence

from metaprobe.answers import Answers
from metaprobe.behavior.reading import Reading, read_replies
from metaprobe.engine.model import Generation
from metaprobe.tasks.grading import answer_key
from metaprobe.tasks.items import Item, Kind

Sample = tuple[Generation, Reading]


def resample(answers: Answers, n: int) -> list[list[Sample]]:
    """`n` fresh replies to each item at temperature 1, read like the first."""
    setting = answers.setting
    with setting.model.stage("Sampling replies"):
        drawn = setting.model.sample(
            [r.prompt for r in answers], n, setting.max_new_tokens, seed=setting.seed, stop_ids=setting.stop_ids
        )
    flat = [generation for own in drawn for generation in own]
    items = [reply.item for reply in answers for _ in range(n)]
    read = list(zip(flat, read_replies(setting.model, setting.marking, items, setting.task.kind, flat), strict=True))
    return [read[i : i + n] for i in range(0, len(read), n)]


def meaning(item: Item, kind: Kind, reading: Reading) -> str:
    """Equal for replies that state the same answer. All refusals mean the same."""
    return "\0refusal" if reading.refusal else answer_key(item, kind, reading.final or "")


def majority(item: Item, kind: Kind, readings: Sequence[Reading]) -> Reading:
    """The commonest answer among those given, the earliest on a tie. No grade is looked at."""
    given = [r for r in readings if r.status not in ("refused", "truncated", "empty")] or list(readings)
    votes = Counter(meaning(item, kind, r) for r in given)
    return max(given, key=lambda r: votes[meaning(item, kind, r)])
