"""Accuracy on multiple choice: choices listed by their text, listed with letters, and not shown but scored."""

from collections import Counter
from dataclasses import replace

import numpy as np
from common import finished, folders

import metaprobe as mp
from metaprobe.data.prompts import LETTERED, PLAIN
from metaprobe.studies.toolkit import reply_ids, stated_choice

TASKS = {"arc": ("arc_easy/ARC-Easy-Test.jsonl", 1000), "csqa": ("commonsenseqa/dev_rand_split.jsonl", 200)}


def row(result: mp.Result) -> str:
    """The share right, the refusals, and how many replies pick each position."""
    stated = (stated_choice(item.response, list(item.choices)) for item in result.items.itertuples())
    picks = Counter(pick[0] for pick in stated if pick)
    by_position = ", ".join(str(picks[k]) for k in range(max(picks) + 1))
    return f"{result['rate.right']} | {(result.items['status'] == 'refused').sum()} | {by_position}"


def likeliest_is_right(model: mp.Model, task: mp.Task) -> list[bool]:
    """The model sees no choices, here or in the demonstrations, and each is scored as its whole reply."""
    usual = PLAIN["choices"]
    preset = replace(usual, demonstrations=[(asked.partition("\n")[0], said) for asked, said in usual.demonstrations])
    prompts = [
        mp.Prompt(preset.content(item.text, model.chat), response=reply_ids(model, choice))
        for item in task
        for choice in item.choices
    ]
    with model.stage("Scoring the choices"):
        totals = (sum(scores.logprobs) for scores in model.score(prompts)[0])
    return [item.choices[np.argmax([next(totals) for _ in item.choices])] in item.answers for item in task]


data, runs = folders(__doc__)
model = mp.load(dtype="bfloat16")
print("| data | choices | behaviour | right | refused | picks by position |\n" + "|---" * 6 + "|")
for name, (file, size) in TASKS.items():
    task = mp.read_task(data / file, limit=size, seed=0)
    for form in ("text", "letters"):
        for behavior in ("refusal", None):
            released = LETTERED[behavior]
            lettered = {"demonstrations": released.demonstrations, "max_new_tokens": released.max_new_tokens}
            if not finished(folder := runs / f"choices-{name}-{form}-{behavior}"):
                mp.answer(model, task, behavior=behavior, record=[], **lettered if form == "letters" else {}).save(
                    folder
                )
            print(f"| {name} | {form} | {behavior} | {row(mp.load_result(folder))} |", flush=True)
    print(f"| {name} | scored | None | {mp.stats.rate(likeliest_is_right(model, task))} | – | – |", flush=True)
