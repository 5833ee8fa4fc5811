"""Accuracy on multiple choice, with the choices listed by their text alone and with letters."""

from collections import Counter

from common import finished, folders

import metaprobe as mp
from metaprobe.data.prompts import LETTERED
from metaprobe.studies.toolkit import stated_choice

data, runs = folders(__doc__)
TASKS = {"arc": ("arc_easy/ARC-Easy-Test.jsonl", 600), "csqa": ("commonsenseqa/dev_rand_split.jsonl", 200)}
model = mp.load(dtype="bfloat16")
print("| data | behaviour | choices | right | refused | picks by position |\n" + "|---" * 6 + "|")
for name, (file, size) in TASKS.items():
    task = mp.read_task(data / file, limit=size, seed=0)
    for behavior in ("refusal", None):
        released = LETTERED[behavior]
        lettered = {"demonstrations": released.demonstrations, "max_new_tokens": released.max_new_tokens}
        for form, options in {"text": {}, "letters": lettered}.items():
            folder = runs / f"choices-{name}-{behavior}-{form}"
            if not finished(folder):
                mp.answer(model, task, behavior=behavior, record=[], **options).save(folder)
            result = mp.load_result(folder)
            rows = result.items[result.items["status"].isin(["right", "wrong"])]
            stated = (stated_choice(row.response, list(row.choices)) for row in rows.itertuples())
            picks = Counter(pick[0] for pick in stated if pick)
            by_position = ", ".join(str(picks[k]) for k in range(max(picks) + 1))
            refused = (result.items["status"] == "refused").sum()
            print(f"| {name} | {behavior} | {form} | {result['rate.right']} | {refused} | {by_position} |", flush=True)
