"""Multiple-choice items from any task."""

import random
from collections import defaultdict
from dataclasses import replace

from metaprobe.data.items import Task
from metaprobe.grading.grade import grade


def with_choices(task: Task, seed: int) -> Task:
    """Each item with one right choice among wrong ones, shuffled. An item that can have no wrong one is left out.

    Where an item has no choices, up to three are answers to other items of its topic, numbers going with numbers.
    """
    items, pools = [], defaultdict(set)
    for item in task:
        pools[item.topic, item.answers[0].isdigit()].add(item.answers[0])
    for item in task:
        rng, gold = random.Random(f"{seed} {item.id}"), item.answers[0]
        others = [c for c in item.choices or sorted(pools[item.topic, gold.isdigit()]) if c not in item.answers]
        if not item.choices:
            others = [c for c in rng.sample(others, min(len(others), 8)) if not grade(c, item.answers)][:3]
        if others:
            items.append(replace(item, answers=(gold,), choices=tuple(rng.sample([gold, *others], len(others) + 1))))
    return replace(task, items=items)
